"""Catching data that was made with another tokenizer, or a larger vocabulary than the model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from megatron.data.indexed_dataset import TokenReader, data_file_path
from megatron.data.indexed_dataset._files import StrPath, record_file_path
from megatron.errors import UsageError

_WINDOW_BYTES = 4 << 20
_MOST_WINDOWS = 256  # 1 GiB in all


def check_tokenizer(reader: TokenReader, identity: Mapping[str, Any] | None) -> None:
    """Refuse data whose record names another tokenizer than the one with this `identity`."""
    if reader.record is None or identity is None:
        return
    made_with = reader.record.tokenizer
    if difference := tokenizer_difference(made_with, identity, reader.record.append_eod):
        raise UsageError(
            f"{reader.path} was made with another tokenizer ({made_with['type']}) than the one "
            f"given ({identity['type']}): {difference}.\n"
            "Use the tokenizer that made the data, or preprocess the text again. If the ids do "
            f"mean the same to both, delete {record_file_path(reader.path)}."
        )


def tokenizer_difference(
    first: Mapping[str, Any], second: Mapping[str, Any], with_eod: bool
) -> str | None:
    """In what two tokenizers differ. Bare ids have no digest, so only their number counts."""
    if first["vocab_size"] != second["vocab_size"]:
        return f"they have {first['vocab_size']:,} and {second['vocab_size']:,} ids"
    if first["digest"] and second["digest"] and first["digest"] != second["digest"]:
        return "they give the same text different ids"
    if with_eod and first["eod"] != second["eod"]:
        return f"they end a document with {first['eod']} and with {second['eod']} (--eod-token)"
    return None


def check_file(reader: TokenReader, vocab_size: int) -> None:
    """Check all ids of a `.bin` file of up to 1 GiB, and evenly spread windows of a larger one."""
    if reader.dtype.kind == "u" and np.iinfo(reader.dtype).max < vocab_size:
        return
    window, total = _WINDOW_BYTES // reader.dtype.itemsize, reader.total_tokens
    windows = min(-(-total // window), _MOST_WINDOWS)
    last_start = max(total - window, 0)
    # Plain reads, because pages touched through the reader's map would stay in resident memory.
    with open(data_file_path(reader.path), "rb") as file:
        for number in range(windows):
            file.seek(last_start * number // max(windows - 1, 1) * reader.dtype.itemsize)
            check_ids(np.fromfile(file, reader.dtype, min(window, total)), vocab_size, reader.path)


def check_ids(ids: np.ndarray, vocab_size: int, prefix: StrPath) -> None:
    for extreme in (ids.max().item(), ids.min().item()):
        if not 0 <= extreme < vocab_size:
            raise UsageError(
                f"{data_file_path(prefix)} holds the token id {extreme}, but the model's "
                f"vocabulary has only the ids 0 to {vocab_size - 1}.\n"
                "Train with the tokenizer that made the data, or preprocess the text again."
            )
