"""The optimizer, and which parameters it decays."""

import re
from collections.abc import Sequence

from torch import nn

from megatron.optimizer.config import OptimizerConfig
from megatron.optimizer.optimizer import MegatronOptimizer
from megatron.optimizer.rules import Groups

__all__ = ["MegatronOptimizer", "OptimizerConfig", "get_megatron_optimizer"]


def get_megatron_optimizer(
    model: Sequence[nn.Module], config: OptimizerConfig | None = None
) -> MegatronOptimizer:
    """The optimizer of this rank's chunks: group 0 has weight decay, and group 1 has none.

    Biases and the parameters of norms are in group 1.
    """
    chunks = nn.ModuleList(model)
    decayed: list[nn.Parameter] = []
    undecayed: list[nn.Parameter] = []
    for name, parameter in chunks.named_parameters():
        owner, _, own_name = name.rpartition(".")
        exempt = own_name.endswith("bias") or _is_norm(chunks.get_submodule(owner), parameter)
        if parameter.requires_grad:
            (undecayed if exempt else decayed).append(parameter)
    groups: Groups = [{"params": decayed}, {"params": undecayed, "weight_decay": 0.0}]
    return MegatronOptimizer(groups, config or OptimizerConfig.from_args())


def _is_norm(owner: nn.Module, parameter: nn.Parameter) -> bool:
    """Other libraries' norms have no base class in common, only their names."""
    is_named = parameter.dim() == 1 and re.search(r"Norm(\dd)?$", type(owner).__name__) is not None
    return is_named or isinstance(owner, nn.LayerNorm | nn.RMSNorm)
