"""Printing from one rank of a job. Everything here works before a process group exists."""

import os
import sys
from contextlib import suppress

from megatron.errors import UsageError
from megatron.launch import current_launch


def _rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")  # not loaded means not initialized
    if distributed is not None and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    with suppress(UsageError):
        launch = current_launch()
        return launch.rank, launch.world_size
    return 0, 1


def is_last_rank() -> bool:
    """Whether this is the last rank, which holds the last stage and so writes the logs."""
    rank, world_size = _rank_and_world_size()
    return rank == world_size - 1


def print_rank_0(message: object) -> None:
    """Print on the first rank only."""
    if _rank_and_world_size()[0] == 0:
        print_here(message)


def print_rank_last(message: object) -> None:
    """Print on the last rank only."""
    if is_last_rank():
        print_here(message)


def print_here(message: object) -> None:
    """Print on this rank, whichever it is."""
    # One write, newline included: ranks share a pipe, and another's line must not get between.
    try:
        print(f"{message}\n", end="", flush=True)
    except BrokenPipeError:
        # Ctrl-C also ends a `| tee`, and that must not cost the run its last save.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
