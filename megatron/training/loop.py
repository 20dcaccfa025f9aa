"""A whole run, and its loop of steps."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.arguments import check_training_args
from megatron.arguments.parser import ExtraArgsProvider
from megatron.checkpointing import save_checkpoint
from megatron.checkpointing.saving import check_save_folder
from megatron.global_vars import (
    get_args,
    get_current_global_batch_size,
    get_tensorboard_writer,
    get_timers,
    update_num_microbatches,
)
from megatron.initialize import initialize_megatron, write_args_to_tensorboard
from megatron.mpu import groups
from megatron.schedules import ForwardStepFunc
from megatron.training.data import DatasetProvider, build_train_valid_test_data_iterators
from megatron.training.evaluation import evaluate_and_print_results
from megatron.training.log import print_datetime
from megatron.training.progress import Progress, max_over_ranks
from megatron.training.setup import ModelProvider, setup_model_and_optimizer
from megatron.training.step import train_step


def pretrain(
    train_valid_test_dataset_provider: DatasetProvider,
    model_provider: ModelProvider,
    forward_step_func: ForwardStepFunc,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: Mapping[str, Any] = {},
) -> None:
    """Initialize, build the model and the data, train, validate, save and test.

    - `train_valid_test_dataset_provider(sample_counts)` returns three data sets, or None for any.
    - `model_provider(pre_process, post_process)` returns the current stage's module.
    - `forward_step_func(data_iterator, model)` returns `(output, loss_func)`, and on the last stage
      `loss_func(output)` returns `(loss, logged)` or `(loss, weight, logged)`.
    """
    if finish_lazy_init := initialize_megatron(extra_args_provider, args_defaults):
        finish_lazy_init()
    args, timers = get_args(), get_timers()
    check_training_args(args)
    check_save_folder()
    print_datetime("after megatron is initialized")

    with timers("model-and-optimizer-setup"):
        model, optimizer, lr_scheduler = setup_model_and_optimizer(model_provider)
    with timers("train/valid/test-data-iterators-setup"):
        train_data, valid_data, test_data = _iterators(
            train_valid_test_dataset_provider, len(model)
        )
    timers.log(["model-and-optimizer-setup", "train/valid/test-data-iterators-setup"])

    iteration = args.iteration
    if args.do_train:
        iteration = train(forward_step_func, model, optimizer, lr_scheduler, train_data, valid_data)
        print_datetime("after training is done")
    # Saved before the last validation, so that a run that goes on from here validates as one that
    # had never stopped, and so that a fault in validation costs no steps.
    if args.save and not _is_saved(iteration):
        save_checkpoint_and_time(iteration, model, optimizer, lr_scheduler)
    if args.do_valid:
        when = "the end of training for val data"
        evaluate_and_print_results(when, forward_step_func, valid_data, model, iteration)
    if args.do_test:
        when = "the end of training for test data"
        evaluate_and_print_results(
            when, forward_step_func, test_data, model, iteration, True, kind="test"
        )
    _finish()


def _is_saved(iteration: int) -> bool:
    """Whether `--save` holds this iteration, or has no need to."""
    args = get_args()
    if iteration > args.iteration:
        return iteration % args.save_interval == 0
    return iteration == 0 or Path(args.load).resolve() == Path(args.save).resolve()


def _iterators(provider: DatasetProvider, chunks: int) -> Sequence[Any]:
    """Train, validation and test. With interleaving each is a list: every chunk reads the data."""
    per_chunk = []
    for chunk in range(chunks):
        groups.select_chunk(chunk)
        per_chunk.append(build_train_valid_test_data_iterators(provider))
    return per_chunk[0] if chunks == 1 else [list(split) for split in zip(*per_chunk, strict=True)]


def train(
    forward_step_func: ForwardStepFunc,
    model: Sequence[Any],
    optimizer: Any,
    lr_scheduler: Any,
    train_data_iterator: Any,
    valid_data_iterator: Any,
    test_data_iterator: Any = None,
) -> int:
    """Take steps until `--train-iters`, and return the iteration. An exit flag ends the process."""
    args, timers = get_args(), get_timers()
    write_args_to_tensorboard()
    for chunk in model:
        chunk.train()
    candidates = ("valid", "", valid_data_iterator), ("test", " for test data", test_data_iterator)
    evaluations = [entry for entry in candidates if _exists_on_some_rank(entry[2])]
    progress = Progress(model, optimizer)
    iteration = args.iteration
    print_datetime("before the start of training step")
    timers("interval-time").reset()
    timers("interval-time").start()

    while iteration < args.train_iters:
        update_num_microbatches(args.consumed_train_samples)
        progress.begin_step()
        result = train_step(forward_step_func, train_data_iterator, model, optimizer, lr_scheduler)
        iteration += 1
        args.consumed_train_samples += get_current_global_batch_size()
        progress.end_step(iteration, *result)

        if iteration % args.eval_interval == 0:
            for kind, suffix, data in evaluations:
                when = f"iteration {iteration}{suffix}"
                evaluate_and_print_results(
                    when, forward_step_func, data, model, iteration, kind=kind
                )
        reason_to_exit = _reason_to_exit(iteration, progress.minutes)
        if args.save and (reason_to_exit or iteration % args.save_interval == 0):
            save_checkpoint_and_time(iteration, model, optimizer, lr_scheduler)
        if reason_to_exit:
            print_datetime(f"exiting program {reason_to_exit}")
            _finish()
            sys.exit(0)
    timers("interval-time").stop()
    return iteration


def _exists_on_some_rank(data_iterator: Any) -> bool:
    """Only the first tensor rank has iterators, and with interleaving they come in a list."""
    first = data_iterator[0] if isinstance(data_iterator, list) else data_iterator
    return max_over_ranks(first is not None)[0] > 0


def _reason_to_exit(iteration: int, minutes: float) -> str | None:
    args = get_args()
    if args.exit_duration_in_mins and minutes > args.exit_duration_in_mins:
        return f"after {minutes:.1f} minutes"
    if args.exit_interval and iteration % args.exit_interval == 0:
        return f"at iteration {iteration}"
    return None


def save_checkpoint_and_time(
    iteration: int, model: Sequence[Any], optimizer: Any, lr_scheduler: Any
) -> None:
    timers = get_timers()
    with timers.set_aside():
        with timers("save-checkpoint"):
            save_checkpoint(iteration, model, optimizer, lr_scheduler)
        timers.log(["save-checkpoint"])


def _finish() -> None:
    if (writer := get_tensorboard_writer()) is not None:
        writer.flush()
    dist.barrier()  # the first rank may host the store, which the others still watch
