"""The bytes of a file or a pipe, unpacked. Compression is told by content, not by name."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from megatron.corpus._inputs import STANDARD_INPUT, unreadable
from megatron.errors import UsageError
from megatron.extras import needs_extra

_CHUNK = 1 << 18
_ZSTD_STEP = 1 << 12  # that library unpacks all it is given, which may grow 30,000 times
_ZSTD_LARGEST_WINDOW = 1 << 31  # as `zstd --long=31` needs


class Stream:
    """Read once, through `data`. `head` has its first bytes."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name, self.file = name, file
        #: How much of the file itself has been taken.
        self.bytes_read = 0
        self.is_compressed = False
        self._read_from(self._counted())
        for signature, (kind, unpack) in _COMPRESSIONS.items():
            if re.match(signature, self.head, re.DOTALL):
                self.is_compressed = True
                self._read_from(self._unpacked(kind, unpack(self.data)))
                break

    def _read_from(self, chunks: Iterator[bytes]) -> None:
        self.head = b""
        while len(self.head) < _CHUNK and (chunk := next(chunks, b"")):
            self.head += chunk
        self.data = io.BufferedReader(_Joined(chain([self.head], chunks)), _CHUNK)

    def _counted(self) -> Iterator[bytes]:
        try:
            for chunk in _chunks(self.file):
                self.bytes_read += len(chunk)
                yield chunk
        except OSError as error:
            raise unreadable(self.name, error) from None

    def _unpacked(self, kind: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from filter(None, chunks)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise UsageError(
                f"--input {self.name} is a {kind} file that is cut off or damaged ({error}).\n"
                "Copy or download it again."
            ) from None


@contextmanager
def open_stream(path: str) -> Iterator[Stream]:
    is_piped = path == STANDARD_INPUT
    try:
        opened = nullcontext(sys.stdin.buffer) if is_piped else open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise unreadable(path, error) from None
    with opened as file:
        yield Stream("standard input" if is_piped else path, file)


class _Joined(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


def _chunks(file: Any, size: int = _CHUNK) -> Iterator[bytes]:
    return iter(partial(file.read, size), b"")


def _zstd_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a cut-off file for a whole one."""
    with needs_extra("this --input"):
        import zstandard
    decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_LARGEST_WINDOW)
    frame = None
    for packed in _chunks(file, _ZSTD_STEP):
        while packed:
            frame = frame or decompressor.decompressobj()
            try:
                yield frame.decompress(packed)
            except zstandard.ZstdError as error:
                raise OSError(error) from None
            packed, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends inside a frame")


def _joined_streams(new_decompressor: Callable[[], Any], file: BinaryIO) -> Iterator[bytes]:
    """Python's own readers stop without a word at padding, or at a later stream that is damaged.

    Files from `pbzip2`, and those joined with `cat`, have many streams.
    """
    stream = None
    for packed in _chunks(file):
        while stream or (packed := packed.lstrip(b"\0")):
            stream = stream or new_decompressor()
            yield stream.decompress(packed, _CHUNK)
            packed, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
            if stream and stream.needs_input:
                break
    if stream is not None:
        raise EOFError("it ends inside a stream")


_COMPRESSIONS: dict[bytes, tuple[str, Callable[[BinaryIO], Iterator[bytes]]]] = {
    rb"\x1f\x8b": ("gzip", lambda file: _chunks(gzip.open(file))),  # noqa: SIM115
    rb"BZh[1-9](1AY&SY|\x17rE8P)": ("bzip2", partial(_joined_streams, bz2.BZ2Decompressor)),
    rb"\xfd7zXZ": ("xz", partial(_joined_streams, lzma.LZMADecompressor)),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": ("Zstandard", _zstd_chunks),
}
