"""The time of one microbatch in one stage: the operations of the model, each at its price."""

from functools import lru_cache

from megatron.planning import _activations, _pages
from megatron.planning._job import Job, Layout
from megatron.planning._machine import Machine, Passes
from megatron.planning._memory import returns_freed_pages
from megatron.planning._stages import Ranks, Stage

# Python's work around the kernels, in small operations: for each pass through a layer, through a
# stage (the batch, the mask, the timers), and through a unit of FSDP.
_LAYER_CALLS, _STAGE_CALLS, _FSDP_CALLS = 5, 15, 40


def layer_seconds(job: Job, layout: Layout, machine: Machine) -> float:
    """The mean rank's time in its layers in a step, which no split or schedule can beat."""
    layer, last_layer, *_ = _parts(job, layout.layer_view, machine, False)
    work = (job.config.num_layers - 1) * layer.total + last_layer.total
    return job.microbatches(layout) * work / layout.pipeline


def chunk_passes(job: Job, layout: Layout, machine: Machine, ranks: Ranks) -> list[Passes]:
    weights = ranks.layer_parameters, ranks.other_parameters
    return [_stage(job, layout.stage_view, machine, stage, *weights) for stage in ranks.stages]


@lru_cache(maxsize=4096)
def _stage(
    job: Job, layout: Layout, machine: Machine, stage: Stage, in_layer: int, in_ends: int
) -> Passes:
    view = layout.layer_view
    maps_pages = machine.is_cpu and returns_freed_pages(layout)
    layer, last_layer, embedding, head = _parts(job, view, machine, maps_pages)
    passes = _both(machine.call * _STAGE_CALLS) + layer * stage.layers
    if stage.first:
        passes += embedding
    if stage.last:
        passes += head + (last_layer + layer * -1) * bool(stage.layers)
    if layout.pipeline > 1:
        passes += _both(_between_stages(job, layout, machine) * (2 - stage.first - stage.last) / 2)
    if layout.sharding == "fsdp":
        passes += _fsdp(job, layout, machine, in_layer, layer) * stage.layers
        passes += _fsdp(job, layout, machine, in_ends, Passes()) * (stage.first or stage.last)
    return passes


def exposed(machine: Machine, communication: float, computation: float) -> float:
    """What communication adds to the computation that it runs beside."""
    return communication - machine.hidden_share * min(communication, computation)


def _both(seconds: float) -> Passes:
    return Passes(seconds, seconds)


@lru_cache(maxsize=1024)
def _parts(job: Job, layout: Layout, machine: Machine, maps_pages: bool) -> list[Passes]:
    """A layer, the last layer, the embedding and the head."""
    layers = []
    for share in (1.0, job.scored_share):
        layer = _layer(job, layout, machine, share)
        layer += _pages.in_layer(job, layout, machine, share) * maps_pages
        layers.append(layer + Passes(backward=layer.forward * (layout.recompute == "full")))
    head = _head(job, layout, machine) + _pages.in_head(job, layout, machine) * maps_pages
    return [*layers, _embedding(job, layout, machine), head]


