"""The small layers that every model has: dropout, lookup tables, and a whole linear layer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from megatron import kernels
from megatron.kernels.quantization import Quantization
from megatron.model.config import TransformerConfig
from megatron.model.stream import Stream
from megatron.mpu.initialization import InitMethod, NormalInit, device_for_named_weights
from megatron.mpu.random import draw_mask_seed
from megatron.mpu.specs import spec_of
from megatron.runtime import device


class Dropout(nn.Module):
    """Dropout whose masks are derived from `site`, a name that is the same on every layout."""

    def __init__(self, p: float, site: str) -> None:
        super().__init__()
        self.p, self.site = p, site

    def draw(self) -> tuple[float, int]:
        """The rate and the seed of the next mask."""
        if self.training and self.p > 0:
            return self.p, draw_mask_seed(self.site)
        return 0.0, 0

    def forward(self, x: Tensor, stream: Stream, residual: Tensor | None = None) -> Tensor:
        """`x` holds this rank's tokens of `stream`."""
        if self.p > 0 and torch.compiler.is_compiling():  # the seed is drawn on the host
            return kernels.uncompiled(self.forward, x, stream, residual)
        rate, seed = self.draw()
        return kernels.dropout_add(x, residual, rate, seed, stream.token_keys if rate else None)


class LookupTable(nn.Module):
    """An embedding of positions or token types, which `initialize_weights` fills."""

    def __init__(self, rows: int, width: int, init_method: InitMethod, dtype: torch.dtype) -> None:
        super().__init__()
        self.init_method = init_method
        self.weight = nn.Parameter(
            torch.zeros(rows, width, dtype=dtype, device=device_for_named_weights())
        )
        spec_of(self.weight).role = "embedding"

    def forward(self, ids: Tensor) -> Tensor:
        return kernels.embedding(ids, self.weight)


class Dense(nn.Module):
    """A linear layer of the hidden state that every tensor rank holds whole."""

    quantization: Quantization | None = None

    def __init__(self, config: TransformerConfig, features: int | None = None) -> None:
        """With `features`, it gives a model's result, which muP starts smaller than a state."""
        super().__init__()
        shrinking = config.width_ratio if features else config.width_ratio**0.5
        self.init_method = NormalInit(config.init_method_std / shrinking)
        features = features or config.hidden_size
        self.weight = zeros(config, features, config.hidden_size)
        spec_of(self.weight).role = "head"
        self.bias = zeros(config, features)

    def forward(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias, quantization=self.quantization)


def zeros(config: TransformerConfig, *shape: int) -> nn.Parameter:
    values = torch.zeros(shape, dtype=config.params_dtype, device=device.for_parameters())
    return nn.Parameter(values)
