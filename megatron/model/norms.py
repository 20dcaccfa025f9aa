"""The kinds of norm, and which of them a configuration asks for."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron import kernels, mpu
from megatron.errors import UsageError
from megatron.kernels.norms import Norm, add_and_norm
from megatron.kernels.regions import compiles
from megatron.model.config import TransformerConfig
from megatron.model.layers import zeros
from megatron.mpu.specs import spec_of
from megatron.runtime import device


class LayerNorm(nn.LayerNorm):
    """Layer normalization that also takes an fp32 residual stream when its weights are 16-bit.

    `split_input` says that each tensor rank normalizes other vectors, so that the gradients of the
    weights, which all of them hold, must be summed.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        params_dtype: torch.dtype | None = None,
        split_input: bool = False,
    ) -> None:
        shape = normalized_shape if isinstance(normalized_shape, int) else list(normalized_shape)
        super().__init__(shape, eps, device=device.for_parameters(), dtype=params_dtype)
        self.split_input = split_input

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = _shared(self.split_input, self.weight, self.bias)
        return kernels.layer_norm(input, weight, bias, self.eps)

    def for_region(self, x: Tensor) -> Norm:
        weight, bias = _shared(self.split_input, self.weight, self.bias)
        return Norm(weight, bias, self.eps, True, weight.dtype)

    @staticmethod
    def shapes(width: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (width,), "bias": (width,)}

    @staticmethod
    def input_bytes(stream_bytes: int, on_cpu: bool) -> int:
        """What the backward pass keeps of each element of the input. A CPU has widened it."""
        return 4 if on_cpu else stream_bytes


class RMSNorm(nn.RMSNorm):
    """As `LayerNorm`, with no mean taken off and no bias."""

    eps: float

    def __init__(
        self,
        width: int,
        eps: float,
        *,
        params_dtype: torch.dtype | None = None,
        split_input: bool = False,
    ) -> None:
        super().__init__(width, eps, device=device.for_parameters(), dtype=params_dtype)
        self.split_input = split_input

    def forward(self, x: Tensor) -> Tensor:
        (weight,) = _shared(self.split_input, self.weight)
        return kernels.rms_norm(x, weight, self.eps)

    def for_region(self, x: Tensor) -> Norm:
        (weight,) = _shared(self.split_input, self.weight)
        return Norm(weight, None, self.eps, False, weight.dtype)

    @staticmethod
    def shapes(width: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (width,)}

    @staticmethod
    def input_bytes(stream_bytes: int, on_cpu: bool) -> int:
        return stream_bytes


NORMS: dict[str, type[LayerNorm | RMSNorm]] = {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm}


