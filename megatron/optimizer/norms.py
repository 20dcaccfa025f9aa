"""Sums over the whole logical model, with each element counted once however it is spread."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device, kernels, mpu
from megatron.placement import Placement

Placed = Iterable[tuple[Placement, Tensor]]


def global_norm(tensors: Placed) -> float:
    """The L2 norm. It is not finite on any rank if some rank's tensors are not, copies included."""
    views, counted = _views(tensors)
    if not views:
        return _sum_over_ranks(torch.zeros(1)) ** 0.5
    squares = kernels.squared_norms(views)
    # A copy is multiplied by zero rather than left out, because 0 × inf is NaN.
    return _sum_over_ranks(squares * squares.new_tensor(counted)) ** 0.5


def count_zeros(tensors: Placed) -> int:
    views, counted = _views(tensors)
    counts = [v.numel() - v.count_nonzero() for v, own in zip(views, counted, strict=True) if own]
    return round(_sum_over_ranks(torch.stack(counts) if counts else torch.zeros(1)))


def _views(tensors: Placed) -> tuple[list[Tensor], list[bool]]:
    """This rank's boxes, and whether it is the rank that counts each."""
    first_replica = mpu.get_data_parallel_rank() == 0
    views, counted = [], []
    for placement, tensor in tensors:
        for _, view in placement.views(tensor.detach()):
            views.append(view)
            counted.append(first_replica and not placement.is_copy)
    return views, counted


def _sum_over_ranks(terms: Tensor) -> float:
    total = terms.double().sum().to(device.current())
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()
