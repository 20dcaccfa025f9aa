"""The flags that say which function a model's weights compute."""

from argparse import Namespace
from typing import Any

from megatron.arguments.displaced import own_args
from megatron.arguments.groups import FLAGS

STRUCTURE = (
    "num_layers",
    "hidden_size",
    "num_attention_heads",
    "ffn_hidden_size",
    "kv_channels",
    "position_embedding_type",
    "normalization",
    "post_norm",
    "swiglu",
    "group_query_attention",
    "num_query_groups",
    "add_bias_linear",
    "add_qkv_bias",
    "qk_layernorm",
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
    "use_rope_scaling",
    "rope_scaling_factor",
)
"""These may be changed on purpose, as for a longer context, if the weights' shapes allow it."""


def architecture_of(args: Namespace) -> dict[str, Any]:
    """Those flags' values. Where stored arguments are older than a flag, it has its default."""
    args = own_args(args)
    newer = {
        flag.dest: flag.default for flag in FLAGS if flag.is_new and hasattr(args, "num_layers")
    }
    names = [name for name in (*STRUCTURE, *SETTINGS) if hasattr(args, name) or name in newer]
    return {name: getattr(args, name, newer.get(name)) for name in names}


def describe_difference(name: str, ours: Any, theirs: Any) -> str:
    flag = next(flag for flag in FLAGS if flag.dest == name)
    if "action" in flag.options:
        given = "is given, but was not" if ours != flag.default else "is not given, but was"
        return f"{flag.name} {given} for the checkpoint"
    return f"{flag.name} is {ours} but the checkpoint has {theirs}"
