"""Rotary position embeddings (Su et al., "RoFormer"), pairing feature i with feature i + d/2."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron.model.config import TransformerConfig

# Llama 3.1's scaling slows the features that turn less than once in its first context length,
# leaves those that turn more than four times, and blends between.
_FIRST_CONTEXT, _SLOW_TURNS, _FAST_TURNS = 8192, 1.0, 4.0


@dataclass(frozen=True)
class Rotation:
    """The angles of one microbatch's positions, each table `[s, b, 1, d]`."""

    cos: Tensor
    signed_sin: Tensor
    """Negated in its first half, so that turning is two products and a sum."""

    @classmethod
    def of(cls, position_ids: Tensor, config: TransformerConfig) -> "Rotation":
        """From positions `[b, s]`. Angles are computed in fp32, where positions are exact."""
        width = config.kv_channels
        exponents = torch.arange(0, width, 2, dtype=torch.float32, device=position_ids.device)
        speeds = 1.0 / config.rotary_base ** (exponents / width)
        if config.rope_scaling_factor is not None:
            turns = speeds * _FIRST_CONTEXT / (2 * math.pi)
            kept = ((turns - _SLOW_TURNS) / (_FAST_TURNS - _SLOW_TURNS)).clamp(0, 1)
            speeds = torch.lerp(speeds / config.rope_scaling_factor, speeds, kept)
        angles = position_ids.t()[:, :, None, None].float() * speeds
        cos, sin = angles.cos(), angles.sin()
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def __call__(self, x: Tensor) -> Tensor:
        """Turn queries or keys `[s, b, n, d]`."""
        swapped = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos.to(x.dtype), swapped, self.signed_sin.to(x.dtype))
