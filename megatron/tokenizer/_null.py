"""The tokenizer for data that is already ids."""

from collections.abc import Iterable
from functools import cached_property
from typing import SupportsInt

from megatron.errors import UsageError
from megatron.tokenizer._base import Tokenizer

_LARGEST_SIZE = 2**31  # token files hold 32-bit signed integers


class NullTokenizer(Tokenizer):
    """Text is decimal ids with whitespace between them. The last id ends a document."""

    name = "NullTokenizer"

    def __init__(self, vocab_size: int) -> None:
        if not 1 <= vocab_size <= _LARGEST_SIZE:
            raise UsageError(
                f"--vocab-size {vocab_size} is not between 1 and {_LARGEST_SIZE}.\n"
                "Give the number of ids, the end-of-document id included."
            )
        self._size = vocab_size

    @property
    def vocab_size(self) -> int:
        return self._size

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {str(token_id): token_id for token_id in range(self._size)}

    @property
    def eod(self) -> int:
        return self._size - 1

    def _vocab_of_text(self) -> None:
        return None

    def tokenize(self, text: str) -> list[int]:
        words = text.split()
        for word in words:
            # int() alone would also take "1_000", "+1" and the digits of other scripts.
            if not (word.isascii() and word.isdigit() and len(word) < 20):
                raise UsageError(
                    f"{word[:40]!r} is not a token id.\n"
                    "NullTokenizer reads whole numbers from 0 up, separated by whitespace."
                )
        ids = list(map(int, words))
        if ids and max(ids) >= self._size:
            raise UsageError(
                f"id {max(ids)} does not fit --vocab-size {self._size}.\n"
                "Ids run from 0 to the size minus 1, which ends a document; raise --vocab-size."
            )
        return ids

    def detokenize(self, token_ids: Iterable[SupportsInt]) -> str:
        return " ".join(map(str, self._checked(token_ids)))
