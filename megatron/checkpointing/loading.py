"""Loading a checkpoint, ours or v2.5's, into a run of any layout."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron import mpu, storage
from megatron.checkpointing.compatibility import check_checkpoint_args, set_checkpoint_version
from megatron.checkpointing.contents import Piece, model_pieces, of_kind, optimizer_state
from megatron.checkpointing.position import restore_position
from megatron.checkpointing.recovery import read_newest_whole
from megatron.checkpointing.saving import wait_for_saves
from megatron.checkpointing.vocabulary import check_rows
from megatron.console import print_rank_0
from megatron.distributed.collectives import from_all_ranks
from megatron.errors import UsageError
from megatron.global_vars import get_own_args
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
    root, flag = getattr(args, load_arg), f"--{load_arg.replace('_', '-')}"
    wait_for_saves()
    weights = model_pieces(model)
    names = _names_on_all_stages(weights)

    def read(checkpoint: storage.Checkpoint) -> None:
        check_checkpoint_args(Namespace(**checkpoint.metadata["args"]))
        resumes = not (args.finetune or checkpoint.release or args.no_load_optim)
        if resumes and lr_scheduler is not None and not args.no_load_lr_scheduler:
            lr_scheduler.load_state_dict(_state(checkpoint, "lr_scheduler"))
        _load_weights(checkpoint, weights, names if strict else None)
        if optimizer is not None:
            optimizer.reload_model_params()
            if resumes and not args.no_load_optimizer_state:
                _load_optimizer(checkpoint, weights, optimizer)

    step = args.ckpt_step if load_arg == "load" else None
    checkpoint = read_newest_whole(root, step, read) if root else None
    if checkpoint is None:
        if args.finetune:
            raise UsageError(
                f"--finetune needs weights, and {flag} {root} holds no checkpoint.\n"
                f"Name the folder that has {storage.tracker_path('').name}."
            )
        print_rank_0(f"warning: {flag} {root} holds no checkpoint; starting from random weights.")
        return 0

    set_checkpoint_version(checkpoint.metadata["checkpoint_version"])
    if args.finetune or checkpoint.release:
        print_rank_0(f"> loaded the weights of {checkpoint.folder}; the run starts at 0")
        return 0
    iteration = checkpoint.metadata["iteration"]
    in_place = bool(args.save) and checkpoint.folder.parent.resolve() == Path(args.save).resolve()
    restore_position(checkpoint.metadata, in_place)
    print_rank_0(f"> resumed from {checkpoint.folder} at iteration {iteration}")
    return iteration


def load_weights(model: Sequence[nn.Module]) -> int:
    """Load only the weights in `--load`, and return the iteration that they are from.

    After a 16-bit run those are the rounded ones, which it computed with and an export holds.
    """
    args, weights = get_own_args(), model_pieces(model)
    names = _names_on_all_stages(weights)

    def read(checkpoint: storage.Checkpoint) -> None:
        check_checkpoint_args(Namespace(**checkpoint.metadata["args"]))
        _load_weights(checkpoint, weights, names, from_masters=False)

    checkpoint = read_newest_whole(args.load, args.ckpt_step, read)
    if checkpoint is None:
        raise UsageError(f"--load {args.load} holds no checkpoint.\nCheck the path.")
    print_rank_0(f"> loaded the weights of {checkpoint.folder}")
    return 0 if checkpoint.release else checkpoint.metadata["iteration"]


def _names_on_all_stages(weights: Sequence[Piece]) -> set[str]:
    own = {placement.name for placement, _ in weights}
    return set().union(*from_all_ranks(own, mpu.get_pipeline_model_parallel_group()))


def _load_weights(
    checkpoint: storage.Checkpoint,
    weights: Sequence[Piece],
    expected: set[str] | None,
    from_masters: bool = True,
) -> None:
    stored = {name[len("model/") :] for name in checkpoint.shapes if name.startswith("model/")}
    if expected is not None:
        _check_names(checkpoint, stored, expected)
    check_rows(checkpoint, weights)
    for placement, tensor in weights:
        if placement.name in stored and from_masters:
            checkpoint.read_into(_most_exact(checkpoint, placement, tensor), tensor)
        elif placement.name in stored:
            checkpoint.read_into(of_kind("model", placement), tensor)


def _most_exact(checkpoint: storage.Checkpoint, placement: Placement, tensor: Tensor) -> Placement:
    """An fp32 tensor is filled from a 16-bit run's master weights, if those were saved."""
    master = of_kind("master", placement)
    wanted = tensor.dtype == torch.float32 and master.name in checkpoint.shapes
    return master if wanted else of_kind("model", placement)


def _check_names(checkpoint: storage.Checkpoint, stored: set[str], wanted: set[str]) -> None:
    problems = [
        f"{what} {_some(names)}"
        for what, names in (("lacks", wanted - stored), ("also has", stored - wanted))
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
            "Add --no-load-optimizer-state to start the new optimizer afresh."
        )
    kinds = {name.partition("/")[0] for name in checkpoint.shapes}
    for kind, placement, tensor in optimizer_state(weights, optimizer):
        if kind == "master":
            checkpoint.read_into(_most_exact(checkpoint, placement, tensor), tensor)
        elif kind in kinds and f"{kind}/{placement.name}" not in checkpoint.shapes:
            raise UsageError(
                f"{checkpoint.folder} has no optimizer state for {placement.name}.\n"
                "If that was frozen until now, add --no-load-optimizer-state."
            )
        elif kind in kinds:
            checkpoint.read_into(of_kind(kind, placement), tensor)
        else:  # v2.5 saved no moments before the first update
            tensor.zero_()
    optimizer.set_steps(state["step"])
    if optimizer.grad_scaler is not None and state["grad_scaler"]:
        optimizer.grad_scaler.load_state_dict(state["grad_scaler"])
