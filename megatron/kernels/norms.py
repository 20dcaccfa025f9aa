"""Layer normalization and L2 norms, without the rounding errors of PyTorch's CPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Normalize the last axes of `x`, which may be wider than `weight`. The result has its type."""
    dtype = _working_type(x, weight)
    output = F.layer_norm(x.to(dtype), weight.shape, weight.to(dtype), bias.to(dtype), eps)
    return output.to(weight.dtype)


class _RMSNorm(torch.autograd.Function):
    """On CPU, PyTorch's is a chain of operations, each of which keeps a tensor of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.to(_working_type(x, weight), copy=True)
        norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        scale = norm.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return wide.mul_(scale).mul_(weight.to(wide.dtype)).to(weight.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        unit, grad = x.to(scale.dtype, copy=True).mul_(scale), grad.to(scale.dtype, copy=True)
        products, wide_weight = (grad * unit).reshape(-1, len(weight)), weight.to(scale.dtype)
        along = torch.mv(products, wide_weight).view(scale.shape)
        grad.mul_(wide_weight).addcmul_(unit, along, value=-1 / len(weight)).mul_(scale)
        return grad.to(x.dtype), products.sum(0).to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """As `layer_norm`, with no mean taken off and no bias."""
    if x.is_cpu and weight.dim() == 1 and not torch.compiler.is_compiling():
        return _RMSNorm.apply(x, weight, eps)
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
