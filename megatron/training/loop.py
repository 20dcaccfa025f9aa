"""A whole run, and its loop of steps."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatron.arguments.run_checks import check_training_args
from megatron.arguments.unread import flags_to_be_read
from megatron.checkpointing.loading import load_weights
from megatron.checkpointing.saving import prepare_saving
from megatron.diagnostics import hooks_for, measurements_for
from megatron.distributed import wait_for_weights
from megatron.errors import UsageError
from megatron.model.distributed import ALL_WRAPPERS, unwrap_model
from megatron.mpu import groups
from megatron.optimizer import OptimizerProvider
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.planning.memory import print_memory_estimate
from megatron.recipes import with_recipes
from megatron.run.sinks import Logging
from megatron.run.state import RunState
from megatron.runtime import signals
from megatron.runtime.console import print_rank_0
from megatron.storage.folders import has_saves
from megatron.training import hooks
from megatron.training.data import DatasetProvider, Iterators, build_iterators, count_epochs
from megatron.training.evaluation import evaluate_and_log
from megatron.training.rollback import Rollback, SpikeWatch
from megatron.training.setup import ModelProvider, build_model, set_up
from megatron.training.step import hooks_read_gradients, take_step
from megatron.training.tasks import task_hooks


def train(run: RunState, forward_step: ForwardStepFunc, data: Iterators) -> None:
    """Take steps until `--train-iters`. All else that happens between them is a hook's work."""
    for chunk in run.model:
        chunk.train()
    hooks.print_datetime("before the start of training step")
    shows_gradients = hooks_read_gradients(run)
    run.timers("interval-time").reset()
    with run.timers("interval-time"):
        while run.iteration < run.train_iters and not run.stop_is_requested:
            run.update_microbatches(run.consumed_train_samples)
            with run.recording("train", run.iteration + 1) as record:
                run.call_hooks("before_step")
                take_step(run, forward_step, data.train, record, shows_gradients)
                run.call_hooks("after_step")
    if run.stop_is_requested:
        print_rank_0(f"> a hook has ended training at iteration {run.iteration}")
    wait_for_weights(run.model)


def add_builtin_hooks(
    run: RunState, forward_step: ForwardStepFunc, data: Iterators, tests_too: bool = False
) -> None:
    """Those of training, which are called in this order."""
    watches = [SpikeWatch(run)] if run.args.check_for_spiky_loss else []
    run.builtin_hooks = [
        *measurements_for(run),
        Logging(),
        *hooks_for(run),
        hooks.ConfigFile(),
        hooks.SkipLimit(),
        *watches,
        hooks.Validation(forward_step, data, tests_too),
        *task_hooks(run, trains=True),
        hooks.Saving(),
        hooks.Stopping(),
        *(Rollback(watch, forward_step, data) for watch in watches),
    ]


def pretrain(
    run: RunState,
    datasets: DatasetProvider,
    model_provider: ModelProvider,
    forward_step: ForwardStepFunc,
    optimizer_provider: OptimizerProvider | None,
) -> None:
    # A lone rank cannot tell which flags the others read.
    if groups.has_peers() and flags_to_be_read(run.args, run.command_line.given):
        run.flags_read = set()
    count_epochs(run, datasets)
    check_training_args(run.script_args)
    hooks.print_datetime("after megatron is initialized")

    with run.timers("model-and-optimizer-setup"):
        set_up(run, model_provider, optimizer_provider)
        forward_step = with_recipes(run, forward_step)
    print_memory_estimate(run.args, unwrap_model(run.model[0], ALL_WRAPPERS))
    with run.timers("train/valid/test-data-iterators-setup"):
        data = Iterators(build=partial(_iterators, run, datasets))
        data.reopen()
    run.timers.log(["model-and-optimizer-setup", "train/valid/test-data-iterators-setup"])
    if run.args.save:
        prepare_saving(run)
    if run.iteration >= run.train_iters:
        print_rank_0(f"note: the run is at {run.iteration} of {run.train_iters}: nothing to train.")

    with signals.listening():
        if run.do_train:
            add_builtin_hooks(run, forward_step, data)
        else:
            run.builtin_hooks = [*run.builtin_hooks, *task_hooks(run, trains=False)]
        hooks.start(run)
        if run.do_train:
            train(run, forward_step, data)
            hooks.print_datetime("after training is done")
        # The save comes before the last validation, so that a run that goes on from here validates
        # as one that had never stopped, and so that a fault in validation costs no steps.
        hooks.save_last(run)
    if run.do_valid:
        when = "the end of training for val data"
        validation = evaluate_and_log(run, when, forward_step, data.valid, run.model, final=True)
        hooks.save_if_best(run, validation)
    if run.do_test:
        when = "the end of training for test data"
        evaluate_and_log(
            run, when, forward_step, data.test, run.model, kind="test", final=True, verbose=True
        )


def only_evaluate(
    run: RunState,
    datasets: DatasetProvider,
    model_provider: ModelProvider,
    forward_step: ForwardStepFunc,
) -> None:
    """What `--skip-train` does in place of `pretrain`."""
    args = run.args
    loads = args.load is not None or args.pretrained_checkpoint is not None
    if not loads and args.save and has_saves(Path(args.save)):
        raise UsageError(
            f"--skip-train would evaluate untrained weights, and not the run in {args.save}.\n"
            f"Add --load {args.save}."
        )
    run.model = build_model(run, model_provider)
    run.iteration = load_weights(run, run.model) if loads else 0
    if not loads:
        print_rank_0("note: without --load, this evaluates the weights that the script makes.")
    forward_step = with_recipes(run, forward_step)
    run.update_microbatches(sys.maxsize)  # This is past any ramp of the batch size.
    _, valid_data, test_data = _iterators(run, datasets)
    if not (run.do_valid or run.do_test or args.eval_tasks):
        raise UsageError(
            "--skip-train has nothing to evaluate.\n"
            "Give it validation or test data, and --full-validation or an --eval-iters above 0."
        )
    run.builtin_hooks = [*run.builtin_hooks, *task_hooks(run, trains=False)]
    hooks.start(run)
    when = f"iteration {run.iteration}"
    if run.do_valid:
        evaluate_and_log(run, when, forward_step, valid_data, run.model)
    if run.do_test:
        when += " for test data"
        evaluate_and_log(run, when, forward_step, test_data, run.model, kind="test")


def _iterators(run: RunState, datasets: DatasetProvider) -> Sequence[Any]:
    """Train, validation and test. With interleaving each is a list: every chunk reads the data."""
    per_chunk = []
    for chunk in range(len(run.model)):
        groups.select_chunk(chunk)
        per_chunk.append(build_iterators(run, datasets))
    return per_chunk[0] if len(per_chunk) == 1 else [*map(list, zip(*per_chunk, strict=True))]
