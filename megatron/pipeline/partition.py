"""Which layers each stage holds. With interleaving, each chunk is a stage."""

from collections.abc import Sequence
from typing import NamedTuple

from megatron.errors import UsageError

REST = -1
"""In a list of layer counts: an equal share of the layers that the others leave."""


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
