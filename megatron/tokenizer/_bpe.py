"""Byte-pair encoding by a list of merges, as GPT-2 defines it.

GPT-2 joins two neighbours if that *pair* is listed. tiktoken joins them if their *joined bytes*
are a token, however that token was made. The two agree on every text provided that each merge
comes after those that make its halves, and tiktoken is given only the tokens that GPT-2's rule
makes out of their own bytes. For suppose that tiktoken is about to join two neighbours into such a
token. No merge has crossed their outer edges, so they are what GPT-2's rule makes of the token's
bytes alone; as that ends in one token, they are a listed pair.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import regex
import tiktoken
from numpy.typing import NDArray

Merge = tuple[bytes, bytes]

_BYTES = [bytes([value]) for value in range(256)]

# `(?:\s{256})*\s{1,256}` matches what `\s+` does, but keeps one backtracking entry for every 256
# characters. With one for each, tiktoken overflows its stack on a million spaces.
# The first group needs no backtracking, so tiktoken runs it as one automaton, which is much faster
# than trying its alternatives in turn.
_PIECE = (
    r"(?:'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+)"
    r"|(?:\s{256})*\s{1,256}(?!\S)|\s"
)


class Engine(Protocol):
    #: Every symbol that `encode` can give.
    symbols: list[bytes]

    def encode(self, text: str) -> NDArray[np.uint32]:
        """The text's symbols, as positions in `symbols`."""


def build_engine(merges: Sequence[Merge]) -> Engine:
    """tiktoken if it gives GPT-2's result for these merges, as it does for any trained list."""
    merges = list(dict.fromkeys(merges))
    tokens = _reachable_tokens(merges)
    return PlainEngine(merges) if tokens is None else TiktokenEngine(tokens)


class TiktokenEngine:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.symbols = [*_BYTES, *tokens]
        self._encoding = tiktoken.Encoding(
            "megatron-bpe",
            pat_str=_PIECE,
            mergeable_ranks={symbol: rank for rank, symbol in enumerate(self.symbols)},
            # Never given out. With no special token, the search for one matches at every byte.
            special_tokens={"<|unused|>": len(self.symbols)},
        )

    def encode(self, text: str) -> NDArray[np.uint32]:
        return self._encoding.encode_to_numpy(text, disallowed_special=())


class PlainEngine:
    """GPT-2's rule to the letter: slow, and right for merges in any order."""

    def __init__(self, merges: Sequence[Merge]) -> None:
        self.symbols = list(dict.fromkeys([*_BYTES, *(left + right for left, right in merges)]))
        self._positions = {symbol: position for position, symbol in enumerate(self.symbols)}
        self._ranks = {merge: rank for rank, merge in enumerate(merges)}

    def encode(self, text: str) -> NDArray[np.uint32]:
        pieces = regex.findall(_PIECE, text)
        positions = [self._positions[symbol] for piece in pieces for symbol in self._merge(piece)]
        return np.array(positions, dtype=np.uint32)

    def _merge(self, piece: str) -> list[bytes]:
        symbols = [_BYTES[value] for value in piece.encode()]
        while listed := [pair for pair in pairwise(symbols) if pair in self._ranks]:
            best = min(listed, key=self._ranks.__getitem__)
            merged = symbols[:1]
            for symbol in symbols[1:]:
                if (merged[-1], symbol) == best:
                    merged[-1] += symbol
                else:
                    merged.append(symbol)
            symbols = merged
        return symbols


def _reachable_tokens(merges: Sequence[Merge]) -> list[bytes] | None:
    """The tokens that some text can give, by rank; None if one is used before it is made."""
    made_at = dict.fromkeys(_BYTES, -1)
    ranks: dict[Merge, int] = {}
    awaited: set[bytes] = set()

    def halves_meet(left: bytes, right: bytes) -> bool:
        """Undo the halves' merges, latest first, to see if another gets in across their seam."""
        while len(left) > 1 or len(right) > 1:
            if made_at[left] > made_at[right]:
                deadline = made_at[left]
                left = merges[deadline][1]
            else:
                deadline = made_at[right] + 1  # at equal rank the seam, further left, goes first
                right = merges[made_at[right]][0]
            if ranks.get((left, right), deadline) < deadline:
                return False
        return True

    for rank, (left, right) in enumerate(merges):
        if left not in made_at or right not in made_at:
            awaited.update(half for half in (left, right) if half not in made_at)
        elif halves_meet(left, right):
            ranks[left, right] = made_at[left + right] = rank
    if not awaited.isdisjoint(made_at):
        return None
    return [left + right for left, right in ranks]
