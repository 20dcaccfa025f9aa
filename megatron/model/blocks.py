"""The steps of a plain model's forward pass, the inputs that they take, and what they hold."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatron.errors import UsageError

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


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    entries = module.state_dict(keep_vars=True).items()
    return {name: value for name, value in entries if isinstance(value, Tensor)}


def leftovers(model: nn.Module, blocks: Sequence[nn.Module]) -> nn.ModuleDict:
    """The tensors of `model` that lie outside its blocks, for functions to use.

    Each member shares its tables of tensors with one module of the model, but not its children. So
    that module sees whatever becomes of the tensors: a move, a cast, a load.
    """
    inside = {module for block in blocks for module in block.modules()}
    held = {id(parameter) for block in blocks for parameter in block.parameters()}
    found = nn.ModuleDict()
    for path, module in model.named_modules():
        if module in inside or not (module._parameters or module._buffers):
            continue
        own = dict(module.named_parameters(path, recurse=False))
        if inside.isdisjoint(module.modules()):  # a whole module, which must have been forgotten
            _check_none_trains({name: p for name, p in own.items() if id(p) not in held})
        found[f"of {path.replace('.', '/')}"] = stand_in = nn.Module()
        for table in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
            vars(stand_in)[table] = vars(module)[table]
    return found


def _check_none_trains(parameters: Mapping[str, nn.Parameter]) -> None:
    for name, parameter in parameters.items():
        if parameter.requires_grad:
            raise UsageError(
                f"the model's parameter {name} is in none of its blocks.\n"
                "List the module that holds it, or call requires_grad_(False) on that."
            )


def check_blocks_belong(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    known = set(map(id, stored_tensors(model).values()))
    for block in blocks:
        for name, tensor in stored_tensors(block).items():
            if id(tensor) not in known:
                raise UsageError(
                    f"the block {type(block).__name__} has a tensor {name} that the model does "
                    "not.\nMake it a part of the model, which gives it its name in checkpoints."
                )
