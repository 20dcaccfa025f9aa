"""Cross-entropy over one rank's part of a vocabulary, alone or fused with the output layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.linear import buffered_gradient
from megatron.kernels.matmul import add_matmul_, matmul

MAX_KEPT_LOGIT_BYTES = 2**30
"""Logits of a microbatch up to this size are kept for the backward pass. Larger ones are made in
pieces of a quarter of this size, and made again there."""

# Logits are widened to fp32 a few rows at a time. On CPU, few enough to stay in the cache.
_WIDENED_ELEMENTS_CPU = 2**19
_WIDENED_ELEMENTS_GPU = 2**25


@dataclass(frozen=True)
class VocabShard:
    """One rank's columns of the logits."""

    start: int
    """The id of the first column."""
    real: int
    """How many columns, from the first, are not padding."""
    stack: Callable[[Tensor], Tensor] = lambda tensor: tensor[None]
    """Stacks a tensor with those of the other shards."""

    def mask_padding_(self, logits: Tensor) -> Tensor:
        if self.real < logits.shape[-1]:
            # Finite, because a whole shard can be padding and -inf makes a KL term NaN.
            logits[..., self.real :] = -3e4 if logits.dtype == torch.float16 else -1e9
        return logits

    def locate(self, target: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Each target's column as `[tokens, 1]`, and whether it is a real one of this shard."""
        column = target.reshape(-1, 1).long() - self.start
        return column.clamp(0, width - 1), (column >= 0) & (column < self.real)


def _row_blocks(logits: Tensor) -> list[slice]:
    elements = _WIDENED_ELEMENTS_CPU if logits.is_cpu else _WIDENED_ELEMENTS_GPU
    return _slices(len(logits), elements // logits.shape[1])


def _slices(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, length, step)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _exp_(x: Tensor) -> Tensor:
    """On CPU `exp` goes to MKL, which takes three times as long on CPUs other than Intel's."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _statistics(logits: Tensor, column: Tensor, held: Tensor) -> Tensor:
    """`[tokens, 4]`: the largest logit, Σ exp(logit - largest), the target's logit, and `held`."""
    largest, total = logits.new_empty((2, len(logits), 1), dtype=_wide(logits.dtype))
    for rows in _row_blocks(logits):
        block = logits[rows].to(largest.dtype, copy=True)
        torch.amax(block, dim=1, keepdim=True, out=largest[rows])
        largest[rows].clamp_(min=torch.finfo(largest.dtype).min)  # a shard may be all -inf
        torch.sum(_exp_(block.sub_(largest[rows])), dim=1, keepdim=True, out=total[rows])
    picked = logits.gather(1, column).masked_fill(~held, 0)
    return torch.cat([largest, total, picked, held], dim=1)


def _loss_and_normalizer(statistics: Tensor, shard: VocabShard) -> tuple[Tensor, Tensor]:
    """Join all shards' statistics, in one collective. The normalizer is log Σ exp(logit)."""
    largest, total, picked, held = shard.stack(statistics).unbind(-1)  # each [shards, tokens]
    overall = largest.amax(0)
    log_total = (total * (largest - overall).exp()).sum(0).log()
    below_largest = torch.where(held.any(0), overall - picked.sum(0), 0)
    return log_total + below_largest, (log_total + overall)[:, None]


def _gradient(
    out: Tensor, logits: Tensor, column: Tensor, held: Tensor, normalizer: Tensor, grad: Tensor
) -> Tensor:
    """Write `(softmax - one-hot) * grad` to `out`, which may be `logits` itself."""
    minus_one = -held.to(normalizer.dtype)
    for rows in _row_blocks(logits):
        block = logits[rows].to(normalizer.dtype, copy=out is not logits)
        _exp_(block.sub_(normalizer[rows])).scatter_add_(1, column[rows], minus_one[rows])
        out[rows] = block.mul_(grad[rows])
    return out


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, shard: VocabShard) -> Tensor:
        column, held = shard.locate(target, logits.shape[1])
        loss, normalizer = _loss_and_normalizer(_statistics(logits, column, held), shard)
        ctx.save_for_backward(logits, column, held, normalizer)
        return loss.view(target.shape).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, column, held, normalizer = ctx.saved_tensors
        out = torch.empty_like(logits)
        return _gradient(out, logits, column, held, normalizer, grad.reshape(-1, 1)), None, None


def cross_entropy(logits: Tensor, target: Tensor, shard: VocabShard) -> Tensor:
    """The loss of each token. A target that no shard holds counts as having the largest logit."""
    return _CrossEntropy.apply(logits.reshape(-1, logits.shape[-1]), target, shard)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, shard: VocabShard) -> Tensor:
        column, held = shard.locate(target, len(weight))
        rows_that_fit = MAX_KEPT_LOGIT_BYTES // (len(weight) * x.element_size())
        keep = len(x) <= rows_that_fit
        ctx.pieces = _slices(len(x), rows_that_fit if keep else rows_that_fit // 4)
        statistics = []
        for rows in ctx.pieces:
            logits = shard.mask_padding_(matmul(x[rows], weight.t()))
            statistics.append(_statistics(logits, column[rows], held[rows]))
        loss, normalizer = _loss_and_normalizer(torch.cat(statistics), shard)
        ctx.save_for_backward(x, weight, column, held, normalizer)
        ctx.parameter, ctx.shard, ctx.logits = weight, shard, logits if keep else None
        return loss.view(target.shape).clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, column, held, normalizer = ctx.saved_tensors
        grad, grad_x = grad.reshape(-1, 1), torch.empty_like(x)
        buffer = total = buffered_gradient(ctx.parameter) if ctx.needs_input_grad[1] else None
        if buffer is None and ctx.needs_input_grad[1]:
            total = torch.zeros_like(weight, dtype=normalizer.dtype)
        for rows in ctx.pieces:
            # Their gradient overwrites the kept logits, so a second backward pass makes them anew.
            logits, ctx.logits = ctx.logits, None
            if logits is None:
                logits = ctx.shard.mask_padding_(matmul(x[rows], weight.t()))
            _gradient(logits, logits, column[rows], held[rows], normalizer[rows], grad[rows])
            logits[:, ctx.shard.real :] = 0
            grad_x[rows] = matmul(logits, weight)
            if total is not None:
                add_matmul_(total, logits.t(), x[rows])
        grad_weight = total.to(weight.dtype) if buffer is None and total is not None else None
        return grad_x, grad_weight, None, None


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, shard: VocabShard) -> Tensor:
    """`cross_entropy(x @ weight.T)`, holding at most one copy of the logits, in the type of `x`."""
    return _LinearCrossEntropy.apply(x.reshape(-1, x.shape[-1]), weight, target, shard)
