"""How a stored run's flags differ from a command's, and which differences matter."""

import json
import re
from argparse import Namespace
from collections.abc import Collection, Mapping
from typing import Any

from megatron.arguments import experts
from megatron.arguments.flag import in_words
from megatron.arguments.groups import DEFAULTS, FLAG_OF, FLAGS
from megatron.arguments.long_context import LONG_CONTEXT
from megatron.arguments.views import own_args
from megatron.errors import UsageError
from megatron.model.config import LATENT_SIZES
from megatron.redaction import redact

STRUCTURE = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "ffn_hidden_size",
    "kv_channels",
    "position_embedding_type",
    "normalization",
    "norm_weights",
    "apply_layernorm_1p",
    "branch_norms",
    "parallel_residual",
    "scale_embeddings",
    "embedding_layernorm",
    "post_norm",
    "mlp_type",
    *experts.STRUCTURE,
    "swiglu",
    "geglu",
    "squared_relu",
    "group_query_attention",
    "num_query_groups",
    "add_bias_linear",
    "add_qkv_bias",
    "qk_layernorm",
    "qk_layernorm_across_heads",
    "multi_latent_attention",
    *LATENT_SIZES,
    "untie_embeddings_and_output_weights",
    "apply_residual_connection_post_layernorm",
)
"""With another value of one of these, the weights are of no use."""

SETTINGS = (
    "max_position_embeddings",
    "layernorm_epsilon",
    "bias_gelu_fusion",
    "openai_gelu",
    "onnx_safe",
    "rotary_base",
    *(flag.dest for flag in LONG_CONTEXT.flags),
    *experts.SETTINGS,
    "final_logit_softcapping",
    "mup_base_head_dim",
)
"""These may be changed on purpose, as for a longer context, if the weights' shapes allow it."""

_NEW_DEFAULTS = {flag.dest: flag.default for flag in FLAGS if flag.is_new}
_DYNAMIC_SCALE = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
# The schedule `plateau` follows the validation loss, so under it these change training too.
_VALIDATION = ("eval_interval", "eval_iters", "full_validation", "valid_data_path")


def architecture_of(args: Namespace) -> dict[str, Any]:
    """Those flags' values. Where stored arguments are older than a flag, it has its default."""
    args, newer = own_args(args), _NEW_DEFAULTS if hasattr(args, "num_layers") else {}
    names = [name for name in (*STRUCTURE, *SETTINGS) if hasattr(args, name) or name in newer]
    return {name: getattr(args, name, newer.get(name)) for name in names}


def describe_difference(name: str, ours: Any, theirs: Any) -> str:
    flag = FLAG_OF[name]
    if "action" in flag.options:
        given = "is given, but was not" if ours != flag.default else "is not given, but was"
        return f"{flag.name} {given} for the checkpoint"
    return f"{flag.name} is {ours} but the checkpoint has {theirs}"


def another_model(differences: Collection[str]) -> UsageError:
    return UsageError(
        f"the checkpoint is of another model: {'; '.join(differences)}.\n"
        "Give the flags that it was trained with."
    )


def why_unused(args: Namespace, dest: str) -> str | None:
    """Why the other flags leave this one with nothing to act on, if they do."""
    readers = {"adam": ("adam", "lamb", "muon"), "sgd": ("sgd",)}.get(dest.partition("_")[0])
    if readers and args.optimizer not in readers:
        return f"--optimizer is {args.optimizer}"
    if dest == "kv_channels" and args.multi_latent_attention:
        return "--qk-head-dim and --qk-pos-emb-head-dim give the width of a latent head"
    if dest == "moe_aux_loss_coeff" and args.moe_router_load_balancing_type == "none":
        return "--moe-router-load-balancing-type is none" if args.moe_aux_loss_coeff else None
    if dest in _DYNAMIC_SCALE and not (args.fp16 and args.loss_scale is None):
        return "only --fp16 without --loss-scale has a dynamic loss scale"
    if dest in ("min_lr", "decoupled_min_lr") and args.lr_decay_style == "constant":
        return "--lr-decay-style is constant"
    is_end = dest in ("lr_decay_iters", "lr_decay_samples") and args.lr_warmup_fraction is None
    if is_end and args.lr_decay_style == "plateau":
        return "--lr-decay-style is plateau, whose decay has no end"
    return None


