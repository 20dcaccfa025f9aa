"""Schedules: pure functions from (rank, ranks, microbatches, chunks) to that rank's computation."""

from collections.abc import Callable
from itertools import chain, pairwise

from megatron.pipeline.actions import Backward, Compute, Forward, WeightGradient

Builder = Callable[[int, int, int, int], list[Compute]]


def one_f_one_b(rank: int, ranks: int, microbatches: int, chunks: int = 1) -> list[Compute]:
    """Fill the pipeline, alternate forward and backward, then drain it."""
    assert chunks == 1, "a rank with several chunks needs the interleaved schedule"
    forwards = [Forward(m) for m in range(microbatches)]
    backwards = [Backward(m) for m in range(microbatches)]
    return _alternate(forwards, backwards, warmup=ranks - rank - 1)


def zero_bubble(rank: int, ranks: int, microbatches: int, chunks: int = 1) -> list[Compute]:
    """1F1B in which rank r puts off r weight gradients, for the time in which it would idle.

    This is ZB-H1 of Qi et al., "Zero Bubble Pipeline Parallelism". No rank holds more microbatches
    than 1F1B's first.
    """
    actions: list[Compute] = []
    for action in one_f_one_b(rank, ranks, microbatches, chunks):
        actions.append(action)
        if isinstance(action, Backward) and action.microbatch >= rank:
            actions.append(WeightGradient(action.microbatch - rank))
    return [*actions, *map(WeightGradient, range(max(0, microbatches - rank), microbatches))]


def interleaved(rank: int, ranks: int, microbatches: int, chunks: int) -> list[Compute]:
    """1F1B in which each round of microbatches visits all of a rank's chunks in turn.

    A round has `ranks` of them. A shorter one would leave ranks idle, so the others share it out.
    """
    count = max(1, microbatches // ranks)
    rounds = [range(a, b) for a, b in pairwise(microbatches * i // count for i in range(count + 1))]
    visits = [(m, chunk) for round_ in rounds for chunk in range(chunks) for m in round_]
    forwards = [Forward(m, chunk) for m, chunk in visits]
    backwards = [Backward(m, chunks - 1 - chunk) for m, chunk in visits]
    warmup = 2 * (ranks - rank - 1) + (chunks - 1) * max(map(len, rounds))
    return _alternate(forwards, backwards, len(visits) if microbatches <= ranks else warmup)


SCHEDULES: dict[str, Builder] = {"1f1b": one_f_one_b, "zero-bubble": zero_bubble}
"""For ranks with one chunk each, by the names that `--pipeline-schedule` takes."""


def _alternate(forwards: list[Forward], backwards: list[Backward], warmup: int) -> list[Compute]:
    steady: list[tuple[Compute, ...]] = list(zip(forwards[warmup:], backwards, strict=False))
    return [*forwards[:warmup], *chain.from_iterable(steady), *backwards[len(steady) :]]
