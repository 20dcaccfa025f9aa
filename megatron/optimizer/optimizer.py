"""One optimizer for every precision: fp32 master weights, loss scaling, clipping, the update."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatron import device
from megatron.distributed import GradientBuffer, main_gradient
from megatron.mpu.placements import copy_tensor_model_parallel_attributes, placement_of
from megatron.optimizer.config import OptimizerConfig
from megatron.optimizer.grad_scaler import ConstantGradScaler, DynamicGradScaler, GradScaler
from megatron.optimizer.norms import count_zeros, global_norm
from megatron.optimizer.rules import RULES
from megatron.placement import Placement


@dataclass(frozen=True)
class _Weight:
    parameter: nn.Parameter
    master: Tensor
    """What the rule updates: the parameter itself, if that is fp32."""
    placement: Placement


class MegatronOptimizer:
    """Updates groups of parameters from the gradients in their buffers.

    Every trainable parameter is updated in every step. One that the loss did not depend on has a
    gradient of zero, as it has on the ranks that did not use it under data parallelism.
    """

    def __init__(self, groups: Sequence[Mapping[str, Any]], config: OptimizerConfig) -> None:
        self.config = config
        self.rule = RULES[config.optimizer]
        self.grad_scaler = _grad_scaler(config)
        self.steps = 0
        self.last_grad_norm = math.nan
        """Of the latest step, before clipping, and known even when clipping is off."""
        self.unexpected_skips = 0
        """Steps skipped in a row, leaving out overflows that a lower loss scale may cure."""

        grouped = [[_with_master(p) for p in group["params"]] for group in groups]
        self._weights = [weight for weights in grouped for weight in weights]
        GradientBuffer(w.parameter for w in self._weights if not hasattr(w.parameter, "main_grad"))
        masters = [[weight.master for weight in weights] for weights in grouped]
        self.optimizer = self.rule.build(
            [{**group, "params": params} for group, params in zip(groups, masters, strict=True)],
            config,
        )
        # Made now rather than in the first step, so that a checkpoint has tensors to fill.
        for weight in self._weights:
            state = {name: torch.zeros_like(weight.master) for name in self.rule.moments}
            self.optimizer.state[weight.master] = state
        self.set_steps(0)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @property
    def state(self) -> Mapping[Tensor, Any]:
        return self.optimizer.state

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Gradients live in buffers, so they are zeroed and never set to None."""
        for weight in self._weights:
            weight.master.grad = main_gradient(weight.parameter).zero_()

    def get_loss_scale(self) -> Tensor:
        if self.grad_scaler is None:
            return torch.ones(1, device=device.current())
        return self.grad_scaler.scale

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self.grad_scaler is None else loss * self.grad_scaler.value

    @torch.no_grad()
    def step(self) -> tuple[bool, float | None, int | None]:
        """Unscale, clip and update. All ranks skip the step if any has a gradient that overflowed.

        Returns whether it updated, the norm before clipping (None if clipping is off), and the
        number of zeros in the gradient (None unless they are logged).
        """
        gradients = [(w.placement, main_gradient(w.parameter)) for w in self._weights]
        scale = 1.0 if self.grad_scaler is None else self.grad_scaler.value
        norm = self.last_grad_norm = global_norm(gradients) / scale
        if not self._accept(math.isfinite(norm)):
            return False, None, None

        clips = self.config.clip_grad > 0
        factor = (min(1.0, self.config.clip_grad / (norm + 1e-6)) if clips else 1.0) / scale
        for weight, (_, gradient) in zip(self._weights, gradients, strict=True):
            weight.master.grad = gradient if factor == 1.0 else gradient.mul_(factor)
        zeros = count_zeros(gradients) if self.config.log_num_zeros_in_grad else None
        self.optimizer.step()
        self.steps += 1
        self.copy_masters_to_model()
        return True, norm if clips else None, zeros

    def _accept(self, finite: bool) -> bool:
        if finite:
            self.unexpected_skips = 0
        elif self.grad_scaler is None or not self.grad_scaler.can_fall:
            self.unexpected_skips += 1
        if self.grad_scaler is not None:
            self.grad_scaler.update(not finite)
        return finite

    @torch.no_grad()
    def reload_model_params(self) -> None:
        """Make the master weights follow the model's, after those were changed from outside."""
        for weight in self._copied_weights():
            weight.master.copy_(weight.parameter)

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        for weight in self._copied_weights():
            weight.parameter.copy_(weight.master)

    def set_steps(self, steps: int) -> None:
        """Set the number of updates so far, on which Adam's bias correction depends."""
        self.steps = steps
        if self.rule.counts_steps:
            for master, state in self.state.items():
                state["step"] = torch.tensor(steps, dtype=torch.float32, device=master.device)

    def state_tensors(self) -> Iterator[tuple[nn.Parameter, str, Tensor]]:
        """Each parameter's state as (parameter, kind, tensor), laid out as the parameter is."""
        for weight in self._copied_weights():
            yield weight.parameter, "master", weight.master
        for weight in self._weights:
            for kind in self.rule.moments:
                yield weight.parameter, kind, self.state[weight.master][kind]

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, for this layout. Checkpoints use `state_tensors`, which suits any."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "steps": self.steps,
            "masters": [weight.master for weight in self._copied_weights()],
            "grad_scaler": self.grad_scaler and self.grad_scaler.state_dict(),
        }

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict["optimizer"])
        self.set_steps(state_dict["steps"])
        for weight, saved in zip(self._copied_weights(), state_dict["masters"], strict=True):
            weight.master.copy_(saved)
        if self.grad_scaler is not None and state_dict["grad_scaler"]:
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])

    def _copied_weights(self) -> list[_Weight]:
        return [weight for weight in self._weights if weight.master is not weight.parameter]


def _with_master(parameter: nn.Parameter) -> _Weight:
    # The fused update walks a weight and its gradient in memory order, and gradients are dense.
    parameter.data = parameter.data.contiguous()
    master = parameter if parameter.dtype == torch.float32 else parameter.detach().float()
    copy_tensor_model_parallel_attributes(master, parameter)
    return _Weight(parameter, master, placement_of(parameter))


def _grad_scaler(config: OptimizerConfig) -> GradScaler | None:
    if config.loss_scale is not None:
        return ConstantGradScaler(config.loss_scale)
    if not config.fp16:
        return None
    return DynamicGradScaler(
        config.initial_loss_scale,
        config.min_loss_scale,
        growth_factor=2.0,
        backoff_factor=0.5,
        growth_interval=config.loss_scale_window,
        hysteresis=config.hysteresis,
    )
