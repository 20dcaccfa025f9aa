"""Where weight gradients go, and when they are computed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

DeferredWork = list[tuple[Tensor, Callable[[], None]]]
"""Parameters, each with a call that adds a part of its gradient to its buffer."""

# Not local to a thread: on a GPU, autograd runs the backward pass in threads of its own.
_deferred: DeferredWork | None = None

# Private to PyTorch. Despite its name, it tells whether a pass is for all tensors. Without it,
# every gradient is an ordinary one, which is slower and just as right.
_is_whole_pass: Callable[[], bool] = getattr(torch.autograd, "_is_checkpoint_valid", lambda: False)


def buffered_gradient(weight: Tensor) -> Tensor | None:
    """The fp32 gradient that a kernel may add to, or None if autograd has to get an ordinary one.

    It has to when the weight has no buffer, when the user has put a hook on it, and when the user
    has reset `.grad`, which leaves the buffer's content out of date. So it has in a pass for chosen
    tensors only, such as `torch.autograd.grad`, which must leave all other gradients alone.
    """
    buffer = getattr(weight, "main_grad", None)
    if buffer is None or weight._backward_hooks or not _is_whole_pass():
        return None
    return buffer if weight.dtype != buffer.dtype or weight.grad is buffer else None


@contextmanager
def deferred_weight_gradients() -> Iterator[DeferredWork]:
    """A backward pass in this block lists the products for buffered gradients, and makes none.

    The caller makes them later, in the same order on all tensor ranks. Until then the list holds
    their operands, one of which may be the very gradient that the pass was started with.
    """
    global _deferred
    outer, _deferred = _deferred, []
    try:
        yield _deferred
    finally:
        _deferred = outer


def is_deferring() -> bool:
    return _deferred is not None


def now_or_later(parameter: Tensor, add_gradient: Callable[[], None]) -> None:
    if _deferred is None:
        add_gradient()
    else:
        _deferred.append((parameter, torch.no_grad()(add_gradient)))
