"""`pretrain()`, and each of its parts for scripts that put them together in their own way.

These functions have v2.5's signatures. They hand the process's run to the modules of this package,
none of which reads the globals.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatron.arguments.derive import update_train_iters
from megatron.arguments.parser import ExtraArgsProvider
from megatron.distributed.collectives import max_over_ranks
from megatron.distributed.losses import average_logged
from megatron.global_vars import get_run, get_tokenizer
from megatron.initialize import initialize_megatron
from megatron.learning_rates import AnnealingLR
from megatron.model import DistributedDataParallel
from megatron.optimizer import MegatronOptimizer, OptimizerProvider
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.reductions import BitsPerCharacter
from megatron.run.sinks import Console, TensorBoard
from megatron.run.state import Hook, Record, RunState, Sink
from megatron.runtime import signals
from megatron.runtime.console import is_last_rank
from megatron.training import evaluation, loop, setup, step
from megatron.training.data import DatasetProvider, Iterators, build_iterators, cyclic_iter
from megatron.training.hooks import check_instances, finish, print_datetime, save_and_time, start
from megatron.training.setup import ModelProvider


def pretrain(
    train_valid_test_dataset_provider: DatasetProvider,
    model_provider: ModelProvider,
    forward_step_func: ForwardStepFunc,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] = {},
    *,
    hooks: Sequence[Hook] = (),
    sinks: Sequence[Sink] = (),
    optimizer_provider: OptimizerProvider | None = None,
) -> Sequence[nn.Module]:
    """Initialize, build the model and the data, train, validate, save and test.

    - `train_valid_test_dataset_provider(sample_counts)` returns three data sets, or None for any.
    - `model_provider(pre_process, post_process)` returns the current stage's module. One that
      returns a `PipelineStage` needs no parameters.
    - `forward_step_func(data_iterator, model)` returns `(output, loss_func)`, and on the last stage
      `loss_func(output)` returns `(loss, logged)` or `(loss, weight, logged)`.
    - `optimizer_provider(param_groups)`, if given, returns a `torch.optim.Optimizer`.

    `hooks` are called at the run's events, and `sinks` get the record of each. It returns this
    rank's chunks of the model, as `predict` takes them.
    """
    if finish_lazy_init := initialize_megatron(extra_args_provider, args_defaults):
        finish_lazy_init()
    run, job = get_run(), (train_valid_test_dataset_provider, model_provider, forward_step_func)
    with _extended(run, hooks, sinks):
        if run.args.skip_train:
            loop.only_evaluate(run, *job)
        else:
            loop.pretrain(run, *job, optimizer_provider)
        finish(run)
    return run.model


def train(
    forward_step_func: ForwardStepFunc,
    model: Sequence[Any],
    optimizer: Any,
    lr_scheduler: Any,
    train_data_iterator: Any,
    valid_data_iterator: Any,
    test_data_iterator: Any = None,
    *,
    hooks: Sequence[Hook] = (),
    sinks: Sequence[Sink] = (),
) -> int:
    """Take steps until `--train-iters`, and return the iteration.

    An exit flag or a signal to stop ends the process instead, after a save.
    """
    run = get_run()
    run.model, run.optimizer, run.lr_scheduler = model, optimizer, lr_scheduler
    with _extended(run, hooks, sinks), signals.listening():
        data = Iterators(train_data_iterator, valid_data_iterator, test_data_iterator)
        loop.add_builtin_hooks(run, forward_step_func, data, tests_too=True)
        start(run)
        loop.train(run, forward_step_func, data)
        finish(run)
    return run.iteration


@contextmanager
def _extended(run: RunState, hooks: Sequence[Hook], sinks: Sequence[Sink]) -> Iterator[None]:
    """A script's hooks and sinks belong to the run for the one call that they are passed to."""
    check_instances(hooks, Hook)
    check_instances(sinks, Sink)
    if max_over_ranks(len(hooks))[0] and not hooks:
        hooks = [Hook()]  # This rank must take part when the others share what their hooks log.
    before = run.hooks, run.builtin_hooks, run.sinks
    run.hooks, run.sinks = hooks, [*run.sinks, *(sinks if is_last_rank() else ())]
    try:
        yield
    finally:
        run.hooks, run.builtin_hooks, run.sinks = before
        run.save_is_requested = run.stop_is_requested = False


def setup_model_and_optimizer(
    model_provider_func: ModelProvider, *, optimizer_provider: OptimizerProvider | None = None
) -> tuple[Sequence[DistributedDataParallel], MegatronOptimizer, AnnealingLR]:
    """Build all three, load what the run goes on from into them, and set `args.iteration`."""
    run = get_run()
    setup.set_up(run, model_provider_func, optimizer_provider)
    return run.model, run.optimizer, run.lr_scheduler


def get_model(model_provider_func: ModelProvider) -> list[DistributedDataParallel]:
    """This rank's chunks, on the device and wrapped for the run's precision and its replicas."""
    return setup.build_model(get_run(), model_provider_func)


