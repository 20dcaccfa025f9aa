"""Which stored run a command starts from, and which of that run's flags it takes over."""

import os
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.arguments import experts
from megatron.arguments.differences import (
    STRUCTURE,
    another_model,
    architecture_of,
    describe_difference,
)
from megatron.arguments.flag import spell
from megatron.arguments.groups import DEFAULTS
from megatron.arguments.long_context import replaced_scaling
from megatron.arguments.views import own_args
from megatron.errors import UsageError
from megatron.model.config import MODEL_SIZES
from megatron.model.names import TITLES, WORD_EMBEDDINGS, flags_of_tensors, rows_of
from megatron.runtime.console import print_rank_0
from megatron.storage import Checkpoint, DamagedCheckpointError, open_folder, read_newest
from megatron.storage.folders import (
    CheckpointStep,
    current_saves,
    has_saves,
    holds_checkpoint,
    is_same_folder,
    newest_phase,
    phase_folder,
)
from megatron.tokenizer import TOKENIZER_FOLDER, tokenizer_inputs

LONGEST = object()
"""As a script's default for `seq_length`: as many tokens as the model has positions for."""
FIRST_WEIGHTS = ("pretrained_checkpoint", "bert_load")
"""The flags that name the weights to begin with while `--load` holds no checkpoint."""

_DROPOUTS = ("attention_dropout", "hidden_dropout")
# Not the architecture, but at their defaults these would quietly change the loss.
_ALSO_TAKEN = (
    *_DROPOUTS,
    "make_vocab_size_divisible_by",
    "mask_padded_vocab",
    "retriever_score_scaling",
    "seq_length",
)
_HOW_IT_WAS_RUN = ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "qat")
_TOKENIZER_FILES = ("vocab_file", "merge_file", "tokenizer_model", "vocab_size")


def choose_phase_folders(args: Namespace) -> None:
    trains_in_place = is_same_folder(args.load, args.save) and not args.skip_train
    limits = {"load": args.phase or (1 if trains_in_place else None)}
    # A later phase appears in the folder as the run goes on, but the run's origin must not move.
    args.sources_as_given = {}
    for dest in ("load", *FIRST_WEIGHTS):
        if (root := getattr(args, dest)) and (own := newest_phase(root, limits.get(dest))) != root:
            args.sources_as_given[dest] = root
            setattr(args, dest, own)
    if args.phase is None:
        return
    if args.phase > 1 and not (args.load or args.pretrained_checkpoint):
        raise UsageError(
            f"--phase {args.phase} needs --load.\nName the folder of the phase before it."
        )
    if args.save:
        args.save = phase_folder(args.save, args.phase)


def named_source(args: Namespace) -> tuple[str, str | None, CheckpointStep]:
    """The flag, the folder and the step that a run's first job starts from."""
    for dest in FIRST_WEIGHTS:
        root = getattr(args, dest)
        if root is not None and not holds_checkpoint(args.load, args.ckpt_step):
            return dest, root, None
    return "load", args.load, args.ckpt_step


def starting_point(args: Namespace) -> tuple[str | None, CheckpointStep]:
    """The folder and the step that describe the model.

    A restart reads the same one as the first job, so that it gets the same flags. Once that has
    been deleted, the run's own saves stand in for it.
    """
    if args.save and has_saves(Path(args.save)):
        with suppress(UsageError):
            _, root, step = named_source(args)
            if root is None or holds_checkpoint(root, step):
                return root, step
        return args.save, None
    return named_source(args)[1:]


def take_checkpoint_args(args: Namespace, chosen: set[str]) -> set[str]:
    """Set the attributes that the user has not `chosen`, and return those that were set."""
    root, step = starting_point(args)
    takes_all = args.use_checkpoint_args
    if not root:
        if takes_all:
            raise UsageError("--use-checkpoint-args needs --load.\nName the checkpoint's folder.")
        return set()
    is_our_model = getattr(args, "model_kind", None) in TITLES
    has_sizes = all(getattr(args, name) is not None for name in MODEL_SIZES)
    needs_values = takes_all or (is_our_model and not has_sizes)
    try:
        values = _newest_values(root, step, args, chosen, takes_all or is_our_model)
    except UsageError:
        if needs_values:
            raise
        return set()  # Loading reports it, unless the script reads the folder in its own way.

    fixed = [name for name in STRUCTURE if name in chosen and name in values]
    changed = [name for name in fixed if values[name] != getattr(args, name)]
    if changed and args.dist_ckpt_strictness == "raise_all":
        raise another_model([describe_difference(n, getattr(args, n), values[n]) for n in changed])
    has_length = args.seq_length not in (None, LONGEST) and not takes_all
    if has_length or args.encoder_seq_length is not None:
        values.pop("seq_length", None)
    for name in _DROPOUTS:
        if getattr(args, name) != DEFAULTS[name] and not takes_all:
            values.pop(name, None)  # The script has set it, and any value suits the weights.
    for name in replaced_scaling(args, chosen, values):
        values.pop(name, None)
    values |= _default_dropouts_of_run(args, root)
    taken = values.keys() - chosen
    for name in taken:
        setattr(args, name, values[name])

    if needs_values and (missing := [spell(n) for n in MODEL_SIZES if getattr(args, n) is None]):
        problem = "a checkpoint that does not record its model" if values else "no checkpoint"
        raise UsageError(
            f"{root} holds {problem}.\n"
            f"Check the path, or describe the model, with {', '.join(missing)} at least."
        )
    return taken


