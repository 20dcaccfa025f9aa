"""Restarts and signals under `torchrun`, as the launch scripts start it."""

import signal

import pytest

from tests.faults.support import RunFolder, errors, script
from tests.support.jobs import Layout

pytestmark = pytest.mark.slow

KILLED_ONCE = """
import os, signal, time
import pretrain_gpt as job
from megatron import get_args

rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]

def forward_step(data_iterator, model):
    if (rank, attempt) == ("1", "0") and get_args().consumed_train_samples == 4 * 5:
        os.kill(os.getpid(), signal.SIGKILL)
    return job.forward_step(data_iterator, model)

# Rank 1 gets to the store while that holds nothing but the first attempt's addresses.
if attempt == "1":
    open(f"started {rank}", "w").close()
    while rank == "0" and not os.path.exists("started 1"):
        time.sleep(0.1)
    time.sleep(2 if rank == "0" else 0)
job.pretrain(job.train_valid_test_datasets_provider, job.model_provider, forward_step)
"""


def test_a_killed_rank_costs_only_the_steps_since_the_last_save(tmp_path):
    run, job = RunFolder(tmp_path), tmp_path / "killed_once.py"
    job.write_text(KILLED_ONCE)
    flags = "--save-interval 3 --exit-interval 8"
    with script("pretrain_one_node.sh", run, flags, TRAINING_SCRIPT=job, MAX_RESTARTS=1) as node:
        assert node.status() == 0
    assert [iteration for iteration, _ in run.steps()] == [1, 2, 3, 4, 5, 4, 5, 6, 7, 8]
    [error] = errors(node.output)
    assert "rank 0 waited in vain for rank 1" in error
    run.assert_as_if_unbroken(Layout(data=2))


def test_each_signal_to_the_launcher_makes_all_ranks_save_and_the_next_start_goes_on(tmp_path):
    run = RunFolder(tmp_path)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        with script("pretrain_one_node.sh", run, "--save-interval 10000", NPROC_PER_NODE=2) as node:
            node.run_until(lambda: len(run.steps()) > run.tracked(), "a step")
            node.process.send_signal(number)
            node.status()  # torchrun's own, which is 1 after any signal
        assert run.tracked() == len(run.steps()) and not errors(node.output)
        assert node.output.count(f"{number.name}: stopping after this step.\n") == 1
        assert f"exiting program on a signal at iteration {run.tracked()}" in node.output
    run.assert_as_if_unbroken(Layout(data=2))
