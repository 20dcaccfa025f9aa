"""Runs a function on several real ranks, over gloo on loopback.

Ranks are forked from a server that has imported PyTorch once. So they start in a moment, and yet
each test gets fresh processes, with no globals or groups left over from another.
"""

import multiprocessing
import os
import pickle
import secrets
import socket
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

_PRELOADED = (
    "tests.support.branches",
    "megatron.training",
    "pretrain_gpt",
    "pytest",
    "tests.simulator",
    "tiktoken",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.profiler._cupti_monitor",
)
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([*_PRELOADED, "tests.support.preloaded"])


@dataclass
class Outcome:
    values: list
    """What each rank's function returned."""
    output: str
    """What the ranks printed, rank after rank."""


class RankFailed(Exception):
    """The cause of the exception that a failed rank's is raised again from."""


def free_port():
    """Below the ports that the system hands out, where another test's rank could get it first."""
    while True:
        port = 10_000 + secrets.randbelow(20_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def launch_environment(rank, world_size, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def run_ranks(world_size, function, *args, timeout=120, gpu=None, **keywords):
    """Call a module-level `function` on each rank. The first exception is raised here.

    With `gpu` as "cuda" the ranks see this machine's GPUs, and as "sim" the simulated accelerator.
    """
    port = free_port()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = []
        for rank in range(world_size):
            env = launch_environment(rank, world_size, port) | {"OMP_NUM_THREADS": "1"}
            env |= {} if gpu == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
            call = (folder / str(rank), env, gpu, function, args, keywords)
            processes.append(_CONTEXT.Process(target=_rank_main, args=call))
            processes[-1].start()
        try:
            problem = _wait(processes, timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
        output = "".join(log.read_text() for log in sorted(folder.glob("*.log")))
        print(output)
        if errors := sorted(folder.glob("*.error"), key=lambda path: path.stat().st_mtime_ns):
            error, trace = pickle.loads(errors[0].read_bytes())
            raise error from RankFailed(f"rank {errors[0].stem}:\n{trace}")
        assert problem is None, problem
        values = [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(world_size)]
    return Outcome(values, output)


def _wait(processes, timeout):
    deadline = time.monotonic() + timeout
    running = {process.sentinel: process for process in processes}
    while running:
        ended = wait(list(running), max(0, deadline - time.monotonic()))
        if not ended:
            return f"the ranks did not finish in {timeout} s"
        for sentinel in ended:
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                return f"rank {processes.index(process)} ended with status {process.exitcode}"
    return None


def _rank_main(path, env, gpu, function, args, keywords):
    import torch

    from tests import simulator

    os.environ.update(env)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    with path.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        if gpu == "sim":
            simulator.install()
        value = function(*args, **keywords)
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # rank 0 hosts the store, so it must not leave early
        path.write_bytes(pickle.dumps(value))
    except BaseException as error:
        try:
            report = pickle.dumps((error, traceback.format_exc()))
            pickle.loads(report)
        except Exception:
            report = pickle.dumps((AssertionError(repr(error)), traceback.format_exc()))
        path.with_suffix(".draft").write_bytes(report)
        path.with_suffix(".draft").rename(path.with_suffix(".error"))
        sys.stdout.flush()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)
