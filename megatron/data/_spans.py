"""Cutting documents into runs of whole sentences, each of which becomes one BERT sample."""

from dataclasses import dataclass

import numpy as np

CUTS = 4
"""The documents are cut in this many ways, which the epochs take in turn. So the index does not
grow with the run, and serves every seed."""

LONGEST_SENTENCE = 512


@dataclass(frozen=True, eq=False)
class SpanPlan:
    sizes: np.ndarray
    """The lengths of the sentences."""
    bounds: np.ndarray
    """Each document's first sentence, and then the end of the last document."""
    longest: int
    short_probability: float
    fewest_sentences: int

    def usable(self) -> np.ndarray:
        """For each document, whether it has enough sentences, and none that is overlong."""
        counts = np.diff(self.bounds)
        overlong = np.flatnonzero(self.sizes > LONGEST_SENTENCE)
        has_overlong = np.diff(overlong.searchsorted(self.bounds)) > 0
        return (counts >= self.fewest_sentences) & ~(has_overlong & (counts > 1))

    def build(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of (first sentence, end sentence, target length), and where each cut's rows end."""
        offsets = np.concatenate([[0], np.cumsum(self.sizes, dtype=np.int64)])
        usable = self.usable()
        cuts = [self._cut(offsets, usable, np.random.default_rng(n)) for n in range(CUTS)]
        return np.concatenate(cuts), np.cumsum([len(cut) for cut in cuts])

    def _cut(self, offsets: np.ndarray, usable: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """In each round, every document that has sentences left gives its next span."""
        dtype = np.uint32 if len(offsets) < 2**32 else np.int64
        start, last = self.bounds[:-1][usable], self.bounds[1:][usable]
        rounds = [np.zeros((0, 3), dtype)]
        while len(start):
            is_short, draw = rng.random((2, len(start)))
            short = 2 + (draw * (self.longest - 1)).astype(np.int64)
            target = np.where(is_short < self.short_probability, short, self.longest)
            end = offsets.searchsorted(offsets[start] + target)
            end = np.maximum(end, start + self.fewest_sentences)
            end = np.where(last - end < 2, last, end)  # a lone sentence would make no pair
            rounds.append(np.stack([start, end, target], axis=1).astype(dtype))
            start, last = end[end < last], last[end < last]
        spans = np.concatenate(rounds)
        return spans[rng.permutation(len(spans))]
