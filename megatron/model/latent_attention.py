"""Multi-latent attention (DeepSeek-AI, "DeepSeek-V2"), whose keys and values come from a latent.

Shapes use s for the sequence, b for the micro-batch, n for this rank's heads, r for the latent's
width and p for that of the features that rope turns.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron import mpu
from megatron.model.attention import CoreAttention, GroupedQueryAttention, Positions, keys_seen
from megatron.model.block import Block, InitMethods, Matrix, Microbatch
from megatron.model.cache import KeyValue, Past, extended
from megatron.model.config import TransformerConfig
from megatron.model.norms import make_norm, norm_shapes
from megatron.model.rotary import yarn_mscale
from megatron.mpu.specs import spec_of

_LATENT_EPSILON = 1e-6
"""Of the latents' norms. DeepSeek's models have it whatever their other norms have."""


def _softmax_scale(config: TransformerConfig) -> float:
    """YaRN's `mscale_all_dim` sharpens the whole head, and not only the turned features."""
    is_yarn = config.rope_type == "yarn"
    sharpening = yarn_mscale(config.yarn_factor, config.mscale_all_dim) ** 2 if is_yarn else 1
    return config.query_scale * (config.softmax_scale or sharpening * config.kv_channels**-0.5)


def _rotated(x: Tensor, positions: Positions) -> Tensor:
    """DeepSeek pairs neighbouring features. Queries and keys are put in rope's order alike."""
    if positions.rotation is None:
        return x
    return positions.rotation(x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2))


class LatentAttention(nn.Module):
    """Tensor ranks each make a part of the narrow latents, gather them, and share out the heads."""

    def __init__(self, block: "MultiLatentAttention", layer: int, init: InitMethods) -> None:
        super().__init__()
        self.config = config = block.config
        self.heads = mpu.divide(
            config.num_attention_heads, mpu.get_tensor_model_parallel_world_size()
        )
        linears: list[Any] = block.parallel_linears(init)
        self.down_projection, query, self.key_value_up, dense = linears
        for_norms = replace(config, layernorm_epsilon=_LATENT_EPSILON)
        if config.q_lora_rank:
            self.q_layernorm, self.query_up = make_norm(for_norms, config.q_lora_rank, False), query
            self.query_up.sequence_parallel = False
        else:
            self.query = query
        self.kv_layernorm = make_norm(for_norms, config.kv_lora_rank, False)
        self.key_value_up.sequence_parallel = False  # a gathered latent has all the tokens
        spec_of(self.key_value_up.weight).parts = config.qk_head_dim, config.v_head_dim
        self.core_attention = CoreAttention(config, layer, _softmax_scale(config))
        self.dense = dense

    def forward(
        self, x: Tensor, positions: Positions, past: Past | None = None
    ) -> tuple[Tensor, KeyValue]:
        """What is cached is one key `[s, b, 1, r + p]` for all heads, and a value of no width."""
        config, to_grid = self.config, positions.stream.to_grid
        widths = [config.q_lora_rank or 0, config.kv_lora_rank, config.qk_pos_emb_head_dim]
        latents = mpu.gather_from_tensor_model_parallel_region(self.down_projection(x)[0])
        query_latent, latent, turned_key = to_grid(latents).split(widths, -1)
        if config.q_lora_rank:
            query, _ = self.query_up(self.q_layernorm(query_latent))
        else:
            query = to_grid(self.query(x)[0])
        query = query.unflatten(-1, (self.heads, -1))
        query, turned_query = query.split([config.qk_head_dim, config.qk_pos_emb_head_dim], -1)
        # Each rank's heads add their own term to the gradient of the key that all heads share.
        turned_key = mpu.copy_to_tensor_model_parallel_region(turned_key)[:, :, None]
        turned_query, turned_key = (_rotated(t, positions) for t in (turned_query, turned_key))

        compressed = torch.cat([self.kv_layernorm(latent)[:, :, None], turned_key], -1)
        present = compressed, compressed[..., :0]
        if past is not None:
            present = extended(past, *present)
        attend = self._absorbed if len(query) == 1 and self._can_absorb() else self._expanded
        context = attend(query, turned_query, present[0], positions)
        output, _ = self.dense(positions.output.from_grid(context.flatten(2)))
        return output, present

    def _expanded(
        self, query: Tensor, turned_query: Tensor, compressed: Tensor, positions: Positions
    ) -> Tensor:
        """Every position gets a key and a value for each head."""
        config = self.config
        latent, turned_key = compressed.split([config.kv_lora_rank, turned_query.shape[-1]], -1)
        mixed = self.key_value_up(latent.squeeze(2))[0].unflatten(-1, (self.heads, -1))
        key, value = mixed.split([config.qk_head_dim, config.v_head_dim], -1)
        key = torch.cat([key, turned_key.expand(-1, -1, self.heads, -1)], -1)
        query = torch.cat([query, turned_query], -1)
        # A view would keep the projection's other half for the backward pass.
        return self.core_attention(query, key, value.contiguous(), positions.mask)

    def _absorbed(
        self, query: Tensor, turned_query: Tensor, compressed: Tensor, positions: Positions
    ) -> Tensor:
        """The same product in another order, in which one query attends to the cache as it is."""
        config, weight = self.config, self.key_value_up.weight.unflatten(0, (self.heads, -1))
        for_keys, for_values = weight.split([config.qk_head_dim, config.v_head_dim], 1)
        query = torch.cat([torch.einsum("sbnd,ndr->sbnr", query, for_keys), turned_query], -1)
        latent = compressed[..., : config.kv_lora_rank]
        context = self.core_attention(query, compressed, latent, positions.mask)
        return torch.einsum("sbnr,ndr->sbnd", context, for_values)

    def _can_absorb(self) -> bool:
        """Adapters and rounding make a layer more than its weight."""
        layer = self.key_value_up
        return not (self.training or layer.quantization or hasattr(layer, "lora"))


