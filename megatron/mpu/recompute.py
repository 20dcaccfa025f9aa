"""Activation checkpointing: keep a function's inputs, and run it again for the backward pass."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from megatron.mpu.groups import get_tensor_model_parallel_world_size
from megatron.mpu.mappings import gather_split_1d_tensor, split_tensor_into_1d_equal_chunks
from megatron.mpu.random import Replay

_distribute_by_default = False


def checkpoint(function: Callable[..., Any], *args: Any, distribute: bool | None = None) -> Any:
    """`function(*args)`, without keeping its activations. The second run draws the same masks.

    With `distribute`, each tensor rank keeps only its share of the first argument, which must be
    the same on all of them.
    """
    distribute = _distribute_by_default if distribute is None else distribute
    with _keep_a_share_of(args[0]) if distribute and args else nullcontext():
        return torch.utils.checkpoint.checkpoint(
            function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), Replay())
        )


def _keep_a_share_of(target: object) -> AbstractContextManager[Any]:
    size = get_tensor_model_parallel_world_size()
    if size == 1 or not isinstance(target, Tensor) or target.numel() % size:
        return nullcontext()
    # Autograd keeps the hooks until the backward pass, so they must not refer to the tensor.
    identity = (target.data_ptr(), target.shape, target.stride())

    def pack(tensor: Tensor) -> tuple[Tensor, torch.Size | None]:
        if (tensor.data_ptr(), tensor.shape, tensor.stride()) != identity:
            return tensor.detach(), None
        return split_tensor_into_1d_equal_chunks(tensor.detach()).clone(), tensor.shape

    def unpack(packed: tuple[Tensor, torch.Size | None]) -> Tensor:
        kept, shape = packed
        return kept if shape is None else gather_split_1d_tensor(kept).view(shape)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def init_checkpointed_activations_memory_buffer() -> None:
    """Make `checkpoint` distribute its first argument from now on, unless told otherwise."""
    global _distribute_by_default
    _distribute_by_default = True


def reset_checkpointed_activations_memory_buffer() -> None:
    """Has nothing left to free: each share is released by the backward pass that uses it.

    v2.5 kept the shares in one buffer, which models had to reset before each forward pass.
    """
