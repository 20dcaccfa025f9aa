"""How ranks meet, what that costs in a large job, and how NCCL's failures reach our messages."""

import os
import queue
import re
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from megatron import get_args, mpu
from megatron.errors import UsageError
from megatron.runtime import faults, rendezvous
from megatron.runtime.launch import Launch, current_launch
from tests import simulator
from tests.faults.support import Ranks, RunFolder, errors
from tests.support.jobs import Layout, initialize
from tests.support.ranks import run_ranks

MINUTE = timedelta(minutes=1)
NCCL = "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:93, "
VERSION = " (run with NCCL_DEBUG=INFO for details), NCCL version 2.27.5\n"


@pytest.fixture
def root():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)


def test_a_rank_that_comes_first_does_not_take_an_earlier_attempt_for_this_one(root):
    tokens = []
    for earlier in ("ended:", "broken off"):
        root.set("megatron/attempt", earlier)
        root.set(faults.NCCL_ALARM, "rank")
        with ThreadPoolExecutor() as pool:
            second = pool.submit(rendezvous._join, root.clone(), Launch(1, 2), MINUTE, "::1")
            time.sleep(0.1)
            first, absent = rendezvous._gather(root, Launch(0, 2), MINUTE)
        assert not absent and not first.check(["used"]) and not root.check([faults.NCCL_ALARM])
        first.set("used", earlier)
        tokens.append(second.result()[0].get("used").decode())
    assert tokens == ["ended:", "broken off"]


@pytest.mark.slow
def test_the_first_rank_of_8192_names_the_absent_with_a_handful_of_requests(root, monkeypatch):
    present = " ".join(str(rank) for rank in range(1, 8192) if rank not in (17, 8191))
    attempt = Mock(wraps=dist.PrefixStore("attempt", root))
    attempt.set("here", f"{present} ")
    monkeypatch.setattr(dist, "PrefixStore", lambda *_: attempt)
    _, absent = rendezvous._gather(root, Launch(0, 8192), timedelta(seconds=1))
    assert absent == "ranks 17, 8191" and len(attempt.method_calls) < 5


def test_a_roll_call_of_8192_takes_a_handful_of_requests(root):
    root.set("megatron/whereabouts", "".join(f"{rank} waiting\n" for rank in range(8191)))
    faults.answer(root, 5, "is in read() at job.py:3")
    store = Mock(wraps=root)
    assert faults.whom_they_wait_for(store, 0, 8192, seconds=0.1) == (
        f"rank 8191, which {faults.SILENT}; and for rank 5, which is in read() at job.py:3"
    )
    assert len(store.method_calls) < 40


def connect_under(soft, hard, launch=None, **variables):
    os.environ.update(variables)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    rendezvous.connect(launch or current_launch(), "gloo", MINUTE)
    return resource.getrlimit(resource.RLIMIT_NOFILE)


@pytest.mark.slow
def test_the_limit_on_open_files_is_raised_or_the_job_is_refused_at_once():
    assert run_ranks(1, connect_under, 100, 1000).values == [(1000, 1000)]
    with pytest.raises(UsageError, match=r"8192 ranks, rank 0 needs \d+ open .* is 1000"):
        run_ranks(1, connect_under, 100, 1000, Launch(0, 8192))
    with pytest.raises(UsageError, match=r"torchrun needs .*\nRun `ulimit -n 1000`"):
        run_ranks(1, connect_under, 100, 1000, Launch(0, 64), TORCHELASTIC_USE_AGENT_STORE="True")


def connect_as_a_script():
    del os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group("gloo")
    rendezvous.adopt_connection()
    return os.environ["GLOO_SOCKET_IFNAME"]


@pytest.mark.slow
def test_the_interface_is_chosen_also_where_a_script_has_connected_the_ranks():
    assert set(run_ranks(2, connect_as_a_script).values) < {"lo", "lo0"}


