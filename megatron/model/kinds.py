"""Which model a checkpoint holds.

Its tensors tell, and its flags cannot: a script chooses its model, and stores the same flags
whichever it chose. So this holds for v2.5's checkpoints and for users' own scripts too.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

Shapes = Mapping[str, Sequence[int]]
"""A checkpoint's `shapes`."""

TOWERS = ("query_model", "context_model", "shared_model")
"""The names under which a two-tower model may have its bodies."""

_WORDS = "language_model.embedding.word_embeddings.weight"
_TYPES = "language_model.embedding.tokentype_embeddings.weight"


def model_kind(shapes: Shapes) -> Literal["gpt", "bert", "biencoder", "other"]:
    if any(f"model/{tower}.{_WORDS}" in shapes for tower in TOWERS):
        return "biencoder"
    if f"model/{_WORDS}" not in shapes:
        return "other"
    return "bert" if "model/lm_head.dense.weight" in shapes else "gpt"


def body_shape(shapes: Shapes, name: str) -> Sequence[int] | None:
    """The shape of a tensor of the body, which in a two-tower model is the same in each tower."""
    keys = (f"model/{prefix}{name}" for prefix in ("", *(f"{tower}." for tower in TOWERS)))
    return next((shapes[key] for key in keys if key in shapes), None)


def bert_options(shapes: Shapes) -> dict[str, Any]:
    """The keywords of `BertModel` that give it the checkpoint's tensors."""
    types = body_shape(shapes, _TYPES)
    return {
        "num_tokentypes": types[0] if types else 0,
        "add_binary_head": "model/binary_head.weight" in shapes,
    }
