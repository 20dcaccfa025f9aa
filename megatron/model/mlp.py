"""The dense MLP, and its activation functions."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from megatron.kernels import activations
from megatron.model.block import Block, InitMethods, Matrix, Microbatch


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    inputs: int = 1
    """How many features it takes for each that it gives. They lie in that many blocks."""
    kept: int = 2
    """How many tensors of its output's size the backward pass needs, with the output."""


ACTIVATIONS = {
    "geglu": Activation(activations.geglu, inputs=2, kept=4),
    "gelu": Activation(activations.gelu),
    "gelu_onnx": Activation(activations.spelled_out_gelu, kept=4),
    "gelu_tanh": Activation(activations.gelu_tanh),
    "squared_relu": Activation(activations.squared_relu, kept=1),
    "swiglu": Activation(activations.swiglu, inputs=2, kept=4),
}


class ParallelMLP(nn.Module):
    def __init__(self, block: Block, init: InitMethods) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[block.config.activation].function
        self.dense_h_to_4h, self.dense_4h_to_h = block.parallel_linears(init)

    def forward(self, x: Tensor) -> Tensor:
        inner, _ = self.dense_h_to_4h(x)
        output, _ = self.dense_4h_to_h(self.activation(inner))
        return output


class DenseMLP(Block):
    """Two matrices around `config.activation`. If that is gated, the gate's rows come first."""

    is_parallel = True

    def build(self, layer: int, init: InitMethods) -> nn.Module:
        return ParallelMLP(self, init)

    def matrices(self) -> dict[str, Matrix]:
        hidden, inner = self.config.hidden_size, self.config.ffn_hidden_size
        inputs, bias = ACTIVATIONS[self.config.activation].inputs, self.config.add_bias_linear
        return {
            "dense_h_to_4h": Matrix(hidden, inputs * inner, bias, "column", stride=inputs),
            "dense_4h_to_h": Matrix(inner, hidden, bias, "row"),
        }

    def activation_bytes(self, microbatch: Microbatch) -> tuple[float, float]:
        tokens = microbatch.samples * microbatch.length / microbatch.tensor
        inner = tokens * self.config.ffn_hidden_size * self.config.params_dtype.itemsize
        activation = ACTIVATIONS[self.config.activation]
        return inner * activation.kept, inner * (1 + activation.inputs)

    def parts(self) -> dict[str, tuple[range, ...]]:
        inner = self.config.ffn_hidden_size
        is_gated = ACTIVATIONS[self.config.activation].inputs == 2
        return {"gate": (range(inner),), "up": (range(inner, 2 * inner),)} if is_gated else {}