@pytest.mark.parametrize(
    ("error", "cause", "remedy"),
    [
        (
            f"{NCCL}unhandled cuda error{VERSION}ncclUnhandledCudaError: Call to CUDA function "
            "failed.\nLast error:\nCuda failure 2 'out of memory'",
            "Cuda failure 2 'out of memory'",
            "--micro-batch-size",
        ),
        (
            f"{NCCL}invalid usage{VERSION}ncclInvalidUsage: This usually reflects invalid usage of "
            "NCCL library.\nLast error:\nDuplicate GPU detected : rank 1 and rank 0 both on CUDA "
            "device a000",
            "Duplicate GPU detected",
            "a GPU of its own",
        ),
        (f"{NCCL}internal error{VERSION}Last error:\n\n", "internal error", "NCCL_DEBUG=WARN"),
    ],
    ids=["memory", "shared", "other"],
)
def test_a_failure_of_nccl_on_this_rank_is_not_blamed_on_another(error, cause, remedy):
    error = dist.DistBackendError(error)
    assert not faults.is_communication_error(error)
    first, _, last = faults._describe(error).splitlines()
    assert re.match(rf"error: NCCL failed on rank 0 on \S+: {cause}", first) and remedy in last


@pytest.mark.parametrize(
    "error",
    [
        dist.DistBackendError(f"{NCCL}remote process exited or there was a network error{VERSION}"),
        dist.DistBackendError("[3] is setting up NCCL communicator and retrieving ncclUniqueId"),
        dist.DistBackendError("[Rank 1] Watchdog caught collective operation timeout: WorkNCCL"),
        RuntimeError("NCCL Error 6: remote process exited or there was a network error"),
        RuntimeError("NCCL AllReduce failed: remote process exited or there was a network error"),
    ],
    ids=["remote", "start", "timeout", "send", "2.16"],
)
def test_a_failed_wait_of_nccls_leads_to_a_roll_call(error):
    assert faults.is_communication_error(error)


def hang_as_under_nccl(data_iterator, model):
    """Rank 1 never joins a collective. The others wait for their devices, and not in PyTorch."""
    rank, store = get_args().rank, faults._store
    torch.accelerator.current_stream = lambda device: Mock(query=lambda: rank == 1)
    faults.whereabouts = lambda failed, _, real=faults.whereabouts: real(failed, "gpu")
    faults.watch_other_ranks(store, torch.device("meta"))
    dist.barrier()
    if rank == 2:
        store.underlying_store.set(faults.NCCL_ALARM, rank.to_bytes(4, sys.byteorder))
    time.sleep(1000)


def test_pytorch_216s_plain_errors_are_nccls():
    cause = "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 7000"
    start = "Failed to initialize NCCL communicator: invalid usage"
    error = RuntimeError(f"{start} \nNCCL Last Error: {cause}")
    assert faults.is_nccl_error(error) and faults.gist(error) == cause
    assert not faults.is_nccl_error(RuntimeError("Failed to open the script's notes"))


def abort_as_pytorch_216_does():
    initialize("--tensor-model-parallel-size 2")
    assert all(each.abort_hooks for each in simulator.nccl.communicators)
    faults.fail = (errors := queue.Queue()).put
    [hook] = mpu.get_tensor_model_parallel_group().abort_hooks.values()
    (watchdog := threading.Thread(target=hook, daemon=True)).start()
    return str(errors.get(timeout=10)), watchdog.is_alive()


@pytest.mark.slow
def test_an_abort_hook_starts_the_roll_call_and_holds_the_watchdog_back():
    for error, is_held in run_ranks(2, abort_as_pytorch_216_does, gpu="sim").values:
        assert "NCCL's watchdog" in error and is_held


@pytest.mark.slow
def test_when_nccls_watchdog_fires_the_rank_with_an_idle_device_is_named(tmp_path):
    flags = "--save-interval 10000 --global-batch-size 6"
    with Ranks(RunFolder(tmp_path), flags, Layout(data=3), hang_as_under_nccl) as ranks:
        assert ranks.statuses() == [1, 1, 1]
    [error] = errors(ranks.output)
    assert error.startswith("error: rank 2 waited in vain for rank 1, which is in hang_as_under")
    assert "; and for" not in error and "NCCL's watchdog" in error
