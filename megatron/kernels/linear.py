"""Linear and embedding layers that add weight gradients straight into the gradient buffer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.matmul import add_matmul_, inference_linear, matmul


def buffered_gradient(weight: Tensor) -> Tensor | None:
    """The fp32 gradient that a kernel may add to, or None if autograd has to get an ordinary one.

    It has to when the weight has no buffer, when the user has put a hook on it, and when the user
    has reset `.grad`, which leaves the buffer's content out of date. So it has in a pass for chosen
    tensors only, such as `torch.autograd.grad`, which must leave all other gradients alone.
    """
    buffer = getattr(weight, "main_grad", None)
    is_whole_pass = torch.autograd._is_checkpoint_valid()  # despite its name, it tells just that
    if buffer is None or weight._backward_hooks or not is_whole_pass:
        return None
    return buffer if weight.dtype != buffer.dtype or weight.grad is buffer else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.parameter = weight  # a saved tensor may come back without its attributes
        return matmul(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs, weight_needs, bias_needs = ctx.needs_input_grad
        if torch.is_grad_enabled():  # `create_graph=True`: the gradient must be differentiable
            return grad @ weight, grad.t() @ x, grad.sum(0) if bias_needs else None
        grad_x = matmul(grad, weight) if x_needs else None
        grad_weight = None
        if weight_needs:
            if (buffer := buffered_gradient(ctx.parameter)) is not None:
                add_matmul_(buffer, grad.t(), x)
            else:
                grad_weight = matmul(grad.t(), x)
        return grad_x, grad_weight, grad.sum(0) if bias_needs else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, over the last axis of `x`."""
    # Not under a mere `no_grad`: a pass that is recomputed later must round in the same way.
    product = inference_linear if torch.is_inference_mode_enabled() else _Linear.apply
    output = product(x.reshape(-1, x.shape[-1]), weight, bias)
    return output.view(*x.shape[:-1], weight.shape[0])


class _Embedding(torch.autograd.Function):
    """PyTorch's own backward pass fills a gradient as large as the table, for every microbatch."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.parameter = weight
        return F.embedding(ids, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None]:
        ids, weight = ctx.saved_tensors[0].reshape(-1), ctx.parameter
        buffer = total = buffered_gradient(weight)
        if total is None:
            total = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
        rows = grad.reshape(len(ids), -1).to(total.dtype)
        # On each device, the one of these two that adds repeated rows in a fixed order.
        if total.is_cpu:
            total.index_add_(0, ids, rows)
        else:
            total.index_put_((ids,), rows, accumulate=True)
        return None, total.to(weight.dtype) if buffer is None else None


def embedding(ids: Tensor, weight: Tensor) -> Tensor:
    return _Embedding.apply(ids, weight)
