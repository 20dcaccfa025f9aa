"""One step's forward and backward passes, as the executor runs them over all microbatches."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron import mpu
from megatron.distributed.collectives import max_over_ranks
from megatron.distributed.gradient_buffer import Reducer
from megatron.distributed.losses import (
    inverse_mean_weight,
    require,
    scale_gradients,
    start_weighing,
)
from megatron.distributed.scalars import StepScalars
from megatron.errors import UsageError
from megatron.kernels.linear import DeferredWork, deferred_weight_gradients
from megatron.model import DistributedDataParallel, PipelineStage
from megatron.model.module import is_stock, unwrapped
from megatron.model.moe import finish_global_batch
from megatron.mpu import groups, random
from megatron.pipeline.executor import Executor
from megatron.pipeline.microbatch import ForwardStepFunc, StepPasses, backward_pass
from megatron.pipeline.recording import recorded, recordings, rewound
from megatron.pipeline.schedules import (
    SCHEDULES,
    Backward,
    Builder,
    Compute,
    Forward,
    WeightGradient,
    build_programs,
    interleaved,
)
from megatron.pipeline.transport import Message
from megatron.runtime.device import upload
from megatron.runtime.tensors import copied_buffers, map_tensors
from megatron.runtime.timers import Timers


def forward_backward(
    args: Namespace,
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[nn.Module] | nn.Module,
    optimizer: Any,
    *,
    microbatches: int,
    timers: Timers,
    forward_only: bool = False,
    test_only: bool = False,
    builder: Builder | None = None,
    scalars: StepScalars | None = None,
) -> list[Any]:
    """Run a global batch through this rank's chunks, by default on the schedule of the flags.

    The last stage returns one logged dict for each microbatch, or with `test_only` the model's raw
    outputs. Other stages return an empty list. Gradients are not yet averaged over replicas. With
    `scalars`, their division by the losses' mean weight is left to its `gradient_factors`.
    """
    chunks = [model] if isinstance(model, nn.Module) else list(model)
    iterators = data_iterator if isinstance(data_iterator, list) else [data_iterator] * len(chunks)
    builder = builder or (interleaved if len(chunks) > 1 else SCHEDULES[args.pipeline_schedule])

    def run(
        iterators: Sequence[Any], backward: bool, mean_weight: Tensor | None = None
    ) -> StepPasses:
        step = StepPasses(args, forward_step_func, microbatches, timers, test_only, mean_weight)
        stages = _Stages(step, list(iterators), chunks, optimizer)
        _training[:] = [] if forward_only or test_only else [stages]
        try:
            stages.run(builder, forward_only=not backward)
        finally:
            _training.clear()
        return step

    if forward_only or test_only:
        random.begin_step("evaluate", args.consumed_valid_samples)
        return run(iterators, backward=False).results
    random.begin_step("train", args.consumed_train_samples)
    results = _train(run, iterators, chunks, scalars).results
    finish_global_batch(chunks)
    return results


class _Terms(Enum):
    """Whether terms of `add_loss` meet a weighted loss, and where its mean weight is from."""

    NONE = auto()
    ANNOUNCED = auto()
    MEASURED = auto()


_terms_of: WeakKeyDictionary[nn.Module, _Terms] = WeakKeyDictionary()
"""For each model that has made a step, what its first one showed on any rank."""

_NEEDS_MEAN_WEIGHT = (
    "add_loss() needs the step's mean loss weight ahead, and this step had another.\n"
    "Call add_loss() from the first step on, in every microbatch and with a factor of 0 if need "
    "be, or give announce_mean_weight() the true mean."
)


def _train(
    run: Callable[..., StepPasses],
    iterators: list[Any],
    chunks: list[nn.Module],
    scalars: StepScalars | None,
) -> StepPasses:
    """The gradient of Σ weight·loss / Σ weight, plus the mean of the terms of `add_loss`.

    Gradients are divided by the mean weight at the end, so the terms are multiplied by it
    beforehand. If a job has both and does not announce that mean, it is measured in a forward pass.
    Only a model's first step can show that, and it is then made again.
    """
    terms, model = _terms_of.get(chunks[0]), nn.ModuleList(chunks)
    if terms in (None, _Terms.MEASURED):
        iterators = [recorded(each, on_trial=terms is None) for each in iterators]
    if terms is None:
        buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
        step = run(iterators, backward=True)
        factor = inverse_mean_weight(step.results)
        terms = _terms_of[chunks[0]] = _terms_shown(step, factor, iterators)
        if terms is not _Terms.MEASURED:
            _divide_by_mean_weight(step, chunks, scalars)
            return step
        for chunk in chunks:
            if isinstance(chunk, DistributedDataParallel):
                chunk.allreduce_gradients()  # some buckets are already on their way
            chunk.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)

    mean_weight = None
    if terms is _Terms.MEASURED:
        with copied_buffers(model.modules()):
            factor = inverse_mean_weight(run(rewound(iterators), backward=False).results)
        mean_weight, iterators = torch.where(factor != 0, 1 / factor, 0), rewound(iterators)
    step = run(iterators, backward=True, mean_weight=mean_weight)
    _divide_by_mean_weight(step, chunks, scalars)
    return step


def _divide_by_mean_weight(
    step: StepPasses, chunks: list[nn.Module], scalars: StepScalars | None
) -> None:
    def checked(factor: Tensor) -> Tensor:
        if step.has_weighted_terms:
            require(step.is_right_about_weights(factor), _NEEDS_MEAN_WEIGHT)
        return factor

    if scalars is None:
        scale_gradients(chunks, checked(inverse_mean_weight(step.results)))
    else:
        factor = start_weighing(step.results, scalars)
        scalars.gradient_factors.append(lambda: checked(factor()).item())


def _terms_shown(step: StepPasses, factor: Tensor, iterators: list[Any]) -> _Terms:
    """By a model's first step. All ranks call this together."""
    has_terms, is_wrong, has_stopped = max_over_ranks(
        step.has_weighted_terms,
        step.has_weighted_terms and not step.is_right_about_weights(factor),
        any(not each.is_on for each in recordings(iterators)),
    )
    if is_wrong and has_stopped:
        raise UsageError(_NEEDS_MEAN_WEIGHT)
    return _Terms.MEASURED if is_wrong else _Terms.ANNOUNCED if has_terms else _Terms.NONE


