"""The one module that decides which device this process computes on, and that names CUDA."""

import os
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@cache
def is_accelerator() -> bool:
    """Whether this process computes on a GPU. `CUDA_VISIBLE_DEVICES=` forces the CPU."""
    return torch.cuda.is_available()


def current() -> torch.device:
    if is_accelerator():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def for_parameters() -> torch.device:
    """Where new parameters go: here, unless the caller is inside `with torch.device(...)`."""
    default = torch.get_default_device()
    return current() if default.type == "cpu" else default


def accelerator_count() -> int:
    return torch.cuda.device_count()


def select(local_rank: int) -> None:
    """Take this rank's GPU. With more ranks than GPUs, ranks share them in turn."""
    if is_accelerator():
        torch.cuda.set_device(local_rank % accelerator_count())


def use_repeatable_kernels() -> None:
    """Call this before the first use of a GPU, when cuBLAS and NCCL read their settings."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def name() -> str:
    return torch.cuda.get_device_name() if is_accelerator() else "CPU"


def generator() -> torch.Generator:
    """The generator that random operations on the current device use by default."""
    if is_accelerator():
        index = torch.cuda.current_device()  # also fills `default_generators`
        return torch.cuda.default_generators[index]
    return torch.default_generator


@contextmanager
def seeded(seed: int, stream: torch.Generator | None = None) -> Iterator[None]:
    """Let a default generator (the device's, if none is given) start from `seed` for a while."""
    stream = generator() if stream is None else stream
    state = stream.get_state()
    stream.manual_seed(seed)
    try:
        yield
    finally:
        stream.set_state(state)


class Moment:
    """The time at which the device reaches this point of the program. Making one never waits."""

    def __init__(self) -> None:
        self._host_time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if is_accelerator() else None
        if self._event is not None:
            self._event.record()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


def peak_memory_bytes() -> int:
    """The most that tensors have held on the GPU, or on CPU this process's peak resident memory."""
    if is_accelerator():
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_figures() -> dict[str, int]:
    """What is known about this rank's memory, in bytes."""
    if not is_accelerator():
        return {"max resident": peak_memory_bytes()}
    return {
        "allocated": torch.cuda.memory_allocated(),
        "max allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.memory_reserved(),
        "max reserved": torch.cuda.max_memory_reserved(),
    }
