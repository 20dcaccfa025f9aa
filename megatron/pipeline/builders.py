"""Schedules: pure functions from (rank, ranks, microbatches, chunks) to that rank's computation."""

from collections.abc import Callable
from itertools import chain

from megatron.errors import UsageError
from megatron.pipeline.actions import Backward, Compute, Forward

Builder = Callable[[int, int, int, int], list[Compute]]


def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int = 1) -> list[Compute]:
    """Fill the pipeline, alternate forward and backward, then drain it."""
    assert chunks == 1, "a rank with several chunks needs the interleaved schedule"
    forwards = [Forward(m) for m in range(microbatches)]
    backwards = [Backward(m) for m in range(microbatches)]
    return _alternate(forwards, backwards, warmup=ranks - rank - 1)


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Compute]:
    """1F1B in which each round of `ranks` microbatches visits all of a rank's chunks in turn."""
    if microbatches % ranks:
        raise UsageError(
            f"the interleaved schedule got {microbatches} microbatches for {ranks} stages.\n"
            f"Choose batch sizes that give a multiple of {ranks}."
        )
    visits = [
        (first + offset, chunk)
        for first in range(0, microbatches, ranks)
        for chunk in range(chunks)
        for offset in range(ranks)
    ]
    forwards = [Forward(m, chunk) for m, chunk in visits]
    backwards = [Backward(m, chunks - 1 - chunk) for m, chunk in visits]
    warmup = 2 * (ranks - rank - 1) + (chunks - 1) * ranks
    return _alternate(forwards, backwards, len(visits) if microbatches == ranks else warmup)


def _alternate(forwards: list[Forward], backwards: list[Backward], warmup: int) -> list[Compute]:
    steady: list[tuple[Compute, ...]] = list(zip(forwards[warmup:], backwards, strict=False))
    return [*forwards[:warmup], *chain.from_iterable(steady), *backwards[len(steady) :]]