def _layer(job: Job, layout: Layout, machine: Machine, share: float) -> Passes:
    """`share` of the tokens go on after attention."""
    config, tensor = job.config, layout.tensor
    tokens = layout.micro_batch * job.seq_length
    stream = config.hidden_size / layout.stream_shards
    projection, dense, widening, narrowing = job.matrices
    passes = _both(machine.call * _LAYER_CALLS) + machine.kernel("norm", tokens * stream)
    passes += _column_split(job, layout, machine, tokens, *projection)
    for width in (job.query_width, job.key_width):
        passes += machine.kernel("norm", tokens * width / tensor) * config.qk_layernorm
        if config.position_embedding_type == "rope":
            passes += machine.kernel("rotation", tokens * width / tensor)
    keeps = layout.recompute != "selective"
    keeps = _activations.keeps_scores(job, layout) if machine.is_cpu else keeps
    passes += machine.attention(layout.micro_batch * config.num_attention_heads // tensor, keeps)

    rows = tokens * share
    passes += _row_split(job, layout, machine, rows, *dense)
    passes += machine.kernel("norm", rows * stream) + machine.kernel("residual", rows * stream) * 2
    passes += _column_split(job, layout, machine, rows, *widening)
    passes += machine.kernel("activation", rows * config.ffn_hidden_size / tensor)
    return passes + _row_split(job, layout, machine, rows, *narrowing)


def _linear(job: Job, machine: Machine, rows: float, inputs: int, outputs: int) -> Passes:
    bias = machine.stream(rows * outputs * job.element_bytes) * job.config.add_bias_linear
    return machine.linear(rows, inputs, outputs) + Passes(backward=bias)


def _column_split(
    job: Job, layout: Layout, machine: Machine, rows: float, inputs: int, outputs: int
) -> Passes:
    passes = _linear(job, machine, rows, inputs, outputs // layout.tensor)
    group = rows * inputs * job.element_bytes, layout.tensor, 1
    if layout.stream_shards == 1:
        return passes + Passes(0, exposed(machine, machine.all_reduce(*group), passes.weights))
    gather = machine.all_gather(*group)
    backward = exposed(machine, gather, passes.backward)
    backward += exposed(machine, machine.reduce_scatter(*group), passes.weights)
    # The norm before it sums its own gradients.
    backward += machine.all_reduce(inputs * job.element_bytes, layout.tensor, 1)
    return passes + Passes(gather, backward)


def _row_split(
    job: Job, layout: Layout, machine: Machine, rows: float, inputs: int, outputs: int
) -> Passes:
    passes = _linear(job, machine, rows, inputs // layout.tensor, outputs)
    if layout.tensor == 1:
        return passes
    size = rows * outputs * job.element_bytes
    group, copy = (size, layout.tensor, 1), machine.stream(2 * size)
    if layout.stream_shards == 1:
        return passes + Passes(copy + machine.all_reduce(*group))
    return passes + Passes(copy + machine.reduce_scatter(*group), machine.all_gather(*group))


def _embedding(job: Job, layout: Layout, machine: Machine) -> Passes:
    elements = layout.micro_batch * job.seq_length * job.config.hidden_size
    summing = machine.all_reduce(elements * job.element_bytes, layout.tensor, 1)
    return machine.kernel("residual", elements) * 3 + Passes(summing)


def _head(job: Job, layout: Layout, machine: Machine) -> Passes:
    hidden, columns = job.config.hidden_size, job.vocab_rows(layout.tensor)
    rows = max(1.0, layout.micro_batch * job.seq_length * job.scored_share)
    passes = machine.linear(rows, hidden, columns)
    if not _activations.keeps_logits(job, layout):  # then nothing can be put off, either
        passes = Passes(passes.forward, passes.total)
    summing = machine.all_reduce(rows * hidden * job.element_bytes, layout.tensor, 1)
    passes += Passes(machine.all_gather(24 * rows, layout.tensor, 1), summing)
    passes += machine.kernel("norm", rows * hidden) + machine.kernel("loss", rows * columns)
    if job.bert:
        passes += machine.linear(rows, hidden, hidden) + machine.kernel("norm", rows * hidden) * 2
    return passes


def _between_stages(job: Job, layout: Layout, machine: Machine) -> float:
    """For one pass: a tensor in and a tensor out, which use a link's two directions."""
    size = _activations.stream_bytes(job, layout)
    shares = layout.tensor if job.scatters and not layout.sequence_parallel else 1
    return machine.send(size / shares, layout.devices) + machine.all_gather(size, shares, 1)


def _fsdp(job: Job, layout: Layout, machine: Machine, weights: int, beside: Passes) -> Passes:
    """One unit's collectives and copies."""
    size, group = weights * job.element_bytes, (layout.shards, layout.tensor)
    gather = machine.all_gather(size, *group)
    copies = layout.data // layout.shards, layout.shards * layout.tensor
    reduce = machine.reduce_scatter(4 * weights, *group)
    reduce += machine.all_reduce(4 * weights / layout.shards, *copies)
    own = machine.call * _FSDP_CALLS + machine.stream(2 * size) + machine.fresh_pages(2 * size)
    gradients = machine.stream(16 * weights / layout.shards) + machine.fresh_pages(8 * weights)
    return Passes(
        own + exposed(machine, gather, beside.forward),
        own + gradients + exposed(machine, gather + reduce, beside.backward + beside.weights),
    )
