"""Writing a checkpoint."""

import json
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megatron import mpu, storage
from megatron.checkpointing.compatibility import CHECKPOINT_VERSION
from megatron.checkpointing.contents import model_pieces, of_kind, optimizer_state
from megatron.checkpointing.paths import shard_file
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.global_vars import get_args, get_tokenizer_size
from megatron.mpu.random import get_dropout_seed
from megatron.optimizer import MegatronOptimizer


def check_save_folder() -> None:
    """Fail now, rather than at the first save, if `--save` cannot be written."""
    save = get_args().save
    if save and dist.get_rank() == 0:
        try:
            Path(save).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=save).close()
        except OSError as error:
            raise UsageError(
                f"cannot write to --save {save}: {error.strerror}.\n"
                "Name a folder that you can write to."
            ) from None


def save_checkpoint(
    iteration: int,
    model: Sequence[nn.Module],
    optimizer: MegatronOptimizer | None,
    lr_scheduler: Any,
) -> None:
    """Save under `--save`, and then point the tracker there. All ranks call this together."""
    args = get_args()
    if not args.save:
        raise UsageError("there is no folder to save a checkpoint in.\nAdd --save.")
    if args.no_save_optim:
        optimizer = lr_scheduler = None
    if not isinstance(optimizer, MegatronOptimizer | None):
        raise UsageError(
            f"a checkpoint cannot hold the state of {type(optimizer).__name__}.\n"
            "Build the optimizer with get_megatron_optimizer(), or add --no-save-optim."
        )
    final = storage.iteration_folder(args.save, iteration)
    staging = storage.staging_folder(final)
    first = dist.get_rank() == 0
    if first:
        storage.prepare_staging(final)
    dist.barrier()

    if mpu.get_data_parallel_rank() == 0:
        if not staging.is_dir():
            raise UsageError(
                f"rank {dist.get_rank()} does not see {staging}, which rank 0 has made.\n"
                "Give --save a folder on storage that all hosts share."
            )
        weights = model_pieces(model)
        pieces = [(of_kind("model", placement), tensor) for placement, tensor in weights]
        for kind, placement, tensor in optimizer_state(weights, optimizer) if optimizer else ():
            pieces.append((of_kind(kind, placement), tensor))
        record = storage.write_shard(staging, shard_file(), pieces)
        group = mpu.get_model_parallel_group()
        records: list[Any] = [None] * group.size()
        dist.gather_object(record, records if first else None, dst=0, group=group)
        if first:
            storage.write_manifest(staging, records, _metadata(iteration, optimizer, lr_scheduler))
            storage.commit(final)
            storage.write_tracker(args.save, iteration)
    dist.barrier()
    print_rank_0(f"> saved iteration {iteration} in {final}")


def _metadata(
    iteration: int, optimizer: MegatronOptimizer | None, lr_scheduler: Any
) -> dict[str, Any]:
    args = get_args()
    return {
        "checkpoint_version": CHECKPOINT_VERSION,
        "iteration": iteration,
        "args": _plain_values(args),
        "tokenizer_size": get_tokenizer_size(),
        "consumed_train_samples": args.consumed_train_samples,
        "consumed_valid_samples": args.consumed_valid_samples,
        "optimizer": optimizer and _optimizer_metadata(optimizer),
        "lr_scheduler": lr_scheduler and lr_scheduler.state_dict(),
        "rng": None if args.no_save_rng else {"seed": get_dropout_seed()},
    }


def _optimizer_metadata(optimizer: MegatronOptimizer) -> dict[str, Any]:
    scaler = optimizer.grad_scaler
    state = scaler.state_dict() if scaler else None
    return {
        "type": optimizer.config.optimizer,
        "step": optimizer.steps,
        "grad_scaler": {**state, "scale": float(state["scale"])} if state else None,
    }


def _plain_values(args: Namespace) -> dict[str, Any]:
    """The arguments as JSON values. Whatever else a script has put there is kept as its text."""
    plain = {}
    for name, value in vars(args).items():
        try:
            plain[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            text = str(value)
            plain[name] = text.removeprefix("torch.") if isinstance(value, torch.dtype) else text
    return plain
