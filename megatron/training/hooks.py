"""The hooks with which every run validates, saves and stops."""

import difflib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from megatron.arguments.config import HEADING
from megatron.checkpointing.saving import is_writing, save, wait_for_saves
from megatron.distributed.collectives import from_rank, max_over_ranks
from megatron.errors import UsageError
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.run.state import Hook, Record, RunState, Sink
from megatron.runtime import signals
from megatron.runtime.console import print_rank_0, print_rank_last
from megatron.runtime.outputs import WriteError, staged_file, writing
from megatron.storage.folders import iteration_folder
from megatron.storage.publishing import set_mark
from megatron.training.data import Iterators
from megatron.training.evaluation import evaluate_and_log
from megatron.training.step import calc_params_l2_norm


def check_instances(given: Any, base: type) -> None:
    """Refuse a script's hooks or sinks that would silently never be called."""
    kind = base.__name__
    if not isinstance(given, Sequence):
        raise UsageError(f"{kind.lower()}s= is no list.\nPass a list, even of one {kind}.")
    for item in given:
        if isinstance(item, type):
            name = item.__name__
            raise UsageError(f"{name} is a class, not a {kind}.\nPass an instance: {name}().")
        own, name = type(item), type(item).__name__
        if not isinstance(item, base):
            raise UsageError(f"a {name} is no {kind}.\nDerive it from megatron.training.{kind}.")
        known = [m for each in (Hook, Sink) if isinstance(item, each) for m in _methods(each)]
        for method in sorted({*_methods(own)} - {*known}):
            is_event = method.startswith(("on_", "before_", "after_"))
            if is_event or difflib.get_close_matches(method, known, cutoff=0.85):
                raise UsageError(
                    f"{name}.{method} would never be called.\nA {kind} has {', '.join(known)}. "
                    "Begin the name of a helper with an underscore."
                )
        if base is Hook and (own.state_dict is Hook.state_dict) != (
            own.load_state_dict is Hook.load_state_dict
        ):
            raise UsageError(f"{name} has one of state_dict and load_state_dict.\nGive it both.")


def _methods(kind: type) -> list[str]:
    names = dict.fromkeys(name for each in kind.__mro__ for name in vars(each))
    return [name for name in names if name[0] != "_" and callable(getattr(kind, name))]


class ConfigFile(Hook):
    """Leaves the resolved config in `--save`, or else beside a log, if the run has either."""

    def on_start(self, run: RunState) -> None:
        args = run.args
        logs = [Path(log) for log in (args.log_file, args.metrics_file) if log]
        # /dev/stdout is a symbolic link.
        paths = [x.with_suffix(".config.yaml") for x in logs if x.is_file() and not x.is_symlink()]
        path = Path(args.save) / "config.yaml" if args.save else next(iter(paths), None)
        if path is None or dist.get_rank() != 0:
            return
        try:
            with writing(path):
                if path.exists() and not path.read_bytes().startswith(HEADING.encode()):
                    path = path.with_suffix(".resolved.yaml")  # The user's own file has that name.
            with staged_file(path) as file:
                file.write(run.config.encode())
        except WriteError as error:
            print_rank_0(f"warning: cannot save the run's config as {path}: {error.reason}.")
        else:
            print_rank_0(f"> the run's config is in {path}")


class SkipLimit(Hook):
    """Ends a run that no longer learns."""

    def after_step(self, run: RunState) -> None:
        limit = run.args.max_consecutive_skips
        if getattr(run.optimizer, "unexpected_skips", 0) >= limit:
            wait_for_saves()
            raise UsageError(
                f"the gradient was not finite in {limit} steps in a row, up to iteration "
                f"{run.iteration}, so none of them changed the weights.\nResume from an earlier "
                "checkpoint with a lower --lr or --loss-scale, or raise --max-consecutive-skips."
            )


