"""`--recipe`: tuned values for the flags that the user leaves open.

A run keeps the table that it began with in `args.recipe_values`, which checkpoints store. Whatever
goes on from such a checkpoint reads that table and not this file, so retuning changes no old run.
"""

from argparse import Namespace
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from textwrap import fill
from typing import Any

from megatron.arguments.checks import fits_other_flags
from megatron.arguments.differences import SETTINGS, STRUCTURE
from megatron.arguments.flag import spell
from megatron.arguments.groups import DEFAULTS, FLAG_OF, RIVALS
from megatron.arguments.stored import starting_point, stored_args
from megatron.errors import UsageError
from megatron.model.names import TITLES
from megatron.mpu.topology import divisors
from megatron.storage import read_newest
from megatron.storage.folders import CheckpointStep, has_saves

MODERN: dict[str, Any] = {
    # This is the architecture of `transformers`' NanoChat, so the model exports to that.
    "position_embedding_type": "rope",
    "normalization": "RMSNorm",
    "norm_weights": False,
    "embedding_layernorm": True,
    "qk_layernorm": True,
    "squared_relu": True,
    "add_bias_linear": False,
    "untie_embeddings_and_output_weights": True,
    "final_logit_softcapping": 15.0,
    "attention_dropout": 0.0,
    "hidden_dropout": 0.0,
    "zero_init_projections": True,
    "zero_init_output_layer": True,
    "optimizer": "muon",
    "muon_momentum": 0.8,
    "muon_nesterov": True,
    "muon_extra_scale_factor": 0.45,
    "adam_beta1": 0.6,
    "adam_beta2": 0.995,
    "lr_warmup_fraction": 0.05,
    "lr_decay_style": "WSD",
    "lr_wsd_decay_style": "linear",
    "lr_wsd_decay_fraction": 0.5,
    # The rates were tuned at this width, and muP carries them to others.
    "use_mup": True,
    "mup_base_hidden_size": 128,
    "lr": 6e-3,
    "output_lr_multiplier": 2.4,
}
_UNTIED = "untie_embeddings_and_output_weights"
_TUNED_OPTIMIZERS = ("muon", "adam")
_FEATURES_PER_HEAD, _FEWEST_HEADS = 64, 4


def apply_recipe(args: Namespace, given: Collection[str], chosen: Collection[str]) -> None:
    """Give the recipe's values to attributes that are not `chosen`. `set_by_recipe` lists them."""
    args.recipe_values, args.set_by_recipe = {}, []
    if args.recipe is None:
        return
    if (kind := getattr(args, "model_kind", None)) in TITLES and kind != "gpt":
        raise UsageError(
            f"--recipe {args.recipe} is tuned for GPT, and this script trains {TITLES[kind]}.\n"
            "Remove the flag, and give those of its values that you want, such as --optimizer muon."
        )
    root, step = starting_point(args)
    stored = _stored_table(args, root, step)
    table = args.recipe_values = stored or _own_table(args) or MODERN | _sizes(args)
    settled = {*chosen, *_left_out(args, table)}
    if stored:  # The checkpoint's own model counts, which flags may have made another.
        settled.update(STRUCTURE, SETTINGS)
    for rivals in RIVALS:
        if any(spell(dest) in given for dest in rivals):
            settled.update(rivals)
    if "optimizer" in settled and args.optimizer not in _TUNED_OPTIMIZERS:
        settled.update(("use_mup", "lr", "output_lr_multiplier"))
    if "optimizer" in settled and args.optimizer != "muon":
        settled.add("adam_beta1")  # It is tuned for the embeddings and the output layer alone.
    if "decoupled_lr" in chosen:
        settled.add("output_lr_multiplier")
    if _UNTIED in settled and not getattr(args, _UNTIED):
        settled.add("norm_weights")  # muP scales tied logits by the last norm's gain.
    values = {dest: value for dest, value in table.items() if dest not in settled}
    # The user has asked for the recipe, so a script's default for a rival gives way to it.
    for rivals in RIVALS:
        for dest in rivals if values.keys() & rivals else ():
            setattr(args, dest, DEFAULTS[dest])
    for dest, value in values.items():
        setattr(args, dest, value)
    args.set_by_recipe = list(values)


def withdraw_misfits(args: Namespace) -> None:
    """Take back the recipe's values that other flags rule out, or leave with nothing to do."""
    while misfits := [d for d in args.set_by_recipe if not fits_other_flags(args, FLAG_OF[d].name)]:
        setattr(args, misfits[0], DEFAULTS[misfits[0]])
        args.set_by_recipe.remove(misfits[0])


def describe_recipe(args: Namespace) -> str:
    """The flags that would do the same."""
    flags = [FLAG_OF[dest] for dest in args.set_by_recipe]
    words = [f.name + ("" if "action" in f.options else f"={getattr(args, f.dest)}") for f in flags]
    text = f"> --recipe {args.recipe} sets {' '.join(words)}"
    return fill(text, 100, subsequent_indent=">   ", break_on_hyphens=False).replace("=", " ")


def _own_table(args: Namespace) -> dict[str, Any] | None:
    """That of the run in `--save`, which a repeated command goes on from without a `--load`."""
    has_run = args.save and has_saves(Path(args.save))
    return _stored_table(args, args.save, None) if has_run else None


def _stored_table(args: Namespace, root: str | None, step: CheckpointStep) -> dict[str, Any] | None:
    saved = None
    if root:
        with suppress(UsageError):  # Loading reports it.
            saved, _ = read_newest(root, step, args.num_attention_heads, stored_args)
    if saved is None:
        return None
    if not getattr(saved, "recipe_values", None):
        raise UsageError(
            f"{root} was trained without --recipe, whose rates suit only its own kind of model.\n"
            "Remove --recipe and give --lr, or for a new model, name other folders."
        )
    return saved.recipe_values


def _sizes(args: Namespace) -> dict[str, int]:
    """Those that follow from the given ones. None of them depends on the layout."""
    sizes = {}
    if length := args.seq_length or args.encoder_seq_length:
        sizes["max_position_embeddings"] = length
    if width := args.hidden_size:
        wanted = args.kv_channels or min(_FEATURES_PER_HEAD, width / _FEWEST_HEADS)
        # Rope turns pairs of features, so a head needs an even number.
        counts = [n for n in divisors(max(width // 2, 1)) if n % max(args.num_query_groups, 1) == 0]
        sizes["num_attention_heads"] = min(
            counts or [args.num_query_groups],
            key=lambda heads: max(width / heads / wanted, wanted * heads / width),
        )
    return sizes


def _left_out(args: Namespace, table: Mapping[str, Any]) -> list[str]:
    dests = {FLAG_OF[dest].name.removeprefix("--"): dest for dest in table}
    names = [name.replace("_", "-") for name in args.recipe_without or ()]
    if unknown := [name for name in names if name not in dests]:
        raise UsageError(
            f"--recipe-without names {unknown[0]}, which the recipe does not set.\n"
            f"Choose among: {', '.join(dests)}."
        )
    return [dests[name] for name in names]
