"""A script's own groups and a rank's forked workers, beside NCCL and a GPU."""

import gc
import multiprocessing
import os
import warnings

import pytest
import torch
import torch.distributed as dist

import pretrain_gpt
from megatron.runtime import device
from megatron.training import build_train_valid_test_data_iterators
from tests.support import jobs

pytestmark = pytest.mark.slow


def make_groups_of_some_ranks():
    jobs.initialize("--global-batch-size 6")
    for backend, where in (("gloo", "cpu"), (None, device.current())):
        pair, total = dist.new_group([0, 1], backend=backend), torch.ones(1, device=where)
        if dist.get_rank() < 2:
            dist.all_reduce(total, group=pair)
            assert total.item() == 2
        with warnings.catch_warnings(record=True) as caught:
            dist.barrier()
        assert not caught


def test_a_script_makes_groups_of_some_ranks():
    jobs.run_ranks(3, make_groups_of_some_ranks, gpu="sim")


def local_rank_under_srun():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]
    os.environ.update(SLURM_STEP_NUM_TASKS="1", SLURM_STEP_TASKS_PER_NODE="1", SLURM_LOCALID="3")
    jobs.initialize()
    return os.environ["LOCAL_RANK"]


def test_pytorch_is_told_the_device_for_later_groups():
    assert jobs.run_ranks(1, local_rank_under_srun, gpu="sim").values == ["3"]


class FreedByCuda:
    def __init__(self):
        self.cycle, self.owner = self, os.getpid()

    def __del__(self):
        if os.getpid() != self.owner:
            os._exit(1)


def status_of_a_worker_that_collects():
    device.select(0)
    gc.disable()
    FreedByCuda()
    if not (worker := os.fork()):
        gc.collect()
        os._exit(0)
    return os.waitpid(worker, 0)[1]


def test_a_forked_worker_leaves_the_ranks_garbage_alone():
    assert jobs.run_ranks(1, status_of_a_worker_that_collects, gpu="sim").values == [0]


def count_workers(flags):
    jobs.initialize(f"--num-workers 1 {flags}")
    provider = pretrain_gpt.train_valid_test_datasets_provider
    next(train := build_train_valid_test_data_iterators(provider)[0])
    workers = len(multiprocessing.active_children())
    train.close()
    return workers


@pytest.mark.parametrize(("flags", "workers"), [("", 1), ("--optimizer-cpu-offload", 0)])
def test_no_worker_keeps_an_old_copy_of_offloaded_state(flags, workers):
    assert jobs.run_ranks(1, count_workers, flags, gpu="sim").values == [workers]
