"""Loading a trained GPT for a tool that only runs it."""

import sys
from argparse import Namespace
from collections.abc import Collection, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from torch import nn

from megatron import device, faults, mpu, storage
from megatron.arguments.inference import inference_defaults, read_inference_flags
from megatron.arguments.parser import ExtraArgsProvider
from megatron.checkpointing.loading import load_weights
from megatron.distributed import tie_across_stages
from megatron.errors import UsageError
from megatron.global_vars import get_args
from megatron.initialize import initialize_megatron
from megatron.model import Float16Module, GPTModel
from megatron.mpu import groups

__all__ = ["load_model"]


def load_model(
    extra_args_provider: ExtraArgsProvider | None = None,
    argv: Sequence[str] | None = None,
    *,
    also_accepts: Collection[str] = (),
) -> list[nn.Module]:
    """Initialize Megatron from `argv`, and return this rank's chunks of the model in `--load`.

    `--use-checkpoint-args` is on. The chunks are in eval mode and need no gradients; with `--bf16`
    or `--fp16`, each is inside a `Float16Module`. `args.iteration` is the checkpoint's. Flags that
    only training reads are refused, except those in `also_accepts`. Messages go to standard error.
    """
    faults.report_errors_briefly()
    argv = sys.argv[1:] if argv is None else argv
    flags = read_inference_flags(argv, extra_args_provider, also_accepts)
    _check_something_is_saved(flags)
    with redirect_stdout(sys.stderr):
        initialize_megatron(
            extra_args_provider,
            inference_defaults(flags),
            argv=["--use-checkpoint-args", *argv],
            show_arguments=False,
        )
        args = get_args()
        chunks = [_build(chunk) for chunk in range(args.virtual_pipeline_model_parallel_size or 1)]
        tie_across_stages(chunks)
        args.iteration = load_weights(chunks)
    if args.fp16 or args.bf16:
        chunks = [Float16Module(chunk, args) for chunk in chunks]
    return [chunk.eval().requires_grad_(False) for chunk in chunks]


def _check_something_is_saved(flags: Namespace) -> None:
    if not flags.load:
        raise UsageError("missing --load.\nName the folder of the model's checkpoint.")
    try:
        if storage.find_save(Path(flags.load), flags.ckpt_step) is not None:
            return
    except storage.DamagedCheckpointError:
        return  # loading looks for an older one
    raise UsageError(
        f"--load {flags.load} holds no checkpoint.\n"
        f"Name the folder that has {storage.tracker_path('').name}. A Hugging Face model must be "
        "imported first, with tools/convert_checkpoint.py."
    )


def _build(chunk: int) -> nn.Module:
    groups.select_chunk(chunk)
    first, last = mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()
    return GPTModel(pre_process=first, post_process=last).to(device.current())
