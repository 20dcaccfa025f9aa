"""Layer normalization and L2 norms, without the rounding errors of PyTorch's CPU kernels."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize the last axes of `x`, which may be wider than `weight`. The result has its type."""
    dtype = _working_type(x, weight)
    output = F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps)
    return output.to(weight.dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As `layer_norm`, with no mean taken off and no bias."""
    dtype = _working_type(x, weight)
    return F.rms_norm(x.to(dtype), weight.shape, weight.to(dtype), eps).to(weight.dtype)


def _working_type(x: Tensor, weight: Tensor) -> torch.dtype:
    # On CPU the 16-bit layer norm also sums the parameters' gradients in 16 bits: over 4,096 rows,
    # the bias's comes out a quarter off.
    return torch.promote_types(x.dtype, torch.float32 if x.is_cpu else weight.dtype)


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each tensor's sum of squares, in float64. There must be at least one."""
    if not tensors[0].is_cpu:
        norms = [torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors]
        return torch.stack(norms).double().square()
    # One fp32 sum over a large matrix loses its small terms (0.3% at 40 million), so go by rows.
    rows = (torch.linalg.vector_norm(tensor.float(), dim=-1) for tensor in tensors)
    return torch.stack([row_norms.double().square().sum() for row_norms in rows])
