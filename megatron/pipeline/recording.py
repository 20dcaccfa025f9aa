"""Data iterators whose batches can be read again, for a step that has to be made twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from typing import Any

from torch import Tensor

from megatron.runtime.tensors import map_tensors


class Recording:
    """A job's data iterator, whose batches can be read again. The job may change them in place."""

    def __init__(self, iterator: Iterator[Any], on_trial: bool) -> None:
        self._iterator, self._batches, self.position = iterator, list[Any](), 0
        self._on_trial, self.is_on = on_trial, True

    def end_trial(self, is_needed: bool) -> None:
        """The first loss tells, so that a job without terms never holds a whole step's batches."""
        if self._on_trial and not is_needed:
            self._batches, self.is_on = [], False
        self._on_trial = False

    def __iter__(self) -> Recording:
        return self

    def __next__(self) -> Any:
        self.position += 1
        if self.position <= len(self._batches):
            return map_tensors(Tensor.clone, self._batches[self.position - 1])
        batch = next(self._iterator)
        if self.is_on:
            self._batches.append(map_tensors(Tensor.clone, batch))
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)


class _SizedRecording(Recording):
    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]


def recorded(iterator: Any, on_trial: bool) -> Any:
    if not isinstance(iterator, Iterator):
        return iterator
    return (_SizedRecording if isinstance(iterator, Sized) else Recording)(iterator, on_trial)


def recordings(iterators: Sequence[Any]) -> list[Recording]:
    return [each for each in iterators if isinstance(each, Recording)]


def rewound(iterators: list[Any]) -> list[Any]:
    for recording in recordings(iterators):
        recording.position = 0
    return iterators
