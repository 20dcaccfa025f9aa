"""What the commands that read a checkpoint have in common."""

import argparse

from megatron import storage
from megatron.errors import UsageError


def add_step_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt-step",
        type=_step,
        metavar="N|best",
        help="read this iteration, or the best one, instead of the one that the tracker names",
    )


def open_source(args: argparse.Namespace, heads: int | None = None) -> storage.Checkpoint:
    """The checkpoint that `args.load` and `args.ckpt_step` name, which has to exist."""
    checkpoint = storage.open_checkpoint(
        storage.newest_phase(args.load), heads, step=args.ckpt_step
    )
    if checkpoint is None:
        raise UsageError(
            f"{args.load} holds no checkpoint.\n"
            f"Name the folder that has {storage.tracker_path('').name}, or one save in it."
        )
    return checkpoint


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is neither an iteration nor 'best'")
    return text if text == "best" else int(text)