@dataclass
class _Stages:
    """This rank's chunks, as the executor drives them."""

    step: StepPasses
    iterators: list[Any]
    chunks: Sequence[nn.Module]
    optimizer: Any
    splits_backward: bool = False
    step_means: dict[object, Tensor] = field(default_factory=dict)
    deferred_weight_grads: dict[WeightGradient, DeferredWork] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._recordings = recordings(self.iterators)  # `mean_over_step` may wrap them

    def run(self, builder: Builder, forward_only: bool) -> None:
        args, chunks = self.step.args, len(self.chunks)
        ranks = mpu.get_pipeline_model_parallel_world_size()
        programs = build_programs(builder, ranks, self.step.microbatches, chunks, forward_only)
        program = programs[mpu.get_pipeline_model_parallel_rank()]
        self.splits_backward = any(isinstance(action, WeightGradient) for action in program)
        # A tensor rank may send just its share only of what all of them are known to hold alike.
        is_replicated = all(map(is_stock, self.chunks)) and not args.sequence_parallel
        scatters = args.scatter_gather_tensors_in_pipeline and is_replicated
        with torch.set_grad_enabled(not forward_only):
            Executor(self, chunks, forward_only, scatters, self.step.timers).run(program)

    def forward(self, action: Forward, input_tensor: Message) -> Any:
        groups.select_chunk(action.chunk)
        turn = action.microbatch * mpu.get_data_parallel_world_size() + mpu.get_data_parallel_rank()
        chunk = self.chunks[action.chunk]
        seeds_itself = isinstance(unwrapped(chunk), PipelineStage)
        random.begin_microbatch(turn, self.step.args.micro_batch_size, by_stage=not seeds_itself)
        output = self.step.forward(self.iterators[action.chunk], chunk, input_tensor)
        for recording in self._recordings if self.step.results else ():
            recording.end_trial(is_needed=self.step.has_weighted_terms)
        return output

    def backward(
        self, action: Backward, input_tensor: Message, output: Any, grad: Message
    ) -> Message:
        groups.select_chunk(action.chunk)
        if not (groups.has_peers() or mpu.is_pipeline_last_stage()):
            grad = map_tensors(torch.zeros_like, output)  # in place of the next stage's answer
        with ExitStack() as stack:
            if self.splits_backward:
                work = stack.enter_context(deferred_weight_gradients())
                self.deferred_weight_grads[WeightGradient(action.microbatch, action.chunk)] = work
            elif reducer := self._reducer_if_last(action):
                stack.enter_context(reducer.last_backward())
            with self.step.timers("backward-compute"):
                return backward_pass(self.optimizer, input_tensor, output, grad)

    def weight_gradient(self, action: WeightGradient) -> None:
        work = self.deferred_weight_grads.pop(action)
        with self.step.timers("backward-compute"):
            if reducer := self._reducer_if_last(action):
                reducer.run_last(work)
            while work:
                work.pop(0)[1]()

    def _reducer_if_last(self, action: Compute) -> Reducer | None:
        chunk, is_last = self.chunks[action.chunk], action.microbatch == self.step.microbatches - 1
        return chunk.reducer if is_last and isinstance(chunk, DistributedDataParallel) else None


