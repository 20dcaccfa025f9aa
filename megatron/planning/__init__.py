"""Predicting a run's memory and speed, without a model or data. `megatron plan` is its interface.

`job` says what is trained, how it is laid out, and what each rank then holds. `memory` and `timing`
price that, the latter on a machine: a data sheet (`machines`) or this one (`local`). `Search` finds
the fastest layouts that fit. A block's figures come from its entry in the model's tables.
`sizing` proposes a job from a number of parameters. `command` reads a job from flags, and
`report`, `proposal` and `remedies` word the answer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from heapq import heapify, heappop, heappush
from itertools import product
from math import gcd, inf, lcm
from operator import attrgetter
from typing import Any, NamedTuple

from megatron.model.blocks import attention_of
from megatron.mpu.topology import chunks_per_rank, divisors
from megatron.pipeline.schedules import SCHEDULES
from megatron.planning.job import Job, Layout
from megatron.planning.machines import Machine
from megatron.planning.memory import Memory, least_memory, peak_memory
from megatron.planning.timing import PricedStep, StepTime, layer_seconds

MAX_CHUNKS, MAX_MICRO_BATCH = 8, 256
MIN_CONTEXT_TOKENS = 4096
"""A sequence is split only while it leaves each context rank this many tokens."""
_NEVER_SEARCHED = "shard_size", "offload", "cp_comm_type"
_KIND = attrgetter("tensor", "pipeline", "context", "expert", "chunks", "schedule", "micro_batch")


class Prediction(NamedTuple):
    layout: Layout
    memory: Memory
    timing: StepTime
    batch: int

    @property
    def seconds_per_sample(self) -> float:
        return self.timing.seconds / self.batch


def predict(job: Job, layout: Layout, machine: Machine) -> Prediction:
    memory = peak_memory(job, layout, machine.is_cpu, machine.runtime_bytes)
    return Prediction(
        layout, memory, PricedStep(job, layout, machine).simulated(), job.batch(layout)
    )


@dataclass(frozen=True)
class Search:
    job: Job
    machine: Machine
    devices: int
    fixed: Mapping[str, Any]
    """Fields of `Layout`."""
    accepts: Callable[[Layout], bool]
    """Whether training would. It is asked only about layouts that are in the running."""

    @property
    def least_devices(self) -> int:
        size = defaultdict(lambda: 1, self.fixed)
        return size["tensor"] * size["pipeline"] * lcm(size["context"], size["expert"])

    def fastest(self, count: int) -> list[Prediction]:
        """Best first. Of layouts that differ only in their options for memory, one is listed."""
        job, machine = self.job, self.machine
        best: dict[Any, Prediction] = {}
        to_beat = inf
        for least, layout in self._most_promising():
            if least >= to_beat:
                break
            kind = _KIND(layout)
            rival = best[kind].seconds_per_sample if kind in best else inf
            if least >= rival or not self._fits(layout) or not self.accepts(layout):
                continue
            if (prediction := predict(job, layout, machine)).seconds_per_sample < rival:
                best[kind] = prediction
                times = sorted(found.seconds_per_sample for found in best.values())
                to_beat = times[count - 1] if len(times) >= count else inf
        return sorted(best.values(), key=lambda found: found.seconds_per_sample)[:count]

    def _most_promising(self) -> Iterator[tuple[float, Layout]]:
        """Layouts that may fit, by the least that a sample can take.

        A rough bound orders them first, so that most never need the closer one.
        """
        job, machine = self.job, self.machine
        queue = [
            (layer_seconds(job, layout, machine) / job.batch(layout), order, False, layout)
            for order, layout in enumerate(self.layouts())
        ]
        heapify(queue)
        while queue:
            least, order, is_close, layout = heappop(queue)
            if is_close:
                yield least, layout
            elif self._least_memory(layout) <= machine.usable_bytes:
                least = PricedStep(job, layout, machine).least_seconds() / job.batch(layout)
                heappush(queue, (least, order, True, layout))

    def smallest(self) -> tuple[Layout, Memory] | None:
        """The layout that needs the least memory, or None if training accepts none."""
        found, to_beat = None, inf
        bounded = ((self._least_memory(layout), layout) for layout in self.layouts())
        for least, layout in sorted(bounded, key=lambda entry: entry[0]):
            if least >= to_beat:
                break
            if (memory := self._memory(layout)).total < to_beat and self.accepts(layout):
                found, to_beat = (layout, memory), memory.total
        return found

    def has_room(self) -> bool:
        usable = self.machine.usable_bytes
        layouts = (layout for layout in self.layouts() if self._least_memory(layout) <= usable)
        return any(self._fits(layout) and self.accepts(layout) for layout in layouts)

    def _least_memory(self, layout: Layout) -> int:
        return least_memory(self.job, layout, self.machine.is_cpu, self.machine.runtime_bytes)

    def _memory(self, layout: Layout) -> Memory:
        return peak_memory(self.job, layout, self.machine.is_cpu, self.machine.runtime_bytes)

    def _fits(self, layout: Layout) -> bool:
        return self._memory(layout).total <= self.machine.usable_bytes

    def _choices(self, name: str, *values: Any) -> tuple[Any, ...]:
        return (self.fixed[name],) if name in self.fixed else values

    def layouts(self) -> Iterator[Layout]:
        """Plainer ones first, so that they win a tie."""
        # A GPU's attention keeps no scores in any case.
        recomputations = ("none", "selective", "full") if self.machine.is_cpu else ("none", "full")
        for grid in self._grids():
            shardings = ["none"] * ("shard_size" not in self.fixed)
            shardings += ["optimizer", "fsdp"] * (grid.replicas > 1 or not shardings)
            for cut, recompute, sharding, splits_sequence in product(
                self._cuts(grid.pipeline),
                self._choices("recompute", *recomputations),
                self._choices("sharding", *shardings),
                self._choices("sequence_parallel", *(False, True)[: 1 + (grid.tensor > 1)]),
            ):
                if sharding != "fsdp" or not (grid.offload or cut["schedule"] == "zero-bubble"):
                    options = {"recompute": recompute, "sharding": sharding}
                    yield replace(grid, **cut, **options, sequence_parallel=splits_sequence)

    def _grids(self) -> Iterator[Layout]:
        job, config = self.job, self.job.config
        groups = config.num_query_groups or config.num_attention_heads
        in_experts = config.moe_ffn_hidden_size, config.moe_shared_expert_intermediate_size
        in_attention = [
            m.outputs for m in attention_of(config).matrices().values() if m.split == "column"
        ]
        split_sizes = gcd(groups, config.ffn_hidden_size, *in_attention, *filter(None, in_experts))
        # Every batch of a ramp must divide too.
        batch = gcd(job.global_batch or 0, *map(int, (job.args.rampup_batch_size or ())[:2]))
        as_given = {k: self.fixed[k] for k in _NEVER_SEARCHED if k in self.fixed}
        stages = (n for n in divisors(self.devices) if n <= config.num_layers)
        most_context = max(1, job.args.seq_length // MIN_CONTEXT_TOKENS)
        for tensor, pipeline, context in product(
            self._choices("tensor", *divisors(split_sizes)),
            self._choices("pipeline", *stages),
            self._choices("context", *(n for n in divisors(self.devices) if n <= most_context)),
        ):
            data, rest = divmod(self.devices, tensor * pipeline * context)
            replicas = data * context
            if rest or batch % data or replicas % as_given.get("shard_size", 1):
                continue
            sizes = (n for n in divisors(batch // data) if n <= MAX_MICRO_BATCH)
            experts = self._choices("expert", *divisors(gcd(config.num_experts or 1, replicas)))
            for expert, size in product(experts, self._choices("micro_batch", *sizes)):
                if batch % (size * data) == 0 and replicas % expert == 0:
                    axes = {"expert": expert, "context": context}
                    yield Layout(tensor, pipeline, data, size, **axes | as_given)

    def _cuts(self, ranks: int) -> Iterator[dict[str, Any]]:
        """The ways to share out the layers and to schedule them."""
        layers, given = self.job.config.num_layers, self.fixed.get("split")
        lengths = {-(-layers // (ranks * chunks)) for chunks in range(2, MAX_CHUNKS + 1)}
        if ranks == 1 or layers < 2 * ranks or isinstance(given, tuple):
            lengths = set()
        for length in self._choices("layers_per_chunk", None, *sorted(lengths, reverse=True)):
            chunks = chunks_per_rank(layers, ranks, length) if length else 1
            if isinstance(given, tuple):
                chunks = chunks if length else len(given) // ranks
                if len(given) != ranks * chunks:
                    continue
            is_plain = ranks == 1 or chunks > 1
            is_even = ranks > 1 and layers % (ranks * chunks) == 0
            for schedule, split in product(
                self._choices("schedule", *(["1f1b"] if is_plain else SCHEDULES)),
                self._choices("split", *(None, "auto")[: 1 + is_even]),
            ):
                if not (length or chunks > 1) or (ranks > 1 and schedule == "1f1b"):
                    cut = {"schedule": schedule, "split": split}
                    yield cut | {"chunks": chunks, "layers_per_chunk": length}
