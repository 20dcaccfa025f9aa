"""Attention with grouped queries.

Shapes use s for the sequence, b for the micro-batch, h for the hidden size, n for this rank's
heads and d for the width of a head.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from megatron import kernels, mpu
from megatron.kernels import AttentionMask, cpu_flash
from megatron.kernels.blocked_attention import (
    MAX_KEPT_SCORES,
    QUERY_BLOCK,
    blocked_scores,
    largest_score,
)
from megatron.kernels.regions import compiles
from megatron.kernels.rotation import split_and_rotate
from megatron.model.block import Block, InitMethods, Matrix, Microbatch
from megatron.model.cache import KeyValue, Past, extended
from megatron.model.config import TransformerConfig
from megatron.model.context_attention import with_exchanged_heads, with_gathered_keys
from megatron.model.layers import Dropout
from megatron.model.norms import NORMS, AcrossHeadsNorm, make_norm, norm_shapes
from megatron.model.rotary import Rope, Rotation
from megatron.model.stream import Stream
from megatron.mpu.context import SequenceSplit
from megatron.mpu.random import first_row
from megatron.runtime import cpu

_LEAST_FLASH_WORK = 2**28
"""Multiply-adds of one sample's scores, in all layers."""


@dataclass(frozen=True)
class Positions:
    """What a layer needs to know of a microbatch's positions."""

    stream: Stream
    output: Stream
    """The tokens that go on after attention. The last layer may drop those that nobody reads."""
    ids: Tensor
    mask: AttentionMask
    rotation: Rotation | None = None

    def for_layers(self, config: TransformerConfig, layers: Iterable[int]) -> Iterator["Positions"]:
        """With each layer's own window and rotation. Layers that are alike share them."""
        rotations: dict[Rope | None, Rotation | None] = {None: None}
        for layer in layers:
            if (rope := Rope.of(config, layer)) and rope not in rotations:
                rotations[rope] = rope.rotation(self.ids, config)
            yield replace(
                self, mask=self.mask.within(config.window(layer)), rotation=rotations[rope]
            )

    def narrowed(self, x: Tensor) -> Tensor:
        """The rows of a layer's input that go on after attention."""
        return x if self.output is self.stream else self.output.enter(self.stream.leave(x))


class CoreAttention(nn.Module):
    """Attention between its projections, on `[s, b, n, d]`, and across the context ranks."""

    on_logit: Callable[[Tensor], None] | None = None
    """While this is set, each forward pass calls it with `largest_logit`."""

    def __init__(self, config: TransformerConfig, layer: int, scale: float | None = None) -> None:
        """The scores' factor is `scale`, or else the configuration's, or else 1/√d."""
        super().__init__()
        self.keep_scores = not config.recompute_attention
        self.exchanges_heads = config.cp_comm_type == "a2a"
        self.is_recomputed = config.checkpoint_num_layers is not None
        self.scale, self.soft_cap = scale or config.softmax_scale, config.attn_logit_softcapping
        self.dropout = Dropout(config.attention_dropout, f"{layer}.scores")

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
        if torch.compiler.is_compiling():  # the host reads the boundaries, and draws the seed
            return kernels.uncompiled(self.forward, query, key, value, mask)
        if self.on_logit is not None:
            self.on_logit(self.largest_logit(query, key, mask))
        (rate, seed), first_sample = self.dropout.draw(), first_row(query.shape[1])
        heads_before = mpu.get_tensor_model_parallel_rank() * query.shape[2]
        # The limit on kept scores is for a whole layer, and context ranks make it in parts.
        keep_scores = self.keep_scores and mask.split_length is None

        def attend(mask: AttentionMask, q: Tensor, k: Tensor, v: Tensor, first_head: int) -> Tensor:
            q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))  # [b, n, s, d]
            origin = first_sample, heads_before + first_head
            options = rate, seed, keep_scores, origin, self.scale, self.soft_cap
            return kernels.attention(q, k, v, mask, *options).permute(2, 0, 1, 3)

        if mask.split_length is None:
            return attend(mask, query, key, value, 0)
        split = SequenceSplit.of(mask.split_length)
        if self.exchanges_heads:
            return with_exchanged_heads(partial(attend, mask), query, key, value, split)
        own = partial(attend, mask.for_queries(split.own_pieces))
        return with_gathered_keys(own, query, key, value, split, keep=self.is_recomputed)

    def largest_logit(self, query: Tensor, key: Tensor, mask: AttentionMask) -> Tensor:
        """Of this rank's heads and queries, among the keys that they see, before any soft cap."""
        if mask.split_length is not None:
            split = SequenceSplit.of(mask.split_length)
            key, mask = split.gather(key.detach()), mask.for_queries(split.own_pieces)
        q, k = query.permute(1, 2, 0, 3), key.permute(1, 2, 0, 3)
        return largest_score(q, k, mask, self.scale or q.shape[-1] ** -0.5)


