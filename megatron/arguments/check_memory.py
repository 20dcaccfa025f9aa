"""Which of the options that save memory go together."""

from argparse import Namespace

from megatron.arguments.flag import show
from megatron.errors import UsageError


def check_memory_options(args: Namespace) -> None:
    """Check `args` once the layout is derived."""
    _check_recomputation(args)
    _check_sharding(args)


def _check_recomputation(args: Namespace) -> None:
    if args.checkpoint_activations and args.recompute_granularity == "selective":
        raise UsageError(
            "--checkpoint-activations recomputes whole layers, and --recompute-granularity "
            "selective only a part.\nKeep one of them."
        )
    whole_layers = args.checkpoint_activations or args.recompute_granularity == "full"
    if args.distribute_checkpointed_activations and not whole_layers:
        raise UsageError(
            "--distribute-checkpointed-activations needs --checkpoint-activations or "
            "--recompute-granularity full.\nAdd one of them, or remove it."
        )


def _check_sharding(args: Namespace) -> None:
    if args.use_torch_fsdp2 and args.pipeline_schedule == "zero-bubble":
        raise UsageError(
            "--use-torch-fsdp2 cannot be combined with --pipeline-schedule zero-bubble.\n"
            "Keep one of them, or shard with --use-distributed-optimizer."
        )
    if args.data_parallel_size % (args.data_parallel_shard_size or 1):
        raise UsageError(
            f"{show(args, 'data_parallel_shard_size')} does not divide the job's "
            f"{args.data_parallel_size} data-parallel rank(s).\nChoose a size that does."
        )
