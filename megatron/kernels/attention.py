"""Attention: PyTorch's fused kernels on a GPU, and blocks of queries on a CPU."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron import cpu, device
from megatron.kernels.document_attention import document_attention
from megatron.kernels.dropout import keep_mask, keep_scale
from megatron.kernels.masks import AttentionMask
from megatron.kernels.matmul import batched_matmul

_BLOCK = 128
MAX_KEPT_SCORES = 2**25
"""On CPU, a layer keeps up to this many attention probabilities for the backward pass. Beyond that
it computes them again there, so that memory grows only linearly with the sequence."""


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: AttentionMask,
    dropout: float,
    seed: int,
    keep_scores: bool = True,
) -> Tensor:
    """`softmax(q kᵀ / √width) v`, all as `[batch, head, position, width]`.

    With fewer key and value heads, each serves that many neighbouring query heads. Without
    `keep_scores`, the backward pass computes the scores again, as a GPU's kernels always do.
    """
    if query.shape[2] == 1 and not (dropout or mask.causal) and torch.is_inference_mode_enabled():
        return _one_query(query, key, value, mask)
    if mask.blind is not None:
        query = query.masked_fill(mask.blind, 0)  # equal scores, through which no gradient flows
    if not query.is_cpu:
        return _fused_attention(query, key, value, mask, dropout, seed)
    # Scores can overflow fp16, and a type that the CPU lacks is faster widened.
    widen = query.dtype == torch.float16 or not cpu.is_native(query.dtype)
    dtype = torch.float32 if widen else query.dtype
    plan = _Plan(query.shape[0], mask.causal, mask.bias(dtype), dropout, seed, keep_scores)
    key, value = (_for_each_head(x, query).to(dtype) for x in (key, value))
    return _BlockedAttention.apply(query.to(dtype), key, value, plan).to(query.dtype)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    group = query.shape[1] // x.shape[1]
    return x if group == 1 else x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask, dropout: float, seed: int
) -> Tensor:
    by_documents = mask.documents is not None and not dropout  # FlexAttention has no dropout
    if by_documents and (output := document_attention(query, key, value, mask)) is not None:
        return output
    bias = mask.bias(query.dtype)
    # Only the flash kernel shares keys among heads, and it takes neither a bias nor fp32.
    if bias is not None or query.element_size() > 2:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    is_causal, is_grouped = mask.causal and bias is None, key.shape[1] < query.shape[1]
    with device.seeded(seed) if dropout else nullcontext():
        return F.scaled_dot_product_attention(
            query, key, value, bias, dropout, is_causal=is_causal, enable_gqa=is_grouped
        )


def _one_query(query: Tensor, key: Tensor, value: Tensor, mask: AttentionMask) -> Tensor:
    """A step of generation, which reads the cached keys and values where they lie, and once.

    The heads of a group stand in as that many queries of their one key head.
    """
    if mask.blind is not None:
        query = query.masked_fill(mask.blind, 0)
    by_group = query.shape[0], key.shape[1], -1, query.shape[3]
    bias = mask.bias(query.dtype)
    if bias is not None and bias.shape[1] > 1:
        bias = bias.reshape(len(bias), key.shape[1], -1, key.shape[2])
    output = F.scaled_dot_product_attention(query.reshape(by_group), key, value, bias)
    return output.reshape(query.shape)


@dataclass(frozen=True)
class _Plan:
    """How to get each block's probabilities, in the forward pass or again in the backward one."""

    batch: int
    causal: bool
    bias: Tensor | None
    dropout: float
    seed: int
    keep_scores: bool

    def blocks(self, queries: int, keys: int) -> list[tuple[slice, slice]]:
        """Each block's queries, and the keys that any of them can see."""
        rows = [slice(start, min(start + _BLOCK, queries)) for start in range(0, queries, _BLOCK)]
        return [(block, slice(0, block.stop if self.causal else keys)) for block in rows]

    def probabilities(
        self, query: Tensor, key: Tensor, rows: slice, columns: slice
    ) -> tuple[Tensor, Tensor | None]:
        """`[batch * head, rows, columns]`, and the dropout mask of the same shape."""
        scores = batched_matmul(query[:, rows], _part(key, columns).mT)
        if self.bias is not None:
            scores.unflatten(0, (self.batch, -1)).add_(self.bias[:, :, rows, columns])
        elif self.causal:
            size = rows.stop - rows.start
            scores[:, :, rows].add_(scores.new_full((size, size), -torch.inf).triu_(1))
        keep = None
        if self.dropout:
            keep = keep_mask(scores.shape, self.dropout, [self.seed, rows.start], scores.dtype)
        return scores.softmax(-1), keep