def keys_seen(length: int, causal: bool, window: tuple[int, int] | None) -> float:
    """By the average query of a sequence. As is the custom, a causal mask leaves just half."""
    before, after = (window[0] + 1, window[1]) if window else (length, length)
    reaches = min(before, length), 0 if causal else min(after, length)
    return sum(reach - reach**2 / (2 * length) for reach in reaches if reach)


def pays_cpu_flash(config: TransformerConfig) -> bool:
    """Whether a CPU's fused attention serves this model, and soon repays building it."""
    length, width = config.seq_length or config.max_position_embeddings, config.kv_channels
    work = config.num_layers * length**2 * config.num_attention_heads * width
    is_wanted = config.compile_kernels and not config.attn_logit_softcapping
    return is_wanted and work >= _LEAST_FLASH_WORK and cpu_flash.suits(config.params_dtype, width)


def _qk_norm(config: TransformerConfig, heads: int) -> nn.Module:
    if config.qk_layernorm_across_heads:
        return AcrossHeadsNorm(config, heads)
    return make_norm(config, config.kv_channels, True) if config.qk_layernorm else nn.Identity()


class ParallelAttention(nn.Module):
    def __init__(self, block: "GroupedQueryAttention", layer: int, init: InitMethods) -> None:
        super().__init__()
        config = block.config
        self.groups = mpu.divide(block.groups, mpu.get_tensor_model_parallel_world_size())
        self.heads_in_group = mpu.divide(config.num_attention_heads, block.groups)
        self.query_key_value, dense = block.parallel_linears(init)
        self.q_layernorm = _qk_norm(config, config.num_attention_heads)
        self.k_layernorm = _qk_norm(config, block.groups)
        self.query_scale = config.query_scale
        self.core_attention = CoreAttention(config, layer)
        self.dense = dense

    def forward(
        self, x: Tensor, positions: Positions, past: Past | None = None
    ) -> tuple[Tensor, KeyValue]:
        mixed = positions.stream.to_grid(self.query_key_value(x)[0])
        mixed = mixed.unflatten(-1, (self.groups, self.heads_in_group + 2, -1))
        query, key, value = self._heads(mixed, positions.rotation)
        if past is not None:
            key, value = extended(past, key, value)
        context = self.core_attention(query, key, value, positions.mask)
        output, _ = self.dense(positions.output.from_grid(context.flatten(2)))
        return output, (key, value)

    def _heads(self, mixed: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        has_norms = not type(self.q_layernorm) is type(self.k_layernorm) is nn.Identity
        if rotation is not None and not has_norms and compiles(mixed):
            return split_and_rotate(mixed, rotation.cos, rotation.signed_sin, self.query_scale)
        query, key, value = (t.flatten(2, 3) for t in mixed.split([self.heads_in_group, 1, 1], 3))
        query, key = self.q_layernorm(query), self.k_layernorm(key)
        if self.query_scale != 1:
            query = query * self.query_scale
        return (query, key, value) if rotation is None else (rotation(query), rotation(key), value)


class GroupedQueryAttention(Block):
    """The rows of `query_key_value` go group by group: its query heads, its key, its value.

    So a tensor rank's slice holds whole groups. With one head in a group, this is v2.5's order.
    """

    is_parallel = True

    @property
    def groups(self) -> int:
        return self.config.num_query_groups or self.config.num_attention_heads

    def build(self, layer: int, init: InitMethods) -> nn.Module:
        return ParallelAttention(self, layer, init)

    def matrices(self) -> dict[str, Matrix]:
        config, hidden, bias = self.config, self.config.hidden_size, self.config.add_bias_linear
        queries = config.num_attention_heads * config.kv_channels
        projected = queries + 2 * self.groups * config.kv_channels
        return {
            "query_key_value": Matrix(hidden, projected, bias or config.add_qkv_bias, "column"),
            "dense": Matrix(queries, hidden, bias, "row"),
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        config, shapes = self.config, super().shapes()
        norms = {"q_layernorm": config.num_attention_heads, "k_layernorm": self.groups}
        for norm, heads in norms.items() if config.qk_layernorm else ():
            width = config.kv_channels * (heads if config.qk_layernorm_across_heads else 1)
            shapes |= {f"{norm}.{name}": own for name, own in norm_shapes(config, width).items()}
        return shapes

    def parameters(self, tensor: int = 1) -> int:
        heads = self.config.num_attention_heads + self.groups
        split_gains = heads * self.config.kv_channels * self.config.qk_layernorm_across_heads
        return super().parameters(tensor) - split_gains + split_gains // tensor

    def flops(self, length: int, causal: bool) -> float:
        keys = keys_seen(length, causal, self.config.window(self.layer))
        return super().flops(length, causal) + 4 * keys * self.matrices()["dense"].inputs

    def keeps_scores(self, microbatch: Microbatch) -> bool:
        is_recomputed = self.config.recompute_attention or self.config.attn_logit_softcapping
        is_recomputed = is_recomputed or (pays_cpu_flash(self.config) and cpu_flash.has_compiler())
        return not is_recomputed and self._scores(microbatch) <= MAX_KEPT_SCORES

    def _scores(self, microbatch: Microbatch) -> int:
        heads = microbatch.samples * self.config.num_attention_heads // microbatch.tensor
        window = self.config.window(self.layer)
        return heads * blocked_scores(microbatch.length, microbatch.causal, window)

    def activation_bytes(self, microbatch: Microbatch) -> tuple[float, float]:
        config, size = self.config, self.config.params_dtype.itemsize
        samples, length, tensor, _, on_cpu = microbatch
        per_head = samples * length * config.kv_channels / tensor
        query, key = per_head * config.num_attention_heads, per_head * self.groups
        output, projected = size * query, size * (query + 2 * key)
        if not on_cpu:
            # The values are a view that keeps the whole projection alive, beside what is made anew.
            is_changed = config.rotates(self.layer) or config.qk_layernorm
            anew = query + key if is_changed else query * (key < query)
            return output + projected + size * anew, 2 * projected + 4 * query

        stream_size = 4 if config.fp32_residual_connection else size
        normed = NORMS[config.normalization].input_bytes(stream_size, on_cpu) * (query + key)
        keys_and_values = 2 * size * key
        if config.params_dtype == torch.float16 or not cpu.is_native(config.params_dtype):
            size = 4
        copies = 1 + (config.attention_dropout > 0)
        scores = self._scores(microbatch) * self.keeps_scores(microbatch)
        window = config.window(self.layer)
        span = length if window is None else min(length, sum(window) + QUERY_BLOCK)
        block = samples * config.num_attention_heads // tensor * min(QUERY_BLOCK, length) * span
        kept = output + keys_and_values + size * (query + copies * scores)
        kept += normed * config.qk_layernorm
        return kept, 2 * projected + size * (2 + copies) * block

    def parts(self) -> dict[str, tuple[range, ...]]:
        width = self.config.kv_channels
        queries = self.config.num_attention_heads // self.groups * width
        size = queries + 2 * width
        spans = {
            "query": (0, queries),
            "key": (queries, size - width),
            "value": (size - width, size),
        }
        return {
            part: tuple(range(n * size + start, n * size + stop) for n in range(self.groups))
            for part, (start, stop) in spans.items()
        }
