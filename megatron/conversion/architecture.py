"""The model that a checkpoint's flags describe, and how it differs from what a format can hold."""

import math
from argparse import Namespace
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from megatron.arguments.differences import SETTINGS, STRUCTURE, architecture_of
from megatron.arguments.groups import DEFAULTS, FLAG_OF
from megatron.conversion.contents import Contents
from megatron.errors import UsageError
from megatron.model.blocks import end_shapes, layer_shapes
from megatron.model.config import MODEL_SIZES, TransformerConfig
from megatron.model.names import (
    ENCODER,
    POSITIONS,
    WORD_EMBEDDINGS,
    flags_of_tensors,
    is_standard,
    layer_number,
)
from megatron.model.rotary import LLAMA3_ORIGINAL_LENGTH, yarn_amplitude
from megatron.runtime.placement import Shape
from megatron.storage.huggingface.fields import Flags

SIZES = (*MODEL_SIZES, "ffn_hidden_size", "kv_channels")
_ERF_GELUS = ("gelu", "gelu_onnx")
# Every format holds these, where they have an effect.
_ALWAYS_FREE = (
    *SIZES,
    *("num_query_groups", "layernorm_epsilon", "bias_gelu_fusion", "openai_gelu", "onnx_safe"),
    *("rotary_base", "use_rope_scaling", "rope_scaling_factor"),
)


def default_architecture() -> dict[str, Any]:
    return {name: DEFAULTS[name] for name in (*STRUCTURE, *SETTINGS)}


def stored_architecture(contents: Contents) -> dict[str, Any]:
    """A checkpoint's flags, in one spelling for each function.

    Those that were not saved have their defaults. Files from before v2.5 lack some sizes or all,
    and the tensors' shapes tell every size but the number of heads.
    """
    args, shapes = contents.args, contents.shapes
    heads = args.get("num_attention_heads")
    if not heads:
        raise UsageError(
            "the checkpoint does not say how many attention heads it has.\n"
            "Add --num-attention-heads."
        )

    def size(name: str, axis: int) -> int:  # a missing tensor is reported by the caller
        return shapes.get(f"model/{name}", (heads,))[axis]

    flags = default_architecture() | {
        "num_layers": count_layers(shapes),
        "hidden_size": size(WORD_EMBEDDINGS, -1),
        "max_position_embeddings": size(POSITIONS, 0),
        "ffn_hidden_size": size(f"{ENCODER}layers.0.mlp.dense_4h_to_h.weight", -1),
        "kv_channels": size(f"{ENCODER}layers.0.self_attention.dense.weight", -1) // heads,
        "padded_vocab_size": size(WORD_EMBEDDINGS, 0),
    }
    saved = architecture_of(Namespace(**args))
    flags |= {name: value for name, value in saved.items() if value is not None}
    return simplified(flags) | flags_of_tensors(shapes)


def simplified(flags: Flags) -> dict[str, Any]:
    """The same model in its one spelling. Flags that change nothing have their defaults."""
    model, heads = transformer_config(flags), flags["num_attention_heads"]
    is_grouped, is_erf = model.num_query_groups not in (None, heads), model.activation in _ERF_GELUS
    values = {
        **flags,
        "add_qkv_bias": model.add_qkv_bias and not model.add_bias_linear,
        "bias_gelu_fusion": not is_erf,
        "onnx_safe": model.activation == "gelu_onnx",
    }
    idle = [] if is_grouped else ["group_query_attention", "num_query_groups"]
    if model.mup_base_head_dim == model.kv_channels:
        idle.append("mup_base_head_dim")
    for spell_out in (_positions, _experts):
        changes, unused = spell_out(model)
        values |= changes
        idle += unused
    return values | {name: DEFAULTS[name] for name in idle}


