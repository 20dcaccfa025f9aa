"""`--log-file`: a copy of all that Python prints in this process."""

import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.errors import UsageError


class _Copied:
    """A text stream that also appends to the log, at once: a failing rank flushes nothing."""

    def __init__(self, stream: Any, path: str) -> None:
        self.stream, self._path, self._unfinished = stream, path, ""
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115

    def write(self, text: str) -> int:
        # Whole lines in one write, so that another rank's do not get into the middle.
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        self._append(lines + newline)
        return self.stream.write(text)

    def writelines(self, lines: Any) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        unfinished, self._unfinished = self._unfinished, ""
        self._append(unfinished)
        self.stream.flush()

    def end_copy(self) -> None:
        self._append(self._unfinished)
        self._file.close()

    def _append(self, text: str) -> None:
        if not text or self._file.closed:
            return
        try:
            self._file.write(text.encode(errors="backslashreplace"))
        except OSError as error:  # a full disk must not cost the run
            self._file.close()
            self.stream.write(f"warning: --log-file {self._path} ends here: {error.strerror}.\n")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


def start_copying(path: str | None) -> None:
    if path is None:
        return
    stop_copying()
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        for name in ("stdout", "stderr"):
            if not _leads_to(stream := getattr(sys, name), path):
                _replace(name, _Copied(stream, path))
    except OSError as error:
        raise UsageError(
            f"cannot write --log-file {path}: {error.strerror}.\nName a file that can be written."
        ) from None


def stop_copying() -> None:
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), _Copied):
            stream.end_copy()
            _replace(name, stream.stream)


def _leads_to(stream: Any, path: str) -> bool:
    """Whether the shell or the scheduler already sends this stream to the same file."""
    with suppress(OSError, AttributeError):
        return os.path.samestat(os.fstat(stream.fileno()), os.stat(path))
    return False


def _replace(name: str, stream: Any) -> None:
    """Also for the logging handlers that a script has set up before."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if vars(handler).get("stream") is getattr(sys, name):
                handler.stream = stream
    setattr(sys, name, stream)
