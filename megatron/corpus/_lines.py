"""The text of a file, however it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from megatron.corpus._streams import Stream, open_stream
from megatron.errors import UsageError

LONGEST_RECORD = 2**27  # characters; a long novel has 3 million

_BLOCK = 2**20
_JUDGED_BYTES = 4096
_STRAY_ZEROS = 0.02
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_SIGNATURES = {
    rb"PK\x03\x04": "ZIP or Office",
    rb"\xd0\xcf\x11\xe0": "Office",
    rb"7z\xbc\xaf": "7-Zip",
    rb"(?s).{257}ustar[\0 ]": "tar",
    rb"PAR1\x15": "Parquet",
    rb"ARROW1|\xff\xff\xff\xff": "Arrow",
    rb"%PDF-": "PDF",
    rb"\{\\rtf1": "RTF",
    rb"\x04\x22\x4d\x18": "LZ4",
    rb"version https://git-lfs": "Git LFS pointer",
}
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1f]")

# Python decodes a block at a time, so its own error cannot tell the line. Bad bytes are marked
# instead, with a lone surrogate, which no valid file decodes to.
_UNDECODABLE = "\udfff"
codecs.register_error("megatron-mark", lambda error: (_UNDECODABLE, error.end))

Line = tuple[int, str]


class TextFile:
    """An open file or pipe, read once. LF, CRLF and CR end a line, and all come out as LF."""

    def __init__(self, stream: Stream, encoding: str | None) -> None:
        self.name = stream.name
        self._encoding = _choose_encoding(stream.name, stream.head[:_JUDGED_BYTES], encoding)
        self._text = io.TextIOWrapper(stream.data, self._encoding, errors="megatron-mark")
        first = self._read()
        self.is_all_head = len(first) < _BLOCK
        #: The first million characters, to judge the file by.
        self.head = first.lstrip("\ufeff")
        if self.is_all_head:
            self.head = self.head.removesuffix("\x1a")  # DOS's end of file

    def blocks(self) -> Iterator[str]:
        return chain([self.head], iter(self._read, ""))

    def lines(self) -> Iterator[Line]:
        """All lines with their numbers. One that is too long is cut, but stays too long."""
        pieces: list[str] = []  # of a line that goes on in the next block
        number = length = 0
        for block in self.blocks():
            *lines, rest = block.split("\n")
            if lines:
                lines[0] = "".join([*pieces, lines[0]])
                pieces, length = [], 0
            if length <= LONGEST_RECORD:
                pieces.append(rest)
                length += len(rest)
            # Files joined with `cat` have byte-order marks further down as well.
            yield from enumerate([line.lstrip("\ufeff") for line in lines], number + 1)
            number += len(lines)
        if last := "".join(pieces).lstrip("\ufeff"):
            yield number + 1, last

    def read_whole(self) -> str:
        """All of the text, without byte-order marks."""
        text = re.sub("(?m)^\ufeff+", "", "".join(self.blocks()))
        if (place := text.find(_UNDECODABLE)) >= 0:
            number, start = text.count("\n", 0, place) + 1, text.rfind("\n", 0, place) + 1
            raise UsageError(f"{self.name}, line {number}: {self.fault(text[start : place + 1])}")
        return text

    def fault(self, record: str) -> UsageError | None:
        """What is wrong with a record's text, whatever its format."""
        if len(record) > LONGEST_RECORD:
            return too_long()
        if (place := record.find(_UNDECODABLE)) < 0:
            return None
        before = record[max(place - 20, 0) : place]
        return UsageError(
            f"the bytes {f'after {before!r}' if before else 'at the start'} are not valid "
            f"{self._encoding}.\n"
            "Name the file's encoding with --encoding (such as cp1252), or mend the line."
        )

    def _read(self) -> str:
        try:
            return self._text.read(_BLOCK)
        except UnicodeError as error:  # what is wrong with the whole stream, not with some bytes
            raise UsageError(
                f"{self.name} is not {self._encoding}: {error}.\n"
                "Give the exact --encoding, such as utf-16-le."
            ) from None


@contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[TextFile]:
    with open_stream(path) as stream:
        yield TextFile(stream, encoding)


def is_blank(line: str) -> bool:
    return not line or line.isspace()


def too_long() -> UsageError:
    return UsageError(
        f"the record is longer than {LONGEST_RECORD:,} characters.\nCut it into several."
    )


def _choose_encoding(name: str, head: bytes, requested: str | None) -> str:
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            raise UsageError(
                f"--input {name} is in {kind} format, not text.\n"
                "Unpack it, or convert it to JSON Lines, CSV or plain text."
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
        return _guess_despite_zeros(name, head)
    return requested or "utf-8"


def _guess_despite_zeros(name: str, head: bytes) -> str:
    """UTF-8 may have a stray one. UTF-16 gives itself away if most of its characters are ASCII."""
    text = head.replace(b"\0", b"").decode("utf-8", "replace").rstrip("\ufffd")
    is_clean = "\ufffd" not in text and not _CONTROL_CHARACTER.search(text)
    if is_clean and head.count(b"\0") < _STRAY_ZEROS * len(head):
        return "utf-8"
    for encoding in ("utf-16-le", "utf-16-be"):
        text = head.decode(encoding, "replace")
        if sum(map(str.isascii, text)) > len(text) / 2 and not _CONTROL_CHARACTER.search(text):
            return encoding
    raise UsageError(
        f"--input {name} has zero bytes: it is binary, or UTF-16 with no byte-order mark.\n"
        "If it is text, name its encoding with --encoding (such as utf-16-le or utf-8)."
    )
