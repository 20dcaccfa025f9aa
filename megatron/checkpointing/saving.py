"""The ranks' joint work of putting a checkpoint on disk, at once or in the background.

Ranks only wait for each other. What they have to say about their files goes through the folder.

A tensor is stored as `KIND/NAME`, under its name in the unsplit model, and a tied one only once.
The kinds are `model`, `master` (the fp32 weights of a 16-bit run), `average` (of `--ema-decay`),
and the optimizer's own names for its state, such as `exp_avg`.

`_metadata` builds the manifest's `metadata`, in which non-finite numbers are spelled as Python's
`json` spells them. Its `args` has the flags, the fields of `SaveState` and `DataState`, and the
`tokenizer_identity`. Where an older save lacks a key, this holds:

- `consumed_train_tokens` is the samples times `seq_length`.
- The save's own flags stand in for `run_origin` and `flags_at_start`.
- Without the optimizer's `scales_global_batch`, the loss scale is of each replica's loss.
- Without the identity's `bos`, documents had none. Without its `merges`, the run read `merges.txt`
  as v2.5 does.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache, partial
from itertools import count
from math import lcm
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from megatron import mpu
from megatron.arguments.differences import plain
from megatron.checkpointing.weights import Model, Piece, describe_model, model_pieces, of_kind
from megatron.errors import UsageError
from megatron.mpu.groups import get_rank, get_shard_size, get_size
from megatron.mpu.random import get_dropout_seed
from megatron.mpu.specs import is_first_among_replicas
from megatron.optimizer import MegatronOptimizer
from megatron.run.state import RunState
from megatron.runtime import device, faults
from megatron.runtime.device import host_tensors
from megatron.runtime.rendezvous import job_store
from megatron.storage import publishing, writer
from megatron.storage.adapters import RECORD as ADAPTERS
from megatron.storage.folders import iteration_folder
from megatron.storage.reader import copy_values
from megatron.tokenizer import TOKENIZER_FOLDER

CHECKPOINT_VERSION = 3.0
"""v2.5's number for the order of the attention weights. Our format has a version of its own."""
FAN_OUT = 32
"""The most files that one rank indexes at a time."""


@dataclass(frozen=True)
class _Save:
    """All that writing needs, so that it reads nothing that training goes on to change."""

    final: Path
    pieces: Sequence[Piece]
    metadata: dict[str, Any]
    files: dict[str, bytes]
    publish: Callable[[], None]


def prepare_saving(run: RunState) -> None:
    """Refuse what a save would, before it costs training, and take `--async-save`'s host memory.

    All ranks call this together.
    """
    pieces = _pieces(run, run.model, None if run.args.no_save_optim else run.optimizer)
    for piece in pieces:
        writer.views_to_write(*piece)
    if run.args.async_save:
        _background.reserve(pieces)


def save(
    run: RunState,
    iteration: int,
    model: Model,
    optimizer: MegatronOptimizer | None,
    lr_scheduler: Any,
) -> Path:
    """Save under `--save`, and return the save's folder. All ranks call this together."""
    args, saves = run.args, run.saves
    if not args.save:
        raise UsageError("there is no folder to save a checkpoint in.\nAdd --save.")
    if dist.get_rank() == 0:
        publishing.claim_for_save(args.save)
    if args.no_save_optim:
        optimizer = lr_scheduler = None
    final = iteration_folder(args.save, iteration)
    best = saves.best_validation["iteration"] if saves.best_validation else None
    follows, keep = saves.saved_iteration or 0, args.keep_last_n_checkpoints
    files = run.tokenizer.files if run.tokenizer else {}
    contents = _Save(
        final,
        _pieces(run, model, optimizer),
        _metadata(run, iteration, optimizer, lr_scheduler) | describe_model(model),
        {f"{TOKENIZER_FOLDER}/{name}": content for name, content in files.items()},
        partial(
            publishing.publish, final.parent, iteration, follows, best, keep, run.unsettled_steps
        ),
    )
    if args.async_save:
        _background.start(contents, timedelta(minutes=args.distributed_timeout_minutes))
    else:
        _write(contents, dist.barrier)
    saves.saved_iteration = iteration
    return final


def wait_for_saves() -> None:
    """Return once the checkpoint that `--async-save` is writing, if any, is whole."""
    _background.wait()


