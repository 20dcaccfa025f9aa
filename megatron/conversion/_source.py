"""Opening the checkpoint that a user names, which has to exist."""

from pathlib import Path
from typing import Literal

from megatron import storage
from megatron.errors import UsageError


def open_existing(
    load: str | Path, heads: int | None = None, step: int | Literal["best"] | None = None
) -> storage.Checkpoint:
    checkpoint = storage.open_checkpoint(storage.newest_phase(str(load)), heads, step=step)
    if checkpoint is None:
        raise UsageError(
            f"{load} holds no checkpoint.\n"
            f"Name the folder that has {storage.tracker_path('').name}, or one save in it."
        )
    return checkpoint
