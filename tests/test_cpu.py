import os
import platform
import resource
from pathlib import Path

import pytest
import torch

from megatron.runtime import cpu
from tests.mpu.support import connect
from tests.support.ranks import run_ranks


@pytest.mark.parametrize(
    ("ranks", "quota", "own", "parents", "chosen", "threads"),
    [
        (4, None, 32, 32, "", 4),
        (40, None, 32, 32, "", 1),
        (2, 6, 32, 32, "", 3),  # a container's limit
        (2, None, 4, 4, "", 2),  # taskset, around the launcher
        (2, None, 4, 32, "", 4),  # srun, around each task
        (4, None, 32, 32, "9", 9),
    ],
)
def test_ranks_share_the_cores(ranks, quota, own, parents, chosen, threads, monkeypatch):
    def affinity(pid):
        return set(range(parents if pid else own))

    settings = [9]
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.setattr(cpu, "capabilities", lambda: {"num_physical_cores": 16})
    monkeypatch.setattr(cpu, "core_quota", lambda: quota)
    monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
    monkeypatch.setattr(torch, "set_num_threads", settings.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: settings[-1])
    assert cpu.share_cores(ranks) == threads


@pytest.mark.parametrize(
    ("ranks", "parents", "expected"),
    [
        (2, 8, [{0, 4, 1, 5}, {2, 6, 3, 7}]),
        (3, 8, [{0, 4}, {1, 5}, {2, 6}]),
        (9, 8, []),
        (2, 16, []),
    ],
)
def test_ranks_get_whole_cores_of_their_own(ranks, parents, expected, monkeypatch):
    def affinity(pid):
        return set(range(parents if pid else 8))

    pinned = []
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(cpu, "_threads", lambda: [7])
    monkeypatch.setattr(cpu, "_place_of", lambda processor: (processor % 4, processor))
    monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, own: pinned.append(set(own)), False)
    for rank in range(ranks):
        cpu.pin_to_own_cores(rank, ranks)
    assert pinned == expected


def test_a_16_bit_type_is_native_only_with_its_instructions(monkeypatch):
    monkeypatch.setattr(cpu, "capabilities", lambda: {"avx512_bf16": True, "avx512_fp16": False})
    is_native = cpu.is_native.__wrapped__
    assert is_native(torch.float32) and not is_native(torch.float16)
    assert is_native(torch.bfloat16) == torch.backends.mkldnn.is_available()


def page_faults_of_each_allocation():
    assert cpu.keep_freed_pages()
    faults = []
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        bytearray(2**26)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return faults


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_freed_pages_are_used_again():
    (faults,) = run_ranks(1, page_faults_of_each_allocation).values
    assert faults[-1] <= faults[0] / 10


def policies_by_thread():
    connect()
    tasks = Path("/proc/self/task").iterdir()
    return {((t / "comm").read_text().strip(), os.sched_getscheduler(int(t.name))) for t in tasks}


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux has this policy")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="an older gloo may not name its threads")
def test_only_gloos_socket_threads_give_up_preempting():
    for threads in run_ranks(2, policies_by_thread).values:
        assert {name for name, policy in threads if policy == os.SCHED_BATCH} == {"gloo_tcp_loop"}
