"""Weights that several ranks hold: across data-parallel replicas, and tied across stages."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megatron import mpu
from megatron.distributed.gradient_buffer import main_gradient
from megatron.mpu.placements import held


def broadcast_from_first_replica(module: nn.Module) -> None:
    if mpu.get_data_parallel_world_size() > 1:
        for tensor in chain(module.parameters(), module.buffers()):
            _broadcast(tensor, mpu.get_data_parallel_group())


def tied_weight(chunks: Sequence[Any]) -> Tensor | None:
    """This rank's end of the embedding that the first and the last stage share, if it has one."""
    first = mpu.is_pipeline_first_stage(ignore_virtual=True)
    last = mpu.is_pipeline_last_stage(ignore_virtual=True)
    chunk = chunks[0] if first else chunks[-1]
    if first == last or not getattr(chunk, "share_word_embeddings", False):
        return None
    return held(chunk.word_embeddings_weight())


def tie_across_stages(chunks: Sequence[nn.Module]) -> None:
    """Make the last stage's weight a copy of the first's, whatever the provider did to either."""
    if (weight := tied_weight(chunks)) is not None:
        _broadcast(weight, mpu.get_embedding_group())
        weight.is_tied = True  # type: ignore[attr-defined]
        if mpu.is_pipeline_last_stage(ignore_virtual=True):
            weight.shared = True  # type: ignore[attr-defined]


def sum_tied_gradients(chunks: Sequence[nn.Module]) -> None:
    """Give both ends the same sum, so that their updates keep them equal."""
    weight = tied_weight(chunks)
    if weight is not None and weight.requires_grad:
        owned = main_gradient(weight).view(-1)[getattr(weight, "owned_range", slice(None))]
        dist.all_reduce(owned, group=mpu.get_embedding_group())


def _broadcast(tensor: Tensor, group: dist.ProcessGroup) -> None:
    if tensor.is_meta:  # every rank is going to draw the same values
        return
    dense = tensor.detach().contiguous()
    dist.broadcast(dense, group=group, group_src=0)
    tensor.detach().copy_(dense)
