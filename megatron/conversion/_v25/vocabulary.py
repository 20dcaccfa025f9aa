"""How many embedding rows v2.5 is given. It has them all in its softmax, padding included."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatron.errors import UsageError

_FLAG = "--make-vocab-size-divisible-by"
_DEFAULT_DIVISOR = 128


@dataclass(frozen=True)
class Padding:
    rows: int
    divisor: int
    """The value of `--make-vocab-size-divisible-by` with which v2.5 arrives at `rows`."""


def choose_padding(
    metadata: Mapping[str, Any], stored_rows: int, tensor_size: int, divisor: int | None
) -> Padding:
    """v2.5's padding for `divisor`, by default the run's own, unless that drops stored rows."""
    usual = divisor or metadata["args"].get("make_vocab_size_divisible_by") or _DEFAULT_DIVISOR
    rows = _round_up(_fewest_tokens(metadata, stored_rows), usual * tensor_size)
    if rows >= stored_rows:
        return Padding(rows, usual)
    # With a divisor of a whole slice, v2.5 pads any smaller vocabulary to exactly these rows.
    rows = _round_up(stored_rows, tensor_size)
    if divisor is not None:
        raise UsageError(
            f"with {_FLAG} {divisor}, v2.5 may have fewer than the {stored_rows} embedding rows "
            f"that were trained.\nGive {rows // tensor_size}, or leave the flag out."
        )
    return Padding(rows, rows // tensor_size)


def _fewest_tokens(metadata: Mapping[str, Any], stored_rows: int) -> int:
    """The tokenizer's size. v2.5 does not save that, so its padding has to give a lower bound."""
    if size := metadata.get("tokenizer_size"):
        return size
    args = metadata["args"]
    ranks = args.get("tensor_model_parallel_size") or args.get("model_parallel_size")
    divisor = args.get("make_vocab_size_divisible_by")
    return max(1, stored_rows - ranks * divisor + 1) if ranks and divisor else 1


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