def _packed(x: Tensor, scale: float = 1.0) -> Tensor:
    """`x * scale` as a dense `[batch * head, position, width]`."""
    if scale != 1.0:
        x = torch.mul(x, scale, out=torch.empty_like(x, memory_format=torch.contiguous_format))
    return x.contiguous().flatten(0, 1)


def _part(x: Tensor, positions: slice) -> Tensor:
    """oneDNN's 16-bit products copy a strided operand, which is slower once it is transposed."""
    return x[:, positions].contiguous() if x.element_size() == 2 else x[:, positions]


def _through_softmax(grad: Tensor, p: Tensor) -> Tensor:
    if hasattr(torch.ops.aten, "_softmax_backward_data"):  # private, and one pass instead of four
        return torch.ops.aten._softmax_backward_data(grad, p, -1, p.dtype)
    return p * (grad - (grad * p).sum(-1, keepdim=True))


class _BlockedAttention(torch.autograd.Function):
    """Batched products over blocks of queries, which leave out the keys behind a causal mask.

    PyTorch's fused CPU kernel is slower in bf16, and with dropout it computes all of the scores.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: _Plan) -> Tensor:
        batch, heads, queries, width = query.shape
        ctx.scales = width**-0.5, keep_scale(plan.dropout)
        q, k, v = _packed(query, ctx.scales[0]), _packed(key), _packed(value, ctx.scales[1])
        blocks = plan.blocks(queries, k.shape[1])
        scores = len(q) * sum((rows.stop - rows.start) * columns.stop for rows, columns in blocks)
        keep_all = plan.keep_scores and any(ctx.needs_input_grad) and scores <= MAX_KEPT_SCORES
        # Laid out as the next layer wants it: [position, batch, head, width].
        output = q.new_empty_strided(query.shape, (heads * width, width, batch * heads * width, 1))
        kept: list[Tensor | None] = []
        for rows, columns in blocks:
            p, keep = plan.probabilities(q, k, rows, columns)
            block = batched_matmul(p if keep is None else p * keep, v[:, columns])
            output[:, :, rows] = block.unflatten(0, (batch, heads))
            if keep_all:
                kept += [p, keep]
        ctx.save_for_backward(q, k, v, *kept)
        ctx.plan = plan
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, *kept = ctx.saved_tensors
        plan, grad = ctx.plan, _packed(grad)
        grad_q = torch.empty_like(q)
        # Every block adds to these two, so they are summed in fp32.
        grad_k, grad_v = k.new_zeros((2, *k.shape), dtype=torch.promote_types(k.dtype, torch.float))
        for index, (rows, columns) in enumerate(plan.blocks(q.shape[1], k.shape[1])):
            p, keep = kept[2 * index : 2 * index + 2] or plan.probabilities(q, k, rows, columns)
            grad_rows = grad[:, rows].contiguous()
            grad_v[:, columns].add_(batched_matmul((p if keep is None else p * keep).mT, grad_rows))
            grad_p = batched_matmul(grad_rows, _part(v, columns).mT)
            if keep is not None:
                grad_p.mul_(keep)
            grad_scores = _through_softmax(grad_p, p)
            grad_q[:, rows] = batched_matmul(grad_scores, k[:, columns])
            grad_k[:, columns].add_(batched_matmul(grad_scores.mT, q[:, rows]))
        grads = grad_q.mul_(ctx.scales[0]), grad_k, grad_v.mul_(ctx.scales[1])
        grad_q, grad_k, grad_v = (g.to(q.dtype).unflatten(0, (plan.batch, -1)) for g in grads)
        return grad_q, grad_k, grad_v, None
