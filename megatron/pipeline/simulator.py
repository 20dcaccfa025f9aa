"""Runs a schedule on paper: finds deadlocks, and gives the bubble and the peak activations."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from megatron.pipeline.actions import (
    Action,
    Backward,
    Compute,
    Exchange,
    Forward,
    Transfer,
    WeightGradient,
    transfer_from,
)


class Deadlock(RuntimeError):
    """Some ranks would wait for ever."""


@dataclass(frozen=True)
class Span:
    action: Compute
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    spans: list[list[Span]]
    """When each rank computes what."""

    @property
    def bubble(self) -> float:
        """Idle time, as a share of the time that the busiest rank computes."""
        busy = max(sum(span.end - span.start for span in spans) for spans in self.spans)
        return max(spans[-1].end for spans in self.spans) / busy - 1

    @property
    def peak_activations(self) -> list[int]:
        """For each rank, the most forward passes that await their last gradient at one time."""
        return [_peak([type(span.action) for span in spans]) for spans in self.spans]


def _peak(kinds: list[type]) -> int:
    changes: dict[type, int] = {
        Forward: 1,
        WeightGradient if WeightGradient in kinds else Backward: -1,
    }
    return max(accumulate(changes.get(kind, 0) for kind in kinds))


def simulate(
    programs: Sequence[Sequence[Action]],
    chunks: int,
    forward: float = 1,
    backward: float = 2,
    in_step: bool = False,
    weight_share: float = 0.5,
    duration: Callable[[int, Compute], float] | None = None,
) -> Simulation:
    """Run each rank's list, where a chunk's passes take the given times and transfers none.

    A list of computation alone waits only for its inputs. An exchange blocks until the peers have
    started theirs, and is matched by order as NCCL does it. That is stricter than any backend, so
    lists that finish here cannot deadlock. With `in_step`, time is cut into rounds of one forward
    and one backward pass, and each pass waits for its part of a round. In a schedule that splits
    the backward pass, `weight_share` of its time goes to the weight gradients. Where stages differ,
    `duration(rank, action)` gives each action's time instead.
    """
    is_split = any(isinstance(action, WeightGradient) for action in programs[0])
    weight = backward * weight_share if is_split else 0
    costs: dict[type, float] = {
        Forward: forward,
        Backward: backward - weight,
        WeightGradient: weight,
    }
    run = _Run(programs, chunks, costs, in_step, duration)
    places = [0] * len(programs)
    progress = None
    while progress != (progress := (sum(places), run.postings)):
        for rank, program in enumerate(programs):
            while places[rank] < len(program) and run.attempt(rank, program[places[rank]]):
                places[rank] += 1
    stuck = [
        f"rank {rank} waits at {program[place]}"
        for rank, (program, place) in enumerate(zip(programs, places, strict=True))
        if place < len(program)
    ]
    if stuck:
        raise Deadlock("; ".join(stuck))
    return Simulation(run.spans)


class _Run:
    def __init__(
        self,
        programs: Sequence[Sequence[Action]],
        chunks: int,
        costs: dict[type, float],
        in_step: bool,
        duration: Callable[[int, Compute], float] | None,
    ) -> None:
        ranks = len(programs)
        self.duration = duration or (lambda _, action: costs[type(action)])
        self.communicates = any(isinstance(a, Exchange) for actions in programs for a in actions)
        self.received: set[tuple[int, Compute]] = set()
        self.ranks, self.chunks, self.costs, self.in_step = ranks, chunks, costs, in_step
        self.clocks = [0.0] * ranks
        self.spans: list[list[Span]] = [[] for _ in range(ranks)]
        self.ends: dict[tuple[int, Compute], float] = {}
        # For (source, destination, is the sending end): what was posted there, and when.
        self.queues: dict[tuple[int, int, bool], list[tuple[Transfer, float]]] = defaultdict(list)
        self.posted: dict[int, list[tuple[Transfer, bool, int]]] = {}
        self.postings = 0

    def attempt(self, rank: int, action: Action) -> bool:
        """Do the action if nothing holds it up, and say whether it was done."""
        if isinstance(action, Exchange):
            return self._exchange(rank, action)
        needs = self._needs(rank, action)
        if any(need not in self.ends for need in needs):
            return False
        from_elsewhere = any(source != rank for source, _ in needs)
        if self.communicates and from_elsewhere and (rank, action) not in self.received:
            return False
        start = max([self.clocks[rank], *(self.ends[need] for need in needs)])
        if self.in_step and not isinstance(action, WeightGradient):
            phase = 0 if isinstance(action, Forward) else self.costs[Forward]
            start += (phase - start) % sum(self.costs.values())
        self.clocks[rank] = self.ends[rank, action] = start + self.duration(rank, action)
        self.spans[rank].append(Span(action, start, self.clocks[rank]))
        return True

    def _needs(self, rank: int, action: Compute) -> list[tuple[int, Compute]]:
        """An action's input comes from where its opposite's result goes."""
        if isinstance(action, WeightGradient):
            return [(rank, Backward(action.microbatch, action.chunk))]
        is_forward = isinstance(action, Forward)
        opposite = (Backward if is_forward else Forward)(action.microbatch, action.chunk)
        needs: list[tuple[int, Compute]] = [] if is_forward else [(rank, opposite)]
        if (reply := transfer_from(rank, opposite, self.ranks, self.chunks)) is not None:
            needs.append((reply.destination, type(action)(action.microbatch, reply.consumer.chunk)))
        return needs

    def _exchange(self, rank: int, exchange: Exchange) -> bool:
        if rank not in self.posted:
            if any((rank, transfer.producer) not in self.ends for transfer in exchange.sends):
                return False
            self.postings += 1
            self.posted[rank] = [self._post(rank, transfer, True) for transfer in exchange.sends]
            self.posted[rank] += [self._post(rank, t, False) for t in exchange.receives]
        end = self.clocks[rank]
        for transfer, sending, index in self.posted[rank]:
            peers = self.queues[transfer.source, transfer.destination, not sending]
            if index >= len(peers):
                return False
            if peers[index][0] != transfer:
                raise Deadlock(f"{transfer} is matched with {peers[index][0]}")
            end = max(end, peers[index][1])
        self.clocks[rank] = end
        self.received.update((rank, transfer.consumer) for transfer in exchange.receives)
        del self.posted[rank]
        return True

    def _post(self, rank: int, transfer: Transfer, sending: bool) -> tuple[Transfer, bool, int]:
        queue = self.queues[transfer.source, transfer.destination, sending]
        queue.append((transfer, self.clocks[rank]))
        return transfer, sending, len(queue) - 1
