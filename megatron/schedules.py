"""v2.5's functions for a step's forward and backward passes, on the run's flags and timers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from megatron import mpu
from megatron.distributed.losses import require
from megatron.global_vars import get_num_microbatches, get_run
from megatron.pipeline import microbatch, passes
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.pipeline.passes import announce_mean_weight as announce_mean_weight
from megatron.pipeline.passes import mean_over_step as mean_over_step
from megatron.pipeline.schedules import Builder, interleaved
from megatron.pipeline.transport import Message
from megatron.runtime.timers import Timers

dummy_handler = nullcontext
"""Stands in for a `no_sync()` context, which our data-parallel wrapper does not need."""


def get_forward_backward_func() -> Callable[..., list[Any]]:
    if mpu.get_pipeline_model_parallel_world_size() == 1:
        return forward_backward_no_pipelining
    if get_run().args.virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    return forward_backward_pipelining_with_interleaving


def _schedule(builder: Builder | None, name: str, doc: str) -> Callable[..., list[Any]]:
    def forward_backward(
        forward_step_func: ForwardStepFunc,
        data_iterator: Any,
        model: Sequence[nn.Module] | nn.Module,
        optimizer: Any,
        timers: Timers | None,
        forward_only: bool,
        test_only: bool = False,
    ) -> list[Any]:
        return passes.forward_backward(
            get_run().args,
            forward_step_func,
            data_iterator,
            model,
            optimizer,
            microbatches=get_num_microbatches(),
            timers=timers or get_run().timers,
            forward_only=forward_only,
            test_only=test_only,
            builder=builder,
        )

    forward_backward.__name__ = forward_backward.__qualname__ = name
    forward_backward.__doc__ = f"""{doc}

    The last stage returns one logged dict for each microbatch, or with `test_only` the model's raw
    outputs. Other stages return an empty list. Gradients are not yet averaged over replicas.
    """
    return forward_backward


forward_backward_no_pipelining = _schedule(
    None, "forward_backward_no_pipelining", "Each microbatch forward, then backward."
)
forward_backward_pipelining_without_interleaving = _schedule(
    None,
    "forward_backward_pipelining_without_interleaving",
    "1F1B, or what `--pipeline-schedule` names.",
)
forward_backward_pipelining_with_interleaving = _schedule(
    interleaved,
    "forward_backward_pipelining_with_interleaving",
    "Interleaved 1F1B. `model` and `data_iterator` are lists, with an entry for each chunk.",
)


def forward_step(
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: nn.Module,
    input_tensor: Message,
    losses_reduced: list[Any],
) -> Any:
    """One microbatch through one chunk. Returns what is to be sent to the next stage.

    The last stage instead returns its share of the step's loss, and appends what the job logged to
    `losses_reduced`. A loss that has a weight is multiplied by it, and a schedule of your own must
    then divide the gradients by the mean weight.
    """
    return forward_step_wrapper(
        forward_step_func, data_iterator, model, input_tensor, losses_reduced, test_only=False
    )


def forward_step_wrapper(
    forward_step_func: ForwardStepFunc,
    data_iterator: Any,
    model: nn.Module,
    input_tensor: Message,
    losses_reduced: list[Any],
    test_only: bool,
) -> Any:
    """`forward_step`. With `test_only` it computes no loss, and collects the raw outputs."""
    run = get_run()
    step = microbatch.StepPasses(
        run.args, forward_step_func, get_num_microbatches(), run.timers, test_only
    )
    output = step.forward(data_iterator, model, input_tensor)
    losses_reduced += step.results
    if step.has_weighted_terms and torch.is_grad_enabled():
        require(
            step.results[0].weight == 1,
            "a schedule of your own would divide the terms of add_loss() by the loss's weights.\n"
            "Return (loss, logged) from the loss function, or use get_forward_backward_func().",
        )
    return output


def backward_step(
    optimizer: Any, input_tensor: Message, output_tensor: Any, output_tensor_grad: Message
) -> Any:
    """Backpropagate one microbatch through one chunk, and return the gradient of its input.

    On the last stage, without `output_tensor_grad`, the output is the loss, which is scaled. A
    tuple of tensors has a tuple of gradients, with None for those that got none.
    """
    with get_run().timers("backward-compute"):
        return microbatch.backward_pass(optimizer, input_tensor, output_tensor, output_tensor_grad)