def is_writing() -> bool:
    """Whether this rank is still at work on what `--async-save` writes."""
    return _background.thread is not None and _background.thread.is_alive()


def shard_file(shard: int) -> str:
    """The file of this rank's part of the model, within an iteration's folder."""
    folder = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    if mpu.get_pipeline_model_parallel_world_size() > 1:
        folder += f"_{mpu.get_pipeline_model_parallel_rank():03d}"
    return f"{folder}/shard_{shard:05d}.safetensors"


def _pieces(run: RunState, model: Model, optimizer: MegatronOptimizer | None) -> list[Piece]:
    """What this rank writes: the boxes that no earlier data-parallel rank holds."""
    if not isinstance(optimizer, MegatronOptimizer | None):
        raise UsageError(
            f"a checkpoint cannot hold the state of {type(optimizer).__name__}.\n"
            "Build the optimizer with get_megatron_optimizer(), or add --no-save-optim."
        )
    if run.args.lora_rank and run.saves.adapters is None:
        raise UsageError(
            "saved adapters must name their base, and this run has not loaded one.\n"
            "Name the model to adapt with --pretrained-checkpoint."
        )
    if not _writes():
        return []
    weights = model_pieces(model)
    if run.saves.adapters:  # whose base has the frozen parameters
        weights = [(p, t) for p, t in weights if t.requires_grad or not isinstance(t, nn.Parameter)]
    pieces = [(of_kind("model", placement), tensor) for placement, tensor in weights]
    for kind, placement, tensor in optimizer.state_pieces(weights) if optimizer else ():
        pieces.append((of_kind(kind, placement), tensor))
    return [piece for piece in pieces if is_first_among_replicas(piece[0])]


def _writers_of_a_part() -> int:
    """So many neighbours hold every shard of every expert."""
    return lcm(get_shard_size(), get_size("expert"))


def _writes() -> bool:
    return get_rank("data x context") < _writers_of_a_part()


def _metadata(
    run: RunState, iteration: int, optimizer: MegatronOptimizer | None, lr_scheduler: Any
) -> dict[str, Any]:
    tokenizer = run.tokenizer
    run.collect_hook_states()
    saves = dict(vars(run.saves))
    adapters = saves.pop("adapters")
    stored = vars(run.script_args) | run.data.stored_args() | saves
    if run.saves.run_origin is None:  # Where these are absent, readers use the save's own flags.
        del stored["run_origin"], stored["flags_at_start"]
    stored["tokenizer_fingerprint"] = tokenizer and tokenizer.fingerprint
    stored["tokenizer_identity"] = tokenizer and tokenizer.identity
    return {
        **({ADAPTERS: adapters} if adapters else {}),
        "checkpoint_version": CHECKPOINT_VERSION,
        "iteration": iteration,
        "args": {name: plain(value) for name, value in stored.items()},
        "tokenizer_size": tokenizer and tokenizer.vocab_size,
        "consumed_train_samples": run.consumed_train_samples,
        "consumed_valid_samples": run.consumed_valid_samples,
        "consumed_train_tokens": run.consumed_train_tokens,
        "hooks": dict(run.hook_states),
        "optimizer": optimizer and _optimizer_metadata(optimizer),
        "lr_scheduler": lr_scheduler and lr_scheduler.state_dict(),
        "rng": None if run.args.no_save_rng else {"seed": get_dropout_seed()},
    }


def _optimizer_metadata(optimizer: MegatronOptimizer) -> dict[str, Any]:
    scaler = optimizer.grad_scaler
    state = scaler.state_dict() if scaler else None
    metadata: dict[str, Any] = {
        "type": optimizer.config.optimizer,
        "step": optimizer.steps,
        "grad_scaler": {**state, "scale": float(state["scale"])} if state else None,
    }
    if state and get_size("data x context") > 1:  # else it is each replica's scale too
        metadata["scales_global_batch"] = True
    if optimizer.average is not None:
        metadata["average_total"] = optimizer.average.total
    return metadata