@dataclass
class Validation(Hook):
    """Evaluates every `--eval-interval` steps, for the log, `plateau` and `--save-best`."""

    forward_step: ForwardStepFunc
    data: Iterators
    tests_too: bool
    """Whether each validation is followed by a test, and not only the last."""

    def on_start(self, run: RunState) -> None:
        # Only the first tensor rank has iterators, and with interleaving they come in a list.
        firsts = (x[0] if isinstance(x, list) else x for x in (self.data.valid, self.data.test))
        self._validates, self._tests = max_over_ranks(*(first is not None for first in firsts))

    def after_step(self, run: RunState) -> None:
        is_due, when = run.iteration % run.args.eval_interval == 0, f"iteration {run.iteration}"
        if is_due and self._validates:
            validation = evaluate_and_log(run, when, self.forward_step, self.data.valid, run.model)
            _follow_plateau(run, validation)
            save_if_best(run, validation)
        if is_due and self._tests and self.tests_too:
            when += " for test data"
            evaluate_and_log(run, when, self.forward_step, self.data.test, run.model, kind="test")


def _samples_and_loss(run: RunState, validation: Record) -> tuple[list[Any], float]:
    """A value that is equal for two validations on the same samples, and their loss, on all ranks.

    The first rank has read the samples, and the last has the loss.
    """
    args, data = run.args, (run.data.fingerprints or {}).get("valid")
    amount = "all" if args.full_validation else args.eval_iters * args.global_batch_size
    samples = [data or [args.data_path, args.split], args.seq_length, args.seed, amount]
    return from_rank(0, samples), from_rank(-1, validation.loss)


def _follow_plateau(run: RunState, validation: Record) -> None:
    schedule = run.lr_scheduler
    if getattr(schedule, "decay_style", None) != "plateau":
        return
    if (style := run.args.lr_decay_style) != "plateau":  # Validation's samples then vary.
        raise UsageError(
            f"the checkpoint's schedule is plateau, and --lr-decay-style is {style}.\n"
            "Add --lr-decay-style plateau, which keeps the validation samples fixed."
        )
    samples, loss = _samples_and_loss(run, validation)
    before = schedule.get_lr()
    schedule.observe(loss=loss, samples=samples)
    if (now := schedule.get_lr()) != before:
        print_rank_last(
            f"> validation has stopped improving its {validation.loss_name}: "
            f"the learning rate is now {now:.3E}"
        )


def save_if_best(run: RunState, validation: Record) -> None:
    if not run.args.save_best:
        return
    samples, loss = _samples_and_loss(run, validation)
    best = run.saves.best_validation
    if not loss < (best["loss"] if best and best["samples"] == samples else math.inf):
        return
    if best and best["samples"] != samples:
        folder = iteration_folder(run.args.save, best["iteration"])
        reason = f"{folder.name} was the best on other validation samples, which cannot be compared"
        print_rank_0(f"note: {reason}. It is kept, and the search for the best starts anew.")
        if dist.get_rank() == 0 and folder.is_dir():
            set_mark(folder, "KEPT", reason)
    print_rank_last(f"> the lowest validation {validation.loss_name} so far")
    run.saves.best_validation = {"iteration": run.iteration, "loss": loss, "samples": samples}
    save_if_finite(run)


class Saving(Hook):
    """Saves every `--save-interval` steps, and when a hook asks.

    A step that fails is not saved, since that could push out the last good save. The next good step
    makes up for it.
    """

    def on_start(self, run: RunState) -> None:
        self._first_iteration = run.iteration

    def after_step(self, run: RunState) -> None:
        if run.hooks and run.unannounced_save and not max_over_ranks(is_writing())[0]:
            finish_save(run)
        if not run.args.save or self._has_failed(run):
            return
        last = max(run.saves.saved_iteration or 0, self._first_iteration)
        interval = run.args.save_interval
        is_requested, run.save_is_requested = run.save_is_requested, False
        if run.iteration // interval > last // interval or (is_requested and run.iteration > last):
            save_if_finite(run)

    def _has_failed(self, run: RunState) -> bool:
        """Whether the loss was not finite, or the gradient for another reason than a loss scale."""
        bad_loss = bool(run.step.values) and not math.isfinite(run.step.loss)
        skips = getattr(run.optimizer, "unexpected_skips", 0)
        return bool(run.step.fields["skipped"] and max_over_ranks(skips or bad_loss)[0])


