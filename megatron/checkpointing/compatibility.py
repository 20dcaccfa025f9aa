"""Whether a checkpoint's flags allow this run to take its weights, or to go on from it."""

import math
from argparse import Namespace
from contextlib import suppress

from megatron.arguments.differences import (
    STRUCTURE,
    another_model,
    architecture_of,
    changed_training_flags,
    check_read_alike,
    describe_difference,
)
from megatron.arguments.groups import FLAGS
from megatron.arguments.long_context import replaced_scaling
from megatron.arguments.stored import stored_args
from megatron.checkpointing.origin import SKIPPED, recorded_origin
from megatron.data.data_path import numbers_and_names, split_shares
from megatron.data.state import OR_BEGIN_ANEW, another_order
from megatron.errors import UsageError
from megatron.run.state import RunState
from megatron.runtime.console import print_rank_0
from megatron.storage.checkpoint import Checkpoint
from megatron.tokenizer import build_tokenizer, tokenizer_inputs
from megatron.tokenizer.base import follow_checkpoint

_ORDER_FLAGS = ("seed", "dataloader_type", "shuffle_each_epoch", "shuffle_buffer_size", "roll_data")
_SPLIT_PATHS = ("train_data_path", "valid_data_path", "test_data_path")


def phase_of(args: Namespace) -> int:
    return getattr(args, "phase", None) or 1


def check_same_model(run: RunState, saved: Namespace, may_differ: bool = False) -> None:
    """Refuse another architecture or tokenizer, and make the run tokenize as the checkpoint did.

    With `may_differ`, any part of the architecture may be changed by a flag.
    """
    args, ours, theirs = run.args, architecture_of(run.args), architecture_of(saved)
    for values in (ours, theirs):
        if "onnx_safe" in values:  # v2.5 leaves it at None
            values["onnx_safe"] = bool(values["onnx_safe"])
    changes = {
        name: describe_difference(name, ours[name], value)
        for name, value in theirs.items()
        if value not in (None, ours[name])
    }
    # A setting may differ on purpose, but not because it was left at its default.
    at_default = {flag.dest for flag in FLAGS if getattr(args, flag.dest) == flag.default}
    chosen = run.command_line.chosen
    fixed = at_default - chosen - replaced_scaling(args, chosen, theirs)
    if not may_differ:
        fixed.update(STRUCTURE)
        if args.position_embedding_type != "rope":
            fixed.add("max_position_embeddings")
    differences = [text for name, text in changes.items() if name in fixed]
    kinds = _tokenizer_kind(args), _tokenizer_kind(saved)
    # A HuggingFaceTokenizer may equal one of any other type, so its vocabulary decides.
    if all(kinds) and kinds[0] != kinds[1] and "HuggingFaceTokenizer" not in kinds:
        differences.append(f"--tokenizer-type is {kinds[0]} but the checkpoint has {kinds[1]}")
    if has_another_vocabulary(run, saved):
        differences.append("the tokenizer's vocabulary is not the checkpoint's")
    if differences:
        raise another_model(differences)
    if run.tokenizer is not None:
        follow_checkpoint(run.tokenizer, vars(saved))
    if changes:
        print_rank_0(f"note: {'; '.join(changes.values())}.")


def has_another_vocabulary(run: RunState, saved: Namespace) -> bool:
    """Ids alone can be compared only with ids alone, by their number."""
    if run.tokenizer is None or bool(_tokenizer_kind(run.args)) != bool(_tokenizer_kind(saved)):
        return False
    return _fingerprint(saved) not in (None, run.tokenizer.fingerprint)


def check_phase_is_over(args: Namespace, checkpoint: Checkpoint) -> None:
    """For a later phase that is about to start from the newest save of a run."""
    saved = stored_args(checkpoint)
    phase, own = phase_of(saved), phase_of(args)
    reached, planned = checkpoint.metadata["iteration"], getattr(saved, "train_iters", None) or 0
    if reached < planned:
        problem = f"phase {phase} has taken only {reached} of its {planned} steps"
    elif phase < own - 1:
        problem = f"phase {own - 1} has not saved"
    else:
        return
    raise UsageError(
        f"--phase {own} cannot start: {problem}.\n"
        f"Finish that phase, or name the save to start from: --load {checkpoint.folder}."
    )


