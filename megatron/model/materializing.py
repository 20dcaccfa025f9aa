"""Giving memory and first values to a model that was built on the meta device."""

from collections.abc import Container, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from megatron.errors import UsageError
from megatron.mpu.random import derive_seed, host_generators_seeded

# PyTorch's attention and its whole transformer have the second.
_RESET_METHODS = ("reset_parameters", "_reset_parameters")
_UNSET = 0xFF
"""In every byte, this is NaN in each floating-point type."""


@torch.no_grad()
def materialize(model: nn.Module, seed: int, unwanted: Container[int] = ()) -> None:
    """Fill the meta tensors on the host, by calling each module's `reset_parameters()`.

    Children go before their parent, as in a constructor, and each module's draws come from (seed,
    its name). `unwanted` has the ids of parameters that this rank does not need. They all share one
    piece of memory, so that a parent that fills them takes the same draws on every layout.
    """
    empty = {id(t): t for t in _tensors(model) if t.is_meta and not hasattr(t, "fill_later")}
    if not empty:
        return
    wanted = {key for key in empty if key not in unwanted}
    real = {id(t) for t in _tensors(model) if not t.is_meta}
    scratch = _bytes(max((t.nbytes for key, t in empty.items() if key not in wanted), default=0))
    recurrent = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for rnn in recurrent:  # which watch their weights through references that forbid a swap
        rnn._flat_weight_refs = []
    for key, tensor in empty.items():
        _give_memory(tensor, _bytes(tensor.nbytes).fill_(_UNSET) if key in wanted else scratch)
    for rnn in recurrent:
        rnn._init_flat_weights()
    versions = {key: empty[key]._version for key in wanted}

    seen: set[int] = set()
    for name, module in _children_first(model, "", set()):
        own = list(_tensors(module, recurse=False))
        method = next((getattr(module, m) for m in _RESET_METHODS if hasattr(module, m)), None)
        if method is None or not any(id(t) in wanted for t in _tensors(module)):
            continue
        # A tied weight is its first holder's to fill, and a tensor that had values keeps them.
        spared = [t for t in own if id(t) in seen] + [t for t in _tensors(module) if id(t) in real]
        values = [tensor.clone() for tensor in spared]
        with host_generators_seeded(derive_seed(seed, "reset", name)), torch.device("cpu"):
            method()
        for tensor, value in zip(spared, values, strict=True):
            tensor.copy_(value)
        seen |= {id(t) for t in own if id(t) in wanted and _is_filled(t, versions[id(t)])}
    scratch.fill_(_UNSET)
    _check_filled(model, versions)


def _tensors(module: nn.Module, recurse: bool = True) -> Iterator[Tensor]:
    return chain(module.parameters(recurse), module.buffers(recurse))


def _children_first(
    module: nn.Module, name: str, visited: set[int]
) -> Iterator[tuple[str, nn.Module]]:
    if id(module) not in visited:
        visited.add(id(module))
        for child_name, child in module.named_children():
            yield from _children_first(child, f"{name}{child_name}.", visited)
        yield name, module


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _give_memory(tensor: Tensor, memory: Tensor) -> None:
    """In place, so that all modules that hold the tensor go on sharing it."""
    real: Any = torch.empty(0, dtype=tensor.dtype, device="cpu")
    real.set_(memory.untyped_storage(), 0, tensor.shape)
    real = real.requires_grad_(tensor.requires_grad)
    real.__class__ = type(tensor)
    vars(real).update(vars(tensor))
    torch.utils.swap_tensors(tensor, real)


def _is_filled(tensor: Tensor, first_version: int) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return not tensor.isnan().any()
    # A write through `.data` leaves the version as it was, and a written -1 leaves the bytes.
    is_changed = (tensor.reshape(-1).view(torch.uint8) != _UNSET).any()
    return tensor._version != first_version or bool(is_changed) or not tensor.numel()


def _check_filled(model: nn.Module, versions: dict[int, int]) -> None:
    for path, module in model.named_modules():
        tensors = {**module._parameters, **module._buffers, **vars(module)}
        for name, tensor in tensors.items():
            if not isinstance(tensor, Tensor) or hasattr(tensor, "fill_later"):
                continue
            version = versions.get(id(tensor))
            if tensor.is_meta or (version is not None and not _is_filled(tensor, version)):
                raise UsageError(
                    f"{path}{path and '.'}{name} was made on the meta device, and nothing gave it "
                    f"values.\nFill it in {type(module).__name__}.reset_parameters(), or build the "
                    "model on a real device."
                )
