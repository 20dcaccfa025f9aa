"""The ranks' joint work of putting a checkpoint on disk, at once or in the background."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device, faults, storage
from megatron.checkpointing.contents import Piece
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.placement import Placement
from megatron.storage.folders import iteration_of, set_mark, unmarked_saves


@dataclass(frozen=True)
class Save:
    """All that writing needs, so that it reads nothing that training goes on to change."""

    root: Path
    iteration: int
    file: str | None
    """None on a rank that has nothing to write."""
    pieces: Sequence[Piece]
    metadata: dict[str, Any]
    files: dict[str, bytes]
    follows: int
    """The iteration that this run last saved in `root` or loaded from it; 0 if none."""
    best: int | None
    keep: int | None
    group: dist.ProcessGroup


@lru_cache(maxsize=1)
def writers_group(world: dist.ProcessGroup, timeout: timedelta) -> dist.ProcessGroup:
    """All ranks of `world`, in a group that a background save need not share with training."""
    return dist.new_group(timeout=timeout, backend="gloo")


def write(save: Save) -> None:
    final = storage.iteration_folder(save.root, save.iteration)
    staging, first = storage.staging_folder(final), dist.get_rank() == 0
    if first:
        storage.prepare_staging(final)
        _abandon_later_saves(save.root, save.follows)
    dist.barrier(save.group)

    record = None
    if save.file is not None:
        record = storage.write_shard(staging, save.file, save.pieces)
    records: list[Any] = [None] * save.group.size()
    dist.gather_object(record, records if first else None, dst=0, group=save.group)

    if first:
        storage.write_manifest(staging, list(filter(None, records)), save.metadata, save.files)
        storage.commit(final)
        if save.best is not None:
            storage.write_tracker(save.root, save.best, best=True)
        storage.write_tracker(save.root, save.iteration)
        remark = ", the best so far" if save.best == save.iteration else ""
        print_rank_0(f"> saved iteration {save.iteration} in {final}{remark}")
        if save.keep is not None:
            _prune(save.root, save.iteration, save.keep)
    dist.barrier(save.group)


def later_saves(root: Path, follows: int) -> list[Path]:
    """What another run, or this one before it was taken back, has saved beyond `follows`."""
    with suppress(storage.DamagedCheckpointError):  # a garbled tracker claims nothing
        if isinstance(tracked := storage.read_tracker(root), int):
            return unmarked_saves(root, follows + 1, tracked)
    return []


def _abandon_later_saves(root: Path, follows: int) -> None:
    later = later_saves(root, follows)
    for folder in later:
        set_mark(folder, "ABANDONED", f"A run that did not lead here went on from {follows}.")
    with suppress(storage.DamagedCheckpointError):
        if later and storage.read_tracker(root, best=True) in [iteration_of(f) for f in later]:
            storage.tracker_path(root, best=True).unlink()


def _prune(root: Path, newest: int, keep: int) -> None:
    """The save is whole by now, so a failure here is no reason to stop."""
    try:
        storage.prune(root, newest, keep, protected={storage.read_tracker(root, best=True)})
    except UsageError as error:
        print_rank_0(f"warning: old checkpoints were not deleted. {str(error).splitlines()[0]}")


class BackgroundWriter:
    """Writes one save at a time, from a copy in host memory that it keeps for the next."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._buffers: dict[Placement, Tensor] = {}

    def reserve(self, pieces: Sequence[Piece]) -> None:
        """Make room for copies. Fresh pages are slow to touch, so do it before training starts."""
        for placement, tensor in pieces:
            held = self._buffers.get(placement)
            fits = held is not None and (held.shape, held.dtype) == (tensor.shape, tensor.dtype)
            if not fits and not placement.is_copy:
                self._buffers[placement] = torch.zeros(
                    tensor.shape,
                    dtype=tensor.dtype,
                    device="cpu",
                    pin_memory=device.is_accelerator(),
                )

    def start(self, save: Save) -> None:
        self.wait()
        self.reserve(save.pieces)
        copies = [
            (place, tensor if place.is_copy else self._buffers[place].copy_(tensor.detach()))
            for place, tensor in save.pieces
        ]
        # Not a daemon, so a script that ends without waiting still gets its checkpoint.
        self._thread = threading.Thread(
            target=_write_or_fail, args=(replace(save, pieces=copies),), name="megatron-save"
        )
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()


def _write_or_fail(save: Save) -> None:
    try:
        write(save)
    except Exception as error:
        faults.fail(error)  # training must not go on in the belief that it has a checkpoint
