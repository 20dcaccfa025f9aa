"""The run's length, and the learning-rate schedule over it."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from megatron.arguments import check_training_args, lr_schedule_lengths
from megatron.console import print_rank_0
from megatron.global_vars import get_args
from megatron.learning_rates import AnnealingLR
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples


def update_train_iters(args: Namespace) -> None:
    """Derive `args.train_iters` for a run whose length is given in samples."""
    if not args.train_iters:
        calculator = build_num_microbatches_calculator(args)
        args.train_iters = iterations_for_samples(calculator, args.train_samples)
        print_rank_0(f"> {args.train_samples} samples are {args.train_iters} iterations")


def get_learning_rate_scheduler(optimizer: Any) -> AnnealingLR:
    args = get_args()
    check_training_args(args)
    if args.train_samples is None:
        args.lr_decay_iters = args.lr_decay_iters or args.train_iters
    else:
        update_train_iters(args)
        args.lr_decay_samples = args.lr_decay_samples or args.train_samples
    warmup, decay = lr_schedule_lengths(args)
    return AnnealingLR(
        optimizer,
        args.lr,
        args.min_lr,
        warmup,
        decay,
        args.lr_decay_style,
        args.use_checkpoint_lr_scheduler,
        args.override_lr_scheduler,
    )


def follow_validation(lr_scheduler: Any, validation: Mapping[str, float]) -> None:
    """Tell the schedule what the last stage has measured. All ranks call this together."""
