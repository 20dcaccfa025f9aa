"""Checks that the model, the ranks and the batch divide as the layout needs them to."""

from argparse import Namespace
from collections.abc import Sequence
from math import gcd, isqrt

from megatron.arguments.flag import show
from megatron.errors import UsageError
from megatron.microbatches import RampupBatchsizeNumMicroBatches, build_num_microbatches_calculator

_TENSOR = "tensor_model_parallel_size"
_PIPELINE = "pipeline_model_parallel_size"
_CHUNK = "num_layers_per_virtual_pipeline_stage"


def check_head_size(args: Namespace) -> None:
    """Check that `kv_channels` can be derived, if it has to be."""
    if args.kv_channels is None:
        _check_divides(args, "hidden_size", "num_attention_heads", "Head counts", args.hidden_size)


def check_layout(args: Namespace) -> None:
    """Check the derived values. The model comes first, since no number of ranks would cure it."""
    split_sizes = gcd(args.num_attention_heads, args.ffn_hidden_size)
    if args.position_embedding_type == "rope" and args.kv_channels % 2:
        raise UsageError(
            f"rope turns pairs of features, but a head has {args.kv_channels}.\n"
            "Choose an even --kv-channels."
        )
    if args.group_query_attention:
        heads = args.num_attention_heads
        _check_divides(args, "num_attention_heads", "num_query_groups", "Group counts", heads)
        split_sizes = gcd(split_sizes, args.num_query_groups)
        _check_divides(args, "num_query_groups", _TENSOR, "Tensor sizes", split_sizes)
    _check_divides(args, "num_attention_heads", _TENSOR, "Tensor sizes", split_sizes)
    _check_divides(args, "ffn_hidden_size", _TENSOR, "Tensor sizes", split_sizes)
    _check_divides(args, "num_layers", _PIPELINE, "Pipeline sizes", args.num_layers)
    is_interleaved = args.num_layers_per_virtual_pipeline_stage is not None
    if is_interleaved:
        _check_chunks(args)
    _check_ranks(args)

    calculator = build_num_microbatches_calculator(args)
    batch_sizes: Sequence[int] = [args.global_batch_size]
    if isinstance(calculator, RampupBatchsizeNumMicroBatches):
        calculator.check_batch_sizes()
        batch_sizes = [args.global_batch_size, *calculator.batch_sizes[:2]]
    if is_interleaved:
        for size in batch_sizes:
            _check_interleaved_batch(args, size)


def _check_divides(args: Namespace, whole: str, part: str, kind: str, must_divide: int) -> None:
    if getattr(args, whole) % getattr(args, part):
        raise UsageError(
            f"{show(args, whole)} is not divisible by {show(args, part)}.\n"
            f"{kind} that fit: {_divisors(must_divide)}."
        )


def _check_chunks(args: Namespace) -> None:
    if args.pipeline_model_parallel_size == 1:
        raise UsageError(
            f"{show(args, _CHUNK)} interleaves a pipeline, but there is only one stage.\n"
            "Set --pipeline-model-parallel-size to 2 or more, or remove the flag."
        )
    per_stage = args.num_layers // args.pipeline_model_parallel_size
    if per_stage % args.num_layers_per_virtual_pipeline_stage:
        raise UsageError(
            f"{show(args, 'num_layers')} is not divisible by {show(args, _PIPELINE)} x "
            f"{show(args, _CHUNK)}.\nLayers per virtual stage that fit: {_divisors(per_stage)}."
        )


def _check_ranks(args: Namespace) -> None:
    needed = args.tensor_model_parallel_size * args.pipeline_model_parallel_size
    if args.world_size % needed:
        layout = " x ".join(
            show(args, dest) for dest in (_TENSOR, _PIPELINE) if getattr(args, dest) > 1
        )
        raise UsageError(
            f"{layout} needs a multiple of {needed} ranks, but this job has {args.world_size}.\n"
            f"Launch that many, as in `torchrun --nproc-per-node {needed} SCRIPT FLAGS`, "
            "or choose a layout that fits the job."
        )


def _check_interleaved_batch(args: Namespace, size: int) -> None:
    unit = args.micro_batch_size * args.data_parallel_size
    fitting = unit * args.pipeline_model_parallel_size
    if size % fitting == 0:
        return
    if size == args.global_batch_size:
        source = show(args, "global_batch_size")
        below = size - size % fitting
        nearest = ", ".join(str(n) for n in (below, below + fitting) if n)
        remedy = f"The nearest global batch sizes that fit: {nearest}."
    else:
        source = f"the batch of {size} in --rampup-batch-size"
        remedy = f"Make the ramp's start and increment multiples of {fitting}."
    raise UsageError(
        f"interleaving needs a number of microbatches that is a multiple of "
        f"{show(args, _PIPELINE)}, but {source} gives {size // unit}.\n{remedy}"
    )


def _divisors(number: int) -> str:
    small = [n for n in range(1, isqrt(number) + 1) if number % n == 0]
    return ", ".join(map(str, sorted({*small, *(number // n for n in small)})))
