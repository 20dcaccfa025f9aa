"""Means of a job's losses over microbatches and replicas, with the weights that it gave them."""

import math
from collections.abc import Iterable, Mapping, Sequence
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
from megatron.reductions import Metric

_kinds: dict[str, str | None] = {}


class Logged(dict[str, Any]):
    """The values that one microbatch logged, and how much that microbatch counts."""

    def __init__(self, values: Mapping[str, Any], weight: Tensor | float = 1.0) -> None:
        super().__init__({k: v.detach() if torch.is_tensor(v) else v for k, v in values.items()})
        self.weight = weight


def average_logged(microbatches: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    """Each name's value over all microbatches and replicas. Last stages call this together.

    A `Metric` adds up in its own way. For a plain number it is Σ weight·value / Σ weight, or 0 if
    nothing has weight, which leaves one that a script has averaged over the replicas as it is.
    """
    if not microbatches:
        return {}
    own = _declared([(name, _kind(x)) for logged in microbatches for name, x in logged.items()])
    if mpu.get_data_parallel_world_size() == 1:
        names, tables = list(own), _totals(list(own), microbatches)[None]
    else:
        names, tables = _totals_of_replicas(list(own), microbatches)
    (total, weight, count), largest = tables.sum(0).unbind(1), tables[..., 0].amax(0)
    means = torch.where(weight != 0, total / weight, 0).float()
    results = {"sum": total, "maximum": largest, "mean": means, None: means}
    values = {name: results[_kinds[name]][row] for row, name in enumerate(names)}
    logged = [name for name, times in zip(names, count.tolist(), strict=True) if times]
    return {name: values[name] for name in (*own, *logged)}


def kind_of(name: str) -> str | None:
    """The kind of `Metric` that has been logged under this name, or None for a plain number."""
    return _kinds.get(name)


def _kind(value: Any) -> str | None:
    return value.kind if isinstance(value, Metric) else None


def _declared(kinds: Iterable[tuple[str, str | None]]) -> dict[str, str | None]:
    """Notes the kinds of one step's values, which must agree."""
    found: dict[str, str | None] = {}
    for name, kind in kinds:
        if found.setdefault(name, kind) != kind:
            raise UsageError(
                f"the loss function logged {name!r} as a {found[name] or 'plain number'} and as a "
                f"{kind or 'plain number'}.\nKeep to one kind for each name."
            )
    _kinds.update(found)
    return found


def _totals(names: Sequence[str], microbatches: Sequence[Mapping[str, Any]]) -> Tensor:
    """For each name, a row of the total or the maximum, Σ weight, and how often it was logged."""
    rows = []
    for name in names:
        logs = [logged for logged in microbatches if name in logged]
        if _kinds[name] is None:
            weights = _vector([getattr(logged, "weight", 1.0) for logged in logs])
            values = _vector([_scalar(name, logged[name]) for logged in logs])
            parts = torch.where(weights != 0, weights * values, 0)
        else:
            weights = _vector([logged[name].weight for logged in logs])
            parts = _vector([logged[name].total for logged in logs])
        is_maximum = _kinds[name] == "maximum"
        total = torch.cat([parts, _vector([-math.inf])]).max() if is_maximum else parts.sum()
        rows += [total, weights.sum(), len(logs)]
    return _vector(rows).view(-1, 3)


def _totals_of_replicas(
    own: list[str], microbatches: Sequence[Mapping[str, Any]]
) -> tuple[list[str], Tensor]:
    """In one collective, unless some replica has logged a name for the first time."""
    group = mpu.get_data_parallel_group()
    names = _agreed_names(group)
    while True:
        news = _vector([not set(own) <= set(names)] * 3)
        table = torch.cat([news[None], _totals(names, microbatches)])
        tables = table.new_zeros(group.size(), *table.shape)  # apart, for the sake of the maxima
        tables[group.rank()] = table
        dist.all_reduce(tables, group=group)
        if not tables[:, 0].any():
            return names, tables[:, 1:]
        everyones = from_all_ranks([(name, _kinds[name]) for name in own], group)
        names[:] = dict.fromkeys(chain(names, _declared(chain(*everyones))))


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
        f"the loss function logged {found} as {name!r}.\n"
        "Each logged value must be one number, or be wrapped in one of megatron.reductions."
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
