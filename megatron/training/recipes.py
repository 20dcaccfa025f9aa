"""Applying distillation and quantization-aware training to a job."""

from collections.abc import Sequence

from torch import nn

from megatron.schedules import ForwardStepFunc


def prepare_chunks(chunks: Sequence[nn.Module]) -> None:
    """Change this rank's chunks as the flags ask, before they are cast and wrapped."""


def with_recipes(forward_step_func: ForwardStepFunc) -> ForwardStepFunc:
    """The job's forward step, as the flags change it."""
    return forward_step_func
