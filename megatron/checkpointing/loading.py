"""Loading a checkpoint, ours or v2.5's, into a run of any layout."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from megatron import storage
from megatron.checkpointing import starting
from megatron.checkpointing.compatibility import check_checkpoint_args, set_checkpoint_version
from megatron.checkpointing.contents import Piece, model_pieces, of_kind, optimizer_state
from megatron.checkpointing.position import restore_position
from megatron.checkpointing.recovery import read_newest_whole
from megatron.checkpointing.saving import wait_for_saves
from megatron.checkpointing.towers import start_from_bert
from megatron.checkpointing.weights import (
    most_exact,
    names_on_all_stages,
    read_weights,
    stored_names,
)
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.global_vars import get_own_args
from megatron.optimizer import MegatronOptimizer


def load_checkpoint(
    model: Sequence[nn.Module],
    optimizer: MegatronOptimizer | None,
    lr_scheduler: Any,
    load_arg: str = "load",
    strict: bool = True,
) -> int:
    """Load from the folder in the argument `load_arg`, and return the iteration to go on from.

    With `--finetune`, from a release checkpoint, or from one of an earlier `--phase`, only the
    weights are taken and that is 0. `strict` demands that the model and the checkpoint have the
    same tensors.
    """
    args = get_own_args()
    root, flag = getattr(args, load_arg), f"--{load_arg.replace('_', '-')}"
    wait_for_saves()
    weights = model_pieces(model)
    names = names_on_all_stages(weights)

    def starts_anew(checkpoint: storage.Checkpoint) -> bool:
        return args.finetune or checkpoint.release or starting.is_earlier_phase(checkpoint)

    def read(checkpoint: storage.Checkpoint) -> None:
        saved_args, targets, expected = Namespace(**checkpoint.metadata["args"]), weights, names
        if starting.is_earlier_phase(checkpoint):
            targets = starting.grow_positions(checkpoint, saved_args, weights)
        check_checkpoint_args(saved_args)
        if starts_anew(checkpoint):
            expected = starting.excuse_differences(stored_names(checkpoint), names)
        elif optimizer is not None:
            starting.check_phase(checkpoint)
        resumes = not (starts_anew(checkpoint) or args.no_load_optim)
        if resumes and lr_scheduler is not None and not args.no_load_lr_scheduler:
            lr_scheduler.load_state_dict(_state(checkpoint, "lr_scheduler"))
        read_weights(checkpoint, targets, expected if strict else None)
        if optimizer is not None:
            optimizer.reload_model_params()
            if resumes and not args.no_load_optimizer_state:
                _load_optimizer(checkpoint, weights, optimizer)

    step = args.ckpt_step if load_arg == "load" else None
    if root and load_arg != "load":  # `--load` has been pointed at its phase already
        root = storage.newest_phase(root)
    checkpoint = read_newest_whole(root, step, read) if root else None
    if checkpoint is None:
        if args.finetune or starting.phase_of(args) > 1:
            cause = "--finetune" if args.finetune else f"--phase {args.phase}"
            raise UsageError(
                f"{cause} needs weights, and {flag} {root} holds no checkpoint.\n"
                f"Name the folder that has {storage.tracker_path('').name}."
            )
        if args.bert_load and load_arg == "load":
            start_from_bert(model, optimizer)
        else:
            print_rank_0(
                f"warning: {flag} {root} holds no checkpoint; starting from random weights."
            )
        return 0

    set_checkpoint_version(checkpoint.metadata["checkpoint_version"])
    if starting.is_earlier_phase(checkpoint):
        starting.announce_phase(checkpoint)
        return 0
    if starts_anew(checkpoint):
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
    names = names_on_all_stages(weights)

    def read(checkpoint: storage.Checkpoint) -> None:
        check_checkpoint_args(Namespace(**checkpoint.metadata["args"]))
        read_weights(checkpoint, weights, names, from_masters=False)

    checkpoint = read_newest_whole(args.load, args.ckpt_step, read)
    if checkpoint is None:
        raise UsageError(f"--load {args.load} holds no checkpoint.\nCheck the path.")
    print_rank_0(f"> loaded the weights of {checkpoint.folder}")
    return 0 if checkpoint.release else checkpoint.metadata["iteration"]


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
            checkpoint.read_into(most_exact(checkpoint, placement, tensor), tensor)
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
