"""Whether the flags describe a run: a learning rate, a length, and a schedule that fits it."""

from argparse import Namespace

from megatron.arguments.flag import show
from megatron.errors import UsageError
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples


def lr_schedule_lengths(args: Namespace) -> tuple[float, int]:
    """Where the warm-up and the decay end, in samples."""
    if args.train_samples is not None:  # asked first, as training derives train_iters from it
        warmup = args.lr_warmup_samples
        decay = args.lr_decay_samples or args.train_samples
    else:
        warmup = args.lr_warmup_iters * args.global_batch_size
        decay = (args.lr_decay_iters or args.train_iters) * args.global_batch_size
    if args.lr_warmup_fraction is not None:
        warmup = args.lr_warmup_fraction * decay
    return warmup, decay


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
    _check_steps_are_reached(args)


def _check_steps_are_reached(args: Namespace) -> None:
    is_plateau, ranges = args.lr_decay_style == "plateau", args.skip_train_iteration_range or ()
    if not (is_plateau or ranges):
        return
    calculator = build_num_microbatches_calculator(args)
    steps = args.train_iters or iterations_for_samples(calculator, args.train_samples)
    if is_plateau and not (args.eval_iters or args.full_validation):
        raise UsageError(
            "--lr-decay-style plateau follows the validation loss, and --eval-iters is 0.\n"
            "Raise that, or choose another style."
        )
    if is_plateau and args.eval_interval >= steps:
        raise UsageError(
            f"--lr-decay-style plateau follows the validation loss, and with "
            f"{show(args, 'eval_interval')} there is none before the run ends at step {steps}.\n"
            "Lower --eval-interval, or choose another style."
        )
    if late := [first for first, _ in ranges if first > steps]:
        raise UsageError(
            f"--skip-train-iteration-range begins at {late[0]}, and the run ends at step {steps}.\n"
            "Give iterations of the run, or remove the range."
        )
