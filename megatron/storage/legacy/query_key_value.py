"""The row order of fused attention projections, which changed twice before version 2.0."""

import re

from torch import Tensor

from megatron.errors import UsageError

_FUSED = re.compile(r"\.(query_key_value|key_value)\.(weight|bias)$")


def fused_parts(name: str) -> int | None:
    """How many projections the parameter of this name fuses, if it is such a one."""
    match = _FUSED.search(name)
    return len(match[1].split("_")) if match else None


def reorder_query_key_value(
    tensor: Tensor, version: float, num_heads: int, parts: int = 3
) -> Tensor:
    """One tensor rank's slice, of `num_heads` heads, with its rows as [head][part][channel].

    `parts` is 2 for cross-attention's keys and values. From version 2.0 on there is nothing to do.
    """
    if version >= 2:
        return tensor
    if version not in (0, 1):
        raise UsageError(
            f"There is no checkpoint version {version}.\nThe versions are 0, 1.0, 2.0 and 3.0."
        )
    if num_heads < 1 or len(tensor) % (num_heads * parts):
        raise UsageError(
            f"{len(tensor)} rows of attention weights are not {parts} parts of {num_heads} heads.\n"
            "Give the --num-attention-heads that the checkpoint was trained with."
        )
    if version == 0:
        rows = tensor.unflatten(0, (parts, num_heads, -1)).transpose(0, 1)
    else:
        rows = tensor.unflatten(0, (num_heads, -1, parts)).transpose(1, 2)
    return rows.reshape(tensor.shape)
