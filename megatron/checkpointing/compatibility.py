"""Whether a checkpoint fits this run, and the versions of v2.5's weight order."""

from argparse import Namespace
from collections.abc import Sequence

import torch
from torch import nn

from megatron import mpu, storage
from megatron.arguments.architecture import STRUCTURE, architecture_of, describe_difference
from megatron.console import print_rank_0
from megatron.errors import UsageError
from megatron.global_vars import get_args, get_own_args

CHECKPOINT_VERSION = 3.0
"""v2.5's number for the order of the attention weights. Our format has a version of its own."""

_version: float | None = None


def get_checkpoint_version() -> float | None:
    """The version of the checkpoint that was loaded last, or None if none was."""
    return _version


def set_checkpoint_version(value: float | None) -> None:
    global _version
    _version = value


def check_checkpoint_args(checkpoint_args: Namespace) -> None:
    """Refuse another architecture or another kind of tokenizer. Any parallel layout will do."""
    args = get_own_args()
    own, saved = architecture_of(args), architecture_of(checkpoint_args)
    changes = {
        name: describe_difference(name, own[name], value)
        for name, value in saved.items()
        if value != own[name] and (value is not None or name == "onnx_safe")
    }
    fixed = (*STRUCTURE, *["max_position_embeddings"] * (args.position_embedding_type != "rope"))
    differences = [text for name, text in changes.items() if name in fixed]
    ours, theirs = _tokenizer_kind(args), _tokenizer_kind(checkpoint_args)
    if ours and theirs and ours != theirs:
        changes["tokenizer_type"] = f"--tokenizer-type is {ours} but the checkpoint has {theirs}"
        if "HuggingFaceTokenizer" not in (ours, theirs):  # which may equal one of any other type
            differences.append(changes["tokenizer_type"])
    if has_another_vocabulary(args, checkpoint_args):
        changes["vocabulary"] = "the tokenizer's vocabulary is not the checkpoint's"
        differences += [] if args.finetune else [changes["vocabulary"]]
    if differences:
        raise UsageError(
            f"the checkpoint is of another model: {'; '.join(differences)}.\n"
            "Give the flags that it was trained with."
        )
    if changes:
        print_rank_0(f"warning: {'; '.join(changes.values())}.")


def has_another_vocabulary(args: Namespace, saved: Namespace) -> bool:
    """Ids alone can be compared only with ids alone, by their number."""
    if bool(_tokenizer_kind(args)) != bool(_tokenizer_kind(saved)):
        return False
    prints = [getattr(each, "tokenizer_fingerprint", None) for each in (args, saved)]
    return all(prints) and prints[0] != prints[1]


def _tokenizer_kind(args: Namespace) -> str | None:
    """None for ids that no tokenizer of the run gives a meaning to."""
    kind = getattr(args, "tokenizer_type", None)
    has_files = getattr(args, "vocab_file", None) or getattr(args, "tokenizer_model", None)
    return kind.replace("GPTSentencePiece", "SentencePiece") if kind and has_files else None


@torch.no_grad()
def fix_query_key_value_ordering(
    model: Sequence[nn.Module] | nn.Module, checkpoint_version: float
) -> None:
    """Reorder attention weights that a script has loaded itself from a file older than 2.0.

    `load_checkpoint` needs no such call: it reorders them as it reads.
    """
    heads = get_args().num_attention_heads // mpu.get_tensor_model_parallel_world_size()
    chunks = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    for name, parameter in chunks.named_parameters():
        layer = name.rpartition(".")[0].rpartition(".")[2]
        if parts := {"query_key_value": 3, "key_value": 2}.get(layer):
            reordered = storage.reorder_query_key_value(parameter, checkpoint_version, heads, parts)
            parameter.copy_(reordered.clone())