_training: list[_Stages] = []
"""The stages of the training step that is under way, if one is."""


def mean_over_step(own: Tensor, of_batch: Callable[[Any], Any]) -> Tensor:
    """The mean of a count over all microbatches and replicas of this step, on the last stage.

    `own` is this microbatch's count, and `of_batch` gives that of a batch from the data iterator.
    The first call in a step reads the step's other batches ahead. A sum that is divided by the
    result gives the mean over the global batch, which lets one loss have terms with different
    counts. Outside a training step the result is `own`.
    """
    if not _training:
        return own
    stages, replicas = _training[0], mpu.get_data_parallel_world_size()
    key = getattr(of_batch, "__code__", of_batch)  # a lambda is a new function in each microbatch
    if key not in stages.step_means:
        ahead, microbatches = [], stages.step.microbatches
        if (iterator := stages.iterators[-1]) is not None and groups.reads_data():
            ahead = list(islice(iterator, microbatches - 1))
            stages.iterators[-1] = chain(ahead, iterator)
        total = upload(sum(float(of_batch(batch)) for batch in ahead), own.device, torch.float64)
        if mpu.get_tensor_model_parallel_world_size() > 1:
            dist.broadcast(total, group=mpu.get_tensor_model_parallel_group(), group_src=0)
        mean = ((total + own.detach()) / microbatches).reshape(())
        if replicas > 1:
            dist.all_reduce(mean, group=mpu.get_data_parallel_group())
        stages.step_means[key] = (mean / replicas).float()
    return stages.step_means[key]


def announce_mean_weight(mean: Tensor | float | Callable[[], Tensor | float]) -> None:
    """Tell, on the last stage, what the weights of this step's losses will average to.

    This matters only beside `add_loss`, where it saves the forward pass that would measure them.
    So a function is not called again if the model's first step has had no terms.
    """
    if not _training or _training[0].step.mean_weight is not None:
        return
    if not callable(mean):
        _training[0].step.mean_weight = mean
    elif _terms_of.get(_training[0].chunks[0]) is not _Terms.NONE:
        _training[0].step.mean_weight = mean()