def save_last(run: RunState) -> None:
    """Make sure that this iteration is on disk."""
    if run.args.save and run.iteration not in (0, run.saves.saved_iteration):
        save_if_finite(run)
    finish_save(run)


def save_if_finite(run: RunState) -> None:
    if not math.isfinite(calc_params_l2_norm(run.model)):
        wait_for_saves()
        raise UsageError(
            f"the weights are not finite at iteration {run.iteration}, so they are not saved.\n"
            "Resume from an earlier checkpoint with a lower --lr."
        )
    save_and_time(run, run.iteration, run.model, run.optimizer, run.lr_scheduler)


def save_and_time(
    run: RunState, iteration: int, model: Sequence[Any], optimizer: Any, lr_scheduler: Any
) -> None:
    with run.timers.set_aside():
        with run.timers("save-checkpoint"):
            finish_save(run)
            run.unannounced_save = iteration, save(run, iteration, model, optimizer, lr_scheduler)
        run.timers.log(["save-checkpoint"])
    if not run.args.async_save:
        finish_save(run)


def finish_save(run: RunState) -> None:
    """Wait until the last save is whole, and tell the hooks of it if that is still to be done."""
    wait_for_saves()
    if run.unannounced_save is not None:
        (iteration, run.saved_folder), run.unannounced_save = run.unannounced_save, None
        with run.timers.set_aside(), run.recording("save", iteration):
            run.call_hooks("after_save")


class Stopping(Hook):
    """Saves and ends the process, on a signal or by an exit flag."""

    def after_step(self, run: RunState) -> None:
        args, signs = run.args, run.step.details["signs_to_stop"]
        # An evaluation or a save takes long, so the ranks are asked again after one.
        if run.iteration % args.eval_interval == 0 or run.iteration == run.saves.saved_iteration:
            signs = max_over_ranks(*signals.signs_to_stop())
        request, seconds = signs
        if request:
            exit_on_request(run, request)
        if args.exit_duration_in_mins and seconds > 60 * args.exit_duration_in_mins:
            _exit(run, f"after {seconds / 60:.1f} minutes")
        if args.exit_interval and run.iteration % args.exit_interval == 0:
            _exit(run, f"at iteration {run.iteration}")


def exit_on_request(run: RunState, request: float) -> NoReturn:
    # SIGTERM may be a user's `scancel`, which a requeued job would undo.
    comes_back = request == signals.Request.PAUSE and run.args.adlr_autoresume and run.args.save
    _exit(run, f"on a signal at iteration {run.iteration}", comes_back)


def _exit(run: RunState, reason: str, comes_back: bool = False) -> NoReturn:
    save_last(run)
    unsaved = "" if run.args.save else ", with no --save to save to"
    print_datetime(f"exiting program {reason}{unsaved}")
    finish(run)
    if comes_back and dist.get_rank() == 0:
        signals.AutoResume().request_resume()
    sys.exit(0)


def start(run: RunState) -> None:
    """Tell the sinks and the hooks that the run begins."""
    for sink in run.sinks:
        sink.start()
    run.restore_hook_states()
    with run.recording("start", run.iteration):
        run.call_hooks("on_start")
    run.collect_hook_states()  # What cannot be saved is refused before it costs training.


def finish(run: RunState) -> None:
    """Tell the hooks that the run is over, and leave nothing unwritten on any rank."""
    finish_save(run)
    with run.recording("end", run.iteration):
        run.call_hooks("on_end")
    run.collect_hook_states()  # A script may save after train() has returned.
    for sink in run.sinks:
        sink.flush()
    dist.barrier()  # The first rank may host the store, which the others still watch.


def print_datetime(string: str) -> None:
    """Wait for all ranks, and print the time."""
    dist.barrier()
    print_rank_0(f"[{string}] datetime: {datetime.now():%Y-%m-%d %H:%M:%S}")
