"""Sharing a batch, which only tensor rank 0 reads, with the other tensor ranks."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device
from megatron.mpu import groups

_MAX_AXES = 4


def broadcast_data(
    keys: Sequence[str], data: Mapping[str, Tensor] | None, datatype: torch.dtype
) -> dict[str, Tensor]:
    """Give every tensor rank the listed entries of tensor rank 0's `data`, on the device."""
    tensors = None
    if groups.get_tensor_model_parallel_rank() == 0:
        assert data is not None, "broadcast_data got no data on tensor rank 0"
        tensors = [_checked(key, data[key], datatype) for key in keys]
        tensors = [tensor.to(device.current(), non_blocking=True) for tensor in tensors]
    if tensors is None or groups.get_tensor_model_parallel_world_size() > 1:
        tensors = _broadcast_tensors(tensors, len(keys), datatype)
    return dict(zip(keys, tensors, strict=True))


def _checked(key: str, tensor: Tensor, datatype: torch.dtype) -> Tensor:
    assert tensor.dtype == datatype, f"{key!r} has type {tensor.dtype}, not {datatype}"
    assert tensor.dim() <= _MAX_AXES, f"{key!r} has {tensor.dim()} axes; the most is {_MAX_AXES}"
    return tensor


def _broadcast_tensors(
    tensors: list[Tensor] | None, count: int, dtype: torch.dtype
) -> list[Tensor]:
    """One broadcast for the shapes, filled up with -1, and one for all the values."""
    table = torch.full((count, _MAX_AXES), -1, device="cpu")
    for row, tensor in zip(table, tensors or (), strict=False):
        row[: tensor.dim()] = torch.tensor(tensor.shape)
    dist.broadcast(table, group=groups.get_tensor_control_group(), group_src=0)
    shapes = [[n for n in row if n >= 0] for row in table.tolist()]
    sizes = [prod(shape) for shape in shapes]
    if tensors is None:
        flat = torch.empty(sum(sizes), dtype=dtype, device=device.current())
    else:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    dist.broadcast(flat, group=groups.get_tensor_model_parallel_group(), group_src=0)
    parts = flat.split(sizes)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
