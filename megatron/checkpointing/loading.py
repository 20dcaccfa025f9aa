"""Loading a checkpoint, ours or v2.5's, into a run of any layout."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron import mpu, storage
from megatron.checkpointing.compatibility import check_checkpoint_args, set_checkpoint_version
from megatron.checkpointing.contents import Piece, model_pieces, of_kind, optimizer_state
from megatron.checkpointing.vocabulary import check_rows
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.global_vars import get_own_args, update_num_microbatches
from megatron.mpu.random import get_dropout_seed, set_dropout_seed
from megatron.optimizer import MegatronOptimizer
from megatron.placement import Placement


def load_checkpoint(
    model: Sequence[nn.Module],
    optimizer: MegatronOptimizer | None,
    lr_scheduler: Any,
    load_arg: str = "load",
    strict: bool = True,
) -> int:
    """Load from the folder in the argument `load_arg`, and return the iteration to go on from.

    With `--finetune`, or from a release checkpoint, only the weights are taken and that is 0.
    `strict` demands that the model and the checkpoint have the same tensors.
    """
    args = get_own_args()
    checkpoint = _open(getattr(args, load_arg), f"--{load_arg.replace('_', '-')}")
    if checkpoint is None:
        return 0
    with checkpoint:
        saved = checkpoint.metadata
        check_checkpoint_args(Namespace(**saved["args"]))
        set_checkpoint_version(saved["checkpoint_version"])
        weights = model_pieces(model)
        _load_weights(checkpoint, weights, strict)
        if optimizer is not None:
            optimizer.reload_model_params()
        if args.finetune or checkpoint.release:
            print_rank_0(f"> loaded the weights of {checkpoint.folder}; the run starts at 0")
            return 0
        if not args.no_load_optim:
            if lr_scheduler is not None:
                lr_scheduler.load_state_dict(_state(checkpoint, "lr_scheduler"))
            if optimizer is not None:
                _load_optimizer(checkpoint, weights, optimizer)
        _restore_position(args, saved)
    print_rank_0(f"> resumed from {checkpoint.folder} at iteration {saved['iteration']}")
    return saved["iteration"]


def _open(root: str | None, flag: str) -> storage.Checkpoint | None:
    args = get_own_args()
    checkpoint = storage.open_checkpoint(root, args.num_attention_heads) if root else None
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, checkpoint and checkpoint.folder.name)
    if odd := [rank for rank, name in enumerate(found) if name != found[0]]:
        raise UsageError(
            f"in {flag} {root}, rank 0 finds {found[0] or 'nothing'} and rank {odd[0]} finds "
            f"{found[odd[0]] or 'nothing'}.\nName a folder on storage that all hosts share."
        )
    if checkpoint is None and args.finetune:
        raise UsageError(
            f"--finetune needs weights, and {flag} {root} holds no checkpoint.\n"
            f"Name the folder that has {storage.tracker_path('').name}."
        )
    if checkpoint is None:
        print_rank_0(f"warning: {flag} {root} holds no checkpoint; starting from random weights.")
    return checkpoint


def _load_weights(checkpoint: storage.Checkpoint, weights: Sequence[Piece], strict: bool) -> None:
    stored = {name[len("model/") :] for name in checkpoint.shapes if name.startswith("model/")}
    if strict:
        _check_names(checkpoint, stored, {placement.name for placement, _ in weights})
    check_rows(checkpoint, weights)
    for placement, tensor in weights:
        if placement.name in stored:
            checkpoint.read_into(_most_exact(checkpoint, placement, tensor), tensor)


def _most_exact(checkpoint: storage.Checkpoint, placement: Placement, tensor: Tensor) -> Placement:
    """An fp32 tensor is filled from a 16-bit run's master weights, if those were saved."""
    master = of_kind("master", placement)
    wanted = tensor.dtype == torch.float32 and master.name in checkpoint.shapes
    return master if wanted else of_kind("model", placement)


def _check_names(checkpoint: storage.Checkpoint, stored: set[str], own: set[str]) -> None:
    stages: list[Any] = [None] * mpu.get_pipeline_model_parallel_world_size()
    dist.all_gather_object(stages, own, mpu.get_pipeline_model_parallel_group())
    wanted = set().union(*stages)
    problems = [
        f"{what} {_some(names)}"
        for what, names in (("lacks", wanted - stored), ("has no place in it for", stored - wanted))
        if names
    ]
    if problems:
        raise UsageError(
            f"{checkpoint.folder} does not fit the model: it {', and '.join(problems)}.\n"
            "Load it into the model that it was saved from."
        )


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _state(checkpoint: storage.Checkpoint, key: str) -> dict[str, Any]:
    if checkpoint.metadata[key] is None:
        raise UsageError(
            f"{checkpoint.folder} has no optimizer and schedule to resume from.\n"
            "Add --no-load-optim to go on without it, or --finetune to start a new run."
        )
    return checkpoint.metadata[key]


def _load_optimizer(
    checkpoint: storage.Checkpoint, weights: Sequence[Piece], optimizer: MegatronOptimizer
) -> None:
    state = _state(checkpoint, "optimizer")
    if state["type"] != optimizer.config.optimizer:
        raise UsageError(
            f"--optimizer is {optimizer.config.optimizer} but the checkpoint has {state['type']}.\n"
            "Add --no-load-optim to start the new optimizer afresh."
        )
    kinds = {name.partition("/")[0] for name in checkpoint.shapes}
    for kind, placement, tensor in optimizer_state(weights, optimizer):
        if kind == "master":
            checkpoint.read_into(_most_exact(checkpoint, placement, tensor), tensor)
        elif kind in kinds:
            checkpoint.read_into(of_kind(kind, placement), tensor)
        else:  # v2.5 saved no moments before the first update
            tensor.zero_()
    optimizer.set_steps(state["step"])
    if optimizer.grad_scaler is not None and state["grad_scaler"]:
        optimizer.grad_scaler.load_state_dict(state["grad_scaler"])


def _restore_position(args: Namespace, saved: dict[str, Any]) -> None:
    args.consumed_train_samples = saved["consumed_train_samples"]
    args.consumed_valid_samples = saved["consumed_valid_samples"]
    update_num_microbatches(args.consumed_train_samples)
    uses_saved_seed = saved["rng"] is not None and not args.no_load_rng
    set_dropout_seed(saved["rng"]["seed"] if uses_saved_seed else get_dropout_seed())
    _warn_of_another_order(args, saved["args"])


def _warn_of_another_order(args: Namespace, saved: dict[str, Any]) -> None:
    """The order of the samples is a function of these settings, and of nothing else."""
    names = ["data_path", "split", "seed", "seq_length", "dataloader_type"]
    if args.dataloader_type == "cyclic":
        names.append("data_sharding")
        names += ["data_parallel_size", "micro_batch_size"] if args.data_sharding else []
    changed = [
        name for name in names if saved.get(name, getattr(args, name)) != getattr(args, name)
    ]
    if changed:
        print_rank_0(
            f"warning: {', '.join(changed)} changed since the checkpoint, so samples may come in "
            "another order, and some may be repeated or skipped."
        )
