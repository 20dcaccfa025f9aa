"""Losses over one rank's part of a vocabulary, alone or fused with the output layer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron.kernels.linear import NO_EXCHANGE, Exchange, buffered_gradient, now_or_later
from megatron.kernels.matmul import add_matmul_, matmul
from megatron.kernels.regions import compiles, fused

MAX_KEPT_LOGIT_BYTES = 2**30
"""Logits of a microbatch up to this size are kept for the backward pass. Larger ones are made in
pieces of a quarter of this size, and made again there."""

# Logits are widened to fp32 a few rows at a time. On CPU, few enough to stay in the cache.
WIDENED_LOGITS_CPU = 2**19
WIDENED_LOGITS_GPU = 2**25

# A soft cap that is made from a sigmoid is off by 1e-7 of the cap, so only small ones are.
_LARGEST_SIGMOID_CAP = 64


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


class Regularizers(NamedTuple):
    label_smoothing: float = 0.0
    """The share of each target that is spread evenly over the real vocabulary."""
    z_loss: float = 0.0
    """The weight of (log Σ exp(logit))², which keeps the logits from drifting."""


_NONE = Regularizers()


def _rows_a_block(logits: Tensor) -> int:
    elements = WIDENED_LOGITS_CPU if logits.is_cpu else WIDENED_LOGITS_GPU
    return max(1, elements // logits.shape[1])


def row_blocks(logits: Tensor) -> list[slice]:
    return _slices(len(logits), _rows_a_block(logits))


def _slices(length: int, step: int) -> list[slice]:
    step = max(1, step)
    return [slice(start, start + step) for start in range(0, max(1, length), step)]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def exp_(x: Tensor) -> Tensor:
    """On CPU `exp` goes to MKL, which takes three times as long on CPUs other than Intel's."""
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _soft_cap_(x: Tensor, cap: float) -> Tensor:
    """cap · tanh(x / cap). MKL's `tanh` can take four times as long as a sigmoid."""
    if x.is_cpu and x.dtype == torch.float32 and cap <= _LARGEST_SIGMOID_CAP:
        return torch.add(x.new_tensor(-cap), x.mul_(2 / cap).sigmoid_(), alpha=2 * cap, out=x)
    return x.div_(cap).tanh_().mul_(cap)


def _slope(capped: Tensor, cap: float) -> Tensor:
    """Of the soft cap, from its result."""
    return torch.addcmul(capped.new_ones(()), capped, capped, value=-1 / cap**2)


def _final(logits: Tensor, real: int, cap: float | None) -> tuple[Tensor, Tensor]:
    """Within a region: the capped logits in 32 bits or more, and which columns are real."""
    wide, is_real = (
        logits.to(_wide(logits.dtype)),
        torch.arange(logits.shape[1], device=logits.device) < real,
    )
    if cap is not None:
        wide = torch.where(is_real, cap * (wide / cap).tanh(), -1e9)
    return wide.clamp(min=torch.finfo(wide.dtype).min), is_real  # a shard may be all -inf


@fused
def _statistics(
    logits: Tensor, column: Tensor, held: Tensor, real: int, cap: float | None, smooths: bool
) -> Tensor:
    """`Targets.statistics` as a region, which needs no blocks and no wide copy."""
    wide, is_real = _final(logits, real, cap)
    largest = wide.amax(1, keepdim=True)
    total = (wide - largest).exp().sum(1, keepdim=True)
    picked = torch.where(held, wide.gather(1, column), 0)
    summed = (
        torch.where(is_real, wide, 0).sum(1, keepdim=True) if smooths else torch.zeros_like(total)
    )
    return torch.cat([largest, total, picked, held, summed, torch.full_like(total, real)], 1)


@fused
def _losses(
    own: Tensor, of_all: Tensor, smoothing: float, z_loss: float
) -> tuple[Tensor, Tensor, Tensor]:
    """From this shard's statistics, and those of all as `[tokens, shards, 6]`."""
    largest, total, picked, held, summed, real = of_all.transpose(0, 1).unbind(-1)
    overall, vocab_size = largest.amax(0), real.sum(0)
    log_total = (total * (largest - overall).exp()).sum(0).log()
    normalizer = log_total + overall
    is_known, shortfall = held.any(0), overall - picked.sum(0)
    loss = log_total + torch.where(is_known, shortfall, 0)
    if smoothing:
        loss = torch.lerp(loss, normalizer - summed.sum(0) / vocab_size, smoothing)
    if z_loss:
        loss = loss + z_loss * normalizer.square()
    likeliest = (own[:, 0] - overall - log_total).exp()
    joined = torch.stack([normalizer, vocab_size, likeliest, picked.sum(0)], dim=1)
    return loss, is_known & (shortfall == 0), joined


