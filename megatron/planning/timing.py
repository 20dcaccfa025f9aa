"""The time of a step: the model's operations, each at its price, in the schedule's simulator."""

from functools import lru_cache, partial
from math import lcm, prod
from typing import NamedTuple

from megatron.model.attention import keys_seen
from megatron.model.block import Matrix
from megatron.model.context_attention import rounds_for
from megatron.pipeline.schedules import Backward, Compute, Forward, simulate
from megatron.planning.job import (
    Job,
    Layout,
    Ranks,
    Stage,
    Weights,
    by_kind,
    enough_microbatches,
    ranks_of,
)
from megatron.planning.machines import Machine, Passes
from megatron.planning.memory import activations_of, returns_freed_pages
from megatron.runtime import cpu

# Python's work around the kernels, in small operations: for each pass through a layer, through a
# stage (the batch, the mask, the timers), and through a unit of FSDP.
_LAYER_CALLS, _STAGE_CALLS, _FSDP_CALLS = 5, 15, 40
# The same for choosing and sorting the experts' tokens.
_ROUTING_CALLS = 30
# Small operations for each layer's dozen parameters in the update, and for the step's logging.
_UPDATE_CALLS, _STEP_CALLS = 60, 50
# A chunk's last bucket is complete only when its backward pass is.
_BUCKETS = 8
# A pass allocates this many times the bytes that are kept.
_ALLOCATED = 1.7


def _both(seconds: float) -> Passes:
    return Passes(seconds, seconds)


