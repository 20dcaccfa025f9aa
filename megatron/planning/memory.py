"""The peak memory of a layout's fullest rank, from the tensors as our kernels make them."""

from argparse import Namespace
from functools import lru_cache
from itertools import compress, zip_longest
from math import prod
from typing import Any, NamedTuple

from megatron.kernels.blocked_attention import QUERY_BLOCK
from megatron.kernels.loss import MAX_KEPT_LOGIT_BYTES, WIDENED_LOGITS_CPU, WIDENED_LOGITS_GPU
from megatron.kernels.matmul import TEMPORARY_ELEMENTS, WIDENED_ELEMENTS
from megatron.model import BertModel, TransformerConfig
from megatron.model.block import Matrix, Microbatch
from megatron.model.blocks import NORMS, attention_of, mlp_of
from megatron.model.module import is_stock
from megatron.optimizer.muon import round_elements
from megatron.pipeline.schedules import Backward, Forward
from megatron.planning.job import (
    BertHeads,
    Job,
    Layout,
    Ranks,
    Stage,
    Weights,
    by_kind,
    enough_microbatches,
    ranks_of,
)
from megatron.runtime import cpu, device
from megatron.runtime.console import print_rank_0

CPU_RUNTIME_BYTES = 320 * 2**20
"""What Python, PyTorch's CPU build and this package keep resident, where that is not measured."""

# glibc seldom fits an aligned block into the room that one of its size has left. So a heap that
# keeps its pages has gaps: these multiples of all that comes and goes, of a layer's temporaries,
# and of the logits.
_GAPS_IN_ALL, _GAPS_IN_LAYER, _GAPS_IN_LOGITS = 0.1, 2.5, 0.75
# Tensors on their way between stages.
_IN_TRANSIT = 3
# Of a layer's keys and values from all context ranks: as they arrive, and their gradients as those
# leave and arrive. The rounds of heads keep the three from being whole at one time.
_COPIES_OF_GATHERED = 2
# Of a round's matrices: as they arrive, put together, and in the Newton-Schulz steps.
_COPIES_IN_MUON = 5


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    workspace: int
    """Temporaries, gathered weights, and on a CPU the gaps in the heap."""
    runtime: int

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        kinds = (f"{kind} {size / 2**30:.2f}" for kind, size in self._asdict().items() if size)
        return f"{self.total / 2**30:.2f} GiB ({', '.join(kinds)})"


class Footprint(NamedTuple):
    kept: float
    """From the forward pass to the backward pass."""
    deferred: float
    """From there to a weight gradient that was put off."""
    passing: float
    """On top of that, while the backward pass runs."""


