"""The tanh form of GELU, which PyTorch's CPU kernels compute slowly, and twice."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

# GELU(x) = x · sigmoid(x · (_LINEAR + _CUBIC · x²))
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
# Four fp32 blocks of this many elements stay in a core's cache.
_BLOCK_PER_THREAD = 2**16


class _Gelu(torch.autograd.Function):
    """Keeps the slope instead of the input, so the backward pass is one product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        output, slopes = x.new_empty(x.shape), x.new_empty(x.shape)
        size = _BLOCK_PER_THREAD * torch.get_num_threads()
        linear = torch.tensor(_LINEAR, dtype=torch.float32, device=x.device)
        blocks = (tensor.reshape(-1).split(size) for tensor in (x, output, slopes))
        for block, output_block, slope_block in zip(*blocks, strict=True):
            wide = block.float()
            factor = torch.addcmul(linear, wide, wide, value=_CUBIC)
            gate = torch.mul(factor, wide).sigmoid_()
            value = wide * gate
            output_block.copy_(value)
            if ctx.needs_input_grad[0]:
                # gate + value · (1 - gate) · (_LINEAR + 3 · _CUBIC · x²)
                value.addcmul_(value, gate, value=-1)
                slope_block.copy_(gate.addcmul_(value, factor.sub_(2 / 3 * _LINEAR), value=3))
        ctx.save_for_backward(slopes)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


def gelu_tanh(x: Tensor) -> Tensor:
    is_small = x.numel() < _BLOCK_PER_THREAD
    if is_small or not x.is_cpu or x.dtype == torch.float64 or torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    return _Gelu.apply(x)