def _positions(model: TransformerConfig) -> tuple[dict[str, Any], list[str]]:
    """Lists for patterns and numbers for what is implied, and the flags that change nothing."""
    layers, is_yarn = range(model.num_layers), model.rope_type == "yarn"
    windowed = [int(model.window(layer) is not None) for layer in layers]
    unturned = [int(not model.rotates(layer)) for layer in layers]
    values: dict[str, Any] = {"window_attn_skip_freq": windowed, "no_rope_freq": unturned}
    if is_yarn:
        values["rotary_scaling_factor"] = model.yarn_factor
    is_llama3, is_linear = model.rope_scaling_factor, model.rotary_seq_len_interpolation_factor
    is_usual = model.original_max_position_embeddings == LLAMA3_ORIGINAL_LENGTH
    implied = is_yarn and yarn_amplitude(replace(model, yarn_attention_factor=None))
    is_implied = math.isclose(model.yarn_attention_factor or implied, implied)
    is_idle = {
        "window_size": not any(windowed),
        "window_attn_skip_freq": len(set(windowed)) == 1,
        "window_rotary_base": not any(windowed) or model.window_rotary_base == model.rotary_base,
        "window_rope_scaling": not (any(windowed) and (is_yarn or is_llama3 or is_linear)),
        "no_rope_freq": not any(unturned) or model.position_embedding_type != "rope",
        "original_max_position_embeddings": is_llama3 and is_usual,
        "yarn_attention_factor": is_implied,
        "mscale": not is_implied,
    }
    return values, [name for name in is_idle if is_idle[name]]


def _experts(model: TransformerConfig) -> tuple[dict[str, Any], list[str]]:
    """As `_positions`."""
    sparse = [int(model.is_sparse(layer)) for layer in range(model.num_layers)]
    if not any(sparse):
        names = default_architecture()
        return {}, [name for name in names if name == "num_experts" or name.startswith("moe_")]
    values = {
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_ffn_hidden_size": model.moe_ffn_hidden_size or model.ffn_hidden_size,
    }
    takes_all = model.moe_router_group_topk == model.moe_router_num_groups
    return values, ["moe_router_num_groups", "moe_router_group_topk"] if takes_all else []


def count_layers(shapes: Mapping[str, Shape]) -> int:
    return 1 + max((layer_number(name.partition("/")[2]) or 0 for name in shapes), default=0)


def differences(flags: Flags, required: Flags, free: Container[str]) -> list[str]:
    """How the model is not as required, each in words that can follow "the model".

    A flag that is neither required nor free needs its default. So every format refuses a new
    option until it is taught that option.
    """
    others = (name for name in default_architecture() if not (name in free or name in _ALWAYS_FREE))
    problems = []
    for name, wanted in {**{name: DEFAULTS[name] for name in others}, **required}.items():
        flag, value = FLAG_OF[name], flags[name]
        if value != wanted and isinstance(value, bool):
            problems.append(f"{'lacks' if value == bool(flag.default) else 'has'} {flag.name}")
        elif value != wanted:
            problems.append(f"lacks {flag.name}" if value is None else f"has {flag.name} {value}")
    return problems


def own_block(contents: Contents, flags: Flags, mlp_types: Container[str]) -> str | None:
    """The problem, if the model has an attention or an MLP that a format does not know.

    Names cannot tell, since a user's block may call its weights as ours does.
    """
    if flags["mlp_type"] in mlp_types and not contents.metadata.get("has_own_blocks"):
        return None
    blocks = tuple(f"model/{ENCODER}layers.0.{block}." for block in ("self_attention", "mlp"))
    names = [name.removeprefix("model/") for name in contents.shapes if name.startswith(blocks)]
    names = [name for name in names if not is_standard(name)] or names
    return f"it has a block of your own, and the weights {', '.join(names)}"


def transformer_config(flags: Flags) -> TransformerConfig:
    run = {"seq_length": 1, "trained_vocab_size": None, "params_dtype": None}
    return TransformerConfig.from_args(Namespace(**{**DEFAULTS, **run, **flags}))


def parameter_shapes(flags: Flags) -> dict[str, Shape]:
    """Of our GPT, or of BERT if the flags say whether it has the binary head."""
    config = transformer_config(flags)
    first, last = end_shapes(config, flags.get("num_token_types", 0), flags.get("bert_binary_head"))
    layers = {
        f"{ENCODER}layers.{number}.{name}": shape
        for number in range(config.num_layers)
        for name, shape in layer_shapes(config, number).items()
    }
    return first | layers | last


def mismatch(stored: Mapping[str, Shape], expected: Mapping[str, Shape], where: str) -> str | None:
    """What is wrong with the stored tensors. `where` follows an expected shape, as "in GPT"."""
    problems = []
    for verb, some, others in (("has", stored, expected), ("lacks", expected, stored)):
        if names := sorted(some.keys() - others.keys()):
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            problems.append(f"{verb} {', '.join(names[:3])}{more}")
    if problems:
        return f"it {', and '.join(problems)}"
    for name, shape in expected.items():
        if stored[name] != shape:
            return f"{name} has shape {list(stored[name])}, and {list(shape)} {where}"
    return None
