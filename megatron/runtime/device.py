"""This process's device, and moving values to and from it. No other module names CUDA.

The host queues kernels far ahead of a GPU, which is what keeps that busy. A plain `.to(device)`,
`torch.tensor(..., device=...)` or `.item()` waits until the queue is empty, which `upload` and
`Readback` do not.
"""

import gc
import os
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_ALIGNMENT = 64
_originals = WeakTensorKeyDictionary()


@cache
def is_accelerator() -> bool:
    """Whether this process computes on a GPU. `CUDA_VISIBLE_DEVICES=` forces the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have neither float64 nor collectives, and training needs both.
    return accelerator is not None and accelerator.type != "mps"


def _module() -> Any:
    """The accelerator's own module, such as `torch.cuda`."""
    return torch.get_device_module(_accelerator_type())


@cache
def _accelerator_type() -> str:
    return getattr(torch.accelerator.current_accelerator(), "type", "cpu")


def current() -> torch.device:
    if is_accelerator():
        return torch.device(_accelerator_type(), torch.accelerator.current_device_index())
    return torch.device("cpu")


def for_parameters() -> torch.device:
    """Where new parameters go: here, unless the caller is inside `with torch.device(...)`."""
    default = torch.get_default_device()
    return current() if default.type == "cpu" else default


def accelerator_count() -> int:
    return torch.accelerator.device_count() if is_accelerator() else 0


def select(local_rank: int) -> None:
    """Take this rank's GPU. With more ranks than GPUs, ranks share them in turn."""
    if is_accelerator():
        torch.accelerator.set_device_index(local_rank % accelerator_count())
        # From this, PyTorch 2.16 takes the device of a group that is made after start-up.
        os.environ["LOCAL_RANK"] = str(local_rank)
        # A product that becomes ready together with a collective would take all of the GPU first.
        os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
        # A forked loader's worker must not collect the rank's garbage: freeing a pinned tensor or
        # an event calls CUDA, which aborts in a child.
        os.register_at_fork(after_in_child=gc.freeze)


def synchronize() -> None:
    """Wait until the device has done all that was queued. A CPU queues nothing."""
    if is_accelerator():
        torch.accelerator.synchronize()


def collective_backend() -> str:
    """The backend of `torch.distributed` that is made for this device: NCCL, or gloo on a CPU."""
    return dist.Backend.default_device_backend_map.get(current().type, "gloo")


def avoid_cudnn_attention() -> None:
    """Keep the attention of users' own modules off cuDNN too. `kernels/attention.py` says why."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def has_flash_attention_for(dtype: torch.dtype, width: int) -> bool:
    """Whether PyTorch's flash kernel can train such heads on this GPU, with dropout and no mask."""
    heads = torch.empty((1, 1, 2, width), dtype=dtype, device=current(), requires_grad=True)
    call = torch.backends.cuda.SDPAParams(heads, heads, heads, None, 0.1, True, True)
    return torch.backends.cuda.can_use_flash_attention(call)


@cache
def nvidia_capability() -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, such as (9, 0). Any other device has (0, 0)."""
    if not is_accelerator() or torch.version.hip:
        return 0, 0
    properties = _module().get_device_properties(current().index)
    return getattr(properties, "major", 0), getattr(properties, "minor", 0)


def has_fp8_products() -> bool:
    """NVIDIA's GPUs have from Ada on. On a CPU, PyTorch imitates them."""
    return not is_accelerator() or nvidia_capability() >= (8, 9)


def has_grouped_product_for(dtype: torch.dtype) -> bool:
    """Whether `torch._grouped_mm` has a kernel here. Its fallback reads the sizes on the host."""
    return dtype == torch.bfloat16 and nvidia_capability()[0] in (9, 10)


