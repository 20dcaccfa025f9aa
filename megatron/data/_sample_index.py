"""v2.5's recipe for cutting documents into GPT samples, and for the order of those.

The documents of all epochs are shuffled and joined into one stream. Sample j is the
`seq_length + 1` tokens from position `j * seq_length` on. Then the samples are shuffled too.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatron.mpu.random import derive_seed

_SAMPLES_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class EpochPlan:
    """How many passes over the documents a request takes."""

    tokens_per_epoch: int
    seq_length: int
    request: int

    @property
    def epochs(self) -> int:
        if self.request == 0:
            return 1
        tokens_needed = self.request * self.seq_length + 1
        return -(-tokens_needed // self.tokens_per_epoch)

    @property
    def samples(self) -> int:
        return self.samples_in(self.epochs)

    @property
    def separate_last_epoch(self) -> bool:
        """Whether little of the last epoch is needed.

        If so it is shuffled on its own. Mixed with the others, its unread part would take a
        share of every epoch with it, and some documents would be read far less than others.
        """
        needed = self.request - self.samples_in(self.epochs - 1)
        return self.epochs > 1 and needed < int(0.80 * self.samples_in(1))

    def samples_in(self, epochs: int) -> int:
        return max(epochs * self.tokens_per_epoch - 1, 0) // self.seq_length


def build_sample_index(
    documents: np.ndarray, sizes: np.ndarray, plan: EpochPlan, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The order of documents, the start of each sample, and the order of samples.

    `sizes` holds the length of every document in the file, not only of `documents`.
    """
    mixed_epochs = plan.epochs - plan.separate_last_epoch
    # The legacy generator, because NumPy promises never to change its stream.
    generator = np.random.RandomState(seed)

    document_order = np.tile(documents.astype(_index_type(len(sizes))), plan.epochs)
    _shuffle_in_two_parts(generator, document_order, mixed_epochs * len(documents))

    sample_order = np.arange(plan.samples, dtype=np.uint32 if plan.samples < 2**32 else np.int64)
    _shuffle_in_two_parts(generator, sample_order, plan.samples_in(mixed_epochs))

    starts = locate_samples(sizes[document_order], plan.samples, plan.seq_length)
    return document_order, starts, sample_order


def locate_samples(lengths: np.ndarray, samples: int, seq_length: int) -> np.ndarray:
    """[samples + 1, 2]: the document in which each sample starts, and the offset in it."""
    starts = np.zeros((samples + 1, 2), _index_type(max(len(lengths), lengths.max(initial=0))))
    ends = np.cumsum(lengths, dtype=np.int64)
    for first in range(1, samples + 1, _SAMPLES_AT_A_TIME):
        rows = starts[first : first + _SAMPLES_AT_A_TIME]
        positions = np.arange(first, first + len(rows), dtype=np.int64) * seq_length
        places = ends.searchsorted(positions, side="right")
        rows[:, 0] = places
        rows[:, 1] = positions - (ends[places] - lengths[places])
    return starts


def rolled_spans(plan: EpochPlan, sample: int, seed: int) -> Iterator[tuple[int, int]]:
    """A sample of the stream whose every epoch is rotated, as (start, length) in the plain one."""
    epoch_size, position = plan.tokens_per_epoch, sample * plan.seq_length
    end = position + plan.seq_length + 1
    while position < end:
        epoch, place = divmod(position, epoch_size)
        source = (place + derive_seed(seed, "roll", epoch)) % epoch_size
        length = min(end - position, epoch_size - max(place, source))
        yield epoch * epoch_size + source, length
        position += length


def _shuffle_in_two_parts(generator: np.random.RandomState, values: np.ndarray, cut: int) -> None:
    generator.shuffle(values[:cut])
    generator.shuffle(values[cut:])  # if empty, this draws nothing


def _index_type(largest: int) -> type[np.integer]:
    return np.int32 if largest < 2**31 else np.int64
