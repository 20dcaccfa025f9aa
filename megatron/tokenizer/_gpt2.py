"""GPT-2's byte-level BPE, from a vocab.json and a merges.txt."""

import json
from collections.abc import Iterable
from typing import SupportsInt

import numpy as np
from numpy.typing import NDArray

from megatron.errors import UsageError
from megatron.tokenizer._base import Tokenizer, no_eod, without_surrogates
from megatron.tokenizer._bpe import Merge, PlainEngine, build_engine
from megatron.tokenizer._files import decode, read_bytes

_END_OF_TEXT = "<|endoftext|>"

# The files spell each byte as one visible character: itself if it is one, else one from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(value): value for value in _VISIBLE} | {
    chr(0x100 + offset): value for offset, value in enumerate(_INVISIBLE)
}
_SPELLING = {value: char for char, value in _BYTE_OF.items()}


class GPT2BPETokenizer(Tokenizer):
    name = "GPT2BPETokenizer"

    def __init__(self, vocab_file: str, merge_file: str) -> None:
        self._vocab_file = vocab_file
        self.files = {
            "vocab.json": read_bytes("--vocab-file", vocab_file),
            "merges.txt": read_bytes("--merge-file", merge_file),
        }
        self._vocab = _read_vocab(vocab_file, self.files["vocab.json"])
        merges, warnings = _read_merges(merge_file, self.files["merges.txt"])
        self._engine = build_engine(merges)
        if isinstance(self._engine, PlainEngine):
            warnings.append(
                f"--merge-file {merge_file} uses symbols before the lines that make them, "
                "so tokenizing takes a slow path."
            )

        symbols = [_spell(symbol) for symbol in self._engine.symbols]
        self._ids = np.array([self._vocab.get(symbol, 0) for symbol in symbols], dtype=np.int32)
        if missing := [symbol for symbol in symbols if symbol not in self._vocab]:
            gap = (
                f"--vocab-file {vocab_file} lacks {len(missing):,} of the {len(symbols):,} symbols "
                f"that bytes and --merge-file {merge_file} give, such as {missing[-1]!r}."
            )
            # A trainer may leave out bytes that it never saw, but not the results of its merges.
            if sum(len(symbol) > 1 for symbol in missing) > len(merges) / 2:
                raise UsageError(f"{gap}\nUse two files from the same tokenizer.")
            warnings.append(f"{gap} They get id 0, and their text is lost.")
        self.warnings = warnings

    @property
    def vocab_size(self) -> int:
        return len(self._vocab)

    @property
    def vocab(self) -> dict[str, int]:
        return self._vocab

    def _own_eod(self) -> int:
        if _END_OF_TEXT not in self._vocab:
            raise no_eod(f"--vocab-file {self._vocab_file} has no {_END_OF_TEXT}", "</s>")
        return self._vocab[_END_OF_TEXT]

    def tokenize(self, text: str) -> list[int]:
        return self.tokenize_to_array(text).tolist()

    def tokenize_to_array(self, text: str) -> NDArray[np.int32]:
        return self._ids.take(self._engine.encode(without_surrogates(text)))

    def detokenize(self, token_ids: Iterable[SupportsInt]) -> str:
        tokens = (self.inv_vocab[token_id] for token_id in self._checked(token_ids))
        # An added token may be written as plain text rather than as spelled-out bytes.
        data = b"".join(_unspell(token) or token.encode() for token in tokens)
        return data.decode(errors="replace")


def _spell(symbol: bytes) -> str:
    return symbol.decode("latin-1").translate(_SPELLING)


def _unspell(symbol: str) -> bytes | None:
    try:
        return bytes(map(_BYTE_OF.__getitem__, symbol))
    except KeyError:
        return None


def _read_vocab(path: str, data: bytes) -> dict[str, int]:
    remedy = "Give vocab.json, an object from tokens to ids; merges.txt goes to --merge-file."
    try:
        vocab = json.loads(decode("--vocab-file", path, data))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--vocab-file {path} is not JSON: {error}.\n{remedy}") from None
    if not (isinstance(vocab, dict) and vocab):
        raise UsageError(f"--vocab-file {path} does not map tokens to ids.\n{remedy}")

    unused = set(range(len(vocab)))
    for token, token_id in vocab.items():
        if type(token_id) is not int:
            raise UsageError(f"--vocab-file {path}: the id of {token!r} is no integer.\n{remedy}")
        if token_id not in unused:
            raise UsageError(
                f"--vocab-file {path}: id {token_id} of {token!r} is repeated or out of range.\n"
                f"Its {len(vocab)} tokens need the ids 0 to {len(vocab) - 1}, one each."
            )
        unused.remove(token_id)
    return vocab


def _read_merges(path: str, data: bytes) -> tuple[list[Merge], list[str]]:
    """The merges by priority, and warnings about merges that v2.5's way of reading leaves out."""
    remedy = "Give merges.txt, with two symbols on each line; vocab.json goes to --vocab-file."
    header, *lines = decode("--merge-file", path, data).split("\n")
    unfinished = lines.pop() if lines else ""

    merges = []
    for number, line in enumerate(lines, start=2):
        if not (symbols := line.split()):
            continue
        if len(symbols) != 2:
            raise UsageError(
                f"--merge-file {path}, line {number}: {line[:40]!r} is not two symbols.\n{remedy}"
            )
        left, right = map(_unspell, symbols)
        if left and right:  # no text gives a symbol that does not spell bytes
            merges.append((left, right))
    is_header = header.startswith("#version")
    if header.strip() == "{" or not (merges or is_header):
        raise UsageError(f"--merge-file {path} holds no merges.\n{remedy}")

    warnings = []
    if len(header.split()) == 2 and not is_header:
        warnings.append(
            f"--merge-file {path}: the first line, {header!r}, is skipped as a header, as in "
            "v2.5. To use it, put the line '#version: 0.2' above it."
        )
    if unfinished.strip():
        warnings.append(
            f"--merge-file {path}: the last line, {unfinished[:40]!r}, has no line break and is "
            "skipped, as in v2.5. To use it, add one."
        )
    return merges, warnings
