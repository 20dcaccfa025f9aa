"""The job that every contender is given, and how a contender's process is driven."""

import json
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from megatron import device


@dataclass(frozen=True)
class Workload:
    """One optimizer step: forward, backward, clipping at 1.0, and AdamW."""

    layers: int
    hidden: int
    heads: int
    vocab: int
    seq_length: int = 1024
    micro_batch: int = 1
    microbatches: int = 4
    dropout: float = 0.0
    precision: str = "fp32"

    @property
    def tokens_per_step(self) -> int:
        return self.seq_length * self.micro_batch * self.microbatches

    def batches(self) -> list[torch.Tensor]:
        """The ids of a step's microbatches, each `[micro_batch, seq_length + 1]`."""
        shape = self.microbatches, self.micro_batch, self.seq_length + 1
        return list(torch.randint(self.vocab, shape, generator=torch.Generator().manual_seed(0)))


MODELS = {
    "gpt2": Workload(layers=12, hidden=768, heads=12, vocab=50257),
    "small": Workload(layers=4, hidden=256, heads=4, vocab=8192),
}


def serve(build: Callable[[Workload], Callable[[], float]]) -> None:
    """Build a step from the workload in `sys.argv`, then take one for each line on standard input.

    Each contender has a process of its own, so that it has its own allocator and its own peak.
    """
    replies, sys.stdout = sys.stdout, sys.stderr
    step = build(Workload(**json.loads(sys.argv[1])))
    for _ in sys.stdin:
        start = time.perf_counter()
        loss = step()  # a number on the host, so a GPU has finished too
        seconds = time.perf_counter() - start
        reply = {"seconds": seconds, "loss": loss, "peak_bytes": device.peak_memory_bytes()}
        print(json.dumps(reply), file=replies, flush=True)
