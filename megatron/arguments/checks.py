"""The checks of the flags as they were given. Each raises a `UsageError`."""

import math
from argparse import Namespace
from collections.abc import Collection

from megatron.arguments.differences import why_unused
from megatron.arguments.flag import show, spell
from megatron.arguments.groups import FLAGS
from megatron.arguments.layout_checks import check_divides
from megatron.arguments.rules import (
    ALSO_READS,
    EXCLUDES,
    KEEP_ONE,
    NEEDS,
    NEEDS_IF_GIVEN,
    OF_OUTPUT_LAYER,
    OWNERS,
)
from megatron.data.data_path import get_train_valid_test_split_
from megatron.errors import UsageError
from megatron.model.blocks import MLPS
from megatron.model.config import missing_sizes
from megatron.model.names import TITLES

_BY_NAME = {flag.name: flag for flag in FLAGS}

_READ_A_MODEL = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "HuggingFaceTokenizer")
TOKENIZER_INPUTS = {"vocab_size": ("NullTokenizer",), "tokenizer_model": _READ_A_MODEL}
"""Flags that only some tokenizer types read."""


def check_flags(args: Namespace, given: Collection[str]) -> None:
    """Check `args` before anything is derived. `given` has the names on the command line."""
    kind = getattr(args, "model_kind", None)
    _check_ranges(args)
    # A script that does not say that its model is ours is asked for the sizes as it builds one.
    missing = missing_sizes(args) if kind in ("gpt", "bert", "biencoder") else []
    if args.micro_batch_size is None:
        missing.insert(len(missing) - ("--seq-length" in missing), "--micro-batch-size")
    if missing:
        them = "it" if len(missing) == 1 else "them"
        raise UsageError(f"missing {', '.join(missing)}.\nAdd {them}; --help says more.")
    _check_combinations(args, given)
    _check_orderings(args)
    _check_flags_can_act(args, given)
    get_train_valid_test_split_(args.split, size=0)  # for its check of the string
    if args.save == "":
        raise UsageError("--save names no folder.\nName one, or check the shell variable after it.")
    if args.mlp_type not in MLPS:  # as a checkpoint or a script's default may have it
        raise UsageError(
            f"the model's MLP is of the kind {args.mlp_type}, which this script does not know.\n"
            "Import the module that adds it to megatron.model.blocks.MLPS."
        )
    if kind in TITLES:
        _check_model_kind(args, given, kind)
    has_head_width = args.kv_channels or args.multi_latent_attention
    if not has_head_width and args.hidden_size and args.num_attention_heads:
        check_divides(args, "hidden_size", "num_attention_heads", "Head counts", args.hidden_size)


def _holds(args: Namespace, term: str) -> bool:
    name, _, wanted = term.partition(" ")
    value = getattr(args, _BY_NAME[name].dest)
    return value == wanted if wanted else value != _BY_NAME[name].default


def fits_other_flags(args: Namespace, name: str) -> bool:
    """Whether the flag has what it needs, is excluded by no other, and has something to act on."""
    is_excluded = any(name in pair and all(_holds(args, t) for t in pair) for pair in EXCLUDES)
    is_served = name not in NEEDS or any(_holds(args, other) for other in NEEDS[name])
    return is_served and not is_excluded and not why_unused(args, _BY_NAME[name].dest)


def _check_ranges(args: Namespace) -> None:
    for flag in FLAGS:
        value = getattr(args, flag.dest)
        if flag.allowed and value is not None and not flag.allowed.contains(value):
            wanted = ("" if math.isfinite(value) else "finite and ") + flag.allowed.description
            raise UsageError(f"{flag.name} {value} is out of range.\nIt must be {wanted}.")


