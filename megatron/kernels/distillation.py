"""The fused output layer and loss, with a teacher's logits as a second target."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.linear import NO_EXCHANGE, InputExchange
from megatron.kernels.loss import (
    Regularizers,
    VocabShard,
    _exp_,
    _LinearCrossEntropy,
    _row_blocks,
    _Targets,
    _wide,
)


class Lesson(NamedTuple):
    logits: Tensor
    """The teacher's, for the same tokens and the same shard, with the padding masked."""
    alpha: float
    temperature: float


class Distilled(NamedTuple):
    """For each token. Only `loss` has a gradient."""

    loss: Tensor
    hits: Tensor
    cross_entropy: Tensor
    divergence: Tensor


@dataclass(frozen=True)
class _TaughtTargets(_Targets):
    """Below, s and t are the student's and the teacher's logits over the temperature."""

    lesson: Lesson

    def __getitem__(self, rows: slice) -> "_TaughtTargets":
        lesson = self.lesson._replace(logits=self.lesson.logits[rows])
        return replace(self, column=self.column[rows], held=self.held[rows], lesson=lesson)

    def _softened(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        """Copies of s and t. A shard that is all padding keeps one masked column."""
        real, dtype = max(self.shard.real, 1), _wide(logits.dtype)
        s, t = (both[rows, :real].to(dtype, copy=True) for both in (logits, self.lesson.logits))
        return s.div_(self.lesson.temperature), t.div_(self.lesson.temperature)

    def statistics(self, logits: Tensor) -> Tensor:
        """Five more columns: max s, max t, and less those, Σ exp s, Σ exp t and Σ (t - s) exp t."""
        blocks = []
        for rows in _row_blocks(logits):
            s, t = self._softened(logits, rows)
            top_s, top_t = s.amax(1), t.amax(1)
            gap = t.sub_(top_t[:, None]) - s.sub_(top_s[:, None])
            sums = _exp_(s).sum(1), _exp_(t).sum(1), gap.mul_(t).sum(1)
            blocks.append(torch.stack([top_s, top_t, *sums], dim=1))
        return torch.cat([super().statistics(logits), torch.cat(blocks)], dim=1)

    def loss(self, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The second value is `[3, tokens]`: the hits, and the two parts of the loss."""
        cross_entropy, hits, joined = super().loss(statistics[:, :-5])
        top_s, top_t, sum_s, sum_t, gap = self.shard.stack(statistics[:, -5:]).unbind(-1)
        tops = torch.stack([top_s.amax(0), top_t.amax(0)], dim=1)
        below_s, below_t = top_s - tops[:, 0], top_t - tops[:, 1]  # [shards, tokens]
        total_s, total_t = (sum_s * below_s.exp()).sum(0), (sum_t * below_t.exp()).sum(0)
        mean_gap = (below_t.exp() * (gap + sum_t * (below_t - below_s))).sum(0) / total_t
        divergence = mean_gap + (total_s / total_t).log()
        normalizers = tops + torch.stack([total_s, total_t], dim=1).log()

        _, alpha, temperature = self.lesson
        loss = alpha * cross_entropy + (1 - alpha) * temperature**2 * divergence
        notes = torch.stack([hits, cross_entropy, divergence])
        return loss, notes, torch.cat([joined, normalizers], dim=1)

    def gradient(self, out: Tensor, logits: Tensor, joined: Tensor, grad: Tensor) -> Tensor:
        _, alpha, temperature = self.lesson
        for rows in _row_blocks(logits):
            s, t = self._softened(logits, rows)
            soft = _exp_(s.sub_(joined[rows, 3:4])).sub_(_exp_(t.sub_(joined[rows, 4:5])))
            block = logits[rows].to(joined.dtype, copy=out is not logits)
            _Targets.gradient(self[rows], block, block, joined[rows, :3], alpha * grad[rows])
            block[:, : soft.shape[1]].addcmul_(soft, grad[rows], value=(1 - alpha) * temperature)
            out[rows] = block
        return out


def linear_distillation(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    lesson: Lesson,
    shard: VocabShard,
    regularizers: Regularizers,
    bias: Tensor | None = None,
    exchange: InputExchange = NO_EXCHANGE,
) -> Distilled:
    """alpha·CE + (1 - alpha)·T²·KL(teacher ‖ student), of the logits `x @ weight.T + bias`.

    Shards exchange eleven numbers for each token, and never their logits.
    """
    lesson = lesson._replace(logits=lesson.logits.detach().reshape(-1, len(weight)))
    targets = _TaughtTargets(*shard.locate(target, len(weight)), shard, regularizers, lesson)
    rows = x.reshape(-1, x.shape[-1])
    loss, notes = _LinearCrossEntropy.apply(rows, weight, bias, targets, exchange)
    hits, cross_entropy, divergence = notes.view(3, *target.shape)
    return Distilled(loss.view(target.shape), hits.bool(), cross_entropy, divergence)
