"""Refusing the flags of a model that a script has not read, since they would do nothing."""

from argparse import Namespace
from collections.abc import Collection

from megatron.arguments.experts import EXPERTS
from megatron.arguments.flag import Flag, spell
from megatron.arguments.groups import ARCHITECTURE, FLAGS, MODEL
from megatron.arguments.long_context import LONG_CONTEXT
from megatron.arguments.rules import OWNERS
from megatron.errors import UsageError
from megatron.model.config import MODEL_SIZES
from megatron.model.names import TITLES
from megatron.runtime.console import print_rank_0

_MODEL_GROUPS = MODEL, ARCHITECTURE, LONG_CONTEXT, EXPERTS
_MODEL_FLAGS = {flag.name for group in _MODEL_GROUPS for flag in group.flags}
_MODEL_FLAGS |= {*OWNERS, "--fp32-residual-connection"}
# A job that reads one of these attributes also depends on, or has ruled out, those after it.
_STANDS_FOR = {
    "ffn_hidden_size": ("hidden_size",),
    "kv_channels": ("hidden_size", "num_attention_heads"),
    "swiglu": ("geglu", "squared_relu", "bias_gelu_fusion", "openai_gelu", "onnx_safe"),
    "padded_vocab_size": ("mask_padded_vocab",),
    "trained_vocab_size": ("mask_padded_vocab",),
}


def flags_to_be_read(args: Namespace, given: Collection[str]) -> list[Flag]:
    """The model's flags that ask something of a script whose model we do not know.

    Such a script may read any flag, so what counts is whether it has by the end of its first step.
    """
    if getattr(args, "model_kind", None) in TITLES:
        return []
    by_recipe = getattr(args, "set_by_recipe", ())
    asked = [flag for flag in FLAGS if flag.name in given or flag.dest in by_recipe]
    flags = [flag for flag in asked if flag.name in _MODEL_FLAGS and flag.changes_training]
    # A dropout of 0 asks that nothing be done.
    flags = [f for f in flags if not f.dest.endswith("_dropout") or getattr(args, f.dest)]
    return [flag for flag in flags if getattr(args, flag.dest) != flag.default]


def check_flags_were_read(args: Namespace, given: Collection[str], read: set[str]) -> None:
    """`read` has the attributes that the job has asked a `ReadsRecorder` for."""
    if not read.isdisjoint(("__dict__", "__reduce_ex__")):  # as vars(args) and a copy do
        return
    read = read.union(*(_STANDS_FOR.get(name, ()) for name in read))
    if args.num_layers_per_virtual_pipeline_stage:
        read.add("num_layers")
    unread = [flag for flag in flags_to_be_read(args, given) if flag.dest not in read]
    # v2.5 demanded the sizes of every script, so its launch scripts describe a transformer anyway.
    # A rate of dropout is no part of that description: whoever sets one expects it to act.
    is_for_v25 = all(spell(dest) in given for dest in MODEL_SIZES)
    excused = [f for f in MODEL.flags if not (f.is_new or f.dest.endswith("_dropout"))]
    refused = [flag for flag in unread if not (is_for_v25 and flag in excused)]
    names = ", ".join(flag.name for flag in refused or unread)
    if refused:
        raise UsageError(
            f"this job has built its model and run it without reading {names}.\n"
            f"Remove {'them' if refused[1:] else 'it'}"
            f"{' (from the recipe, with --recipe-without)' if args.recipe else ''}, or read the "
            "value from get_args() in the model provider."
        )
    if unread:
        print_rank_0(f"note: this job's model does not depend on {names}.")