@fused
def _write_gradient(
    logits: Tensor,
    out: Tensor | None,
    column: Tensor,
    held: Tensor,
    joined: Tensor,
    grad: Tensor,
    real: int,
    cap: float | None,
    smoothing: float,
    z_loss: float,
) -> None:
    """`Targets.gradient` as a region. With no `out`, it overwrites the logits."""
    (wide, is_real), normalizer, vocab_size = (
        _final(logits, real, cap),
        joined[:, :1],
        joined[:, 1:2],
    )
    is_target = held & (torch.arange(logits.shape[1], device=logits.device) == column)
    slopes = (wide - normalizer).exp() * (1 + 2 * z_loss * normalizer)
    slopes = slopes - (1 - smoothing) * is_target
    if smoothing:
        slopes = slopes - is_real * (smoothing / vocab_size)
    if cap is not None:
        slopes = torch.where(is_real, slopes * _slope(wide, cap), 0)
    (logits if out is None else out).copy_(slopes * grad)


@dataclass(frozen=True)
class Targets:
    """A microbatch's targets as one shard sees them, and the loss that is taken against them."""

    column: Tensor
    held: Tensor
    shard: VocabShard
    regularizers: Regularizers
    soft_cap: float | None = field(default=None, kw_only=True)
    """The methods take logits from before this cap, and give the gradient of those."""
    in_place: bool = field(default=False, kw_only=True)
    """Whether `statistics` leaves exp(logit - largest) in the logits, times the cap's slope, so
    that `gradient` need not compute it again. They must then be of 32 bits or more."""

    def __getitem__(self, rows: slice) -> "Targets":
        return replace(self, column=self.column[rows], held=self.held[rows])

    def _capped(self, block: Tensor, copy: bool) -> tuple[Tensor, Tensor | None]:
        """Some rows' final logits in 32 bits or more, and the slopes if there is a cap."""
        wide = block.to(_wide(block.dtype), copy=copy)
        if self.soft_cap is None:
            return wide, None
        slopes = _slope(_soft_cap_(wide, self.soft_cap), self.soft_cap)
        return self.shard.mask_padding_(wide), slopes

    def statistics(self, logits: Tensor) -> Tensor:
        """`[tokens, 6]`: all that `loss` needs to know of this shard's logits."""
        real, smooths = self.shard.real, bool(self.regularizers.label_smoothing)
        if compiles(logits) and not self.in_place:
            return _statistics(logits, self.column, self.held, real, self.soft_cap, smooths)
        dtype = _wide(logits.dtype)
        largest, total, summed, picked = logits.new_zeros((4, len(logits), 1), dtype=dtype)
        tensors = logits, self.column, largest, total, summed, picked
        blocks = (x.split(_rows_a_block(logits)) for x in tensors)
        for block, column, its_largest, its_total, its_sum, its_pick in zip(*blocks, strict=True):
            wide, slopes = self._capped(block, copy=not self.in_place)
            torch.gather(wide, 1, column, out=its_pick)
            if smooths:
                torch.sum(wide[:, :real], dim=1, keepdim=True, out=its_sum)
            torch.amax(wide, dim=1, keepdim=True, out=its_largest)
            its_largest.clamp_(min=torch.finfo(dtype).min)  # a shard may be all -inf
            torch.sum(exp_(wide.sub_(its_largest)), dim=1, keepdim=True, out=its_total)
            if self.in_place and slopes is not None:
                wide.mul_(slopes)
        picked.masked_fill_(~self.held, 0)
        return torch.cat(
            [largest, total, picked, self.held, summed, torch.full_like(total, real)], 1
        )

    def loss(self, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Join all shards' statistics, in one collective.

        Returns the losses; whether each target has the largest logit; and for `gradient`, each
        token's log Σ exp(logit), vocabulary size, largest probability in this shard, and target's
        logit.
        """
        return _losses(statistics, self.shard.stack(statistics).transpose(0, 1), *self.regularizers)

    def gradient(self, out: Tensor, logits: Tensor, joined: Tensor, grad: Tensor) -> Tensor:
        """Write `(softmax - target distribution) * grad` to `out`, which may be `logits` itself."""
        smoothing, z_loss = self.regularizers
        if compiles(logits) and not self.in_place:
            tokens = self.column, self.held, joined, grad
            constants = self.shard.real, self.soft_cap, smoothing, z_loss
            _write_gradient(logits, None if out is logits else out, *tokens, *constants)
            return out
        normalizer, vocab_size, likeliest, picked = joined.split(1, dim=1)
        on_target = self.held * grad * (smoothing - 1)
        if self.soft_cap is not None:
            on_target = on_target * _slope(picked, self.soft_cap)
        scale = grad * likeliest if self.in_place else grad
        if z_loss:
            scale = scale * (1 + 2 * z_loss * normalizer)
        for rows in [slice(None)] if self.in_place else row_blocks(logits):
            block, slopes = logits[rows], None
            if not self.in_place:
                block, slopes = self._capped(block, copy=out is not logits)
                exp_(block.sub_(normalizer[rows]))
            block.mul_(scale[rows])
            if smoothing:
                block[:, : self.shard.real].sub_(smoothing * grad[rows] / vocab_size[rows])
            if slopes is not None:
                block.mul_(slopes)
            out[rows] = block.scatter_add_(1, self.column[rows], on_target[rows])
        return out


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Targets) -> Tensor:
        loss, _, joined = targets.loss(targets.statistics(logits))
        ctx.save_for_backward(logits, joined)
        ctx.targets = targets
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        logits, joined = ctx.saved_tensors
        return ctx.targets.gradient(torch.empty_like(logits), logits, joined, grad[:, None]), None


def cross_entropy(
    logits: Tensor, target: Tensor, shard: VocabShard, regularizers: Regularizers = _NONE
) -> Tensor:
    """The loss of each token. A target that no shard holds counts as having the largest logit."""
    targets = Targets(*shard.locate(target, logits.shape[-1]), shard, regularizers)
    return _CrossEntropy.apply(logits.reshape(-1, logits.shape[-1]), targets).view(target.shape)


class LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Targets,
        exchange: Exchange,
    ) -> tuple[Tensor, Tensor]:
        rows_that_fit = MAX_KEPT_LOGIT_BYTES // (len(weight) * x.element_size())
        keep = len(x) <= rows_that_fit
        ctx.pieces = _slices(len(x), rows_that_fit if keep else rows_that_fit // 4)
        statistics = []
        for rows in ctx.pieces:
            logits = targets.shard.mask_padding_(matmul(x[rows], weight.t(), bias))
            statistics.append(targets[rows].statistics(logits))
        loss, hits, joined = targets.loss(torch.cat(statistics))
        ctx.save_for_backward(x, weight, bias, joined)
        ctx.parameter, ctx.targets, ctx.exchange = weight, targets, exchange
        ctx.logits = logits if keep else None
        ctx.mark_non_differentiable(hits)
        return loss, hits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, joined = ctx.saved_tensors
        _, weight_needs, bias_needs = ctx.needs_input_grad[:3]
        grad_x, shard = x.new_empty(x.shape), ctx.targets.shard
        buffer = total = buffered_gradient(ctx.parameter) if weight_needs else None
        if buffer is None and weight_needs:
            total = torch.zeros_like(weight, dtype=joined.dtype)
        grad_bias = joined.new_zeros(len(weight)) if bias_needs else None
        for rows in ctx.pieces:
            # Their gradient overwrites the kept logits, so a second backward pass makes them anew.
            logits, ctx.logits, targets = ctx.logits, None, ctx.targets[rows]
            if logits is None:
                logits = shard.mask_padding_(matmul(x[rows], weight.t(), bias))
                targets = replace(targets, in_place=False)
            targets.gradient(logits, logits, joined[rows], grad[rows, None])
            logits[:, shard.real :] = 0
            grad_x[rows] = matmul(logits, weight)
            if rows is ctx.pieces[-1]:
                reduced = ctx.exchange.start_reduce(grad_x)
            if grad_bias is not None:
                grad_bias += logits.sum(0)
            if buffer is not None and len(ctx.pieces) == 1:
                now_or_later(ctx.parameter, partial(add_matmul_, buffer, logits.t(), x))
            elif total is not None:
                add_matmul_(total, logits.t(), x[rows])
        grad_weight = total.to(weight.dtype) if buffer is None and total is not None else None
        grad_bias = None if grad_bias is None else grad_bias.to(bias.dtype)
        return reduced(), grad_weight, grad_bias, None, None


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    shard: VocabShard,
    regularizers: Regularizers = _NONE,
    bias: Tensor | None = None,
    exchange: Exchange = NO_EXCHANGE,
    soft_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy(x @ weight.T + bias)`, and whether each target has the largest logit.

    It holds at most one copy of the logits, in the type of `x`, which must be whole on every rank.
    With `soft_cap`, the loss is that of soft_cap · tanh(logits / soft_cap).
    """
    # Smoothing would need the cap's slopes by themselves.
    in_place = x.dtype == _wide(x.dtype) and not (soft_cap and regularizers.label_smoothing)
    rows = x.reshape(-1, x.shape[-1])
    # A GPU's region is held by memory, and a CPU by its exponentials, compiled or not.
    in_place = in_place and (x.is_cpu or not compiles(rows))
    targets = Targets(
        *shard.locate(target, len(weight)),
        shard,
        regularizers,
        soft_cap=soft_cap,
        in_place=in_place,
    )
    loss, hits = LinearCrossEntropy.apply(rows, weight, bias, targets, exchange)
    return loss.view(target.shape), hits.view(target.shape)
