"""Which tokens a rank holds between the layers, and the ways into and out of that order."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.kernels.elementwise import token_keys
from megatron.mpu import groups, mappings
from megatron.mpu.context import SequenceSplit
from megatron.mpu.random import first_row
from megatron.runtime.device import on_host, upload


@dataclass(frozen=True)
class Stream:
    """Attention works on the grid `[s, b, ...]`. All else in a layer treats each token by itself.

    So the rest can work on a list of tokens, `[rows, 1, ...]`, that leaves out the padding. And
    under sequence parallelism each tensor rank can take a slice of the first axis. A length that
    the ranks do not divide becomes a list too, with spare rows that nothing reads.

    Under context parallelism, the grid has only this rank's positions.
    """

    grid: tuple[int, int]
    device: torch.device
    split: bool = False
    listed: Tensor | None = None
    """The rows' places in the flattened grid. None if the stream is the grid."""
    spare_rows: int = 0
    context: SequenceSplit | None = None
    """Which positions those are. None if they are all."""
    whole: Stream | None = None
    """Then, what one process would have in place of this."""

    @classmethod
    def of_context(
        cls,
        context: SequenceSplit,
        samples: int,
        real: Tensor | None,
        split: bool,
        device: torch.device,
    ) -> Stream:
        """For this context rank's part of so many sequences. `real` is of the whole ones."""
        if context.ranks == 1:
            return cls.of((context.length, samples), real, split, device)
        whole = cls.of((context.length, samples), real, False, device)
        real = None if real is None else context.own(on_host(real), 1)
        own = cls.of((context.own_length, samples), real, split, device)
        return replace(own, context=context, whole=whole)

    @classmethod
    def of(
        cls, grid: tuple[int, int], real: Tensor | None, split: bool, device: torch.device
    ) -> Stream:
        """`real` is `[b, s]`, and False at padding. The host reads it, since it sets shapes."""
        ranks = groups.get_tensor_model_parallel_world_size() if split else 1
        listed = None if real is None else on_host(real).t().flatten().nonzero().squeeze(1)
        if listed is None or len(listed) == grid[0] * grid[1]:
            if grid[0] % ranks == 0:
                return cls(grid, device, split)
            listed = torch.arange(grid[0] * grid[1], device="cpu")
        # Never empty, which not every kernel or transport takes.
        spare_rows = -len(listed) % ranks if len(listed) else ranks
        return cls(grid, device, split, upload(listed, device), spare_rows)

    @property
    def real_tokens(self) -> int:
        return self.grid[0] * self.grid[1] if self.listed is None else len(self.listed)

    @property
    def has_padding(self) -> bool:
        """Whether the sequences have any, on whichever context rank."""
        whole = self.whole or self
        return whole.real_tokens < whole.grid[0] * whole.grid[1]

    @property
    def context_weight(self) -> float:
        """The factor for a mean over this rank's tokens, in the mean over the context ranks."""
        if self.context is None or self.whole is None:
            return 1.0
        return self.context.ranks * self.real_tokens / max(self.whole.real_tokens, 1)

    @cached_property
    def token_keys(self) -> Tensor:
        """For dropout: a key for each token that this rank holds, whichever rank that is."""
        positions, samples = (self.whole or self).grid
        keys = token_keys(first_row(samples), samples, positions).t()
        keys = upload(self.own_positions(keys), self.device)
        return self.enter(keys[..., None])[..., 0]

    def from_grid(self, x: Tensor) -> Tensor:
        if self.listed is None:
            return x
        rows = x.flatten(0, 1).index_select(0, self.listed)
        return (F.pad(rows, (0, 0, 0, self.spare_rows)) if self.spare_rows else rows)[:, None]

    def to_grid(self, x: Tensor) -> Tensor:
        """Padding becomes zeros."""
        if self.listed is None:
            return x
        rows = x.squeeze(1)[: len(self.listed)] if self.spare_rows else x.squeeze(1)
        flat = x.new_zeros(self.grid[0] * self.grid[1], x.shape[-1])
        return flat.index_copy_(0, self.listed, rows).unflatten(0, self.grid)

    def enter(self, x: Tensor) -> Tensor:
        """This rank's stream, from a grid that is the same on all tensor ranks."""
        x = self.from_grid(x)
        return mappings.scatter_sequence(x) if self.split else x.contiguous()

    def leave(self, x: Tensor) -> Tensor:
        """The whole grid, on every tensor rank."""
        return self.to_grid(mappings.gather_sequence(x) if self.split else x)

    def own_positions(self, x: Tensor, axis: int = 0) -> Tensor:
        """This context rank's part of whole sequences."""
        return x if self.context is None else self.context.own(x, axis)

    def all_positions(self, x: Tensor, axis: int = 0) -> Tensor:
        """Whole sequences, from the parts of all context ranks."""
        return x if self.context is None else self.context.gather(x, axis)
