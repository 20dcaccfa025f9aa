"""`kill -9` at seeded random moments. MEGATRON_KILLS sets how many each case gets."""

import os
import random
import signal
import time

import pytest

from tests.faults.support import Ranks, RunFolder
from tests.support.jobs import Layout

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("MEGATRON_KILLS", "4"))
INTERVAL = 2
SAVING = f"--save-interval {INTERVAL} --keep-last-n-checkpoints 1"


def unfinished(run):
    """The traces of a save under way: a folder half written or half deleted, or one too many."""
    names = {path.name for path in run.checkpoints.glob("*iter_*")}
    return names - {f"iter_{run.tracked():07d}"}


def resumable(run):
    """The iteration to go on from. A whole save counts even before the first tracker is written."""
    whole = (int(path.name.removeprefix("iter_")) for path in run.checkpoints.glob("iter_*"))
    return run.tracked() or max(whole, default=0)


def time_a_save(run, ranks):
    """Measured, so that the kills are spread over the whole of a save on any machine."""
    durations = []
    for _ in range(5):
        ranks.run_until(lambda: not unfinished(run), "a save to end", 0.0002)
        ranks.run_until(lambda: unfinished(run), "a save to begin", 0.0002)
        start = time.monotonic()
        ranks.run_until(lambda: not unfinished(run), "a save to end", 0.0002)
        durations.append(time.monotonic() - start)
    return sorted(durations)[2]


def kill_once(run, flags, layout, rng, save_seconds):
    """Start the job and kill it. Returns whether that was in the middle of a save."""
    saved, taken, left_over = resumable(run), len(run.steps()), unfinished(run)
    with Ranks(run, flags, layout) as ranks:
        moment = rng.choices(["starting", "any", "saving"], [1, 3, 6])[0]
        if moment != "starting":
            steps = taken + rng.randint(1, 3)
            ranks.run_until(lambda: len(run.steps()) >= steps, "a step", 0.002)
        if moment == "saving":
            ranks.run_until(lambda: unfinished(run) - left_over, "a save", 0.0002)
        time.sleep(rng.random() * save_seconds * {"starting": 10, "any": 4, "saving": 1}[moment])
        for rank in rng.sample(range(layout.ranks), layout.ranks):
            ranks.send(signal.SIGKILL, rank)
        assert -signal.SIGKILL in ranks.statuses()

    assert resumable(run) >= saved and "WARNING" not in ranks.output
    if steps := run.steps()[taken:]:
        assert steps[0][0] == saved + 1
        # A save in the background may still be under way when the next one is due.
        assert steps[-1][0] - resumable(run) <= INTERVAL * (2 if "--async-save" in flags else 1)
    return bool(unfinished(run) - left_over)


@pytest.mark.timeout(300 + 20 * KILLS)
@pytest.mark.parametrize("mode", ["", "--async-save"], ids=["blocking", "async"])
@pytest.mark.parametrize("layout", [Layout(), Layout(pipeline=2)], ids=str)
def test_a_run_that_is_killed_again_and_again_ends_as_the_unbroken_one(tmp_path, layout, mode):
    flags, rng = f"{SAVING} {mode}", random.Random(f"{layout} {mode}")
    trial = RunFolder(tmp_path / "trial")
    with Ranks(trial, flags, layout) as ranks:
        save_seconds = time_a_save(trial, ranks)

    run = RunFolder(tmp_path / "killed")
    in_mid_save = sum(kill_once(run, flags, layout, rng, save_seconds) for _ in range(KILLS))

    last = max((iteration for iteration, _ in run.steps()), default=0) + 3
    unbroken = RunFolder(tmp_path / "unbroken")
    for folder in (run, unbroken):
        with Ranks(folder, f"{flags} --exit-interval {last}", layout) as ranks:
            assert not any(ranks.statuses())
    print(f"{in_mid_save} of {KILLS} kills struck in mid-save, in a run of {last} steps")
    assert sorted(set(run.steps())) == unbroken.steps() and len(unbroken.steps()) == last
    assert run.tracked() == last and not unfinished(run)
    assert shards(run) == shards(unbroken) and len(shards(run)) == layout.ranks


def shards(run):
    return [path.read_bytes() for path in sorted(run.checkpoints.rglob("*.safetensors"))]
