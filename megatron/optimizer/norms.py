"""Sums over the whole logical model, with each element counted once however it is spread."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device, kernels, mpu
from megatron.placement import Placement

Placed = Iterable[tuple[Placement, Tensor]]


def global_norm(tensors: Placed, across_replicas: bool = True) -> float:
    """The L2 norm. It is not finite on any rank if some rank's tensors are not, copies included.

    Without `across_replicas`, only the ranks of this replica take part.
    """
    views, counted = _views(tensors, across_replicas)
    squares = kernels.squared_norms(views) if views else torch.zeros(0)
    # A copy is multiplied by zero rather than left out, because 0 * inf is NaN.
    return _sum_over_ranks(squares * squares.new_tensor(counted), across_replicas) ** 0.5


def count_zeros(tensors: Placed) -> int:
    views, counted = _views(tensors, across_replicas=False)
    counts = [v.numel() - v.count_nonzero() for v, own in zip(views, counted, strict=True) if own]
    terms = torch.stack(counts) if counts else torch.zeros(0)
    return round(_sum_over_ranks(terms, across_replicas=False))


def _views(tensors: Placed, across_replicas: bool) -> tuple[list[Tensor], list[bool]]:
    """This rank's boxes, and whether it is the rank that counts each."""
    replica_counts = not across_replicas or mpu.get_data_parallel_rank() == 0
    views, counted = [], []
    for placement, tensor in tensors:
        for _, view in placement.views(tensor.detach()):
            views.append(view)
            counted.append(replica_counts and not placement.is_copy)
    return views, counted


def _sum_over_ranks(terms: Tensor, across_replicas: bool) -> float:
    total = terms.double().sum().to(device.current())
    if dist.is_initialized():
        dist.all_reduce(total, group=None if across_replicas else mpu.get_model_parallel_group())
    return total.item()
