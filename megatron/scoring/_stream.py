"""The tokens that `--input` names, and the size of their text."""

import os
import re
from typing import NamedTuple

import numpy as np

from megatron.corpus._lines import open_text
from megatron.data._vocabulary import check_tokenizer
from megatron.data.indexed_dataset import TokenReader, data_file_path, index_file_path, open_dataset
from megatron.errors import UsageError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer._base import UnsupportedError

_JSON_LINE = re.compile(r'\s*\{\s*".*\}[ \t]*(\n|$)')


class Stream(NamedTuple):
    tokens: np.ndarray
    text_bytes: int | None
    """The size of the whole text in UTF-8. None if the tokenizer's ids stand for no text."""
    warning: str | None = None


def find_prefix(path: str) -> str | None:
    """The prefix of the preprocessed set that `path` means, or None if it is a text file."""
    stem, suffix = os.path.splitext(path)
    if suffix in (".bin", ".idx") and os.path.isfile(index_file_path(stem)):
        return stem
    if os.path.exists(path) and not os.path.isdir(path):
        return None
    if os.path.exists(index_file_path(path)) or os.path.exists(data_file_path(path)):
        return path
    raise UsageError(
        f"--input {path} is neither a file nor the prefix of a .bin and .idx pair.\n"
        f"Check the path; a relative one starts from {os.getcwd()}."
    )


def read_stream(path: str, tokenizer: Tokenizer, encoding: str | None = None) -> Stream:
    if (prefix := find_prefix(path)) is None:
        return _from_text(path, tokenizer, encoding)
    if encoding is not None:
        raise UsageError(f"--input {path} is preprocessed, and has no --encoding.\nRemove that.")
    return _from_dataset(open_dataset(prefix), tokenizer)


def _from_text(path: str, tokenizer: Tokenizer, encoding: str | None) -> Stream:
    with open_text(path, encoding) as file:
        text = file.read_whole()
    try:
        tokens = tokenizer.tokenize_to_array(text)
    except UsageError as error:
        raise UsageError(f"--input {path}: {error}") from None
    _check_length(path, len(tokens))
    warning = None
    if _JSON_LINE.match(text):
        warning = (
            f"--input {path} looks like JSON Lines, and is scored with its braces and keys. "
            "To score only the documents, preprocess it first."
        )
    return Stream(tokens, len(text.encode()) if _stands_for_text(tokenizer) else None, warning)


def _from_dataset(reader: TokenReader, tokenizer: Tokenizer) -> Stream:
    check_tokenizer(reader, tokenizer.identity)
    _check_length(reader.path, reader.total_tokens)
    tokens = np.memmap(data_file_path(reader.path), reader.dtype, mode="r")
    for extreme in (int(tokens.max()), int(tokens.min())):
        if not 0 <= extreme < tokenizer.vocab_size:
            raise UsageError(
                f"{data_file_path(reader.path)} holds the token id {extreme}, but the model's "
                f"tokenizer has only the ids 0 to {tokenizer.vocab_size - 1}.\n"
                "Preprocess the text with that tokenizer, or give the text itself as --input."
            )
    return Stream(tokens, _restored_bytes(reader, tokenizer))


def _check_length(path: str, tokens: int) -> None:
    if tokens < 2:
        raise UsageError(
            f"--input {path} has {tokens} token(s), so there is nothing to predict.\n"
            "Give a text of two tokens or more."
        )


def _stands_for_text(tokenizer: Tokenizer) -> bool:
    return tokenizer.name != "NullTokenizer"


def _restored_bytes(reader: TokenReader, tokenizer: Tokenizer) -> int | None:
    """The size of the items' text. An end-of-document token is no part of it."""
    if not _stands_for_text(tokenizer):
        return None
    try:
        eod = tokenizer.eod
    except UnsupportedError:
        eod = -1
    items = (reader.get(number).astype(np.int64) for number in range(len(reader)))
    try:
        return sum(len(tokenizer.detokenize(ids[ids != eod]).encode()) for ids in items)
    except UnsupportedError:
        return None
