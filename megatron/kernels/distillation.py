"""The loss against a teacher's logits, fused with the output layer as in `loss.py`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from megatron.kernels.linear import NO_EXCHANGE, Exchange
from megatron.kernels.loss import (
    LinearCrossEntropy,
    Regularizers,
    Targets,
    VocabShard,
    exp_,
    row_blocks,
)


class TeacherOutput(NamedTuple):
    logits: Tensor
    """For the same tokens and the same shard, with the padding masked."""
    alpha: float
    temperature: float


class Distilled(NamedTuple):
    """For each token. Only `loss` has a gradient."""

    loss: Tensor
    hits: Tensor
    cross_entropy: Tensor
    divergence: Tensor


@dataclass(frozen=True)
class _DistillationTargets(Targets):
    """Below, s and t are the student's and the teacher's logits over the temperature."""

    teacher: TeacherOutput

    def __getitem__(self, rows: slice) -> "_DistillationTargets":
        teacher = self.teacher._replace(logits=self.teacher.logits[rows])
        return replace(self, column=self.column[rows], held=self.held[rows], teacher=teacher)

    def _softened(self, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        """Copies of s and t, and the cap's slopes. A shard of padding keeps one masked column."""
        real, temperature = max(self.shard.real, 1), self.teacher.temperature
        s, slopes = self._capped(logits[rows, :real], copy=True)
        t = self.teacher.logits[rows, :real].to(s.dtype, copy=True)
        return s.div_(temperature), t.div_(temperature), slopes

    def statistics(self, logits: Tensor) -> Tensor:
        """Five more columns: max s, max t, and less those, Σ exp s, Σ exp t and Σ (t - s) exp t."""
        blocks = []
        for rows in row_blocks(logits):
            s, t, _ = self._softened(logits, rows)
            top_s, top_t = s.amax(1), t.amax(1)
            gap = t.sub_(top_t[:, None]) - s.sub_(top_s[:, None])
            sums = exp_(s).sum(1), exp_(t).sum(1), gap.mul_(t).sum(1)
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

        _, alpha, temperature = self.teacher
        loss = alpha * cross_entropy + (1 - alpha) * temperature**2 * divergence
        notes = torch.stack([hits, cross_entropy, divergence])
        return loss, notes, torch.cat([joined, normalizers], dim=1)

    def gradient(self, out: Tensor, logits: Tensor, joined: Tensor, grad: Tensor) -> Tensor:
        _, alpha, temperature = self.teacher
        for rows in row_blocks(logits):
            s, t, slopes = self._softened(logits, rows)
            soft = exp_(s.sub_(joined[rows, 4:5])).sub_(exp_(t.sub_(joined[rows, 5:6])))
            if slopes is not None:
                soft.mul_(slopes)
            block = logits[rows].to(joined.dtype, copy=out is not logits)
            Targets.gradient(self[rows], block, block, joined[rows, :4], alpha * grad[rows])
            block[:, : soft.shape[1]].addcmul_(soft, grad[rows], value=(1 - alpha) * temperature)
            out[rows] = block
        return out


def linear_distillation(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    teacher: TeacherOutput,
    shard: VocabShard,
    regularizers: Regularizers,
    bias: Tensor | None = None,
    exchange: Exchange = NO_EXCHANGE,
    soft_cap: float | None = None,
) -> Distilled:
    """alpha·CE + (1 - alpha)·T²·KL(teacher ‖ student), of the logits `x @ weight.T + bias`.

    Shards exchange eleven numbers for each token, and never their logits.
    """
    teacher = teacher._replace(logits=teacher.logits.detach().reshape(-1, len(weight)))
    targets = _DistillationTargets(
        *shard.locate(target, len(weight)), shard, regularizers, teacher, soft_cap=soft_cap
    )
    rows = x.reshape(-1, x.shape[-1])
    loss, notes = LinearCrossEntropy.apply(rows, weight, bias, targets, exchange)
    hits, cross_entropy, divergence = notes.view(3, *target.shape)
    return Distilled(loss.view(target.shape), hits.bool(), cross_entropy, divergence)
