"""Small agreements between all the ranks of a job."""

from typing import TypeVar

import torch
import torch.distributed as dist

from megatron import device

T = TypeVar("T")


def max_over_ranks(*values: float) -> list[float]:
    largest = torch.tensor(values, dtype=torch.float64, device=device.current())
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return largest.tolist()


def from_all_ranks(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Every rank's `value`, in the order of their ranks in the group."""
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values
