"""Which layers each stage holds. With interleaving, each chunk is a stage."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from megatron.errors import UsageError

REST = -1
"""In a list of layer counts: an equal share of the layers that the others leave."""


_Split = tuple[float, tuple[int, ...]]


class Costs(NamedTuple):
    """What a model's parts weigh, in any one unit."""

    layer: float
    before: float = 0
    """The first stage's share besides its layers."""
    after: float = 0
    """The last stage's."""


def balanced_counts(layers: int, ranks: int, chunks: int, costs: Costs) -> tuple[int, ...]:
    """The counts that leave the heaviest rank lightest, and each rank's chunks as even as can be.

    Ties go to later stages, which hold fewer activations.
    """
    counts = [0] * (ranks * chunks)
    loads = [0.0] * len(counts)
    loads[0] += costs.before
    loads[-1] += costs.after
    for _ in range(layers):
        rank = min(reversed(range(ranks)), key=lambda rank: sum(loads[rank::ranks]))
        stage = min(reversed(range(rank, len(counts), ranks)), key=loads.__getitem__)
        counts[stage] += 1
        loads[stage] += costs.layer
    return tuple(counts)


def balanced_cuts(
    costs: Sequence[float], stages: int, before: float = 0, after: float = 0
) -> tuple[int, ...]:
    """For layers that differ: the counts that leave the heaviest stage lightest, then most even."""
    ends = [0.0, *accumulate(costs)]

    def load(stage: int, start: int, stop: int) -> float:
        return ends[stop] - ends[start] + before * (stage == 0) + after * (stage == stages - 1)

    def best(limit: float, combine: Callable[[float, float], float]) -> _Split:
        splits: dict[int, _Split] = {0: (0.0, ())}  # by the number of layers given out
        for stage in range(stages):
            options = defaultdict(list)
            for start, (score, counts) in splits.items():
                for stop in range(start, len(ends)):
                    if (own := load(stage, start, stop)) <= limit:
                        options[stop].append((combine(score, own), (*counts, stop - start)))
            splits = {stop: min(each) for stop, each in options.items()}
        return splits[len(costs)]

    heaviest, _ = best(math.inf, max)
    return best(heaviest, lambda score, own: score + own**2)[1]


def given_counts(layers: int, counts: Sequence[int]) -> tuple[int, ...]:
    """`counts` with each `REST` replaced by its share. Later stages get the odd layers."""
    open_stages = [stage for stage, count in enumerate(counts) if count == REST]
    taken = sum(count for count in counts if count != REST)
    if taken > layers or (taken < layers and not open_stages):
        raise UsageError(
            f"--pipeline-layers {','.join(map(str, counts))} gives out {taken} layers, and the "
            f"model has {layers}.\nMake them add up, or write {REST} for a share of the rest."
        )
    filled = list(counts)
    for place, stage in enumerate(open_stages):
        filled[stage] = (layers - taken + place) // len(open_stages)
    return tuple(filled)


def stage_layers(counts: Sequence[int], stage: int) -> range:
    """The global numbers of a stage's layers."""
    return range(sum(counts[:stage]), sum(counts[: stage + 1]))
