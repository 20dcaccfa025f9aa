"""A metrics file as the history of a run."""

import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from megatron.errors import UsageError

_MAX_LINE = 2**20

Record = dict[str, Any]


@dataclass
class History:
    train: list[Record] = field(default_factory=list)
    valid: list[Record] = field(default_factory=list)
    unreadable: int = 0
    """Lines that are no record, such as one that a killed job left half written."""
    replaced: int = 0
    """Steps that a resumed run took again, or went back on."""

    def add(self, record: Record) -> None:
        records = self.train if record["kind"] == "train" else self.valid
        if records is self.train:
            self.replaced += _drop_from(self.train, record["iteration"])
        _drop_from(self.valid, record["iteration"])
        records.append(record)

    def samples_per_second(self) -> list[float]:
        return [
            number(step, "global_batch_size") / (number(step, "step_seconds") or math.nan)
            if step.get("loss") is not None or not step.get("skipped")  # else it was passed over
            else math.nan
            for step in self.train
        ]


def number(record: Record, name: str) -> float:
    """NaN, which is drawn as a gap, for whatever is not a finite number."""
    value: Any = record.get(name)
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else math.nan


def read_history(path: str) -> History:
    history = History()
    for line in _lines(path):
        try:
            record = json.loads(line)
            kind = record["kind"]
        except (ValueError, RecursionError, TypeError, KeyError):
            history.unreadable += bool(line.strip())
            continue
        if kind not in ("train", "valid", "test") or math.isnan(number(record, "iteration")):
            history.unreadable += 1
        elif kind != "test":
            history.add(record)
    if not history.train and not history.valid:
        raise UsageError(
            f"{path} has no record of a step.\nName a file that --metrics-file has written."
        )
    return history


def _lines(path: str) -> Iterator[str]:
    try:
        with open(path, "rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])
            text = io.TextIOWrapper(file, encoding, errors="replace")
            while line := text.readline(_MAX_LINE):
                yield line
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.\nCheck the path.") from None


def _drop_from(records: list[Record], iteration: float) -> int:
    before = len(records)
    while records and records[-1]["iteration"] >= iteration:
        records.pop()
    return before - len(records)