def check_resume(run: RunState, checkpoint: Checkpoint, is_named: bool) -> None:
    """Refuse flags under which training cannot go on from `checkpoint`, and name other changes."""
    args, saved = run.args, stored_args(checkpoint)
    if (phase := phase_of(saved)) > phase_of(args):
        raise UsageError(
            f"{checkpoint.folder} is of phase {phase}, and this run is phase {phase_of(args)}.\n"
            f"Add --phase {phase} to resume it, or --finetune to start a new run from its weights."
        )
    check_read_alike(vars(saved), args, run.command_line.once_misread)
    _check_skipped_ranges(args, checkpoint, is_named)
    if problem := _change_of_split(args, saved):
        raise UsageError(
            f"{problem}, so the run would validate on documents that it has trained on, or the "
            f"reverse.\nDivide the data as before, {OR_BEGIN_ANEW}"
        )
    # A script's providers may have changed flags since the start, then as now.
    flags = Namespace(**run.saves.flags_at_start or vars(args))
    changes = changed_training_flags(getattr(saved, "flags_at_start", vars(saved)), flags)
    fixed = [name for name in _ORDER_FLAGS if name != "seed" or not args.no_load_rng]
    if args.train_epochs is not None:  # Its epochs would be counted in samples of two lengths.
        fixed.append("seq_length")
    if args.sft and getattr(saved, "sft", False):  # These decide which conversations go together.
        fixed += [name for name in ("seq_length", "sft_overlong") if name not in fixed]
    if clauses := [changes[name] for name in fixed if name in changes]:
        raise another_order("; ".join(clauses))

    for clause in changes.values():
        print_rank_0(f"note: {clause} from here on.")
    before, now = getattr(saved, "distill_teacher_save", None), run.saves.distill_teacher_save
    if before and now and before != now:
        print_rank_0(f"note: the teacher was its {before}, and is its {now} from here on.")


def _check_skipped_ranges(args: Namespace, checkpoint: Checkpoint, is_named: bool) -> None:
    """Refuse a range that comes too late, since `checkpoint` has been trained on it."""
    reached = checkpoint.metadata["iteration"]
    skipped = recorded_origin(checkpoint.metadata["args"])[SKIPPED]
    for first, last in args.skip_train_iteration_range or ():
        is_late = (last if is_named else first) <= reached
        if is_late and not any(a <= first and min(last, reached) <= b for a, b in skipped):
            raise UsageError(
                f"--skip-train-iteration-range {first}-{last} is too late for "
                f"{checkpoint.folder}, which is at iteration {reached}.\n"
                f"Go back to a save before {first} with --ckpt-step, or remove that range."
            )


def _change_of_split(args: Namespace, saved: Namespace) -> str | None:
    def names(flags: Namespace, dests: tuple[str, ...]) -> set[str]:
        return {n for dest in dests for n in numbers_and_names(getattr(flags, dest, None))[1]}

    whole_before, whole_now = names(saved, _SPLIT_PATHS), names(args, _SPLIT_PATHS)
    if shared := whole_before & names(args, ("data_path",)):
        return f"--split did not divide {min(shared)}, and now does"
    if shared := whole_now & names(saved, ("data_path",)):
        return f"--split divided {min(shared)}, and now does not"
    before = None if whole_before or whole_now else getattr(saved, "split", None)
    if before and not all(map(math.isclose, split_shares(before), split_shares(args.split))):
        return f"--split was {before}, and is {args.split}"
    return None


def _fingerprint(args: Namespace) -> str | None:
    """v2.5 recorded only where the tokenizer's files were, and they may still be there."""
    if hasattr(args, "tokenizer_fingerprint") or not getattr(args, "vocab_file", None):
        return getattr(args, "tokenizer_fingerprint", None)
    names = ("tokenizer_type", *tokenizer_inputs(args.tokenizer_type))
    with suppress(UsageError):
        return build_tokenizer(Namespace(**{n: getattr(args, n, None) for n in names})).fingerprint
    return None


def _tokenizer_kind(args: Namespace) -> str | None:
    """None for ids that no tokenizer of the run gives a meaning to."""
    kind = getattr(args, "tokenizer_type", None)
    has_files = getattr(args, "vocab_file", None) or getattr(args, "tokenizer_model", None)
    return kind.replace("GPTSentencePiece", "SentencePiece") if kind and has_files else None
