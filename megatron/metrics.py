"""The file of `--metrics-file`: one JSON object a line, at full precision."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron.errors import UsageError


class MetricsFile:
    """Appends records. Each is on its way to the disk by the time `write` returns."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab") as file:
                # A killed job may have left half a line, which must not spoil the next record.
                if file.seekable() and file.tell() > 0 and self._last_byte() != b"\n":
                    file.write(b"\n")
        except OSError as error:
            raise UsageError(f"cannot write --metrics-file {path}: {error.strerror}.") from None

    def write(self, kind: str, fields: Mapping[str, Any], logged: Mapping[str, float]) -> None:
        """Append the fixed fields, then what the job logged under other names than theirs.

        JSON has no NaN or infinity, so those are written as null.
        """
        record = {"kind": kind, **fields}
        record |= {name: value for name, value in logged.items() if name not in record}
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in record.items()
        }
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def _last_byte(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1)
