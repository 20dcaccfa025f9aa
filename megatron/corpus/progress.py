"""Telling how far a tool has read through a corpus."""

import sys
import time

from tqdm import tqdm

_UNTHROTTLED_LINES = 10
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A bar on a terminal. A log gets a line for each batch that passes a multiple of the interval,
    and soon fewer.
    """

    def __init__(self, total_bytes: int, log_interval: int) -> None:
        self._total_bytes = total_bytes
        self._log_interval = log_interval
        self._documents = self._lines = 0
        self._start = self._last_line = time.perf_counter()
        self._bar = None
        if sys.stderr.isatty():  # a pipe has no size, so its bar counts documents
            unit = "B" if total_bytes else " documents"
            self._bar = tqdm(total=total_bytes or None, unit=unit, unit_scale=True)

    def advance(self, documents: int, bytes_read: int) -> None:
        """Record that `documents` more are done, which end `bytes_read` into the corpus."""
        before, self._documents = self._documents, self._documents + documents
        if self._bar is not None:
            self._bar.update(bytes_read - self._bar.n if self._total_bytes else documents)
            return

        reached, now = self._documents - self._documents % self._log_interval, time.perf_counter()
        is_due = self._lines < _UNTHROTTLED_LINES or now - self._last_line >= _SECONDS_BETWEEN_LINES
        if reached > before and is_due:
            self._lines, self._last_line = self._lines + 1, now
            pace = self._pace(bytes_read, now - self._start)
            print(f"Processed {reached} documents ({pace}).", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _pace(self, bytes_read: int, seconds: float) -> str:
        pace = f"{self._documents / seconds:.0f} docs/s"
        if self._total_bytes:
            pace += f", {bytes_read / seconds / 1e6:.1f} MB/s"
            pace += f", {bytes_read / self._total_bytes:.0%} of the input read"
        return pace
