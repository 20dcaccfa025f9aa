"""Which of the options that save memory go together."""

from argparse import Namespace

from megatron.arguments.flag import spell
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
    for dest in ("use_distributed_optimizer", "optimizer_cpu_offload"):
        if args.use_torch_fsdp2 and getattr(args, dest):
            raise UsageError(
                f"--use-torch-fsdp2 cannot be combined with {spell(dest)}.\nKeep one of them."
            )