def _newest_values(
    root: str, step: CheckpointStep, args: Namespace, explicit: set[str], with_tokenizer: bool
) -> dict[str, Any]:
    """From the first checkpoint, in the order of loading, whose description is whole."""

    def read(checkpoint: Checkpoint) -> tuple[Path, dict[str, Any]]:
        values = model_flags(checkpoint)
        for name in switches_of_run(stored_args(checkpoint)) if args.skip_train else ():
            if name != "qat" or not args.mixed_qat:
                values[name] = True
        values |= _tokenizer(checkpoint, args, explicit) if with_tokenizer else {}
        return checkpoint.folder, values

    found, errors = read_newest(root, step, args.num_attention_heads, read)
    if found and errors:
        cause = str(errors[0]).splitlines()[0]
        print_rank_0(f"warning: {cause} The flags are taken from {found[0]}.")
    return found[1] if found else {}


def _default_dropouts_of_run(args: Namespace, root: str) -> dict[str, float]:
    """A run in `--save` that did not take these from `root` does not do so on a restart."""
    source = Path(root).resolve()
    if not args.save or Path(args.save).resolve() in (source, source.parent):
        return {}
    for folder in current_saves(Path(args.save)):
        with suppress(UsageError), open_folder(folder, False, args.num_attention_heads) as save:
            saved = save.metadata["args"]
            ours = {name: getattr(args, name) for name in _DROPOUTS}
            return {name: p for name, p in ours.items() if saved.get(name) == p == DEFAULTS[name]}
    return {}


def stored_args(checkpoint: Checkpoint) -> Namespace:
    """As Megatron read them in the run that wrote `checkpoint`."""
    return own_args(Namespace(**checkpoint.metadata["args"]))


def model_flags(checkpoint: Checkpoint) -> dict[str, Any]:
    """The values that build the checkpoint's model, as far as it records them."""
    saved = stored_args(checkpoint)
    values = architecture_of(saved) | {name: getattr(saved, name, None) for name in _ALSO_TAKEN}
    values |= flags_of_tensors(checkpoint.shapes)
    if not values.get("num_experts"):  # which leaves them open, for upcycling
        values |= dict.fromkeys(experts.STRUCTURE + experts.SETTINGS)
    return {name: value for name, value in values.items() if value is not None}


def switches_of_run(saved: Namespace) -> list[str]:
    """Those under which a stored run was validated. A run with `--mixed-qat` is scored as int8."""
    is_on = {name: getattr(saved, name, False) for name in _HOW_IT_WAS_RUN}
    is_on["qat"] = is_on["qat"] or getattr(saved, "mixed_qat", False)
    return [name for name in is_on if is_on[name]]


def _tokenizer(checkpoint: Checkpoint, args: Namespace, explicit: set[str]) -> dict[str, Any]:
    saved = stored_args(checkpoint)
    kind = getattr(saved, "tokenizer_type", None)
    inputs = tokenizer_inputs(kind)
    if not inputs or ("tokenizer_type" in explicit and not _same_kind(args.tokenizer_type, kind)):
        return {}
    if explicit.intersection(_TOKENIZER_FILES) - inputs.keys():  # which name another tokenizer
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


def keep_saved_rows(args: Namespace, tokenizer_size: int | None) -> None:
    """With `--no-mask-padded-vocab`, give the model as many embedding rows as `--load` has.

    Those rows are part of the softmax, so their number must not follow the tensor size.
    """
    if args.mask_padded_vocab or args.padded_vocab_size is None:
        return
    args.trained_vocab_size = args.padded_vocab_size
    root, step = starting_point(args)
    if not (root := root or args.save):  # A repeated command goes on from its own saves.
        return
    with suppress(DamagedCheckpointError):  # Loading reports that, and too few rows as well.
        heads, ranks = args.num_attention_heads, args.tensor_model_parallel_size
        rows, _ = read_newest(root, step, heads, lambda save: rows_of(save.shapes, WORD_EMBEDDINGS))
        if rows and rows >= (tokenizer_size or 0):
            args.trained_vocab_size, args.padded_vocab_size = rows, -(-rows // ranks) * ranks
