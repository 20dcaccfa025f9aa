"""What the cyclic sampler has read, so that another mix can go on with the rest."""

import numpy as np
import torch

from megatron.data._position import Shuffle


def epoch_order(size: int, epoch: int) -> torch.Tensor:
    return torch.randperm(size, generator=torch.Generator().manual_seed(epoch), device="cpu")


def times_read(shuffle: Shuffle, consumed: int) -> tuple[int, np.ndarray]:
    """The last epoch that the first `consumed` samples reach, and how often they have each entry.

    Epochs count from 0, so an entry was read in the last if its count is above that number.
    """
    shards, length = 1, shuffle.size
    if shuffle.data_sharding:
        shards, micro = shuffle.data_parallel_size, shuffle.micro_batch_size
        length = shuffle.size // (shards * micro) * micro
    epochs, last = divmod(consumed // shards - 1, length)
    in_shard = np.full(length, epochs, np.min_scalar_type(epochs + 1))
    in_shard[epoch_order(length, epochs)[: last + 1].numpy()] += 1
    return epochs, np.pad(np.tile(in_shard, shards), (0, shuffle.size - shards * length))
