"""Means of a job's losses over microbatches and replicas, with the weights that it gave them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron import device, mpu
from megatron.distributed.collectives import from_all_ranks
from megatron.distributed.gradient_buffer import main_gradient
from megatron.distributed.reducer import Reducer, scale_
from megatron.errors import UsageError
from megatron.mpu.placements import held


class Logged(dict[str, Any]):
    """The values that one microbatch logged, and how much that microbatch counts."""

    def __init__(self, values: Mapping[str, Any], weight: Tensor | float = 1.0) -> None:
        super().__init__({k: v.detach() if torch.is_tensor(v) else v for k, v in values.items()})
        self.weight = weight


def average_logged(microbatches: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Σ weight·value / Σ weight for each name, or 0 if nothing has weight. Last stages call this.

    Values that a script has averaged over the replicas itself are left as they are by that.
    """
    if not microbatches:
        return {}
    own = list(dict.fromkeys(chain.from_iterable(microbatches)))
    if mpu.get_data_parallel_world_size() == 1:
        names, totals = own, _totals(own, microbatches)
    else:
        names, totals = _totals_over_replicas(own, microbatches)
    weighted, weight, count = totals.unbind(1)
    means = dict(zip(names, torch.where(weight != 0, weighted / weight, 0).float(), strict=True))
    logged = [name for name, times in zip(names, count.tolist(), strict=True) if times]
    return {name: means[name] for name in (*own, *logged)}


def _totals(names: Sequence[str], microbatches: Sequence[Mapping[str, Any]]) -> Tensor:
    """For each name, a row of Σ weight·value, Σ weight, and how often it was logged."""
    weights = _vector([getattr(logged, "weight", 1.0) for logged in microbatches])
    sums = []
    for name in names:
        present = _vector([name in logged for logged in microbatches])
        values = _vector([_scalar(name, logged.get(name, 0.0)) for logged in microbatches])
        counts = weights * present
        sums += [torch.where(counts != 0, counts * values, 0).sum(), counts.sum(), present.sum()]
    return _vector(sums).view(-1, 3)


def _totals_over_replicas(
    own: list[str], microbatches: Sequence[Mapping[str, Any]]
) -> tuple[list[str], Tensor]:
    """In one reduction, unless some replica has logged a name for the first time."""
    group = mpu.get_data_parallel_group()
    names = _agreed_names(group)
    while True:
        news = _vector([not set(own) <= set(names)] * 3)
        table = torch.cat([news[None], _totals(names, microbatches)])
        dist.all_reduce(table, group=group)
        if not table[0, 0]:
            return names, table[1:]
        names[:] = dict.fromkeys(chain(names, *from_all_ranks(own, group)))


@lru_cache(maxsize=1)
def _agreed_names(group: dist.ProcessGroup) -> list[str]:
    """All that the replicas have logged so far: each must sum the same table."""
    return []


def _scalar(name: str, value: Any) -> Any:
    is_tensor = torch.is_tensor(value)
    if value.numel() == 1 if is_tensor else isinstance(value, SupportsFloat):
        return value
    found = f"a tensor of shape {list(value.shape)}" if is_tensor else f"a {type(value).__name__}"
    raise UsageError(
        f"the loss function logged {found} as {name!r}.\nEach logged value must be one number."
    )


@torch.no_grad()
def normalize_gradients(chunks: Sequence[nn.Module], microbatches: Sequence[Logged]) -> None:
    """Turn the gradient of mean(weight·loss) into that of Σ weight·loss / Σ weight.

    Only the last stages know the weights, and only now, so all ranks call this together.
    """
    weights = _vector([logged.weight for logged in microbatches])
    totals = torch.stack([weights.sum(), weights.new_tensor(len(weights))])
    if dist.is_initialized():
        dist.all_reduce(totals)
    weight, count = totals.tolist()
    if weight == count:
        return
    factor = count / weight if weight else 0.0
    for chunk in chunks:
        if isinstance(reducer := getattr(chunk, "reducer", None), Reducer):
            reducer.scale(factor)
            continue
        for parameter in map(held, chunk.parameters()):
            if hasattr(parameter, "main_grad"):
                scale_(main_gradient(parameter), factor)
            elif parameter.grad is not None:
                scale_(parameter.grad, factor)


def _vector(values: Sequence[Any]) -> Tensor:
    where = device.current()
    if not any(map(torch.is_tensor, values)):
        return torch.tensor(values, dtype=torch.float64, device=where)
    scalars = [torch.as_tensor(value, dtype=torch.float64, device=where) for value in values]
    return torch.stack([scalar.reshape(()) for scalar in scalars])
