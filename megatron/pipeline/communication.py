"""Adds the transfers to a schedule.

NCCL matches sends with receives by their order alone. So all transfers get their place from one
clock, that of an ideal run, and every rank issues its own in that order. No two ranks can then wait
for each other, even where the next and the previous stage are the same peer.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from megatron.pipeline.actions import Action, Compute, Exchange, Forward, Transfer, transfer_from
from megatron.pipeline.builders import Builder
from megatron.pipeline.simulator import Span, simulate


@lru_cache(maxsize=4)
def build_programs(
    builder: Builder, ranks: int, microbatches: int, chunks: int = 1, forward_only: bool = False
) -> tuple[tuple[Action, ...], ...]:
    """Each rank's actions, communication included."""
    schedule = [builder(rank, ranks, microbatches, chunks) for rank in range(ranks)]
    if forward_only:
        schedule = [[a for a in actions if isinstance(a, Forward)] for actions in schedule]
    return tuple(tuple(program) for program in add_communication(schedule, chunks))


def add_communication(schedule: Sequence[Sequence[Compute]], chunks: int) -> list[list[Action]]:
    """Order the transfers by whichever of two clocks leaves the smaller bubble.

    1F1B suits a clock on which each action starts as soon as it can. Interleaving, with its longer
    warm-up, suits one on which all ranks go forward together and then backward together.
    """
    timelines = (simulate(schedule, chunks, in_step=in_step).spans for in_step in (False, True))
    candidates = (_with_transfers(timeline, chunks) for timeline in timelines)
    return min(candidates, key=lambda programs: simulate(programs, chunks).bubble)


def _with_transfers(timeline: list[list[Span]], chunks: int) -> list[list[Action]]:
    """Both ends start a transfer at their first pause after its tensor has been made."""
    transfers: list[dict[float, list[Transfer]]] = [defaultdict(list) for _ in timeline]
    for rank, spans in enumerate(timeline):
        for span in spans:
            if (transfer := transfer_from(rank, span.action, len(timeline), chunks)) is not None:
                transfers[transfer.source][span.end].append(transfer)
                transfers[transfer.destination][span.end].append(transfer)

    programs = []
    for rank, spans in enumerate(timeline):
        timed: list[tuple[float, Action]] = [
            (time, _exchange(rank, due)) for time, due in transfers[rank].items()
        ]
        timed += [(span.start, span.action) for span in spans]
        # The sort is stable, so an exchange stays ahead of the action that starts at its time.
        programs.append([action for _, action in sorted(timed, key=lambda entry: entry[0])])
    return programs


def _exchange(rank: int, transfers: list[Transfer]) -> Exchange:
    return Exchange(
        sends=tuple(t for t in transfers if t.source == rank),
        receives=tuple(t for t in transfers if t.destination == rank),
    )
