"""Turning off the dropout of a user's own modules, whose masks follow the stage and the shape."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

_NOTE = "PyTorch's dropout is off, since its masks can depend on how the model is split."
_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)


def turn_off_pytorchs_dropout(notes: list[str]) -> None:
    """For the rest of this process. Evaluation mode would change more than dropout."""
    attention: Callable[..., Tensor] = F.scaled_dot_product_attention

    def note(rate: float) -> None:
        if rate and _NOTE not in notes:
            notes.append(_NOTE)

    def keep_all(input: Tensor, p: float = 0.5, *unused: Any, **also_unused: Any) -> Tensor:
        note(p)
        return input

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *others: Any,
        **options: Any,
    ) -> Tensor:
        note(dropout_p)
        return attention(query, key, value, attn_mask, 0.0, *others, **options)

    vars(F).update(dict.fromkeys(_DROPOUTS, keep_all), scaled_dot_product_attention=attend)
