"""Running a model that FSDP has sharded, without keeping step with the other replicas."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn


@contextmanager
def whole_weights(chunks: Iterable[nn.Module]) -> Iterator[None]:
    """Gather what FSDP has sharded, for forward passes only. All replicas enter this together."""
    modules = (module for chunk in chunks for module in chunk.modules())
    units: list[Any] = [m for m in modules if hasattr(m, "unshard") and not is_kept_whole(m)]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
        unit.unshard()
        unit.is_kept_whole = True
    try:
        yield
    finally:
        for unit in units:
            unit.is_kept_whole = False
            unit.set_reshard_after_forward(True, recurse=False)
            unit.reshard()


def is_kept_whole(module: nn.Module) -> bool:
    return getattr(module, "is_kept_whole", False)
