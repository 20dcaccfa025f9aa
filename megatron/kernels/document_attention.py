"""Causal attention within documents on a GPU, by FlexAttention, which skips the hidden blocks."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from megatron.kernels.masks import AttentionMask

_MIN_WIDTH = 16
_has_failed = False


def document_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask
) -> Tensor | None:
    """None if FlexAttention cannot do it here: it is compiled on first use, which needs Triton."""
    global _has_failed
    if _has_failed or query.shape[-1] < _MIN_WIDTH:
        return None
    try:
        return _compiled()(
            query, key, value, block_mask=block_mask(mask, len(query)), enable_gqa=True
        )
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        _has_failed = True
        cause = str(error).partition("\n")[0]
        warnings.warn(
            f"document masks take a slower kernel, as FlexAttention failed: {cause}", stacklevel=1
        )
        return None


@cache
def _compiled() -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import flex_attention  # slow to import

    return torch.compile(flex_attention)


def block_mask(mask: AttentionMask, batch: int) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    if "blocks" not in mask.forms:
        assert mask.documents is not None
        documents, length = mask.documents.expand(batch, -1), mask.documents.shape[1]

        def is_visible(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (documents[sample, query] == documents[sample, key])

        where = documents.device
        mask.forms["blocks"] = create_block_mask(is_visible, batch, None, length, length, where)
    return mask.forms["blocks"]
