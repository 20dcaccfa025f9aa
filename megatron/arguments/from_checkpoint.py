"""`--use-checkpoint-args`: filling in the flags that the checkpoint in `--load` has values for."""

import os
from argparse import Namespace
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron import storage
from megatron.arguments.architecture import architecture_of
from megatron.arguments.displaced import own_args
from megatron.arguments.flag import spell
from megatron.arguments.groups import FLAGS
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.model.kinds import flags_of_tensors
from megatron.model.sizes import MODEL_SIZES
from megatron.storage.opening import Step
from megatron.tokenizer import TOKENIZER_FOLDER, tokenizer_inputs

# Not the architecture, but at their defaults these would quietly change the loss.
_ALSO_TAKEN = (
    "attention_dropout",
    "hidden_dropout",
    "make_vocab_size_divisible_by",
    "mask_padded_vocab",
    "seq_length",
)


def take_checkpoint_args(
    args: Namespace, given: Container[str], defaults: Container[str]
) -> set[str]:
    """Set what the flags named in `given` leave open, and return the attributes that were set.

    `defaults` has the attributes that the script fills in afterwards.
    """
    explicit = {flag.dest for flag in FLAGS if flag.name in given}
    if "encoder_seq_length" in explicit:
        explicit.add("seq_length")
    values = _newest_values(own_args(args), explicit)
    taken = {name: value for name, value in values.items() if name not in explicit}
    for name, value in taken.items():
        (args.displaced_defaults if name in args.displaced_defaults else vars(args))[name] = value

    unset = [name for name in MODEL_SIZES if getattr(args, name) is None]
    if missing := [spell(name) for name in unset if name not in defaults]:
        problem = "a checkpoint that does not record its model" if values else "no checkpoint"
        root = starting_point(args)[0]
        flag = "--load" if root == args.load else "--bert-load"
        raise UsageError(
            f"--use-checkpoint-args: {flag} {root} holds {problem}.\n"
            f"Check the path, or describe the model, with {', '.join(missing)} at least."
        )
    return set(taken)


def starting_point(args: Namespace) -> tuple[str | None, Step]:
    """The folder and the step that the weights come from: `--load`, or else `--bert-load`."""
    if not args.bert_load:
        return args.load, args.ckpt_step
    with suppress(storage.DamagedCheckpointError):  # which is a checkpoint all the same
        if not args.load or storage.find_save(Path(args.load), args.ckpt_step) is None:
            return args.bert_load, None
    return args.load, args.ckpt_step


def _newest_values(args: Namespace, explicit: Container[str]) -> dict[str, Any]:
    """From the first checkpoint, in the order of loading, whose description is whole."""
    root, step = starting_point(args)
    if not root:
        raise UsageError("--use-checkpoint-args needs --load.\nName the checkpoint's folder.")
    errors: list[UsageError] = []
    for path in (Path(root), *storage.fallbacks(root, step)):
        try:
            checkpoint = storage.open_checkpoint(path, args.num_attention_heads, step)
            if checkpoint is None:
                return {}
            with checkpoint:
                values = model_flags(checkpoint) | _tokenizer(checkpoint, args, explicit)
        except storage.DamagedCheckpointError as error:
            errors.append(error)
            continue
        if errors:
            cause = str(errors[0]).splitlines()[0]
            print_rank_0(f"warning: {cause} The flags are taken from {checkpoint.folder}.")
        return values
    raise errors[0]


def _saved_args(checkpoint: storage.Checkpoint) -> Namespace:
    return own_args(Namespace(**checkpoint.metadata["args"]))


def model_flags(checkpoint: storage.Checkpoint) -> dict[str, Any]:
    """The values that build the checkpoint's model, as far as it records them."""
    saved = _saved_args(checkpoint)
    values = architecture_of(saved) | {name: getattr(saved, name, None) for name in _ALSO_TAKEN}
    values |= flags_of_tensors(checkpoint.shapes)
    return {name: value for name, value in values.items() if value is not None}


def _tokenizer(
    checkpoint: storage.Checkpoint, args: Namespace, explicit: Container[str]
) -> dict[str, Any]:
    saved = _saved_args(checkpoint)
    kind = getattr(saved, "tokenizer_type", None)
    inputs = tokenizer_inputs(kind)
    if not inputs or ("tokenizer_type" in explicit and not _same_kind(args.tokenizer_type, kind)):
        return {}
    wanted = {name: file for name, file in inputs.items() if name not in explicit}
    values: dict[str, Any] = {name: getattr(saved, name, None) for name in wanted}
    paths = {name: file for name, file in wanted.items() if file is not None}
    if paths and any(name.startswith(f"{TOKENIZER_FOLDER}/") for name in checkpoint.read_files()):
        values |= {name: str(checkpoint.folder / TOKENIZER_FOLDER / paths[name]) for name in paths}
    elif lost := [name for name in paths if values[name] and not os.path.exists(values[name])]:
        raise UsageError(
            f"{checkpoint.folder} does not hold its tokenizer's files, and {values[lost[0]]}, "
            f"which it was trained with, is not here.\nAdd {' and '.join(map(spell, lost))}."
        )
    return {"tokenizer_type": kind} | {k: v for k, v in values.items() if v is not None}


def _same_kind(ours: str, theirs: Any) -> bool:
    return ours == theirs or ("SentencePiece" in ours and "SentencePiece" in theirs)
