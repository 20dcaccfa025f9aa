"""A job with no text and no transformer: a residual MLP that fits a noisy function.

    python examples/regression.py
    torchrun --nproc-per-node 2 examples/regression.py --pipeline-model-parallel-size 2

Its flags are in regression.yaml, and those of the command line or of a --config win.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron import get_args, print_rank_0
from megatron.data.batches import next_batch
from megatron.model import PipelineStage
from megatron.reductions import Max
from megatron.training import predict, pretrain

FEATURES = 8


@dataclass
class Points:
    """One sample, or with a first axis a microbatch of them."""

    x: Tensor
    y: Tensor
    weight: Tensor
    """How far `y` can be trusted."""


def make_points(count: int, seed: int) -> list[Points]:
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, FEATURES, generator=generator)
    noise = 0.1 + 0.2 * torch.rand(count, generator=generator)
    y = x[:, 0].sin() + x[:, 1] * x[:, 2] + noise * torch.randn(count, generator=generator)
    return list(map(Points, x, y, 0.1 / noise))


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Regressor(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(Residual(width) for _ in range(blocks)))
        self.head = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(x)))


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--width", type=int, default=64, help="Features inside the MLP.")
    parser.add_argument("--blocks", type=int, default=4, help="Residual blocks.")
    parser.set_defaults(config=Path(__file__).with_suffix(".yaml"))
    return parser


def datasets_provider(sample_counts: Sequence[int]) -> Sequence[Any]:
    return make_points(4096, seed=0), make_points(500, seed=1), None


def model_provider() -> PipelineStage:
    with torch.device("meta"):  # so that a rank takes memory only for its own stage
        model = Regressor(get_args().width, get_args().blocks)
    return PipelineStage(model, model.blocks, before=[model.stem], after=[model.head])


def loss_func(batch: Points, output: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    errors, weight = output.squeeze(1) - batch.y, batch.weight.sum()
    loss = (batch.weight * errors.square()).sum() / weight
    return loss, weight, {"squared error": loss, "worst error": Max(errors.abs())}


def forward_step(data_iterator: Iterator[Points] | None, model: nn.Module) -> tuple[Any, Any]:
    batch = next_batch(data_iterator)
    return model(batch.x), partial(loss_func, batch)


if __name__ == "__main__":
    trained = pretrain(datasets_provider, model_provider, forward_step, add_flags)
    unseen = make_points(3, seed=2)
    for point, y in zip(unseen, torch.cat(predict(forward_step, unseen, trained)), strict=True):
        print_rank_0(f"predicted {y.item():6.2f}, measured {point.y:6.2f}")
