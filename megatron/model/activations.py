"""The MLP's activation functions, by name."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


def _spelled_out_gelu(x: Tensor) -> Tensor:
    """The form that `--onnx-safe` picks, with v2.5's rounding of √2."""
    return 0.5 * x * (1 + torch.erf(x / 1.41421))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_onnx": _spelled_out_gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
