"""Dropout whose mask is a function of a seed."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import device

_LEVELS = 2**16


def _dropped_levels(rate: float) -> int:
    return min(round(rate * _LEVELS), _LEVELS - 1)


def keep_mask(shape: Sequence[int], rate: float, seed: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Ones and zeros on the CPU, from 16 raw bits an element, so `rate` is met to within 2⁻¹⁷.

    PyTorch's CPU generator takes many times longer to make a mask.
    """
    count = prod(shape)
    bits = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
    keep = (bits >= _dropped_levels(rate)).view(np.uint8)
    return torch.from_numpy(keep).view(*shape).to(dtype)


def keep_scale(rate: float) -> float:
    """The factor that gives `keep_mask` a mean of one."""
    return _LEVELS / (_LEVELS - _dropped_levels(rate))


def dropout_add(x: Tensor, residual: Tensor | None, rate: float, seed: int) -> Tensor:
    """`residual + dropout(x)`."""
    if rate > 0 and x.is_cpu:
        # Not as the `alpha` of the sum, which would be rounded to bf16 and bias every element.
        x = (x * keep_mask(x.shape, rate, [seed], x.dtype)).mul_(keep_scale(rate))
    elif rate > 0:
        with device.seeded(seed):
            x = F.dropout(x, rate)
    return x if residual is None else residual + x