def _check_combinations(args: Namespace, given: Collection[str]) -> None:
    for (first, second), remedy in EXCLUDES.items():
        if _holds(args, first) and _holds(args, second):
            raise UsageError(f"{first} cannot be combined with {second}.\n{remedy}")
    in_force = {name: others for name, others in NEEDS.items() if _holds(args, name)}
    in_force |= {name: others for name, others in NEEDS_IF_GIVEN.items() if name in given}
    for name, others in in_force.items():
        if not any(_holds(args, other) for other in others):
            needed = " or ".join(others)
            raise UsageError(f"{name} needs {needed}.\nAdd {needed}, or remove {name}.")
    if args.checkpoint_activations and args.recompute_granularity == "selective":
        raise UsageError(
            "--checkpoint-activations recomputes whole layers, and --recompute-granularity "
            f"selective only a part.\n{KEEP_ONE}"
        )
    if args.mixed_qat and args.pipeline_model_parallel_size > 1:
        raise UsageError(
            "--mixed-qat runs the model twice, which a pipeline cannot.\n"
            "Use --qat, or shard the model with --use-torch-fsdp2."
        )
    if args.num_layers_per_virtual_pipeline_stage and args.num_layers is None:
        raise UsageError(
            "--num-layers-per-virtual-pipeline-stage needs --num-layers.\n"
            "Add that, or interleave by giving --pipeline-layers a count for each chunk."
        )


def _check_orderings(args: Namespace) -> None:
    lengths = ("seq_length", "encoder_seq_length", "decoder_seq_length")
    pairs = [("min_lr", "lr"), *((length, "max_position_embeddings") for length in lengths)]
    lowest = "min_lr" if args.decoupled_min_lr is None else "decoupled_min_lr"
    pairs.append((lowest, "decoupled_lr"))
    if args.fp16 and args.loss_scale is None:
        pairs.append(("min_loss_scale", "initial_loss_scale"))
    for lower, upper in pairs:
        low, high = getattr(args, lower), getattr(args, upper)
        if low is not None and high is not None and low > high:
            raise UsageError(
                f"{show(args, lower)} is above {show(args, upper)}.\n"
                f"Lower {spell(lower)}, or raise {spell(upper)}."
            )
    if args.profile and args.profile_step_end <= args.profile_step_start:
        raise UsageError(
            f"{show(args, 'profile_step_end')} is not after {show(args, 'profile_step_start')}.\n"
            "The profile has the steps after the start, up to and including the end."
        )


def _check_flags_can_act(args: Namespace, given: Collection[str]) -> None:
    for name, flag in _BY_NAME.items():
        is_given, is_set = name in given, _holds(args, name)
        if name.startswith("--distill-") and (is_given or is_set) and not args.distill_teacher:
            raise UsageError(
                f"{name} needs a teacher.\nName its checkpoint with --distill-teacher."
            )
        if is_given and is_set and (why := why_unused(args, flag.dest)):
            raise UsageError(f"{name} can change nothing, since {why}.\nRemove it, or change that.")
    for dest, readers in TOKENIZER_INPUTS.items():
        if dest == "vocab_size" and args.tokenizer_type in _READ_A_MODEL:
            continue  # Scripts for later releases give it. It is checked against the tokenizer.
        if spell(dest) in given and args.tokenizer_type not in readers:
            raise UsageError(
                f"{spell(dest)} is only for {', '.join(readers)}, but --tokenizer-type is "
                f"{args.tokenizer_type or 'not set'}.\n"
                f"Add --tokenizer-type {readers[0]}, or remove {spell(dest)}."
            )


def _check_model_kind(args: Namespace, given: Collection[str], kind: str) -> None:
    """Refuse the flags of another model than the one that the script's `model_kind` names."""
    asked = {name: owner for name, owner in OWNERS.items() if name in given}
    if args.roll_data and kind != "other":
        asked["--roll-data"] = "gpt"
    for name, owner in asked.items():
        if owner != kind and name not in ALSO_READS.get(kind, ()):
            raise UsageError(
                f"{name} is for {TITLES[owner]}, and this script trains {TITLES[kind]}.\n"
                "Remove the flag."
            )
    if kind == "bert" and not (args.mask_prob or args.bert_binary_head):
        raise UsageError(
            "with --mask-prob 0 and --bert-no-binary-head, BERT has nothing to learn.\n"
            "Raise --mask-prob."
        )
    if kind == "biencoder" and (useless := [name for name in OF_OUTPUT_LAYER if name in given]):
        raise UsageError(
            f"{useless[0]} acts on the output layer, and {TITLES[kind]} has none.\nRemove the flag."
        )
