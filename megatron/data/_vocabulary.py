"""Catching data that was made with a larger vocabulary than the model's."""

import numpy as np

from megatron.data.indexed_dataset import TokenReader, data_file_path
from megatron.data.indexed_dataset._files import StrPath
from megatron.errors import UsageError

_WINDOW_BYTES = 4 << 20
_MOST_WINDOWS = 256  # 1 GiB in all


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
