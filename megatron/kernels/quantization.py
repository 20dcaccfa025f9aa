"""Rounding to int8 and back, so that a model computes in float with what int8 could hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_LEVELS = 127  # on each side of zero


@dataclass(frozen=True)
class Int8:
    """Symmetric rounding with a scale for each row: a token of the input, a feature of the weight.

    A scale never spans tokens, so it does not matter how those are grouped or shared out.
    """

    stack: Callable[[Tensor], Tensor] = lambda tensor: tensor[None]
    """Stacks a tensor with those of the ranks that hold the other parts of the same rows."""

    def scales(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Of both operands, each with a last axis of 1, in one collective."""
        own = [t.detach().abs().amax(-1).flatten() for t in (x, weight)]
        largest = self.stack(torch.cat(own)).amax(0)
        scales = largest.to(torch.promote_types(largest.dtype, torch.float32)) / _LEVELS
        scales = scales.clamp(min=torch.finfo(scales.dtype).tiny)  # a row may be all zeros
        return scales[: len(own[0])].view(*x.shape[:-1], 1), scales[len(own[0]) :, None]

    def operands(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Both rounded, with a straight-through gradient."""
        x_scales, weight_scales = self.scales(x, weight)
        return straight_through(x, x_scales), straight_through(weight, weight_scales)


def rounded(values: Tensor, scales: Tensor | None) -> Tensor:
    """The nearest multiples of the scales. None leaves the values as they are."""
    if scales is None:
        return values
    return (values / scales).round_().mul_(scales).to(values.dtype)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, scales: Tensor) -> Tensor:
        return rounded(values, scales)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def straight_through(values: Tensor, scales: Tensor) -> Tensor:
    """`rounded`, with the gradient of the identity. No value is clipped, so none is left out."""
    return _StraightThrough.apply(values, scales)
