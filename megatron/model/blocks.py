"""One step of a plain model's forward pass, and the inputs that it takes."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

Block = Callable[..., Any]

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class FunctionBlock(nn.Module):
    """Lets a function take a place in a list of modules."""

    def __init__(self, function: Block) -> None:
        super().__init__()
        self.forward = function


def as_module(block: Block) -> nn.Module:
    return block if isinstance(block, nn.Module) else FunctionBlock(block)


class Keywords:
    """Which of the model's keyword inputs a block gets: those it names, or with `**` all."""

    def __init__(self, block: nn.Module) -> None:
        try:
            parameters = list(inspect.signature(block.forward).parameters.values())
        except ValueError:  # PyTorch's built-in functions have no signature
            parameters = []
        self._positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._names = {p.name for p in parameters if p.kind in _NAMED}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def takes(self, name: str) -> bool:
        return self._takes_all or name in self._names

    def choose(self, shared: Mapping[str, Any], positional: int) -> dict[str, Any]:
        """What the block before has returned for a parameter goes before a shared input."""
        given = self._positional[:positional]
        return {name: x for name, x in shared.items() if self.takes(name) and name not in given}