class _Parts:
    """The time of one microbatch in each part of the model, whose layers are like `layer`.

    `maps_pages` adds the page faults of a CPU rank that hands each large tensor back to the system.
    """

    def __init__(
        self, job: Job, layout: Layout, machine: Machine, maps_pages: bool, layer: int
    ) -> None:
        self._job, self._layout, self._machine = job, layout, machine
        self._made = activations_of(job, layout, machine.is_cpu, layer)
        self._maps_pages = maps_pages
        self.layer = self._layer(1.0, self._made.layer.kept)
        self.last_layer = self._layer(job.scored_share, self._made.last_layer.kept)
        self.head = self._head()
        elements = self._made.tokens * job.config.hidden_size
        summing = machine.all_reduce(elements * job.element_bytes, layout.tensor, 1)
        self.embedding = machine.kernel("residual", elements) * 3 + Passes(summing)

    def _layer(self, share: float, kept_bytes: float) -> Passes:
        """`share` of the tokens go on from attention's last matrix."""
        config, layout, machine, made = self._job.config, self._layout, self._machine, self._made
        *projections, dense = made.attention.matrices().values()
        in_mlp, tokens = list(made.mlp.matrices().values()), made.tokens
        passes = _both(machine.call * _LAYER_CALLS) + machine.kernel("norm", made.stream_elements)
        for matrix in projections:
            passes += self._linear(tokens, matrix)
        heads = config.num_attention_heads
        for count in (heads, config.num_query_groups or heads):  # of queries, and of keys
            elements = tokens * count * config.kv_channels / layout.tensor
            passes += machine.kernel("norm", elements) * config.qk_layernorm
            if config.rotates(made.attention.layer):
                passes += machine.kernel("rotation", elements)
        keeps = layout.recompute != "selective"
        if machine.is_cpu:
            keeps = made.attention.keeps_scores(made.microbatch)
        seen = partial(keys_seen, self._job.args.seq_length, not self._job.bert)
        in_window = seen(config.window(made.attention.layer)) / seen(None)
        attention = machine.attention(layout.micro_batch * heads // layout.tensor, keeps)
        passes += self._across_context(attention * (in_window / layout.context))

        for matrix in (dense, *in_mlp):
            passes += self._linear(share * tokens, matrix)
        stream = share * made.stream_elements
        passes += machine.kernel("norm", stream) + machine.kernel("residual", stream) * 2
        inner = sum(m.uses * m.inputs for m in in_mlp if m.split == "row") or in_mlp[-1].inputs
        passes += machine.kernel("activation", share * tokens * inner / layout.tensor)
        if any(matrix.experts for matrix in in_mlp):
            passes += self._routing(share * tokens)

        if self._maps_pages:
            # About half of the bytes are in tensors of each of these widths.
            widths = config.hidden_size, max(m.uses * m.outputs for m in in_mlp) / layout.tensor
            sizes = (tokens * width * self._job.element_bytes for width in widths)
            mapped = sum(size >= cpu.MAPPED_FROM_BYTES for size in sizes) / 2
            passes += _both(machine.fresh_pages(mapped * _ALLOCATED * kept_bytes))
            for matrix in (*projections, dense, *in_mlp):
                narrow, wide = sorted((matrix.inputs, matrix.outputs))
                passes += self._widening(tokens, narrow, wide / layout.tensor)
        return passes + Passes(backward=passes.forward * (layout.recompute == "full"))

    def _across_context(self, attention: Passes) -> Passes:
        """Attention with its transfers, of which all but one round's run beside it."""
        config, layout, machine, made = self._job.config, self._layout, self._machine, self._made
        if layout.context == 1:
            return attention
        group = layout.context, layout.tensor
        groups = (config.num_query_groups or config.num_attention_heads) // layout.tensor
        if layout.cp_comm_type == "a2a":
            copies = lcm(groups, layout.context) // groups
            size = 2 * made.queries + copies * made.keys_and_values
            rounds = rounds_for(copies * groups // layout.context)
            forward = backward = 2 * rounds * machine.all_to_all(size / (2 * rounds), *group)
        else:
            size, rounds = layout.context * made.keys_and_values, rounds_for(groups)
            forward = rounds * machine.all_gather(size / rounds, *group)
            backward = rounds * machine.all_to_all(size / rounds, *group)
            backward += forward * (layout.recompute != "full")

        def added(transfers: float, beside: float) -> float:
            hidable = machine.exposed(transfers * (1 - 1 / rounds), beside)
            return transfers / rounds + hidable + machine.stream(4 * size)

        extra = added(forward, attention.forward), added(backward, attention.backward)
        return attention + Passes(*extra)

    def _routing(self, tokens: float) -> Passes:
        """Each token's copies are gathered, sent to their experts and back, and added up."""
        config, layout, machine = self._job.config, self._layout, self._machine
        size = tokens * config.moe_router_topk * config.hidden_size * self._job.element_bytes
        seconds = machine.call * _ROUTING_CALLS + machine.stream(5 * size)
        if layout.expert > 1:
            seconds += machine.stream(5 * size) + machine.all_to_all(
                8, layout.expert, layout.tensor
            )
            seconds += 2 * machine.all_to_all(size, layout.expert, layout.tensor)
        return _both(seconds)

    def _linear(self, rows: float, matrix: Matrix) -> Passes:
        """The product, and the collectives around it."""
        machine, size, tensor = self._machine, self._job.element_bytes, self._layout.tensor
        is_column, splits_sequence = matrix.split == "column", self._layout.stream_shards > 1
        inputs = matrix.inputs // (tensor if matrix.split == "row" else 1)
        outputs = matrix.outputs // (tensor if is_column else 1)
        rows /= 1 if matrix.split else self._layout.stream_shards
        bias = (
            machine.stream(matrix.uses * rows * outputs * size) * self._job.config.add_bias_linear
        )
        held = matrix.held(self._layout.expert)  # with even loads, a rank gets as many as it sends
        passes = machine.linear(matrix.uses * rows / held, inputs, outputs) * held
        if rank := self._job.args.lora_rank:  # Neither the matrix nor its bias gets a gradient.
            passes = Passes(passes.forward, passes.backward)
            if matrix.split and not matrix.experts:
                passes += machine.linear(rows, inputs, rank) + machine.linear(rows, rank, outputs)
                passes += Passes(*(machine.stream(3 * rows * n * size) for n in (outputs, inputs)))
        else:
            passes += Passes(backward=bias)
        if tensor == 1 or matrix.split is None:
            return passes

        group = rows * (inputs if is_column else outputs) * size, tensor, 1
        gather = machine.all_gather(*group) * splits_sequence
        summing = (machine.reduce_scatter if splits_sequence else machine.all_reduce)(*group)
        if not is_column:
            return passes + Passes(machine.stream(2 * group[0]) + summing, gather)
        backward = machine.exposed(gather, passes.backward) + machine.exposed(
            summing, passes.weights
        )
        # A norm before it that sees a part of the sequence sums its own gradients.
        backward += machine.all_reduce(inputs * size, tensor, 1) * splits_sequence
        return passes + Passes(gather, backward)

    def _head(self) -> Passes:
        job, machine, tensor = self._job, self._machine, self._layout.tensor
        hidden, columns = job.config.hidden_size, job.vocab_rows(tensor)
        rows = max(1.0, self._made.tokens * job.scored_share)
        passes = machine.linear(rows, hidden, columns)
        if not job.trains_ends:
            passes = Passes(passes.forward, passes.backward)
        if not self._made.keeps_logits:  # Then no weight gradient can be deferred, either.
            passes = Passes(passes.forward, passes.total)
        summing = machine.all_reduce(rows * hidden * job.element_bytes, tensor, 1)
        norm = machine.kernel("norm", rows * hidden)
        passes += Passes(machine.all_gather(24 * rows, tensor, 1), summing)
        passes += norm + machine.kernel("loss", rows * columns)
        if job.bert:
            passes += machine.linear(rows, hidden, hidden) + norm * 2
        if self._maps_pages:  # for the logits, and for their blocks in fp32
            passes += Passes(machine.fresh_pages(rows * columns * (job.element_bytes + 4)))
            passes += self._widening(rows, hidden, columns)
        return passes

    def _widening(self, rows: float, inputs: float, outputs: float) -> Passes:
        """A CPU that lacks the type makes each product's operands and result in fp32."""
        seconds = self._machine.fresh_pages(4 * (inputs * outputs + rows * (inputs + outputs)))
        return Passes(seconds, seconds, seconds) * (
            not cpu.is_native(self._job.config.params_dtype)
        )


_parts = lru_cache(maxsize=1024)(_Parts)


def layer_seconds(job: Job, layout: Layout, machine: Machine) -> float:
    """The mean rank's time in its layers in a step, which no split or schedule can beat."""
    return job.microbatches(layout) * _all_layers(job, layout.layer_view, machine) / layout.pipeline


@lru_cache(maxsize=4096)
def _all_layers(job: Job, layout: Layout, machine: Machine) -> float:
    *others, last = (_parts(job, layout, machine, False, layer) for layer in job.like)
    return sum(parts.layer.total for parts in others) + last.last_layer.total


@lru_cache(maxsize=4096)
def _stage(
    job: Job,
    layout: Layout,
    machine: Machine,
    stage: Stage,
    in_layer: tuple[Weights, ...],
    in_ends: int,
) -> Passes:
    """One microbatch's time in a stage that has so many parameters in a layer, and besides."""
    maps_pages = machine.is_cpu and returns_freed_pages(layout)
    parts_of = partial(_parts, job, layout.layer_view, machine, maps_pages)
    parts, passes = parts_of(job.like[-1]), _both(machine.call * _STAGE_CALLS)
    for layer, count, weights in zip(job.kinds, stage.counts, in_layer, strict=True):
        passes += parts_of(layer).layer * count
        if layout.sharding == "fsdp":
            passes += _fsdp(job, layout, machine, weights, parts_of(layer).layer) * count
    if stage.first:
        passes += parts.embedding
    if stage.last:
        passes += parts.head + (parts.last_layer + parts.layer * -1) * bool(stage.layers)
    if layout.pipeline > 1:
        # Each pass has a tensor in and a tensor out, which use a link's two directions.
        size = activations_of(job, layout.layer_view, machine.is_cpu).stream
        scatters = job.args.scatter_gather_tensors_in_pipeline and not layout.sequence_parallel
        shares = layout.tensor if scatters else 1
        transfer = machine.send(size / shares, layout.devices) + machine.all_gather(size, shares, 1)
        passes += _both(transfer * (2 - stage.first - stage.last) / 2)
    if layout.sharding == "fsdp":
        passes += _fsdp(job, layout, machine, Weights(in_ends), Passes()) * (
            stage.first or stage.last
        )
    return passes


class _Spread(NamedTuple):
    """Some of a rank's weights, and the ranks that hold the same: every `stride`-th."""

    weights: int
    shards: int
    holders: int
    stride: int


def _spreads(layout: Layout, weights: Weights) -> list[_Spread]:
    dense = _Spread(sum(weights), layout.shards, layout.replicas, layout.tensor)
    if layout.expert == 1 or not weights.experts:
        return [dense]
    holders, stride = layout.replicas // layout.expert, layout.expert * layout.tensor
    experts = _Spread(weights.experts, layout.expert_shards, holders, stride)
    return [dense._replace(weights=weights.dense), experts]


def _fsdp(job: Job, layout: Layout, machine: Machine, unit: Weights, beside: Passes) -> Passes:
    """One unit's collectives and copies. Experts that only one rank holds take no part."""
    dense, *experts = _spreads(layout, unit)
    gather = reduce = own = gradients = 0.0
    for weights, shards, holders, stride in (dense, *(e for e in experts if e.shards > 1)):
        size = weights * job.element_bytes
        gather += machine.all_gather(size, shards, stride)
        reduce += machine.reduce_scatter(4 * weights, shards, stride)
        reduce += machine.all_reduce(4 * weights / shards, holders // shards, shards * stride)
        own += machine.call * _FSDP_CALLS + machine.stream(2 * size) + machine.fresh_pages(2 * size)
        gradients += machine.stream(16 * weights / shards) + machine.fresh_pages(8 * weights)
    if job.args.lora_rank:  # The few gradients that there are cost next to nothing.
        reduce = gradients = 0.0
    return Passes(
        own + machine.exposed(gather, beside.forward),
        own + gradients + machine.exposed(gather + reduce, beside.backward + beside.weights),
    )


class StepTime(NamedTuple):
    seconds: float
    bubble: float
    """Idle time in the schedule, as a share of the busiest rank's work."""


class PricedStep:
    def __init__(self, job: Job, layout: Layout, machine: Machine) -> None:
        self._job, self._layout, self._machine = job, layout, machine
        self._microbatches = job.microbatches(layout)
        self._splits_backward = layout.schedule == "zero-bubble"
        self._ranks = [(ranks, self._chunk_passes(ranks)) for ranks in ranks_of(job, layout)]
        self._tail = max(self._after_schedule(ranks, passes) for ranks, passes in self._ranks)

    def _chunk_passes(self, ranks: Ranks) -> list[Passes]:
        view, weights = self._layout.stage_view, (ranks.in_layer, ranks.other_parameters)
        return [_stage(self._job, view, self._machine, stage, *weights) for stage in ranks.stages]

    def least_seconds(self) -> float:
        """A quick lower bound: a rank's work, after the way to it and before the way back."""
        least = way = 0.0
        for ranks, passes in self._ranks:
            hop = passes[0].forward if self._splits_backward else passes[0].total
            way += hop * len(ranks.numbers)
            least = max(least, way - hop + self._microbatches * _work(passes))
        return least + self._tail

    def simulated(self) -> StepTime:
        layout = self._layout
        by_rank = [passes for ranks, passes in self._ranks for _ in ranks.numbers]

        def duration(rank: int, action: Compute) -> float:
            passes = by_rank[rank][action.chunk]
            if isinstance(action, Forward):
                return passes.forward
            if isinstance(action, Backward):
                return passes.backward + passes.weights * (not self._splits_backward)
            return passes.weights

        count = enough_microbatches(self._microbatches, layout.pipeline)
        programs = [layout.actions(rank, count) for rank in range(layout.pipeline)]
        spans = simulate(programs, layout.chunks, duration=duration).spans
        work = [_work(passes) for passes in by_rank]
        seconds = max(own[-1].end for own in spans) + (self._microbatches - count) * max(work)
        bubble = max(0.0, round(seconds / (self._microbatches * max(work)) - 1, 9))
        # Ranks that share a core fill each other's idle time.
        crowding = self._machine.ranks_per_core
        seconds = max(seconds, crowding * self._microbatches * sum(work) / len(work))
        return StepTime(max(seconds + crowding * self._tail, self.least_seconds()), bubble)

    def _after_schedule(self, ranks: Ranks, passes: list[Passes]) -> float:
        job, layout, machine = self._job, self._layout, self._machine
        size, trained = job.element_bytes, job.trained(ranks, layout.tensor)
        count, owned, spreads = sum(trained), trained.owned(layout), _spreads(layout, trained)
        seconds = machine.call * (_STEP_CALLS + _UPDATE_CALLS * ranks.layers)
        seconds += 2 * machine.all_reduce(8, layout.devices, 1)  # the norm, and the log

        if layout.sharding != "fsdp" and layout.replicas > 1:
            summing = 0.0
            for weights, shards, holders, stride in spreads:
                collective = machine.reduce_scatter if shards == holders else machine.all_reduce
                summing += _BUCKETS * collective(4 * weights / _BUCKETS, holders, stride)
            beside = sum(p.weights + p.backward * (not self._splits_backward) for p in passes)
            seconds += summing / _BUCKETS + machine.stream(8 * owned)
            seconds += machine.exposed(summing * (1 - 1 / _BUCKETS), beside)
        is_end = ranks.stages[0].first or ranks.stages[-1].last
        sums_copies = job.trains_ends and not job.config.untie_embeddings_and_output_weights
        if layout.pipeline > 1 and is_end and sums_copies:
            table = job.vocab_rows(layout.tensor) * job.config.hidden_size / layout.shards
            seconds += machine.all_reduce(4 * table, 2, layout.devices // 2)

        # Zeroing the gradients, their norm, clipping, and rounding the master weights.
        traffic = 4 * (owned if layout.sharding == "fsdp" else count)
        traffic += owned * (4 + 8 + (4 + size) * (size < 4))
        seconds += machine.stream(traffic) + machine.update(owned, layout.offload)
        seconds += _orthogonalizing(job, layout, machine, ranks)
        if layout.sharding == "optimizer":
            gather = sum(
                machine.all_gather(size * s.weights / _BUCKETS, s.shards, s.stride) for s in spreads
            )
            seconds += machine.exposed(_BUCKETS * gather, sum(p.forward for p in passes))
        return seconds


def _orthogonalizing(job: Job, layout: Layout, machine: Machine, ranks: Ranks) -> float:
    """Muon's work on a rank's share of the matrices, and their ways there and back."""
    if not (shapes := job.orthogonalized(ranks.counts)):
        return 0.0
    each = [
        job.args.muon_num_ns_steps * machine.linear(short, short, 2 * long + short).forward
        for short, long in map(sorted, shapes)
    ]
    members, replicas = layout.shards * layout.tensor, layout.replicas // layout.shards
    held = job.orthogonalized(ranks.counts, layout.expert)
    size = by_kind(list(held.values()), map(prod, held)) / members
    size *= 4 if machine.is_cpu else job.element_bytes
    transfers = 2 * machine.all_gather(size / replicas, members, 1)
    transfers += machine.all_gather(size, replicas, members)
    return max(by_kind(list(shapes.values()), each) / (members * replicas), *each) + transfers


def _work(passes: list[Passes]) -> float:
    return sum(chunk.total for chunk in passes)
