"""Adapters, distillation and quantization, which change a job's model and its forward step."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.recipes.distillation import Distillation, load_teacher, logging_parts
from megatron.recipes.fp8 import prepare_fp8
from megatron.recipes.lora import add_adapters
from megatron.recipes.quantization import in_float_and_int8, prepare_quantization
from megatron.run.state import RunState


def prepare_chunks(run: RunState, chunks: Sequence[Any]) -> None:
    """Change this rank's chunks as the flags ask, before they are cast and wrapped."""
    args = run.args
    if args.fp8_format:
        prepare_fp8(chunks, args.fp8_format)
    if args.lora_rank:
        add_adapters(chunks, args)
    if args.qat or args.mixed_qat:
        prepare_quantization(chunks, args.mixed_qat)
    if args.distill_teacher is not None:
        options = args.distill_alpha, args.distill_temperature
        for chunk, teacher in zip(chunks, load_teacher(run, chunks), strict=True):
            chunk.distillation = Distillation(chunk, teacher, *options)


def with_recipes(run: RunState, forward_step_func: ForwardStepFunc) -> ForwardStepFunc:
    """The job's forward step, as the flags change it."""
    if run.args.mixed_qat:
        forward_step_func = partial(in_float_and_int8, forward_step_func, run.args.use_torch_fsdp2)
    if run.args.distill_teacher is not None:
        forward_step_func = partial(logging_parts, forward_step_func)
    return forward_step_func