def changed_training_flags(saved: Mapping[str, Any], args: Namespace) -> dict[str, str]:
    """For each attribute that differs, a clause that names the flag and both of its values.

    `saved` is a checkpoint's `metadata["args"]`. The script's own flags all count.
    """
    dests = [flag.dest for flag in FLAGS if flag.changes_training]
    dests += ["eod_token", *(_VALIDATION if args.lr_decay_style == "plateau" else ())]
    before, now = _as_given(saved), _as_given(vars(args))
    if before["num_token_types"] is None:  # A restart fills this in from the stored tensors.
        del before["num_token_types"]
    changes: dict[str, str] = {}
    for dest in dests:
        if before.get(dest, now[dest]) != now[dest] and not why_unused(own_args(args), dest):
            flag, values = FLAG_OF[dest], [before[dest], now[dest]]
            if "action" in flag.options:
                values = [in_words(value != flag.default) for value in values]
            changes[dest] = _clause(flag.name, *values)

    # Older checkpoints have no `script_flags`, only the attributes as the script left them.
    stored = {**saved, **{k: v for k, (_, v) in saved.get("script_flags", {}).items()}}
    for dest, (name, value) in args.script_flags.items():
        if plain(stored.get(dest, value)) != value:
            changes[dest] = _clause(name, stored[dest], value)
    return changes


def _clause(name: str, *values: Any) -> str:
    before, now = (value if isinstance(value, bool) else in_words(value) for value in values)
    return f"{name} was {before}, and is {now}"


def check_read_alike(saved: Mapping[str, Any], args: Namespace, suspects: Collection[str]) -> None:
    """Refuse to resume a run that the same command would now change, though nobody asked for that.

    `suspects` is `CommandLine.once_misread`.
    """
    changes = changed_training_flags(saved, args)
    if "script_flags" in saved:  # whose values were read as they are now
        suspects = set(suspects) - args.script_flags.keys()
    if clauses := [changes[dest] for dest in changes if dest in suspects]:
        raise UsageError(
            f"a default of the script, or a value such as False, would change the stored run: "
            f"{'; '.join(clauses)}.\nTo go on as before, give the earlier value. A switch is "
            "turned off by `NAME: false` in a --config file."
        )


def plain(value: Any) -> Any:
    """`value` as a checkpoint stores it, less secrets and the addresses of objects."""
    try:
        text = json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        text = json.dumps(str(value).removeprefix("torch."))
    return redact(json.loads(re.sub(r" at 0x[0-9a-f]+>", ">", text)))


def _as_given(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values of our flags, without the lengths that a run derives from others."""
    values = _NEW_DEFAULTS | dict(stored) | (stored.get("displaced_defaults") or {})
    for unit in ("iters", "samples"):
        if values.get(f"lr_decay_{unit}") == values.get(f"train_{unit}"):
            values[f"lr_decay_{unit}"] = None
    if values["train_epochs"]:
        values["train_samples"] = values["train_iters"] = None
        if values.get("lr_warmup_iters"):
            values["lr_warmup_samples"] = 0
        if values.get("lr_decay_iters"):
            values["lr_decay_samples"] = None
    elif values.get("train_samples"):
        values["train_iters"] = None
    if "split" in values:
        values["split"] = ",".join(re.findall(r"[^\s,/]+", str(values["split"])))
    values["encoder_seq_length"] = None  # It is a copy of `seq_length`.
    values["onnx_safe"] = bool(values.get("onnx_safe"))
    return {dest: plain(values[dest]) for dest in DEFAULTS if dest in values}
