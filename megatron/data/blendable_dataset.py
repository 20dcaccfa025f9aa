"""A weighted mix of data sets, in v2.5's order."""

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any, SupportsIndex

import numpy as np
from torch.utils.data import Dataset

from megatron.data._blend_index import BlendIndex
from megatron.data.indexed_dataset._files import StrPath
from megatron.errors import UsageError

__all__ = ["BlendableDataset"]


class BlendableDataset(Dataset[Any]):
    """Interleaves `datasets` so that every stretch of entries follows `weights`.

    Its length is the sum of theirs. Each is read in order, and begins again if it runs out.
    """

    def __init__(
        self,
        datasets: Sequence[Any],
        weights: Sequence[float],
        *,
        cache_path: StrPath | None = None,
    ) -> None:
        self.datasets, self.cache_path = datasets, cache_path
        self.weights = normalized_weights(weights, len(datasets))
        self._lengths = [len(dataset) for dataset in datasets]
        self.size = sum(self._lengths)
        if 0 in self._lengths:
            raise UsageError(
                f"Data set {self._lengths.index(0)} of the blend, counting from 0, is empty.\n"
                "Leave it out."
            )
        data_prefix = getattr(datasets[0], "data_prefix", None)
        self._index = BlendIndex(self.weights, self.size, data_prefix, cache_path)

    @property
    def dataset_index(self) -> np.ndarray:
        """The data set that each entry comes from."""
        return self._index.sources

    @cached_property
    def dataset_sample_index(self) -> np.ndarray:
        """Each entry's place in its data set. Reading does not need these 8 bytes an entry."""
        places = np.empty(self.size, np.int64)
        for source, length in enumerate(self._lengths):
            entries = np.flatnonzero(self.dataset_index == source)
            places[entries] = np.arange(len(entries)) % length
        return places

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, idx: SupportsIndex) -> Any:
        source, place = self._index.locate(operator.index(idx))
        return self.datasets[source][place % self._lengths[source]]


def normalized_weights(weights: Sequence[float], datasets: int) -> np.ndarray:
    values = np.array(weights, np.float64)
    if len(values) != datasets or (values < 0).any() or not 0 < values.sum() < np.inf:
        raise UsageError(
            f"{values.tolist()} are not weights for a blend of {datasets} data sets.\n"
            "Give each a finite weight of 0 or more, and at least one more than 0."
        )
    return values / values.sum()