def use_repeatable_kernels() -> None:
    """Call this before the first use of a GPU, when cuBLAS and NCCL read their settings."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "Ring")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def name() -> str:
    return _module().get_device_name() if is_accelerator() else "CPU"


def identity() -> str:
    """The same for two ranks only if they share a GPU, whatever numbers they know it by."""
    return str(_module().get_device_properties(current().index).uuid)


def generator() -> torch.Generator:
    """The generator that random operations on the current device use by default."""
    if is_accelerator():
        index = _module().current_device()  # also fills `default_generators`
        return _module().default_generators[index]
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
        self._event = _module().Event(enable_timing=True) if is_accelerator() else None
        if self._event is not None:
            self._event.record()

    def wait(self) -> None:
        """Until the device has got here."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()

    def seconds_since(self, earlier: "Moment") -> float:
        """Waits until the device has got here."""
        if self._event is None or earlier._event is None:
            return self._host_time - earlier._host_time
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1000


def peak_memory_bytes() -> int:
    """The most that tensors have held on the GPU, or on CPU this process's peak resident memory."""
    if is_accelerator():
        return torch.accelerator.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def memory_figures() -> dict[str, int]:
    """What is known about this rank's memory, in bytes."""
    if not is_accelerator():
        return {"max resident": peak_memory_bytes()}
    return {
        "allocated": torch.accelerator.memory_allocated(),
        "max allocated": torch.accelerator.max_memory_allocated(),
        "reserved": torch.accelerator.memory_reserved(),
        "max reserved": torch.accelerator.max_memory_reserved(),
    }


def upload(
    values: Any, where: torch.device | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """A tensor, or numbers, on the device `where`: by default this rank's."""
    where = where or current()
    tensor = (
        values if isinstance(values, Tensor) else torch.tensor(values, dtype=dtype, device="cpu")
    )
    if not tensor.is_cpu or where.type in ("cpu", "meta"):
        return tensor.to(where)
    pinned = tensor.contiguous().pin_memory()
    uploaded = pinned.to(where, non_blocking=True)
    if not (uploaded.is_floating_point() or uploaded.is_inference() or pinned.is_inference()):
        _originals[uploaded] = pinned, pinned._version, uploaded._version
    return uploaded


def on_host(tensor: Tensor) -> Tensor:
    """The values, to be read and not changed. It waits, except for integers that were uploaded.

    Those, and views of them, still have their original, unless PyTorch has counted a change since.
    """
    base = tensor if tensor._base is None else tensor._base
    original, *versions = _originals.get(base, (None,))
    is_intact = original is not None and versions == [original._version, base._version]
    if not is_intact or tensor.dtype != base.dtype:
        return tensor.cpu()
    start = original.storage_offset() + tensor.storage_offset()
    return original.as_strided(tensor.shape, tensor.stride(), start)


class Readback:
    """A copy to the host that has been queued. Any later wait for the device also covers it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.detach().to("cpu", non_blocking=True)
        self._done = Moment()

    def result(self) -> Tensor:
        self._done.wait()
        return self._copy


def host_tensors(kinds: Sequence[tuple[Sequence[int], torch.dtype]]) -> list[Tensor]:
    """A dense tensor of zeros for each shape and dtype, pinned if there is an accelerator.

    PyTorch rounds each pinned allocation up to a power of two, so the tensors share a few blocks,
    each nearly full. Ask for all at once: a lone tensor still can take twice its size.
    """
    lengths = [prod(shape) * dtype.itemsize for shape, dtype in kinds]
    tensors = {}
    for starts, used in _blocks([-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths]):
        block = torch.zeros(used, dtype=torch.uint8, device="cpu", pin_memory=is_accelerator())
        for number, start in starts.items():
            shape, dtype = kinds[number]
            tensors[number] = block[start : start + lengths[number]].view(dtype).view(tuple(shape))
    return [tensors[number] for number in range(len(kinds))]


def _blocks(lengths: Sequence[int]) -> Iterator[tuple[dict[int, int], int]]:
    """For each block, where its tensors start, by their numbers, and how many bytes they fill."""
    waiting = sorted(range(len(lengths)), key=lambda number: -lengths[number])
    while waiting:
        rest = sum(lengths[number] for number in waiting)
        # The largest block that the rest can fill, if that has room for the largest tensor.
        room = max(_power_of_two(rest + 1) // 2, _power_of_two(lengths[waiting[0]]))
        starts, used = {}, 0
        for number in waiting:
            if used + lengths[number] <= room:
                starts[number], used = used, used + lengths[number]
        yield starts, used
        waiting = [number for number in waiting if number not in starts]


def _power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()
