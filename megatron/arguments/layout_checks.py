"""Which sizes must divide for a model to fit a layout, and a layout the job's ranks."""

import math
from argparse import Namespace
from pathlib import Path

from megatron.arguments import experts, long_context
from megatron.arguments.flag import show
from megatron.arguments.stored import starting_point
from megatron.errors import UsageError
from megatron.microbatches import build_num_microbatches_calculator
from megatron.mpu.topology import divisors, given_counts
from megatron.storage.folders import has_saves

_TENSOR, _PIPELINE = "tensor_model_parallel_size", "pipeline_model_parallel_size"
_CONTEXT = "context_parallel_size"
_CHUNK = "num_layers_per_virtual_pipeline_stage"


def check_layout(args: Namespace) -> None:
    """Check the derived values. The model comes first, since no number of ranks would cure it."""
    if args.hidden_size and args.num_attention_heads:  # A script's model need be no transformer.
        _check_heads(args)
    long_context.check_long_context(args)
    experts.check_experts(args)
    _check_stages(args)
    if (context := args.context_parallel_size) > 1 and (args.seq_length or math.inf) < 2 * context:
        raise UsageError(
            f"{show(args, _CONTEXT)} cuts a sequence into {2 * context} pieces, and there is "
            f"{show(args, 'seq_length')}.\nAny length from {2 * context} on fits."
        )
    axes = [dest for dest in (_TENSOR, _PIPELINE, _CONTEXT) if getattr(args, dest) > 1]
    needed = math.prod(getattr(args, dest) for dest in axes)
    if args.world_size % needed:
        sizes = " x ".join(show(args, dest) for dest in axes)
        raise UsageError(
            f"{sizes} needs a multiple of {needed} ranks, but this job has {args.world_size}.\n"
            f"Launch that many, as in `torchrun --nproc-per-node {needed} SCRIPT FLAGS`, "
            "or choose a layout that fits the job."
        )
    calculator = build_num_microbatches_calculator(args)
    # A run that may resume is checked once it knows how much of a ramp lies behind it.
    may_resume = starting_point(args)[0] or (args.save and has_saves(Path(args.save)))
    if not (may_resume or args.skip_train):
        calculator.check_batch_sizes(0, args.train_samples)
    ranks = args.data_parallel_size * args.context_parallel_size
    kind = "data-parallel" if args.context_parallel_size == 1 else "data x context"
    for dest in ("data_parallel_shard_size", "expert_model_parallel_size"):
        if ranks % (getattr(args, dest) or 1):
            raise UsageError(
                f"{show(args, dest)} does not divide the job's {ranks} {kind} rank(s).\n"
                "Choose a size that does."
            )


def _check_latents(args: Namespace) -> None:
    if args.qk_pos_emb_head_dim % 2:
        raise UsageError(
            f"rope turns pairs of features, but {show(args, 'qk_pos_emb_head_dim')} is odd.\n"
            "Choose an even number."
        )
    latents = (args.q_lora_rank or 0) + args.kv_lora_rank + args.qk_pos_emb_head_dim
    if latents % args.tensor_model_parallel_size:
        raise UsageError(
            f"{show(args, _TENSOR)} does not divide {latents}, the sum of --q-lora-rank, "
            "--kv-lora-rank and --qk-pos-emb-head-dim.\nChoose a size that does."
        )


def _check_heads(args: Namespace) -> None:
    if args.multi_latent_attention:
        _check_latents(args)
    elif (
        args.position_embedding_type == "rope" and args.rotary_percent == 1 and args.kv_channels % 2
    ):
        raise UsageError(
            f"rope turns pairs of features, but a head has {args.kv_channels}.\n"
            "Choose an even --kv-channels."
        )
    split = ["num_attention_heads", "ffn_hidden_size"]
    if args.group_query_attention:
        heads = args.num_attention_heads
        check_divides(args, "num_attention_heads", "num_query_groups", "Group counts", heads)
        split.insert(0, "num_query_groups")
    common = math.gcd(*(getattr(args, dest) for dest in split))
    for dest in split:
        check_divides(args, dest, _TENSOR, "Tensor sizes", common)
    heads = args.num_attention_heads // args.tensor_model_parallel_size
    if args.cp_comm_type == "a2a" and heads % args.context_parallel_size:
        raise UsageError(
            f"--cp-comm-type a2a shares out a tensor rank's {heads} heads, which "
            f"{show(args, _CONTEXT)} does not divide.\nUse --cp-comm-type all_gather, or a context "
            f"size that fits: {', '.join(map(str, divisors(heads)))}."
        )


def check_divides(args: Namespace, whole: str, part: str, kind: str, must_divide: int) -> None:
    if getattr(args, whole) % getattr(args, part):
        raise UsageError(
            f"{show(args, whole)} is not divisible by {show(args, part)}.\n"
            f"{kind} that fit: {', '.join(map(str, divisors(must_divide)))}."
        )


def _check_stages(args: Namespace) -> None:
    ranks, chunks = args.pipeline_model_parallel_size, args.virtual_pipeline_model_parallel_size
    if isinstance(counts := args.pipeline_layers, list):
        if len(counts) != ranks * (chunks or 1):
            each = f" with {chunks} chunks a rank" if getattr(args, _CHUNK) else ""
            raise UsageError(
                f"--pipeline-layers has {len(counts)} count(s), for {show(args, _PIPELINE)}{each}."
                "\nGive one for each stage, or to interleave, one for each chunk."
            )
        if args.num_layers is not None:
            given_counts(args.num_layers, counts)
    if chunks is None:
        return
    cause = show(args, _CHUNK) if getattr(args, _CHUNK) else "a longer --pipeline-layers"
    if ranks == 1:
        raise UsageError(
            f"{cause} interleaves a pipeline, but there is only one stage.\n"
            "Set --pipeline-model-parallel-size to 2 or more, or remove the flag."
        )
    if args.pipeline_schedule != "1f1b":
        raise UsageError(
            f"{show(args, 'pipeline_schedule')} cannot interleave, which {cause} asks for.\n"
            "Keep one of them."
        )
