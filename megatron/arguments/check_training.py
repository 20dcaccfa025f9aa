"""Checks that matter only to a script that trains."""

from argparse import Namespace

from megatron.arguments.derive import lr_schedule_lengths
from megatron.arguments.flag import show
from megatron.errors import UsageError
from megatron.microbatches import build_num_microbatches_calculator


def check_training_args(args: Namespace) -> None:
    """Refuse arguments that describe a model but no run: no rate, no steps, or no schedule."""
    if args.lr is None:
        raise UsageError("training needs a learning rate.\nAdd --lr, as in --lr 3e-4.")
    if args.train_iters is None and args.train_samples is None:
        raise UsageError(
            "training needs a length.\n"
            "Add --train-iters or --train-samples; under pretrain(), --train-epochs will do too."
        )
    if args.train_samples is not None:
        first_batch = build_num_microbatches_calculator(args).get_current_global_batch_size()
        if args.train_samples < first_batch:
            raise UsageError(
                f"{show(args, 'train_samples')} is less than the first step's {first_batch} "
                "samples.\nRaise it, or make the batch smaller."
            )
    warmup, decay = lr_schedule_lengths(args)
    if warmup >= decay:
        unit = "iters" if args.train_samples is None else "samples"
        end = f"lr_decay_{unit}" if getattr(args, f"lr_decay_{unit}") else f"train_{unit}"
        raise UsageError(
            f"{show(args, f'lr_warmup_{unit}')} does not end before {show(args, end)}.\n"
            f"Shorten the warm-up, or let the decay end later with --lr-decay-{unit}."
        )
