"""One microbatch through one chunk: a job's `forward_step_func`, its loss, and the way back."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron import mpu
from megatron.distributed.losses import (
    Logged,
    collecting_losses,
    sum_by_name,
)
from megatron.errors import UsageError
from megatron.model import PipelineStage
from megatron.model.module import unwrapped
from megatron.pipeline.transport import Message, members, shaped_like
from megatron.reductions import Mean
from megatron.runtime.tensors import tensors_in
from megatron.runtime.timers import Timers

ForwardStepFunc = Callable[[Any, Any], Any]


@dataclass
class StepPasses:
    """The forward passes of a global batch, and what their losses have given so far."""

    args: Namespace
    forward_step_func: ForwardStepFunc
    microbatches: int
    timers: Timers
    test_only: bool = False
    mean_weight: Tensor | float | None = None
    """Of the losses of all microbatches and replicas, if that is known ahead."""
    results: list[Any] = field(default_factory=list)
    has_weighted_terms: bool = False
    """Whether terms of `add_loss` have met a loss with a weight."""

    def forward(self, data_iterator: Any, model: nn.Module, received: Message) -> Any:
        """One microbatch through one chunk: the next stage's input, or a share of the loss."""
        with self.timers("forward-compute"), collecting_losses() as terms:
            module, (input_tensor, earlier) = unwrapped(model), _without_terms(received)
            if input_tensor is not None or hasattr(module, "set_input_tensor"):
                module.set_input_tensor(input_tensor)
            passes_on = isinstance(module, PipelineStage) and not mpu.is_pipeline_last_stage()
            with module.checking_output() if passes_on else nullcontext() as check_output:
                returned = self.forward_step_func(data_iterator, model)
            output = _output_of(returned)
            if check_output is not None:
                check_output(output)
            if not mpu.is_pipeline_last_stage():
                return _with_terms(output, sum_by_name(terms, earlier))
            if self.test_only:
                self.results.append(output)
                return output
            _, result = loss_of(returned)
            loss, logged = self._objective(result, output, sum_by_name(terms, earlier))
            self.results.append(logged)
            return loss / self.microbatches

    def _objective(
        self, result: Loss, output: Any, terms: Mapping[str, Tensor]
    ) -> tuple[Tensor, Logged]:
        if result.weight is None and self.args.calculate_per_token_loss:
            raise UsageError(
                "--calculate-per-token-loss needs to know each microbatch's count of tokens.\n"
                "Let the script's loss function return (loss, count, logged)."
            )
        objective, logged = _weighted(result, output)
        if not terms:
            return objective, logged
        if taken := terms.keys() & {*logged, "loss", "lm loss"}:
            raise UsageError(
                f"add_loss() was given the name {min(taken)!r}, under which the job's own loss or "
                "another value is logged.\nGive the term a name of its own."
            )
        if not logged:  # or the log would take the first term for the job's loss
            logged["loss"] = result.loss.detach()
        logged.update({name: Mean(value) for name, value in terms.items()})
        logged.has_terms = True
        added = torch.stack(list(terms.values())).sum()
        if result.weight is not None:
            self.has_weighted_terms = True
            added = added * self._scale_of_terms()
        return objective + added, logged

    def _scale_of_terms(self) -> Tensor | float:
        """A step whose weights are all 0 is left with its terms, and is not divided."""
        return 1.0 if self.mean_weight is None else self.mean_weight + (self.mean_weight == 0)

    def is_right_about_weights(self, factor: Tensor) -> Tensor:
        """Whether `factor`, by which the gradients will be multiplied, undoes the terms' scale."""
        is_undone = (factor * self._scale_of_terms() - 1).abs() < 1e-5
        return is_undone & (self.mean_weight is not None)


class Loss(NamedTuple):
    """What a job's loss function has returned."""

    loss: Tensor
    weight: Tensor | float | None
    logged: Mapping[str, Any]


def _output_of(returned: Any) -> Any:
    if not isinstance(returned, tuple | list) or len(returned) < 2:
        raise UsageError(
            f"forward_step_func returned {type(returned).__name__}.\n"
            "It must return (output, loss_func), or without a pipeline (loss, logged)."
        )
    return returned[0]


def loss_of(returned: Any) -> tuple[Any, Loss]:
    """The output and its loss, from what a forward step has returned on the last stage."""
    output = _output_of(returned)
    match returned[1](output) if callable(returned[1]) else returned:
        case (Tensor() as loss, weight, Mapping() as logged) if loss.numel() == 1:
            return output, Loss(loss, weight, logged)
        case (Tensor() as loss, Mapping() as logged) if loss.numel() == 1:
            return output, Loss(loss, None, logged)
    raise UsageError(
        "the loss function must return (loss, logged) or (loss, weight, logged).\n"
        "`loss` is a scalar tensor, and `logged` a dict of scalars."
    )


def _weighted(result: Loss, output: Any) -> tuple[Tensor, Logged]:
    loss, weight, values = result
    if weight is None:
        return loss, Logged(values)
    if isinstance(weight, int | float):  # copying it to a GPU would make the host wait
        weight = torch.full((), weight, device=loss.device)
    weight = torch.as_tensor(weight, device=loss.device).detach()
    counts = (weight != 0).reshape(())
    # A mean over no tokens is 0/0, and a weight of 0 would let that NaN through. The backward pass
    # runs all the same: other replicas may expect its collectives.
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(partial(_zero_unless, counts))
    return torch.where(counts, weight * loss, 0), Logged(values, weight)


def _zero_unless(keep: Tensor, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else torch.where(keep, grad, 0)


def _with_terms(output: Any, terms: Mapping[str, Tensor]) -> Any:
    """The message to the next stage: the output's tensors, the terms' values, and a label."""
    if not terms:
        return output
    is_sequence = isinstance(output, tuple | list)
    label = json.dumps([is_sequence, *terms])
    parts = [*members(output), torch.stack(list(terms.values())), label]
    return parts if isinstance(output, list) else tuple(parts)


def _without_terms(message: Any) -> tuple[Message, dict[str, Tensor]]:
    if not isinstance(members(message)[-1], str):
        return message, {}
    is_sequence, *names = json.loads(message[-1])
    return message[:-2] if is_sequence else message[0], dict(zip(names, message[-2], strict=True))


def backward_pass(optimizer: Any, received: Message, output: Any, grad: Message) -> Any:
    """Backpropagate one microbatch through one chunk, and return the gradient of its input."""
    if grad is None and not mpu.is_pipeline_last_stage():
        return None  # the next stage made no use of this output
    inputs = [each if _is_differentiable(each) else None for each in members(received)]
    for tensor in inputs:
        if tensor is not None:
            tensor.retain_grad()
    with collecting_losses(keep=False):  # recomputation would add them a second time
        if grad is None:
            (output if optimizer is None else optimizer.scale_loss(output)).backward()
        else:  # a frozen stage has nothing to differentiate
            pairs = zip(members(output), members(grad), strict=True)
            if used := [(y, dy) for y, dy in pairs if _is_differentiable(y) and dy is not None]:
                tensors, grads = zip(*used, strict=True)
                torch.autograd.backward(tensors, grads)
    return shaped_like(received, [None if each is None else each.grad for each in inputs])


def _is_differentiable(member: Any) -> bool:
    return isinstance(member, Tensor) and member.requires_grad