class Activations:
    """The bytes of the tensors that one microbatch makes on one rank, in layers like `layer`."""

    def __init__(self, job: Job, layout: Layout, on_cpu: bool, layer: int = 0) -> None:
        self.job, self.layout, self.on_cpu = job, layout, on_cpu
        config, size = job.config_under(layout), job.element_bytes
        length = -(-job.args.seq_length // layout.context)
        self.attention, self.mlp = attention_of(config, layer), mlp_of(config, layer)
        self.microbatch = Microbatch(
            layout.micro_batch, length, layout.tensor, not job.bert, on_cpu
        )
        self.tokens = layout.micro_batch * length
        *_, dense = self.attention.matrices().values()
        self.queries = self.tokens * dense.inputs * size / layout.tensor
        heads = config.num_attention_heads
        self.keys_and_values = 2 * self.queries * (config.num_query_groups or heads) / heads
        self.stream_elements = self.tokens * config.hidden_size / layout.stream_shards

        # What is kept of each element of the residual stream, by a norm and by a dropout.
        stream_size = 4 if config.fp32_residual_connection else size
        self._norm = NORMS[config.normalization].input_bytes(stream_size, on_cpu)
        self._dropout = (size if on_cpu else 1) * (config.hidden_dropout > 0)
        self.stream = self.stream_elements * stream_size
        # A stage's layers share rope's two tables, and on a CPU the bias of the causal triangle.
        tables = 2 * self.tokens * config.rotary_width * (config.position_embedding_type == "rope")
        self.causal_bias = 4 * min(length, QUERY_BLOCK) ** 2 * (on_cpu and not job.bert)
        self.positions = 4 * tables + self.causal_bias
        self.embedding = self.stream_elements * (
            self._dropout + config.norms_embeddings * self._norm
        )

        logits = self.tokens * job.scored_share * job.vocab_rows(layout.tensor) * size
        self.keeps_logits = logits <= MAX_KEPT_LOGIT_BYTES
        self.logits = logits if self.keeps_logits else MAX_KEPT_LOGIT_BYTES / 4  # at one time

        self.layer, self.last_layer = self._layer(1.0), self._layer(job.scored_share)
        self.head = self._head()

    def _layer(self, share: float) -> Footprint:
        """`share` of the tokens go on from attention's last matrix."""
        size, split = self.job.element_bytes, self.tokens / self.layout.tensor
        stream, whole = self.stream_elements, self.tokens * self.job.config.hidden_size
        *projections, dense = self.attention.matrices().values()
        in_mlp = list(self.mlp.matrices().values())
        attention, attention_passing = self.attention.activation_bytes(self.microbatch)
        if (ranks := self.layout.context) > 1:
            attention += self.queries  # the rounds' outputs, beside the tensor that joins them
            if self.layout.cp_comm_type == "a2a":
                attention_passing += 2 * (self.queries + self.keys_and_values)
            else:
                attention_passing += _COPIES_OF_GATHERED * ranks * self.keys_and_values
        mlp, mlp_passing = self.mlp.activation_bytes(self.microbatch)

        normed, context = stream * (self._norm + size), size * split * dense.inputs
        after = context + normed + 2 * stream * self._dropout + mlp
        kept = normed + attention - context + share * after

        def operands(matrix: Matrix) -> float:
            """A weight's gradient needs the matrix's input, and the gradient of its output."""
            copies = matrix.uses if self.layout.expert > 1 else 1  # which have travelled
            if matrix.split == "row":
                return split * matrix.uses * matrix.inputs + copies * whole
            if matrix.split == "column":
                return (
                    copies * whole if matrix.experts else stream
                ) + split * matrix.uses * matrix.outputs
            return self.tokens / self.layout.stream_shards * (matrix.inputs + matrix.outputs)

        deferred = sum(map(operands, projections)) + share * sum(map(operands, [dense, *in_mlp]))
        stacked = 0 if self.on_cpu else self.layout.expert  # A GPU takes all experts at once.
        largest = max(
            m.inputs * m.outputs * (m.held(stacked) if stacked else 1)
            for m in (*projections, dense, *in_mlp)
        )
        passing = max(mlp_passing, attention_passing) + 2 * size * whole
        passing += self._temporaries(
            largest // self.layout.tensor, split * max(m.outputs for m in in_mlp)
        )
        return Footprint(kept, size * deferred, passing)

    def _head(self) -> Footprint:
        """The final norm, the output layer and the loss."""
        job, size, logits = self.job, self.job.element_bytes, self.logits
        hidden = size * self.tokens * job.config.hidden_size
        kept = self.stream_elements * self._norm * job.scored_share
        kept += hidden * (1 + 4 * job.scored_share if job.bert else 1)
        widened = WIDENED_LOGITS_CPU if self.on_cpu else WIDENED_LOGITS_GPU
        table = job.vocab_rows(self.layout.tensor) * job.config.hidden_size
        passing = hidden + 2 * 4 * min(logits / size, widened)
        passing += self._temporaries(table, logits / size)
        if self.keeps_logits:
            return Footprint(kept + logits, hidden + logits, passing)
        # A piece of the logits is made while the one before it is still alive.
        return Footprint(kept, 0, passing + 2 * logits)

    def _temporaries(self, weights: int, results: float) -> float:
        """A CPU makes a 16-bit weight gradient before it adds it, and some widen the operands."""
        if self.job.element_bytes == 4 or not self.on_cpu:
            return 0
        if cpu.is_native(self.job.config.params_dtype):
            return 2 * min(weights, TEMPORARY_ELEMENTS)
        return 4 * (weights + min(results, WIDENED_ELEMENTS))


activations_of = lru_cache(maxsize=1024)(Activations)


class _Held(NamedTuple):
    """What awaits one kind of pass, summed over the microbatches."""

    segments: int = 0
    """Runs of layers that are recomputed together."""
    stages: int = 0
    embeddings: int = 0
    heads: int = 0
    layers: tuple[int, ...] = ()
    """Of each kind."""

    @property
    def flat(self) -> tuple[int, ...]:
        return *self.layers, *self[:4]

    def plus(self, more: "_Held", times: int) -> "_Held":
        pairs = zip_longest(self.layers, more.layers, fillvalue=0)
        return _Held(
            self.segments + times * more.segments,
            self.stages + times * more.stages,
            self.embeddings + times * more.embeddings,
            self.heads + times * more.heads,
            tuple(a + times * b for a, b in pairs),
        )


_Moment = tuple[_Held, _Held]
"""What awaits its backward pass, and what awaits its weight gradient."""


def returns_freed_pages(layout: Layout) -> bool:
    """On a CPU, as start-up chooses."""
    return layout.sharding == "fsdp" or layout.stream_shards > 1


def peak_memory(job: Job, layout: Layout, on_cpu: bool, runtime: int = 0) -> Memory:
    """Of ranks that hold the same, the first has the most microbatches under way, and the last the
    most weight gradients put off."""
    microbatches = enough_microbatches(job.microbatches(layout), layout.pipeline)
    order = Layout(pipeline=layout.pipeline, chunks=layout.chunks, schedule=layout.schedule)
    together = job.args.checkpoint_num_layers
    estimates = (
        _memory(job, layout, ranks, on_cpu, runtime, moment)
        for ranks in ranks_of(job, layout)
        for rank in {ranks.numbers[0], ranks.numbers[-1]}
        for moment in _fullest_moments(order, rank, ranks.stages, microbatches, together)
    )
    return max(estimates, key=sum)


def least_memory(job: Job, layout: Layout, on_cpu: bool, runtime: int) -> int:
    """A quick lower bound of the peak: the first rank, once it has filled the pipeline."""
    ranks = ranks_of(job, layout)[0]
    count = min(job.microbatches(layout), layout.pipeline)
    held = _Held().plus(_held_by(ranks.stages[0], job.args.checkpoint_num_layers), count)
    return _memory(job, layout, ranks, on_cpu, runtime, (held, _Held())).total


def _held_by(stage: Stage, together: int) -> _Held:
    return _Held(-(-stage.layers // together), 1, stage.first, stage.last, stage.counts)


@lru_cache(maxsize=4096)
def _fullest_moments(
    layout: Layout, rank: int, stages: tuple[Stage, ...], microbatches: int, together: int
) -> list[_Moment]:
    """Those at which the rank holds, of some kind of thing, more than at any fuller one."""
    program = layout.actions(rank, microbatches)
    defers = not all(isinstance(action, Forward | Backward) for action in program)
    sizes = [_held_by(stage, together) for stage in stages]
    waiting = deferred = _Held().plus(sizes[0], 0)
    moments = set()
    for action in program:
        size = sizes[action.chunk]
        if isinstance(action, Forward):
            waiting = waiting.plus(size, 1)
        elif isinstance(action, Backward):
            waiting, deferred = waiting.plus(size, -1), deferred.plus(size, defers)
        else:
            deferred = deferred.plus(size, -1)
        moments.add((waiting, deferred))

    fullest: dict[tuple[int, ...], _Moment] = {}
    for flat, moment in sorted(((a.flat + b.flat, (a, b)) for a, b in moments), reverse=True):
        if not any(all(map(int.__le__, flat, other)) for other in fullest):
            fullest[flat] = moment
    return list(fullest.values())


def _memory(
    job: Job, layout: Layout, ranks: Ranks, on_cpu: bool, runtime: int, moment: _Moment
) -> Memory:
    made, (waiting, deferred) = activations_of(job, layout.layer_view, on_cpu, job.like[-1]), moment
    layers = [activations_of(job, layout.layer_view, on_cpu, layer).layer for layer in job.kinds]
    own, head, size = list(compress(layers, ranks.counts)), made.head, job.element_bytes
    in_layers = passing = max((layer.passing for layer in own), default=0.0)
    if layout.recompute == "full":
        kept = waiting.segments * made.stream
        if job.config.distribute_checkpointed_activations:
            kept *= layout.stream_shards / layout.tensor
        longest = max(stage.layers for stage in ranks.stages)
        largest = max((layer.kept for layer in own), default=0.0)
        in_layers += largest * min(job.args.checkpoint_num_layers, longest)
    else:
        kept = by_kind(waiting.layers, (layer.kept for layer in layers))
        spared = made.layer.kept - made.last_layer.kept
        kept -= waiting.heads * bool(ranks.stages[-1].layers) * spared
    kept += waiting.embeddings * made.embedding
    kept += waiting.heads * head.kept + (waiting.stages - waiting.heads) * made.stream
    kept += waiting.stages * made.positions + deferred.stages * made.causal_bias
    kept += by_kind(deferred.layers, (layer.deferred for layer in layers))
    kept += deferred.heads * head.deferred

    workspace = in_layers
    if waiting.heads and not deferred.stages:
        # The logits are gone by the time that the layers' backward passes need room.
        workspace = max(head.passing, in_layers - head.kept)
    workspace += _IN_TRANSIT * made.stream * (layout.pipeline > 1)
    if layout.sharding == "fsdp":
        # The ends' whole weights and gradients lie beside the layer in use and the next. A unit is
        # gathered into one buffer and copied out, and its gradients are copied to be reduced.
        units = compress(ranks.in_layer, ranks.counts)
        unit = max((w.dense + w.experts * (layout.expert_shards > 1) for w in units), default=0)
        ends = ranks.other_parameters
        in_units = unit * (2 * size + (0 if job.args.lora_rank else size + 4))
        workspace += ends * size * (1 + job.trains_ends) + max(ends * 4 * job.trains_ends, in_units)
    if on_cpu and not returns_freed_pages(layout):
        workspace += _GAPS_IN_ALL * (kept + workspace)
        workspace += _GAPS_IN_LAYER * passing
        workspace += _GAPS_IN_LOGITS * made.logits * bool(waiting.heads)
    # The update comes when the activations are gone.
    workspace = max(workspace, _orthogonalizing_bytes(job, layout, ranks, on_cpu) - kept)

    def held(weights: Weights) -> float:
        return weights.owned(layout) if layout.sharding == "fsdp" else sum(weights)

    weights = size * (held(ranks.weights) + held(Weights(job.adapters(ranks, layout.tensor))))
    trained, moments = job.trained(ranks, layout.tensor), job.moments(ranks, layout)
    tensors = moments + (size < 4)
    if layout.offload:  # to a host that on a CPU is the rank itself, with a gradient of its own
        tensors = (moments + 2) * on_cpu
    state = 4 * tensors * trained.owned(layout)
    return Memory(*map(round, (weights, 4 * held(trained), state, kept, workspace, runtime)))


def _orthogonalizing_bytes(job: Job, layout: Layout, ranks: Ranks, on_cpu: bool) -> float:
    shapes = job.orthogonalized(ranks.counts)
    share = by_kind(list(shapes.values()), map(prod, shapes)) / (layout.replicas * layout.tensor)
    elements = max([min(share, round_elements(on_cpu)), *map(prod, shapes)])
    return _COPIES_IN_MUON * elements * (4 if on_cpu else job.element_bytes)


def print_memory_estimate(args: Namespace, chunk: Any) -> None:
    """At start-up. It says nothing unless the unwrapped chunk is the GPT or BERT of the flags."""
    sizes = args.num_layers, args.hidden_size, args.seq_length, args.padded_vocab_size
    if args.rank != 0 or not is_stock(chunk) or None in sizes:
        return
    if chunk.language_model.config != TransformerConfig.from_args(args):
        return
    is_bert, on_cpu = isinstance(chunk, BertModel), not device.is_accelerator()
    bert = BertHeads(chunk.num_tokentypes, chunk.add_binary_head) if is_bert else None
    job, layout = Job(args, args.global_batch_size, bert), Layout.from_args(args)
    memory = peak_memory(job, layout, on_cpu, CPU_RUNTIME_BYTES * on_cpu)
    besides = ", besides what distillation takes" if args.distill_teacher else ""
    print_rank_0(f"> estimated peak memory of the fullest rank: {memory}{besides}")