def get_learning_rate_scheduler(optimizer: Any) -> AnnealingLR:
    return setup.build_schedule(get_run().args, optimizer)


def build_train_valid_test_data_iterators(
    build_train_valid_test_datasets_provider: DatasetProvider,
) -> tuple[Any, Any, Any]:
    """Three iterators, each None if its split is missing and on all tensor ranks but the first.

    It also sets `args.do_train`, `args.do_valid` and `args.do_test`, on every rank.
    """
    return build_iterators(get_run(), build_train_valid_test_datasets_provider)


def train_step(
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[Any],
    optimizer: Any,
    lr_scheduler: Any,
) -> step.StepResult:
    """Returns the logged values (on the last stage), 1 if the update was skipped and else 0, the
    gradient's norm before clipping, and the number of zeros in it.
    """
    return step.train_step(
        get_run(), forward_step_func, data_iterator, model, optimizer, lr_scheduler
    )


def training_log(
    loss_dict: Mapping[str, Any],
    total_loss_dict: dict[str, Any],
    learning_rate: float,
    iteration: int,
    loss_scale: float,
    report_memory_flag: bool,
    skipped_iter: int,
    grad_norm: float | None,
    params_norm: float | None,
    num_zeros_in_grad: int | None,
) -> bool:
    """Log one step to the console and TensorBoard.

    Pass the same `total_loss_dict` each time: the running sums are kept there. Returns
    `report_memory_flag`, cleared once memory has been reported.
    """
    run = get_run()
    fields = {
        "grad_norm": grad_norm,
        "learning_rate": learning_rate,
        "global_batch_size": run.global_batch_size,
        "loss_scale": loss_scale,
        "skipped": bool(skipped_iter),
        "params_norm": params_norm,
        "num_zeros_in_grad": num_zeros_in_grad,
    }
    record = Record("train", iteration, fields, {name: float(x) for name, x in loss_dict.items()})
    if board := run.find_sink(TensorBoard):
        board.write(record)
    console: Console = total_loss_dict.setdefault("console", Console(run))
    console.reports_memory = report_memory_flag
    console.write(record)
    return console.reports_memory


def evaluate(
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[nn.Module],
    verbose: bool = False,
) -> dict[str, Tensor]:
    """The means of the logged values over `--eval-iters` global batches, on the last stage.

    Fixed samples, as of `--save-best` and `--full-validation`, are instead read whole.
    """
    run = get_run()
    logged, _ = evaluation.forward_passes(run, forward_step_func, data_iterator, model, verbose)
    return average_logged(logged)


def evaluate_and_print_results(
    prefix: str,
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[nn.Module],
    iteration: int,
    verbose: bool = False,
) -> dict[str, float]:
    """Evaluate, log the result as a validation, and on the last stage return it."""
    passes = forward_step_func, data_iterator, model
    return evaluation.evaluate_and_log(
        get_run(), prefix, *passes, verbose=verbose, iteration=iteration
    ).values


def predict(
    forward_step_func: ForwardStepFunc, dataset: Any, model: Sequence[nn.Module]
) -> list[Any]:
    """The `output` of `forward_step_func` for each microbatch of `dataset`, in order, on the host.

    The last microbatch may be short. No loss is computed. All ranks call this together, with the
    same data and their own chunks, and all get the whole result.
    """
    return evaluation.predict(get_run(), forward_step_func, dataset, model)


def save_checkpoint_and_time(
    iteration: int, model: Sequence[Any], optimizer: Any, lr_scheduler: Any
) -> None:
    save_and_time(get_run(), iteration, model, optimizer, lr_scheduler)


def text_metrics(losses: Tensor, labels: Tensor, loss_mask: Tensor) -> dict[str, BitsPerCharacter]:
    """What to log for a microbatch of `[b, s]`: nothing in training, or for ids that are no text.

    The characters and bytes are those that the tokenizer restores from each sample's scored tokens.
    BOS and the end-of-document token have a loss and no text.
    """
    tokenizer = get_tokenizer()
    if torch.is_grad_enabled() or not tokenizer.has_text:
        return {}
    spelled = loss_mask != 0
    for mark in {tokenizer.bos, tokenizer.eod_or_none} - {None}:
        spelled &= labels != mark
    rows = zip(labels.cpu(), spelled.cpu(), strict=True)
    try:
        text = "".join(tokenizer.detokenize(row[kept].tolist()) for row, kept in rows)
    except NotImplementedError:  # WordPiece cannot restore text
        return {}
    # Where a sample's end cuts a character, U+FFFD stands for a stray byte, and not for its own 3.
    sizes = {"character": len(text), "byte": len(text.encode()) - 2 * text.count("\ufffd")}
    nats = losses.float() * loss_mask
    return {f"bits per {unit}": BitsPerCharacter(nats, size) for unit, size in sizes.items()}
