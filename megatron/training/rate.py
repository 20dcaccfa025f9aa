"""The run's length, and the learning-rate schedule over it."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from megatron.arguments import check_training_args, lr_schedule_lengths
from megatron.console import print_rank_0, print_rank_last
from megatron.distributed.collectives import from_all_ranks
from megatron.errors import UsageError
from megatron.global_vars import get_own_args
from megatron.learning_rates import AnnealingLR
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples
from megatron.training.log import main_loss, main_loss_name
from megatron.training.saves import validation_samples


def update_train_iters(args: Namespace) -> None:
    """Derive `args.train_iters` for a run whose length is given in samples."""
    if not args.train_iters:
        calculator = build_num_microbatches_calculator(args)
        args.train_iters = iterations_for_samples(calculator, args.train_samples)
        print_rank_0(f"> {args.train_samples} samples are {args.train_iters} iterations")


def get_learning_rate_scheduler(optimizer: Any) -> AnnealingLR:
    args = get_own_args()
    check_training_args(args)
    if args.train_samples is None:
        args.lr_decay_iters = args.lr_decay_iters or args.train_iters
    else:
        update_train_iters(args)
        args.lr_decay_samples = args.lr_decay_samples or args.train_samples
    warmup, decay = lr_schedule_lengths(args)
    wsd_decay = args.lr_wsd_decay_iters and args.lr_wsd_decay_iters * args.global_batch_size
    if args.lr_decay_style == "plateau" and args.eval_interval > args.train_iters:
        print_rank_0(
            f"warning: the run ends before --eval-interval {args.eval_interval}, so plateau sees "
            "no validation loss and never lowers the rate."
        )
    return AnnealingLR(
        optimizer,
        args.lr,
        args.min_lr,
        warmup,
        decay,
        args.lr_decay_style,
        args.use_checkpoint_lr_scheduler,
        args.override_lr_scheduler,
        wsd_decay_steps=wsd_decay or args.lr_wsd_decay_samples,
        wsd_decay_style=args.lr_wsd_decay_style,
        cycles=args.lr_cycles,
        plateau_patience=args.lr_plateau_patience,
        plateau_decay_rate=args.lr_plateau_decay_rate,
    )


def follow_validation(lr_scheduler: Any, validation: Mapping[str, float]) -> None:
    """Tell the schedule what the last stage has measured. All ranks call this together."""
    if getattr(lr_scheduler, "decay_style", None) != "plateau":
        return
    if (style := get_own_args().lr_decay_style) != "plateau":  # so validation's samples vary
        raise UsageError(
            f"the checkpoint's schedule is plateau, and --lr-decay-style is {style}.\n"
            "Add --lr-decay-style plateau, which keeps the validation samples fixed."
        )
    reports = from_all_ranks((validation_samples(), main_loss(validation)))
    before = lr_scheduler.get_lr()
    lr_scheduler.observe(loss=reports[-1][1], samples=reports[0][0])
    if (now := lr_scheduler.get_lr()) != before:
        print_rank_last(
            f"> validation has stopped improving its {main_loss_name(validation)}: "
            f"the learning rate is now {now:.3E}"
        )
