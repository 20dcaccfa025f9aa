"""The update rules that `--optimizer` chooses from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from megatron.optimizer.config import OptimizerConfig
from megatron.optimizer.lamb import Lamb
from megatron.optimizer.norms import ParameterNorms

Groups = list[dict[str, Any]]


@dataclass(frozen=True)
class Rule:
    build: Callable[[Groups, OptimizerConfig, ParameterNorms], torch.optim.Optimizer]
    moments: tuple[str, ...]
    """Its state for each weight: tensors of the weight's shape, which start as zeros."""
    counts_steps: bool = False
    counts_on_device: bool = False
    """Whether it wants that count beside each weight, as fused kernels do."""


def _adam(groups: Groups, config: OptimizerConfig, _: ParameterNorms) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        groups,
        lr=config.lr or 0.0,
        betas=(config.adam_beta1, config.adam_beta2),
        eps=config.adam_eps,
        weight_decay=config.weight_decay,
        fused=True,
    )


def _adagrad(groups: Groups, config: OptimizerConfig, _: ParameterNorms) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(
        groups, lr=config.lr or 0.0, eps=config.adagrad_eps, weight_decay=config.weight_decay
    )


def _sgd(groups: Groups, config: OptimizerConfig, _: ParameterNorms) -> torch.optim.Optimizer:
    return torch.optim.SGD(
        groups, lr=config.lr or 0.0, momentum=config.sgd_momentum, weight_decay=config.weight_decay
    )


RULES = {
    "adam": Rule(_adam, ("exp_avg", "exp_avg_sq"), counts_steps=True, counts_on_device=True),
    "adagrad": Rule(_adagrad, ("sum",), counts_steps=True),
    "lamb": Rule(Lamb, ("exp_avg", "exp_avg_sq"), counts_steps=True),
    "sgd": Rule(_sgd, ("momentum_buffer",)),
}
