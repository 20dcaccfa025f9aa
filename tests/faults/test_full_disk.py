"""A save to a file system that really runs out of room."""

import shutil
import subprocess

import pytest

from tests.faults.support import Ranks, RunFolder, errors
from tests.support.jobs import Layout

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("layout", "mode", "room"),
    [(Layout(), "", 0.5), (Layout(), "--async-save", 0), (Layout(pipeline=2), "--async-save", 0.7)],
    ids=str,
)
def test_the_job_fails_and_loses_nothing_that_was_whole(tmp_path, small_disk, layout, mode, room):
    run = RunFolder(tmp_path, small_disk / "checkpoints")
    flags = f"--save-interval 2 --keep-last-n-checkpoints 1 {mode}"
    with Ranks(run, f"{flags} --exit-interval 2", layout) as ranks:
        assert not any(ranks.statuses())

    _, one_save, free = shutil.disk_usage(small_disk)
    (small_disk / "ballast").write_bytes(bytes(free - int(room * one_save)))
    with Ranks(run, flags, layout) as ranks:
        assert ranks.statuses() == [1] * layout.ranks
    [error] = errors(ranks.output)
    assert "No space left" in error and str(run.checkpoints) in error
    assert "Traceback" not in ranks.output and run.tracked() == 2

    (small_disk / "ballast").unlink()
    taken = len(run.steps())
    with Ranks(run, f"{flags} --exit-interval 8", layout) as ranks:
        assert not any(ranks.statuses())
    assert run.steps()[taken][0] == 3 and "WARNING" not in ranks.output
    run.assert_as_if_unbroken(layout)
