"""How far a run has read each of its data sets, in the form that checkpoints keep."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from megatron.errors import UsageError

_VERSION = 1


@dataclass
class Entry:
    """A data set that the run has had at some time."""

    path: str
    identity: str | None
    """None if the checkpoint knew it only by its path."""
    requests: list[int]
    """The samples asked of each of its indexes, in the order in which those are read."""


@dataclass
class Stage:
    """A stretch of the run with one mix."""

    start: int
    """The run's first sample in it."""
    size: int
    """How many entries of the blend's order are worked out."""
    members: list[int]
    """Places in `Position.entries`."""
    weights: list[float]
    read: list[int]
    """For each of `Position.entries` so far, its samples that were read in order before `start`."""

    def has_weights(self, weights: Mapping[int, float]) -> bool:
        own = dict(zip(self.members, self.weights, strict=True))
        return own.keys() <= weights.keys() and all(
            math.isclose(own.get(member, 0), weight, rel_tol=1e-12)
            for member, weight in weights.items()
        )


@dataclass
class Shuffle:
    """What fixes the order in which the cyclic sampler takes the `size` entries of a data set."""

    size: int
    micro_batch_size: int
    data_parallel_size: int
    data_sharding: bool


@dataclass
class Position:
    entries: list[Entry]
    stages: list[Stage]
    shuffle: Shuffle | None = None
    """If the first stage was read by the cyclic sampler. Later ones never are."""

    @classmethod
    def first(cls, entries: list[Entry], weights: Sequence[float], size: int) -> "Position":
        members = list(range(len(entries)))
        return cls(
            entries, [Stage(0, size, members, list(map(float, weights)), [0] * len(members))]
        )

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Position":
        if values["version"] != _VERSION:
            raise UsageError(
                f"the checkpoint's data position has version {values['version']}, and this release "
                f"reads version {_VERSION}.\nUpgrade, or restart the data with --finetune."
            )
        entries = [Entry(**entry) for entry in values["entries"]]
        shuffle = Shuffle(**values["shuffle"]) if values.get("shuffle") else None
        return cls(entries, [Stage(**stage) for stage in values["stages"]], shuffle)

    def to_json(self) -> dict[str, Any]:
        return {"version": _VERSION, **asdict(self)}

    def enter(self, datasets: Sequence[tuple[str, str]]) -> list[int]:
        """The entry of each (path, identity): the one it has had, or else a new one."""
        found: dict[int, int] = {}
        only_moved = len(datasets) == len(self.entries) and not (
            {os.path.basename(path) for path, _ in datasets}
            & {os.path.basename(entry.path) for entry in self.entries}
        )

        def likeness(place: int, number: int) -> int:
            (path, identity), entry = datasets[place], self.entries[number]
            if entry.identity not in (None, identity):
                return 0
            same_name = os.path.basename(path) == os.path.basename(entry.path)
            renamed = entry.identity is not None or (only_moved and place == number)
            return 3 if path == entry.path else 2 if same_name else int(renamed)

        # The best matches first, as one data set may be in a mix twice.
        pairs = [(p, n) for p in range(len(datasets)) for n in range(len(self.entries))]
        for place, number in sorted(pairs, key=lambda pair: -likeness(*pair)):
            if likeness(place, number) and place not in found and number not in found.values():
                found[place] = number
        for place, (path, identity) in enumerate(datasets):
            if place not in found:
                found[place] = len(self.entries)
                self.entries.append(Entry(path, identity, []))
            entry = self.entries[found[place]]
            entry.path, entry.identity = path, identity
        return [found[place] for place in range(len(datasets))]
