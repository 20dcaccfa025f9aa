"""Where a run is, apart from its tensors: in its data, in its randomness, and its best loss."""

from argparse import Namespace
from typing import Any

from megatron import storage
from megatron.arguments import own_args
from megatron.arguments.flag import show, spell
from megatron.console import print_rank_0
from megatron.distributed.collectives import from_all_ranks
from megatron.global_vars import get_args, get_own_args, update_num_microbatches
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples
from megatron.mpu.random import get_dropout_seed, set_dropout_seed

_REQUEST_FLAGS = ("train_iters", "global_batch_size", "eval_iters", "eval_interval")
BATCH_SETTINGS = (
    "global_batch_size",
    "rampup_batch_size",
    "micro_batch_size",
    "data_parallel_size",
)
"""`args.batch_history` lists the earlier values of these, each with where it held until."""


def samples_requested(args: Namespace) -> list[int]:
    """How many train, validation and test samples v2.5 asks for. Their order depends on that."""
    evaluation = args.eval_iters * args.global_batch_size
    train = getattr(args, "train_samples", None) or args.train_iters * args.global_batch_size
    return [train, (args.train_iters // args.eval_interval + 1) * evaluation, evaluation]


def restore_position(saved: dict[str, Any], in_place: bool) -> None:
    """`in_place` says that the checkpoint is in the folder that this run saves to."""
    args, saved_args, iteration = get_own_args(), saved["args"], saved["iteration"]
    args.consumed_train_samples = saved["consumed_train_samples"]
    args.consumed_valid_samples = saved["consumed_valid_samples"]
    if not args.consumed_train_samples and args.train_samples is None:
        # Older than v2.5's counters: the batch size was constant, so the flags tell.
        args.consumed_train_samples = iteration * args.global_batch_size
        evaluations = iteration // args.eval_interval
        args.consumed_valid_samples = evaluations * args.eval_iters * args.global_batch_size
    update_num_microbatches(args.consumed_train_samples)
    if args.train_samples is not None:  # the steps so far may have had another batch size
        calculator = build_num_microbatches_calculator(args)
        left = iterations_for_samples(calculator, args.train_samples, args.consumed_train_samples)
        args.train_iters = iteration + left
    for name in ("global_batch_size", "label_smoothing", "z_loss_coeff"):  # each moves the loss
        if (before := saved_args.get(name)) not in (None, now := getattr(args, name)):
            print_rank_0(f"warning: {spell(name)} was {before}, and is {now} from here on.")
    if (before := _recipe(own_args(Namespace(**saved_args)))) != (now := _recipe(args)):
        print_rank_0(f"warning: the run trained with {before}, and goes on with {now}.")

    restore_data_order(args, saved)
    if in_place:
        args.saved_iteration = iteration
        best = saved_args.get("best_validation")
        # A later best, in a part of the run that has since been abandoned, may have displaced it.
        still_there = best and storage.iteration_folder(args.save, best["iteration"]).exists()
        args.best_validation = from_all_ranks(best if still_there else None)[0]

    uses_saved_seed = saved["rng"] is not None and not args.no_load_rng
    set_dropout_seed(saved["rng"]["seed"] if uses_saved_seed else get_dropout_seed())
    _compare_order(args, saved_args)


def _recipe(args: Namespace) -> str:
    """What the loss is made of. Stored arguments may be older than these flags."""
    words = [spell(name) for name in ("qat", "mixed_qat") if getattr(args, name, False)]
    if teacher := getattr(args, "distill_teacher_save", None):
        options = f"{show(args, 'distill_alpha')} {show(args, 'distill_temperature')}"
        words.append(f"the teacher's {teacher} at {options}")
    return " and ".join(words) or "the plain loss"


def restore_data_order(args: Namespace, saved: dict[str, Any]) -> None:
    """Take over what fixes the order of the samples, and which of them each step so far has had."""
    saved_args = saved["args"]
    for name in ("data_fingerprints", "data_requests", "data_position"):
        setattr(args, name, saved_args.get(name))
    args.earlier_data_path = saved_args.get("data_path") or saved_args.get("train_data_path")
    if not args.data_requests and all(saved_args.get(name) is not None for name in _REQUEST_FLAGS):
        args.data_requests = [samples_requested(Namespace(**saved_args))]

    args.batch_history = list(saved_args.get("batch_history") or ())
    before = {name: saved_args.get(name, getattr(args, name)) for name in BATCH_SETTINGS}
    if any(value != getattr(args, name) for name, value in before.items()):
        until = {"iteration": saved["iteration"], "consumed": args.consumed_train_samples}
        args.batch_history.append(until | before)


def _compare_order(args: Namespace, saved: dict[str, Any]) -> None:
    """With the first request kept, the order of the samples depends on these settings alone."""
    names = ["seed", "seq_length", "dataloader_type", "shuffle_each_epoch", "shuffle_buffer_size"]
    if not (args.data_fingerprints and args.data_fingerprints["train"]):
        names.append("split")  # otherwise the data itself is compared, once it is open
    remedy = ""
    position = args.data_position or {}
    has_left_cyclic_order = position.get("shuffle") and len(position["stages"]) > 1
    if args.dataloader_type == "cyclic" and not has_left_cyclic_order:
        names.append("data_sharding")
        if args.data_sharding:
            names += ["data_parallel_size", "micro_batch_size"]
            remedy = " With --no-data-sharding, the cyclic order is the same on every layout."
    changed = [name for name in names if name in saved and saved[name] != getattr(args, name)]
    if bool(saved.get("roll_data")) != bool(getattr(get_args(), "roll_data", False)):
        changed.append("roll_data")
    if changed:
        warn_of_another_order(", ".join(changed), remedy)


def warn_of_another_order(what: str, remedy: str = "") -> None:
    print_rank_0(
        f"warning: {what} changed since the checkpoint, so samples may come in another order, and "
        f"some may be repeated or skipped.{remedy}"
    )
