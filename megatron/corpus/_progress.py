"""Showing how far a job has come: a bar on a terminal, and a few plain lines in a log."""

import sys
import time

from tqdm import tqdm

_UNTHROTTLED_LINES = 10
_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Lines come at multiples of `log_interval` documents, but after the first few only rarely."""

    def __init__(self, total_bytes: int, log_interval: int) -> None:
        self._total_bytes = total_bytes
        self._log_interval = log_interval
        self._documents = 0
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

        steps = range(before // self._log_interval + 1, self._documents // self._log_interval + 1)
        due = [step for step in steps[:_UNTHROTTLED_LINES] if step <= _UNTHROTTLED_LINES]
        now = time.perf_counter()
        if not due and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            due = list(steps[-1:])
        for step in due:
            self._last_line = now
            pace = self._pace(bytes_read, now - self._start)
            print(f"Processed {step * self._log_interval} documents ({pace}).", file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _pace(self, bytes_read: int, seconds: float) -> str:
        pace = f"{self._documents / seconds:.0f} docs/s"
        if self._total_bytes:
            pace += f", {bytes_read / seconds / 1e6:.1f} MB/s"
            pace += f", {bytes_read / self._total_bytes:.0%} of the input read"
        return pace
