import errno
import os
from itertools import count

import pytest
import torch

from megatron import storage
from megatron.errors import UsageError
from megatron.storage.folders import iteration_folder, read_tracker, tracker_path
from megatron.storage.publishing import prepare_staging, write_tracker
from tests.storage.helpers import read, save, whole

TRACKER = "latest_checkpointed_iteration.txt"


class Killed(BaseException):
    """Nothing in the package handles this, so the folders stay as a SIGKILL would leave them."""


def save_value(root, iteration, value):
    return save(root, [whole({"model/w": torch.tensor(value)})], iteration, {"value": value})


def found(root):
    checkpoint = storage.open_checkpoint(root)
    if checkpoint is None:
        return None
    checkpoint.verify()
    assert read(checkpoint, "model/w").item() == checkpoint.metadata["value"]
    return checkpoint.metadata["value"]


def save_until(step, error, root, iteration, value):
    """Save, but raise `error` in place of that change to the disk. Returns what was raised."""
    calls = count()

    def failing(function):
        def call(*args, **kwargs):
            if next(calls) == step:
                raise error
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        for name in ("fsync", "mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, failing(getattr(os, name)))
        try:
            save_value(root, iteration, value)
        except (Killed, UsageError) as raised:
            return raised
    return None


@pytest.mark.slow
@pytest.mark.parametrize("earlier", [None, 1, 2], ids=["first", "later", "same iteration"])
def test_a_kill_at_any_step_leaves_the_old_save_or_the_new(tmp_path, earlier):
    outcomes = []
    for step in count():
        root = tmp_path / str(step)
        if earlier:
            save_value(root, earlier, 1.0)
        killed = save_until(step, Killed, root, 2, 2.0)
        outcomes.append(found(root))

        prepare_staging(iteration_folder(root, 3))
        assert found(root) == outcomes[-1]
        save_value(root, 3, 3.0)
        assert found(root) == 3.0
        assert all(name == TRACKER or name.startswith("iter_") for name in os.listdir(root))
        if not killed:
            break
    old, switch = 1.0 if earlier else None, outcomes.index(2.0)
    assert switch > 5
    assert outcomes == [old] * switch + [2.0] * (len(outcomes) - switch)


def test_a_full_disk_at_any_step_is_a_short_error_and_loses_nothing(tmp_path):
    errors = 0
    for step in range(30):
        root, full = tmp_path / str(step), OSError(errno.ENOSPC, "No space left on device")
        save_value(root, 1, 1.0)
        if error := save_until(step, full, root, 1, 2.0):
            errors += 1
            assert str(error).startswith(f"cannot write {root}")
            assert "No space left on device" in str(error)
        assert found(root) in ((1.0, 2.0) if error else (2.0,))
    assert errors > 10


def test_tidying_up_spares_a_users_files(tmp_path):
    for name in ("incomplete_notes", "replaced_iter_old"):
        (tmp_path / name).mkdir()
    save_value(tmp_path, 1, 1.0)
    assert {"incomplete_notes", "replaced_iter_old"} < set(os.listdir(tmp_path))


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("text", "expected"), [("0", 0), (" 120\r\n", 120), ("release\n", "release")]
)
def test_trackers_written_by_hand(tmp_path, encoding, text, expected):
    tracker_path(tmp_path).write_bytes(text.encode(encoding))
    assert read_tracker(tmp_path) == expected


@pytest.mark.parametrize("content", [b"", b"\n", b"\0\0\0\0", b"-1", b"1.5", b"\xff\x80", b"1 2"])
def test_a_bad_tracker_lists_the_checkpoints(tmp_path, content):
    save_value(tmp_path, 1, 1.0)
    save_value(tmp_path, 20, 2.0)
    tracker_path(tmp_path).write_bytes(content)
    with pytest.raises(UsageError, match=f"{TRACKER}.*\n.*iter_0000001, iter_0000020"):
        read_tracker(tmp_path)


def test_nothing_saved_is_none(tmp_path):
    assert read_tracker(tmp_path) is None
    assert storage.open_checkpoint(tmp_path) is None
    assert storage.open_checkpoint(tmp_path / "absent") is None


def test_a_release_is_found(tmp_path):
    save_value(tmp_path, 1, 1.0).rename(iteration_folder(tmp_path, 1, release=True))
    write_tracker(tmp_path, "release")
    checkpoint = storage.open_checkpoint(tmp_path)
    assert (checkpoint.release, checkpoint.folder) == (True, tmp_path / "release")


def test_the_wrong_place_is_never_a_fresh_start(tmp_path):
    final = save_value(tmp_path, 20, 1.0)
    for path, message in [
        (tmp_path / "iter_0000030", "does not exist"),
        (final / "mp_rank_00", "single rank"),
        (tmp_path / TRACKER, "not a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            storage.open_checkpoint(path)
    write_tracker(tmp_path, 30)
    with pytest.raises(UsageError, match=r"iter_0000030 is missing.\n.*iter_0000020"):
        storage.open_checkpoint(tmp_path)
    tracker_path(tmp_path).unlink()
    with pytest.raises(UsageError, match=f"but no {TRACKER}.\n.*echo 20 >"):
        storage.open_checkpoint(tmp_path)
