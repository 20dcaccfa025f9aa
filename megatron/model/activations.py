"""The MLP's activation functions, by name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron import kernels


def _spelled_out_gelu(x: Tensor) -> Tensor:
    """The form that `--onnx-safe` picks, with v2.5's rounding of √2."""
    return 0.5 * x * (1 + torch.erf(x / 1.41421))


def _swiglu(x: Tensor) -> Tensor:
    gate, value = x.chunk(2, dim=-1)
    return F.silu(gate) * value


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    inputs: int = 1
    """How many features it takes for each that it gives. They lie in that many blocks."""


ACTIVATIONS = {
    "gelu": Activation(F.gelu),
    "gelu_onnx": Activation(_spelled_out_gelu),
    "gelu_tanh": Activation(kernels.gelu_tanh),
    "swiglu": Activation(_swiglu, inputs=2),
}
