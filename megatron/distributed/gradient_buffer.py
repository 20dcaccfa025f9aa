"""One contiguous fp32 buffer for the gradients of many parameters."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device, mpu

# Each gradient starts on a 256-byte boundary, as a tensor of its own would.
_ALIGNMENT = 64
# gloo stages what it reduces, so reducing in pieces bounds the extra memory.
_BUCKET_ELEMENTS = 2**25


class GradientBuffer:
    """Gives each trainable parameter a `main_grad`, a view of `data`, where its gradient adds up.

    For an fp32 parameter `.grad` is that same view. A 16-bit one has no `.grad` after a backward
    pass: what autograd computes is moved into the buffer at once.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters: list[Any] = [p for p in parameters if p.requires_grad]
        sizes = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in self.parameters]
        where = self.parameters[0].device if self.parameters else device.current()
        self.data = torch.zeros(sum(sizes), dtype=torch.float32, device=where)
        for parameter, start in zip(self.parameters, accumulate(sizes, initial=0), strict=False):
            if not hasattr(parameter, "main_grad"):
                parameter.register_post_accumulate_grad_hook(_absorb)
            parameter.main_grad = self.data[start : start + parameter.numel()].view(parameter.shape)
        self.zero()

    def zero(self) -> None:
        self.data.zero_()
        for parameter in self.parameters:
            parameter.grad = parameter.main_grad if parameter.dtype == torch.float32 else None

    def average_over_replicas(self) -> None:
        """A parameter that got no gradient on this rank contributes zeros."""
        replicas = mpu.get_data_parallel_world_size()
        if replicas > 1 and self.parameters:
            for parameter in self.parameters:
                _absorb(parameter)
            for bucket in self.data.split(_BUCKET_ELEMENTS):
                dist.all_reduce(bucket, group=mpu.get_data_parallel_group())
            self.data.div_(replicas)


def main_gradient(parameter: Any) -> Tensor:
    """The parameter's gradient in its buffer, brought up to date if a user has replaced `.grad`."""
    _absorb(parameter)
    return parameter.main_grad


def _absorb(parameter: Any) -> None:
    grad, main = parameter.grad, parameter.main_grad
    if grad is main:
        return
    if parameter.dtype == main.dtype:  # `.grad` was reset, so the buffer's content is void
        parameter.grad = main.zero_() if grad is None else main.copy_(grad)
    elif grad is not None:
        main.add_(grad)
        parameter.grad = None
