"""A norm of the residual stream, in one compiled region with the sum and the dropout before it."""

from typing import Any

from torch import Tensor, nn

from megatron.kernels.elementwise import DropoutKeys
from megatron.kernels.norms import add_and_norm
from megatron.kernels.regions import compiles
from megatron.model.layers import Dropout
from megatron.model.norms import LayerNorm, RMSNorm, WeightlessNorm, ZeroCenteredNorm
from megatron.model.stream import Stream

_FUSABLE = Dropout, LayerNorm, RMSNorm, WeightlessNorm, ZeroCenteredNorm


def _is_fusable(module: nn.Module) -> bool:
    """A region takes the place of the module's call, which a subclass or a hook would miss."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return type(module) in _FUSABLE and not any(hooks) and not module._backward_pre_hooks


def with_norm(x: Tensor, norm: Any) -> tuple[Tensor, Tensor]:
    """`x` and `norm(x)`. Go on from the former, so that one pass adds up both gradients."""
    if compiles(x) and _is_fusable(norm):
        return add_and_norm(x, norm.for_region(x))
    return x, norm(x)


def sum_with_norm(
    x: Tensor, branch: Tensor, dropout: Dropout, stream: Stream, norm: Any
) -> tuple[Tensor, Tensor]:
    """`x + dropout(branch)`, and the norm of that."""
    if not (compiles(x) and _is_fusable(norm) and _is_fusable(dropout)):
        return with_norm(dropout(branch, stream, residual=x), norm)
    rate, seed = dropout.draw()
    keys = DropoutKeys.of(branch, rate, seed, stream.token_keys if rate else None)
    return add_and_norm(x, norm.for_region(x), branch, keys)