def _write(save: _Save, barrier: Callable[[], object]) -> None:
    """When this returns, the checkpoint is whole and published."""
    staging, is_first = publishing.staging_folder(save.final), dist.get_rank() == 0
    if is_first:
        publishing.prepare_staging(save.final)
    barrier()
    file = shard_file(get_rank("data x context"))
    record = writer.write_shard(staging, file, save.pieces) if _writes() else None
    records = _index_together(staging, record, barrier)
    if is_first:
        writer.write_manifest(staging, records, save.metadata, save.files)
        save.publish()
    barrier()


def _index_together(
    staging: Path, record: writer.FileSummary | None, barrier: Callable[[], object]
) -> list[writer.FileSummary]:
    """Write the index from its leaves up. The first rank gets the records of the highest files."""
    # Ranks that share out one part of the model are neighbours, so a branch covers few rows.
    tensor_size, shards = mpu.get_tensor_model_parallel_world_size(), _writers_of_a_part()
    part = mpu.get_pipeline_model_parallel_rank() * tensor_size
    place = (part + mpu.get_tensor_model_parallel_rank()) * shards + get_rank("data x context")
    writers = mpu.get_pipeline_model_parallel_world_size() * tensor_size * shards

    level, step = 1, 1
    while True:
        if record is not None and place % (step * FAN_OUT):
            writer.hand_over(staging, place, record)
            record = None
        barrier()
        others = range(place, writers, step)[1:FAN_OUT]
        records = [record, *(writer.take_over(staging, n) for n in others)] if record else []
        if step * FAN_OUT >= writers:
            return records
        if records:
            record = writer.write_index(staging, f"index/{level}_{place:05d}.bin", records)
        level, step = level + 1, step * FAN_OUT


class _StoreBarrier:
    """A barrier for a thread, whose collectives would be out of order with those of training."""

    def __init__(self) -> None:
        # A connection of its own, since waiting for a key holds the one that is used.
        self._store = job_store().clone()  # type: ignore[attr-defined]
        self._ranks, self._numbers = dist.get_world_size(), count()

    def arrive(self, timeout: timedelta, waits: bool = True) -> None:
        key = f"save barrier/{next(self._numbers)}"
        if self._store.add(f"{key}/arrivals", 1) == self._ranks:
            self._store.set(key, "")
        if waits:
            self._store.wait([key], timeout)


@lru_cache(maxsize=1)
def _store_barrier(world: dist.ProcessGroup) -> _StoreBarrier:
    return _StoreBarrier()


class _BackgroundWriter:
    """Writes one save at a time, from a copy in host memory that it keeps for the next."""

    def __init__(self) -> None:
        self.thread: threading.Thread | None = None
        self._buffers: list[Tensor] = []

    def reserve(self, pieces: Sequence[Piece]) -> None:
        """Make room for copies. Fresh pages are slow to touch, so do it before training starts."""
        _store_barrier(dist.group.WORLD)
        kinds = [(t.shape, t.dtype) for place, t in pieces if writer.views_to_write(place, t)]
        if kinds != [(buffer.shape, buffer.dtype) for buffer in self._buffers]:
            self._buffers = []  # so that the old and the new are never held at once
            self._buffers = host_tensors(kinds)

    def start(self, save: _Save, timeout: timedelta) -> None:
        self.wait()
        self.reserve(save.pieces)
        buffers, copies = iter(self._buffers), []
        for place, tensor in save.pieces:
            if writer.views_to_write(place, tensor):
                source, tensor = tensor.detach(), next(buffers)
                copy_values(tensor, source, non_blocking=True)
            copies.append((place, tensor))
        device.synchronize()
        # Not a daemon, so a script that ends without waiting still gets its checkpoint.
        write = partial(_write_or_fail, replace(save, pieces=copies), timeout)
        self.thread = threading.Thread(target=write, name="megatron-save")
        self.thread.start()

    def wait(self) -> None:
        if self.thread is not None:
            self.thread.join()


def _write_or_fail(save: _Save, timeout: timedelta) -> None:
    try:
        barrier = _store_barrier(dist.group.WORLD)
        _write(save, lambda: barrier.arrive(timeout))
        # The first rank may host the store, so it must not end while others still wait there.
        barrier.arrive(timeout, waits=dist.get_rank() == 0)
    except Exception as error:
        faults.fail(error)  # training must not go on in the belief that it has a checkpoint


_background = _BackgroundWriter()
