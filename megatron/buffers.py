"""Running modules without leaving a trace in their running statistics."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn


@contextmanager
def copied_buffers(modules: Iterable[nn.Module]) -> Iterator[list[Tensor]]:
    """Inside, each of `modules` has copies in place of its persistent buffers. It gives those."""
    slots = [
        (module._buffers, name, buffer)
        for module in modules
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    copies = {id(buffer): buffer.clone() for _, _, buffer in slots}
    for table, name, buffer in slots:
        table[name] = copies[id(buffer)]
    try:
        yield list(copies.values())
    finally:
        for table, name, buffer in slots:
            table[name] = buffer
