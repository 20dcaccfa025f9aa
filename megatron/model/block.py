"""`Block`, which an entry of the tables in `blocks.py` implements, and the terms that it uses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal, NamedTuple

from torch import nn

from megatron import mpu
from megatron.errors import UsageError
from megatron.model.config import TransformerConfig
from megatron.model.utils import scaled_init_method_normal
from megatron.mpu.initialization import InitMethod, NormalInit
from megatron.mpu.specs import spec_of


class Matrix(NamedTuple):
    """A linear layer, with the sizes that it has in the whole model."""

    inputs: int
    outputs: int
    bias: bool
    split: Literal["column", "row"] | None = None
    """Whether the tensor ranks share out its outputs, or its inputs, or each hold all of it."""
    stride: int = 1
    """The number of equal parts of the outputs, of which each is shared out by itself."""
    experts: int = 0
    """If it is a stack with a matrix for each expert, how many those are."""
    uses: int = 1
    """How many of a stack's matrices a token passes through."""

    def held(self, expert: int = 1) -> int:
        """How many matrices each of so many expert ranks holds."""
        return self.experts // expert or 1

    def parameters(self, tensor: int = 1) -> int:
        """Of one matrix, on each of so many tensor ranks."""
        split = self.outputs * (self.inputs + (self.bias and self.split == "column"))
        whole = self.outputs * (self.inputs + self.bias)
        return whole - split + split // tensor if self.split else whole


class Microbatch(NamedTuple):
    """What a block's memory depends on, besides the configuration."""

    samples: int
    length: int
    tensor: int
    causal: bool
    on_cpu: bool


class InitMethods(NamedTuple):
    default: InitMethod
    output: InitMethod
    """For the weights that write to the residual stream."""
    embedding: InitMethod

    @classmethod
    def of(
        cls, config: TransformerConfig, default: InitMethod | None, output: InitMethod | None
    ) -> InitMethods:
        """From a script's methods or else the usual ones, as the flags change them."""
        default = embedding = default or NormalInit(config.init_method_std)
        output = output or scaled_init_method_normal(config.init_method_std, config.num_layers)
        if config.embedding_init_method_std is not None:
            embedding = NormalInit(config.embedding_init_method_std)
        if config.zero_init_projections:
            output = NormalInit(0.0)
        return cls(_for_width(default, config), _for_width(output, config), embedding)


def _for_width(method: InitMethod, config: TransformerConfig) -> InitMethod:
    """Under muP, a hidden matrix's variance falls as its inputs grow."""
    if config.mup_base_hidden_size is None:
        return method
    if not isinstance(method, NormalInit):
        raise UsageError(
            "--use-mup scales the initial weights, and the script draws them with a function of "
            "its own.\nPass what init_method_normal() returns, or remove the flag."
        )
    return NormalInit(method.sigma / config.width_ratio**0.5)


@dataclass(frozen=True)
class Block(ABC):
    """One kind of attention or MLP at the sizes of `config`. Only `build` needs process groups.

    A new kind gives `build` and `matrices`, from which its other figures follow.
    """

    config: TransformerConfig
    layer: int = 0
    """The global number of the layer that it is in."""

    is_parallel: ClassVar[bool] = False
    """Whether its module is written for the tensor ranks. If not, it is run as a user's is."""

    @abstractmethod
    def build(self, layer: int, init: InitMethods) -> nn.Module:
        """The module for the layer of this global number."""

    @abstractmethod
    def matrices(self) -> dict[str, Matrix]:
        """The module's linear layers by name, in the order in which it calls them."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all its parameters in the whole model, by name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, matrix in self.matrices().items():
            stack = (matrix.experts,) if matrix.experts else ()
            shapes[f"{name}.weight"] = *stack, matrix.outputs, matrix.inputs
            if matrix.bias:
                shapes[f"{name}.bias"] = *stack, matrix.outputs
        return shapes

    def buffers(self) -> dict[str, tuple[int, ...]]:
        """The shapes of what a checkpoint holds of it besides the parameters, by name."""
        return {}

    def parameters(self, tensor: int = 1) -> int:
        """How many each of so many tensor ranks holds."""
        matrices = self.matrices().values()
        elsewhere = sum(m.held() * (m.parameters() - m.parameters(tensor)) for m in matrices)
        return sum(map(prod, self.shapes().values())) - elsewhere

    def flops(self, length: int, causal: bool) -> float:
        """Of the matrix products of one token's forward pass, in a sequence of this length."""
        return 2 * sum(m.uses * m.inputs * m.outputs for m in self.matrices().values())

    def activation_bytes(self, microbatch: Microbatch) -> tuple[float, float]:
        """What a rank keeps for the backward pass besides the input, and what that pass adds.

        By default, each matrix's output and the next one's input are kept, as around a GELU.
        """
        matrices = list(self.matrices().values())
        kept = sum(m.outputs for m in matrices[:-1]) + sum(m.inputs for m in matrices[1:])
        is_split = self.config.sequence_parallel or any(matrix.split for matrix in matrices)
        tokens = microbatch.samples * microbatch.length / (microbatch.tensor if is_split else 1)
        return (tokens * kept * self.config.params_dtype.itemsize,) * 2

    def keeps_scores(self, microbatch: Microbatch) -> bool:
        """Whether a CPU keeps attention's scores for the backward pass. A GPU never does."""
        return False

    def parts(self) -> dict[str, tuple[range, ...]]:
        """If its first matrix is several in one, the rows of each."""
        return {}

    def parallel_linears(self, init: InitMethods) -> list[nn.Module]:
        """A layer for each of `matrices`. The model draws their weights, by name."""
        layers = [self._parallel_linear(matrix, init) for matrix in self.matrices().values()]
        specs = [spec_of(layer.get_parameter("weight")) for layer in layers]
        for spec in specs:
            spec.role = "matrix"
        specs[0].parts = tuple(len(rows[0]) for rows in self.parts().values())
        return layers

    def _parallel_linear(self, matrix: Matrix, init: InitMethods) -> nn.Module:
        is_column = matrix.split == "column"
        return (mpu.ColumnParallelLinear if is_column else mpu.RowParallelLinear)(
            matrix.inputs,
            matrix.outputs,
            matrix.bias,
            not is_column,  # the features stay split between the two: no gather, and no scatter
            init.default if is_column else init.output,
            matrix.stride,
            params_dtype=self.config.params_dtype,
            perform_initialization=False,
            sequence_parallel=self.config.sequence_parallel,
        )
