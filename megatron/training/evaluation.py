"""Passes that only run the model: validation, test and prediction."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from megatron.data.batches import IndexedIterable, by_position
from megatron.distributed import first_replicas_buffers
from megatron.distributed.collectives import from_all_ranks
from megatron.distributed.losses import Logged, average_logged, kind_of
from megatron.mpu.groups import get_rank, reads_data
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.pipeline.passes import forward_backward
from megatron.run.sinks import perplexity
from megatron.run.state import Record, RunState
from megatron.runtime.console import print_rank_0
from megatron.runtime.tensors import map_tensors
from megatron.training import fixed_samples
from megatron.training.data import fixed_samples_of


def forward_passes(
    run: RunState,
    forward_step: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[nn.Module],
    verbose: bool = False,
) -> tuple[list[Logged], int]:
    """What each microbatch has logged, and the number of samples."""
    fixed = fixed_samples.rewind(data_iterator)
    steps = run.args.eval_iters if fixed is None else fixed_samples.steps(run, fixed)
    logged = []
    with evaluating(run, model):
        for step in range(1, steps + 1):
            if verbose and step % run.args.log_interval == 0:
                print_rank_0(f"Evaluating iter {step}/{steps}")
            logged += _forward(run, forward_step, data_iterator, model, test_only=False)
            if fixed is None and not run.is_in_hook:  # A hook evaluates on data of its own.
                run.consumed_valid_samples += run.global_batch_size
    if fixed is None:
        return logged, steps * run.global_batch_size
    return fixed_samples.weigh(run, logged, fixed), fixed


def evaluate_and_log(
    run: RunState,
    when: str,
    forward_step: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[nn.Module],
    *,
    kind: str = "valid",
    final: bool = False,
    verbose: bool = False,
    iteration: int | None = None,
) -> Record:
    """`final` marks the evaluation after training, which may follow another of its iteration."""
    position, start = run.consumed_valid_samples, time.perf_counter()
    parts, parts_are_all = fixed_samples.parts_of(data_iterator)
    with run.recording(kind, run.iteration if iteration is None else iteration) as record:
        logged: list[Logged] = []
        samples = 0
        for name, part in parts.items():
            of_part, count = forward_passes(run, forward_step, part, model)
            record.losses_by_dataset[name] = Record(kind, 0, values=_averages(of_part)).loss
            logged, samples = logged + of_part, samples + count
        if not parts_are_all:
            logged, count = forward_passes(run, forward_step, data_iterator, model, verbose)
            samples += count
        record.values = _averages(logged)
        seconds = time.perf_counter() - start
        if kind == "test":
            run.consumed_valid_samples = position  # A resumed run goes on validating from there.

        record.fields = {"final": final, "loss": record.loss, "perplexity": perplexity(record.loss)}
        record.fields |= {"samples": samples, "seconds": seconds}
        record.fields["samples_per_second"] = samples / seconds
        perplexities = [name for name in record.values if _has_perplexity(run, name)]
        record.details = {"when": when, "perplexities": perplexities}
        run.evaluation = record
        with run.timers.set_aside():
            run.call_hooks("after_evaluation")
    return record


def loss_of_next_batch(run: RunState, forward_step: ForwardStepFunc, data_iterator: Any) -> Record:
    """Score one global batch, and leave no trace in the run or its logs."""
    with evaluating(run, run.model):
        logged = _forward(run, forward_step, data_iterator, run.model, test_only=False)
    return Record("train", run.iteration, values=_averages(logged))


def _averages(logged: list[Logged]) -> dict[str, float]:
    return {name: float(value) for name, value in average_logged(logged).items()}


def _has_perplexity(run: RunState, name: str) -> bool:
    """v2.5 printed one for all that a script logged, and its scripts all have a --seq-length."""
    is_plain_loss = kind_of(name) is None and not name.endswith(" accuracy")
    return name == "lm loss" or (is_plain_loss and run.args.seq_length is not None)


def predict(
    run: RunState, forward_step: ForwardStepFunc, dataset: Any, model: Sequence[nn.Module]
) -> list[Any]:
    if isinstance(by_position(dataset, "prediction", 0), IndexedIterable):
        dataset = list(dataset)  # It may not be readable twice, and the outputs are all kept too.
    if not len(dataset):
        return []
    readers: list[Any] = [None] * len(model)
    if reads_data():
        readers = [fixed_samples_of(run, dataset, "prediction") for _ in model]
        for reader in readers:
            reader.rewind()
    own = []
    with evaluating(run, model), _whole_vocabulary(model):
        for _ in range(fixed_samples.steps(run, len(dataset))):
            outputs = _forward(run, forward_step, readers, model, test_only=True)
            if reads_data() and get_rank("context") == 0:
                # These are copies, since a view would keep, and send, all that it was cut from.
                own += map_tensors(lambda tensor: tensor.to("cpu", copy=True), outputs)
    replicas = [outputs for outputs in from_all_ranks(own) if outputs]
    turns = enumerate(fixed_samples.turns(run, len(dataset)))
    return [outputs[number] for number, turn in turns for outputs in replicas[: len(turn)]]


def _forward(
    run: RunState, step: ForwardStepFunc, data: Any, model: Sequence[nn.Module], test_only: bool
) -> list[Any]:
    """The forward passes of one global batch."""
    options: dict[str, Any] = {"microbatches": run.microbatches.get(), "timers": run.timers}
    options |= {"forward_only": True, "test_only": test_only}
    return forward_backward(run.args, step, data, model, None, **options)


@contextmanager
def evaluating(run: RunState, model: Sequence[nn.Module]) -> Iterator[None]:
    """Dropout is off inside, and the time spent counts towards no training step."""
    for chunk in model:
        chunk.eval()
    try:
        with run.timers.set_aside(), first_replicas_buffers(model):
            yield
    finally:
        for chunk in model:
            chunk.train()


@contextmanager
def _whole_vocabulary(model: Sequence[nn.Module]) -> Iterator[None]:
    """Our models would leave each tensor rank with its own shard of the logits."""
    modules: list[Any] = [m for c in model for m in c.modules() if vars(m).get("parallel_output")]
    for module in modules:
        module.parallel_output = False
    try:
        yield
    finally:
        for module in modules:
            module.parallel_output = True
