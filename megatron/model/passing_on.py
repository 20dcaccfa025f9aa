"""Making sure that a job's forward step hands a `PipelineStage`'s output on untouched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from megatron import mpu
from megatron.errors import UsageError
from megatron.model.pipeline_stage import PipelineStage
from megatron.pipeline.messages import members

_OUTPUT_REMEDY = (
    "Every stage runs it, and only the last has the model's real output. Work on that in the "
    "loss_func of `return output, loss_func`, or in the PipelineStage's `after`."
)


@contextmanager
def outputs_of(module: nn.Module) -> Iterator[list[Any] | None]:
    """Of a `PipelineStage` that has one after it. A stage written by hand knows its own place."""
    if not isinstance(module, PipelineStage) or mpu.is_pipeline_last_stage():
        yield None
        return
    outputs: list[Any] = []
    with module.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        try:
            yield outputs
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            if not outputs:
                raise
            raise UsageError(
                f"forward_step_func failed after it called the model: {error}\n{_OUTPUT_REMEDY}"
            ) from error


def check_passed_on(output: Any, stage_outputs: list[Any] | None) -> None:
    if stage_outputs is None:
        return
    if [list(map(id, members(each))) for each in stage_outputs] != [list(map(id, members(output)))]:
        raise UsageError(
            "with a pipeline, forward_step_func must call the model once and return that output as "
            f"it is.\n{_OUTPUT_REMEDY}"
        )
