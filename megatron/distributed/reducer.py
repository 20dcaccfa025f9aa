"""Averages a buffer's gradients over the replicas, beside the last backward pass if it may."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from megatron import mpu
from megatron.distributed.gradient_buffer import GradientBuffer, main_gradient
from megatron.errors import UsageError
from megatron.kernels.gradients import DeferredWork


class Reducer:
    """Buckets start from the last to the first, so in one order whatever each rank has used."""

    def __init__(self, buffer: GradientBuffer) -> None:
        self._buffer, self._replicas = buffer, mpu.get_data_parallel_world_size()
        self._buckets = [  # FSDP averages the gradients of what it shards
            bucket
            for bucket in reversed(buffer.buckets)
            if self._replicas > 1 and not hasattr(bucket.parameters[0], "shard_of")
        ]
        self._place = {id(p): i for i, b in enumerate(self._buckets) for p in b.parameters}
        self._arrivals: Counter[int] = Counter()
        self._sums: list[dist.Work] = []
        self._factor = 1.0

    @contextmanager
    def last_backward(self) -> Iterator[None]:
        """Around a step's last backward pass: start each bucket once its gradients are whole.

        Autograd reaches a parameter once in a pass, after all its uses. But a reentrant checkpoint
        runs passes of its own, so the arrivals are counted in one step and awaited in the next.
        """
        if not (self._buffer.overlaps and self._buckets):
            yield
            return
        expected, self._arrivals = self._arrivals, Counter()
        missing = [sum(expected[id(p)] or 1 for p in b.parameters) for b in self._buckets]

        def arrive(key: int, *unused: Any) -> None:
            if self._place[key] < len(self._sums):
                raise UsageError(
                    "a gradient changed after its reduction had begun, in a backward pass within "
                    "the backward pass.\nCall torch.utils.checkpoint with use_reentrant=False."
                )
            self._arrivals[key] += 1
            if self._arrivals[key] <= expected[key]:
                missing[self._place[key]] -= 1
                self._start_complete(missing)

        # On the nodes, which run even where a kernel has filled the buffer and returned None.
        nodes = {
            id(parameter): get_gradient_edge(parameter).node
            for bucket in self._buckets
            for parameter in bucket.parameters
            if parameter.requires_grad
        }
        hooks = [node.register_hook(partial(arrive, key)) for key, node in nodes.items()]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        # Another chunk's buckets may come next, so no rank may keep back any of these.
        self._start_complete([0] * len(self._buckets))

    def run_last(self, work: DeferredWork) -> None:
        """Make a step's last weight gradients, and start each bucket once it has its own."""
        places = [self._place.get(id(parameter)) for parameter, _ in work]
        missing = [places.count(place) for place in range(len(self._buckets))]
        for place in places:
            work.pop(0)[1]()
            if place is not None and self._buffer.overlaps:
                missing[place] -= 1
                self._start_complete(missing)

    def _start_complete(self, missing: list[int]) -> None:
        while len(self._sums) < len(missing) and not missing[len(self._sums)]:
            bucket = self._buckets[len(self._sums)]
            for parameter in bucket.parameters:
                main_gradient(parameter)
            self._sums.append(bucket.start_summing())

    def scale(self, factor: float) -> None:
        """Multiply the gradients: now, or in `finish` if that is sure to follow."""
        postponed = self._buckets if self._buffer.overlaps else []
        self._factor *= factor if postponed else 1
        for bucket in self._buffer.buckets:
            if bucket not in postponed:
                for parameter in bucket.parameters:
                    scale_(main_gradient(parameter), factor)

    def finish(self) -> None:
        """A parameter that got no gradient on this rank contributes zeros."""
        self._start_complete([0] * len(self._buckets))
        for bucket, summing in zip(self._buckets, self._sums, strict=True):
            summing.wait()
            scale_(bucket.owned_gradients, self._factor / self._replicas)
        self._sums, self._factor = [], 1.0


def scale_(gradient: Tensor, factor: float) -> None:
    """A factor of zero also clears what is not finite."""
    if factor:
        gradient.mul_(factor)
    else:
        gradient.zero_()
