"""Device tensors, each with a twin on the CPU that shares its memory, and pinned host memory."""

import weakref
from dataclasses import dataclass

import torch

NAME = "sim"
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset
_empty = torch.empty


@dataclass
class Usage:
    now: int = 0
    peak: int = 0

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)


device_bytes, pinned_bytes = Usage(), Usage()


def on_device(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def _pointing_at(host):
    return torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )


class _Block:
    """Keeps the memory of a device storage alive, and in the count, while that storage lives."""

    def __init__(self, host):
        self.host, self.size = host, host.nbytes()
        device_bytes.add(self.size)

    def __del__(self):
        device_bytes.add(-self.size)


def as_device_tensor(host):
    """A device tensor that takes over the memory of `host`."""
    storage = _pointing_at(host.untyped_storage())
    storage.block = _Block(host.untyped_storage())
    return look_like(torch._C._acc.create_empty_tensor((0,), host.dtype), host, storage)


def look_like(tensor, host, storage):
    # The CPU's kernel only changes a tensor's metadata, whatever its device.
    _set_storage.redispatch(
        CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )
    return tensor


def host_twin(tensor):
    """The same memory as a CPU tensor. Using it neither waits nor counts as a wait."""
    storage, twin = tensor.untyped_storage().block.host, _empty(0, dtype=tensor.dtype, device="cpu")
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError("an illegal memory access: this tensor's storage has been freed")
    return twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def move_storage(storage, host):
    """Point a device storage, and so all its views, at other memory."""
    # PyTorch swaps pointers only between storages of one size, or with an empty one.
    for memory in (torch.UntypedStorage(0, device="cpu"), host):
        storage._swap_data_ptr_(_pointing_at(memory))
    storage.block = _Block(host)


def resize_storage(storage, size):
    """As FSDP frees a parameter's memory and takes it again."""
    old, new = storage.block.host, garbage(_empty(size, dtype=torch.uint8, device="cpu"))
    kept = min(size, old.nbytes())
    new[:kept] = _empty(0, dtype=torch.uint8, device="cpu").set_(old)[:kept]
    move_storage(storage, new.untyped_storage())
    return storage


def garbage(host):
    """Fill with what no test takes for a result, as a GPU's fresh or unfinished memory may be."""
    if host.is_floating_point() or host.is_complex():
        return host.fill_(torch.nan)
    return host.fill_(True if host.dtype == torch.bool else torch.iinfo(host.dtype).max)


def bits(host):
    """A copy that compares equal only if nothing has changed, NaNs included."""
    return host.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def pin(host):
    """Mark fresh host memory as pinned. CUDA's host allocator rounds up to a power of two."""
    storage = host.untyped_storage()
    storage.is_page_locked, size = True, 1 << max(storage.nbytes() - 1, 0).bit_length()
    pinned_bytes.add(size)
    weakref.finalize(storage, pinned_bytes.add, -size).atexit = False
    return host


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_page_locked")