class WeightlessNorm(nn.Module):
    """Either kind of norm, with no gain and no bias."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.eps, self.is_centered = config.layernorm_epsilon, config.normalization == "LayerNorm"
        self.narrow_type = config.params_dtype if config.fp32_residual_connection else None

    def forward(self, x: Tensor) -> Tensor:
        if self.is_centered:
            normed = F.layer_norm(x, x.shape[-1:], eps=self.eps)
        else:
            normed = kernels.rms_norm(x, None, self.eps)
        return normed.to(self.narrow_type or x.dtype)

    def for_region(self, x: Tensor) -> Norm:
        return Norm(None, None, self.eps, self.is_centered, self.narrow_type or x.dtype)


class ZeroCenteredNorm(nn.Module):
    """Either kind of norm, whose gain is 1 + `weight`. The sum is not rounded to 16 bits."""

    def __init__(self, config: TransformerConfig, width: int, split_input: bool) -> None:
        super().__init__()
        self.eps, self.split_input = config.layernorm_epsilon, split_input
        self.weight = zeros(config, width)
        self.bias = zeros(config, width) if config.normalization == "LayerNorm" else None

    def for_region(self, x: Tensor) -> Norm:
        weight, *bias = _shared(self.split_input, *self.parameters())
        return Norm(weight, bias[0] if bias else None, self.eps, bool(bias), weight.dtype, 1.0)

    def forward(self, x: Tensor) -> Tensor:
        if compiles(x):
            return add_and_norm(x, self.for_region(x))[1]
        wide = torch.promote_types(self.weight.dtype, torch.float32)
        if self.bias is None:
            (weight,) = _shared(self.split_input, self.weight)
            return kernels.rms_norm(x, 1 + weight.to(wide), self.eps).to(weight.dtype)
        weight, bias = _shared(self.split_input, self.weight, self.bias)
        return kernels.layer_norm(x, 1 + weight.to(wide), bias, self.eps).to(weight.dtype)


class AcrossHeadsNorm(RMSNorm):
    """One norm over all the heads of `[s, b, n, d]`. Tensor ranks share out heads and gains."""

    def __init__(self, config: TransformerConfig, heads: int) -> None:
        self.whole_width = heads * config.kv_channels
        width = mpu.divide(self.whole_width, mpu.get_tensor_model_parallel_world_size())
        super().__init__(width, config.layernorm_epsilon, params_dtype=config.params_dtype)
        mpu.set_tensor_model_parallel_attributes(self.weight, True, 0, 1)

    def forward(self, x: Tensor) -> Tensor:
        if len(self.weight) == self.whole_width:
            return super().forward(x.flatten(-2)).view(x.shape)
        wide = x.flatten(-2).to(torch.promote_types(x.dtype, torch.float32))
        squares = kernels.uncompiled(_summed_for_each, wide.square().sum(-1, keepdim=True))
        normed = wide * torch.rsqrt(squares / self.whole_width + self.eps)
        return (normed * self.weight).to(x.dtype).view(x.shape)


def _summed_for_each(x: Tensor) -> Tensor:
    """The sum over the tensor ranks. Each puts it to its own use, so its gradient is summed too."""
    total = mpu.reduce_from_tensor_model_parallel_region(x)
    return mpu.copy_to_tensor_model_parallel_region(total)


def _shared(split_input: bool, *parameters: Tensor) -> Sequence[Tensor]:
    """Stacked, so that one collective sums their gradients."""
    if not split_input or mpu.get_tensor_model_parallel_world_size() == 1:
        return parameters
    if torch.compiler.is_compiling():
        return kernels.uncompiled(_shared, split_input, *parameters)
    return mpu.copy_to_tensor_model_parallel_region(torch.stack(parameters)).unbind()


def make_norm(config: TransformerConfig, width: int, split_input: bool) -> nn.Module:
    if not config.norm_weights:
        return WeightlessNorm(config)
    if config.apply_layernorm_1p:
        return ZeroCenteredNorm(config, width, split_input)
    return NORMS[config.normalization](
        width, config.layernorm_epsilon, params_dtype=config.params_dtype, split_input=split_input
    )


def norm_shapes(config: TransformerConfig, width: int) -> dict[str, tuple[int, ...]]:
    """Of the parameters of `make_norm`'s module, by name."""
    return NORMS[config.normalization].shapes(width) if config.norm_weights else {}


def scale_tied_logits(last_norm: nn.Module, config: TransformerConfig) -> None:
    """muP divides a tied model's logits by the ratio of widths. The norm before them does that.

    Its weights start that much smaller and move that much more slowly. No multiplier is left in
    the forward pass, so the model stays one that other programs know.
    """
    if config.mup_base_hidden_size is None or config.untie_embeddings_and_output_weights:
        return
    if not config.norm_weights:
        raise UsageError(
            "--use-mup scales tied logits by the last norm's gain, and --no-norm-weights leaves "
            "none.\nAdd --untie-embeddings-and-output-weights."
        )
    for name, parameter in last_norm.named_parameters():
        offset = float(config.apply_layernorm_1p and name == "weight")
        parameter.detach().add_(offset).div_(config.width_ratio).sub_(offset)
        spec_of(parameter).lr_scale = 1 / config.width_ratio


def stream_norm(config: TransformerConfig) -> nn.Module:
    """A norm of the residual stream."""
    return make_norm(config, config.hidden_size, config.sequence_parallel)
