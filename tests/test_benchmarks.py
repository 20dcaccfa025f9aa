"""What keeps the benchmark fair. Nothing here measures a speed."""

import io
import json
import os
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import DeviceType

from benchmarks import matmul_rate, time_by_operation, workload
from megatron import cpu, device


@pytest.fixture
def threads(monkeypatch):
    """The counts that get set, in a container that may use 2 of its host's 16 cores."""
    counts = [16]
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(device, "is_accelerator", lambda: False)
    monkeypatch.setattr(cpu, "capabilities", lambda: {"num_physical_cores": 16})
    monkeypatch.setattr(cpu, "_quota", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    return counts


def test_every_contender_gets_the_threads_that_we_take(threads, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["peer", json.dumps(asdict(workload.MODELS["small"]))])
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    monkeypatch.setattr(os, "_exit", lambda _: None)
    seen = []
    workload.serve(lambda _: seen.append(threads[-1]))
    assert seen == [2]


def test_so_does_the_ceiling(threads, monkeypatch):
    monkeypatch.setattr(cpu, "keep_freed_pages", lambda: True)
    monkeypatch.setattr(matmul_rate, "_SHAPES", ())
    matmul_rate.best_flops("fp32")
    assert threads[-1] == 2


def test_a_profile_counts_a_gpus_kernel_once():
    events = [
        SimpleNamespace(key=key, device_type=kind, self_device_time_total=5.0)
        for key, kind in [("aten::mm", DeviceType.CPU), ("gemm", DeviceType.CUDA)]
    ]
    assert time_by_operation.own_times(events, on_gpu=True) == {"aten::mm": 5.0}
