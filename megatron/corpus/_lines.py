"""The lines of a text file, however it was saved."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from megatron.errors import UsageError

LONGEST_LINE = 2**27  # characters; a long novel has 3 million

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SIGNATURES = {
    rb"\x1f\x8b": "gzip",
    rb"BZh[1-9]1AY&SY": "bzip2",
    rb"\xfd7zXZ": "xz",
    rb"\x28\xb5\x2f\xfd": "Zstandard",
    rb"PK\x03\x04": "ZIP or Office",
    rb"PAR1\x15": "Parquet",
    rb"%PDF-": "PDF",
}

# Python decodes a block at a time, so its own error cannot tell the line. Bad bytes are marked
# instead, with a lone surrogate, which no valid file decodes to.
_UNDECODABLE = "\udfff"
codecs.register_error("megatron-mark", lambda error: (_UNDECODABLE, error.end))


class Line(NamedTuple):
    number: int
    text: str


class TextFile:
    """An open file or pipe, read once. Only LF, CRLF and CR end a line."""

    def __init__(self, path: str, data: io.BufferedReader, encoding: str | None) -> None:
        self.path = path
        self.blank_lines = 0
        self._data = data
        self._encoding = _choose_encoding(path, data.peek(), encoding)
        self._text = io.TextIOWrapper(data, self._encoding, errors="megatron-mark")

    @property
    def bytes_read(self) -> int:
        """How far reading has come; 0 for a pipe."""
        return self._data.tell() if self._data.seekable() else 0

    def __iter__(self) -> Iterator[Line]:
        """The lines that are not blank, without their line breaks."""
        number = 0
        while text := self._read_line():
            number += 1
            text = text.removesuffix("\n")
            self._check(number, text)
            # Files joined with `cat` have byte-order marks further down as well.
            text = text.lstrip("\ufeff")
            if not text or text.isspace():
                self.blank_lines += 1
            else:
                yield Line(number, text)

    def read_whole(self) -> str:
        """All of the text, with every line break as LF and without byte-order marks."""
        lines: list[str] = []
        while text := self._read_line():
            self._check(len(lines) + 1, text.removesuffix("\n"))
            lines.append(text.lstrip("\ufeff"))
        return "".join(lines)

    def _read_line(self) -> str:
        try:
            return self._text.readline(LONGEST_LINE + 1)
        except UnicodeError as error:  # what is wrong with the whole stream, not with some bytes
            raise UsageError(
                f"{self.path} is not {self._encoding}: {error}.\n"
                "Give the exact --encoding, such as utf-16-le."
            ) from None

    def _check(self, number: int, text: str) -> None:
        if len(text) > LONGEST_LINE:
            raise UsageError(
                f"{self.path}, line {number}: longer than {LONGEST_LINE:,} characters.\n"
                "Each line is one document; cut this one into several."
            )
        if _UNDECODABLE in text:
            raise UsageError(
                f"{self.path}, line {number}, column {text.index(_UNDECODABLE) + 1}: "
                f"the bytes are not valid {self._encoding}.\n"
                "Name the file's encoding with --encoding (such as cp1252), or mend the line."
            )


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextFile]:
    try:
        with open(path, "rb") as data:
            yield TextFile(path, data, encoding)
    except OSError as error:
        raise _unreadable(path, error) from None


def size_of(path: str) -> int:
    """The file's size in bytes; 0 for a pipe."""
    try:
        return os.path.getsize(path)
    except OSError as error:
        raise _unreadable(path, error) from None


def _unreadable(path: str, error: OSError) -> UsageError:
    return UsageError(
        f"cannot read --input {path}: {error.strerror}.\n"
        f"Give the path of a file; a relative one starts from {os.getcwd()}."
    )


def _choose_encoding(path: str, head: bytes, requested: str | None) -> str:
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            raise UsageError(
                f"--input {path} is in {kind} format, not text.\n"
                "Unpack or convert it to JSON Lines or plain text first."
            )
    if requested is not None:
        try:
            "".encode(requested)
        except (LookupError, UnicodeError):
            raise UsageError(
                f"--encoding {requested} is unknown.\n"
                "Use one of Python's names, such as utf-8, cp1252, utf-16-le or gb18030."
            ) from None
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if requested is None and b"\0" in head:
        raise UsageError(
            f"--input {path} has zero bytes: it is binary, or UTF-16 with no byte-order mark.\n"
            "If it is text, name its encoding with --encoding (such as utf-16-le or utf-8)."
        )
    return requested or "utf-8"