class MultiLatentAttention(Block):
    """`down_projection` makes the queries' latent, the other latent, and the key that is turned."""

    is_parallel = True

    def build(self, layer: int, init: InitMethods) -> nn.Module:
        return LatentAttention(self, layer, init)

    def matrices(self) -> dict[str, Matrix]:
        config, hidden, bias = self.config, self.config.hidden_size, self.config.add_bias_linear
        heads, rank = config.num_attention_heads, config.q_lora_rank
        queries = Matrix(rank or hidden, heads * config.kv_channels, False, "column")
        keys_and_values = heads * (config.qk_head_dim + config.v_head_dim)
        return {
            "down_projection": Matrix(hidden, self._latents, bias or config.add_qkv_bias, "column"),
            "query_up" if rank else "query": queries,
            "key_value_up": Matrix(config.kv_lora_rank, keys_and_values, False, "column"),
            "dense": Matrix(heads * config.v_head_dim, hidden, bias, "row"),
        }

    @property
    def _latents(self) -> int:
        config = self.config
        return (config.q_lora_rank or 0) + config.kv_lora_rank + config.qk_pos_emb_head_dim

    def shapes(self) -> dict[str, tuple[int, ...]]:
        config, shapes = self.config, super().shapes()
        widths = {"q_layernorm": config.q_lora_rank, "kv_layernorm": config.kv_lora_rank}
        for norm, width in widths.items():
            own = norm_shapes(config, width) if width else {}
            shapes |= {f"{norm}.{name}": own[name] for name in own}
        return shapes

    def parts(self) -> dict[str, tuple[range, ...]]:
        rank = self.config.q_lora_rank or 0
        query = {"query_latent": (range(rank),)} if rank else {}
        return query | {"key_value_latent": (range(rank, self._latents),)}

    def _with_plain_heads(self, width: int) -> Block:
        """Between the projections, this is ordinary attention with heads of a mean width."""
        config = replace(self.config, kv_channels=width, qk_layernorm=False)
        return GroupedQueryAttention(config, self.layer)

    def flops(self, length: int, causal: bool) -> float:
        config, keys = self.config, keys_seen(length, causal, self.config.window(self.layer))
        features = config.num_attention_heads * (config.kv_channels + config.v_head_dim)
        return super().flops(length, causal) + 2 * keys * features

    def keeps_scores(self, microbatch: Microbatch) -> bool:
        return self._with_plain_heads(self.config.kv_channels).keeps_scores(microbatch)

    def activation_bytes(self, microbatch: Microbatch) -> tuple[float, float]:
        config = self.config
        plain = self._with_plain_heads((config.kv_channels + config.v_head_dim) // 2)
        kept, passing = plain.activation_bytes(microbatch)
        # Every tensor rank keeps the whole latents, before their norms and after.
        latents = 2 * microbatch.samples * microbatch.length * self._latents
        return kept + latents * config.params_dtype.itemsize, passing
