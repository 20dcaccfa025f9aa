"""A bounded, repeatable sample of a corpus, for training a tokenizer."""

import heapq
import random
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_LONGEST_PASSAGE = 2048


class Sample(NamedTuple):
    passages: list[str]
    characters: int
    corpus_characters: int


def sample_passages(texts: Iterable[str], max_characters: int) -> Sample:
    """Passages drawn evenly from all of `texts`, in their order; all of them if they fit."""
    rng = random.Random(0)
    drawn: list[tuple[float, int, str]] = []  # a heap: the lowest lot is the next to go
    characters = corpus_characters = 0
    lowest_lot = 0.0
    for passage in _passages(texts, min(_LONGEST_PASSAGE, max_characters)):
        corpus_characters += len(passage)
        if (lot := rng.random()) < lowest_lot:  # or short passages would fill every gap
            continue
        heapq.heappush(drawn, (lot, corpus_characters, passage))
        characters += len(passage)
        while characters > max_characters:
            lowest_lot, _, dropped = heapq.heappop(drawn)
            characters -= len(dropped)
    drawn.sort(key=lambda entry: entry[1])
    return Sample([passage for _, _, passage in drawn], characters, corpus_characters)


def _passages(texts: Iterable[str], longest: int) -> Iterator[str]:
    """Cut long texts up, before a space where there is one, as that is where tokens start."""
    for text in texts:
        start = 0
        while start < len(text):
            end = start + longest
            if end < len(text) and (space := text.rfind(" ", start + 1, end + 1)) > 0:
                end = space
            yield text[start:end]
            start = end
