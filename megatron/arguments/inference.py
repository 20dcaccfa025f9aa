"""The command line of a tool that runs a trained model."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron.arguments.derive import rank_and_world_size
from megatron.arguments.differences import SETTINGS, STRUCTURE
from megatron.arguments.groups import FLAGS, HINTS, PARALLELISM, TOKENIZER
from megatron.arguments.parser import ExtraArgsProvider, flags_in, read_flags
from megatron.arguments.stored import LONGEST, switches_of_run
from megatron.arguments.views import own_args

_USEFUL = {
    *STRUCTURE,
    *SETTINGS,
    *(flag.dest for group in (TOKENIZER, PARALLELISM, HINTS) for flag in group.flags),
    "bf16",
    "ckpt_step",
    "distributed_timeout_minutes",
    "fp16",
    "fp32_residual_connection",
    "load",
    "make_vocab_size_divisible_by",
    "mask_padded_vocab",
    "micro_batch_size",
    "no_load_optim",
    "no_load_rng",
    "phase",
    "qat",
    "seed",
    "seq_length",
    "use_checkpoint_args",
} - {"lazy_mpu_init", "pipeline_schedule", "context_parallel_size", "cp_comm_type"}
_TRAINING_ONLY = {flag.name for flag in FLAGS if flag.dest not in _USEFUL}


def training_flags_in(argv: Sequence[str]) -> list[str]:
    return sorted(_TRAINING_ONLY & flags_in(argv))


def read_inference_flags(
    argv: Sequence[str], provider: ExtraArgsProvider | None, also_accepts: Collection[str]
) -> Namespace:
    """The values as parsed. Flags that only training reads are refused, and not in `--help`."""
    unusable = _TRAINING_ONLY - set(also_accepts)

    def add_flags(parser: ArgumentParser) -> ArgumentParser:
        parser.epilog = (
            "The model and its tokenizer come from the checkpoint in --load, so none of their "
            "flags is required here. --micro-batch-size is 1 unless it is given."
        )
        return provider(parser) if provider else parser

    return read_flags(argv, add_flags, training_only=unusable).args


def inference_defaults(flags: Namespace) -> dict[str, Any]:
    """Values for what a run must be told, but a tool need not."""
    stages_times_replicas = rank_and_world_size()[1] // max(1, flags.tensor_model_parallel_size)
    micro_batch_size = flags.micro_batch_size or 1
    defaults = {
        "micro_batch_size": micro_batch_size,
        # Eight microbatches for each stage: that suits every schedule, and keeps a pipeline full.
        "global_batch_size": max(1, 8 * micro_batch_size * stages_times_replicas),
        "tokenizer_type": "GPT2BPETokenizer",
        "seq_length": LONGEST,
    }
    return {name: value for name, value in defaults.items() if getattr(flags, name) is None}


def adopt_loaded_model(args: Namespace, kind: str, saved_args: Mapping[str, Any]) -> None:
    """Run a checkpoint's model under the switches with which its own run was validated."""
    args, saved = own_args(args), own_args(Namespace(**saved_args))
    args.model_kind = kind
    for name in switches_of_run(saved):
        setattr(args, name, True)
