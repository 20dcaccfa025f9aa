"""The reader of our own format."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.placement import Box
from megatron.storage.attachments import read_attachment
from megatron.storage.checkpoint import Checkpoint, FileCheck
from megatron.storage.files import damaged, reading
from megatron.storage.manifest import MANIFEST, box_of, read_manifest
from megatron.storage.shard import CHECKSUM_DIGITS, BoxRecord, ShardRecord, checksums

_WINDOW_BYTES = 16 << 20
"""About how much of a box is in memory at a time."""


class _Stored(NamedTuple):
    shard: ShardRecord
    record: BoxRecord
    box: Box
    dtype: torch.dtype


class ShardedCheckpoint(Checkpoint):
    """Opening reads the manifest alone. No byte is handed out before its checksum has matched."""

    origin = "megatron"

    def __init__(self, folder: Path, release: bool) -> None:
        self.folder, self.release = folder, release
        manifest = read_manifest(folder)
        self._checked_files: set[str] = set()
        self._buffer = _new_buffer(0)
        try:
            self.metadata = manifest["metadata"]
            self.shapes = {name: tuple(shape) for name, shape in manifest["shapes"].items()}
            self._files = dict(manifest.get("files", {}).items())
            self._shards = cast(list[ShardRecord], manifest["shards"])
            self._index: dict[str, list[_Stored]] = {name: [] for name in self.shapes}
            for shard in self._shards:
                for record in shard["boxes"]:
                    stored = _Stored(shard, record, box_of(record), self._dtype(record))
                    self._index[record["name"]].append(stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(folder / MANIFEST, f"has a malformed index ({error!r})") from None

    def read_files(self) -> dict[str, bytes]:
        return {
            name: read_attachment(self.folder, name, sha256) for name, sha256 in self._files.items()
        }

    def dtype(self, name: str) -> torch.dtype:
        # A tensor without elements may have no box, and then no type was recorded.
        return next((stored.dtype for stored in self._index[name]), torch.float32)

    def check_files(self) -> list[FileCheck]:
        self._checked_files.clear()
        return [*map(self._check_file, self._shards), *map(self._check_attachment, self._files)]

    def close(self) -> None:
        # Files are open only during a read: there can be more of them than a process may hold.
        self._checked_files.clear()
        self._buffer = _new_buffer(0)

    def _check_file(self, shard: ShardRecord) -> FileCheck:
        path = self.folder / shard["file"]
        try:
            with self._open(shard) as stream:
                for record in shard["boxes"]:
                    size = _size(record, self._dtype(record))
                    for start in range(0, size, _WINDOW_BYTES):
                        stop = min(start + _WINDOW_BYTES, size)
                        self._read(stream, shard, record, start, stop)
        except UsageError as error:
            return FileCheck(path, error)
        return FileCheck(path)

    def _check_attachment(self, name: str) -> FileCheck:
        try:
            read_attachment(self.folder, name, self._files[name])
        except UsageError as error:
            return FileCheck(self.folder / name, error)
        return FileCheck(self.folder / name)

    def _stored_boxes(self, name: str) -> Sequence[Box]:
        return [stored.box for stored in self._index[name]]

    def _copy(self, name: str, index: int, part: Box, target: Tensor) -> None:
        shard, record, box, dtype = self._index[name][index]
        if not box.shape:
            part, target = Box.whole((1,)), target.unsqueeze(0)
        row_shape = box.shape[1:]
        row_bytes = prod(row_shape) * dtype.itemsize
        step = max(1, _WINDOW_BYTES // row_bytes)
        with self._open(shard) as stream:
            for row in range(0, part.shape[0], step):
                window = target[row : row + step]
                start = (part.local_offset[0] + row) * row_bytes
                data = self._read(stream, shard, record, start, start + len(window) * row_bytes)
                rows = data.view(dtype).view(-1, *row_shape)
                window.copy_(rows[(slice(None), *part.local_slices[1:])])

    def _read(
        self, stream: BinaryIO, shard: ShardRecord, record: BoxRecord, start: int, stop: int
    ) -> Tensor:
        """Bytes `start` to `stop` of a box, after checking the blocks that they lie in.

        They are valid until the next call: fresh pages for each read would cost more than the read.
        """
        block = shard["block_size"]
        first, last = start // block, -(-stop // block)
        begin, end = first * block, min(last * block, _size(record, self._dtype(record)))
        if len(self._buffer) < end - begin:
            self._buffer = _new_buffer(end - begin)
        buffer = self._buffer[: end - begin]
        data = buffer.numpy().data
        stream.seek(record["start"] + begin)
        count = stream.readinto(data)  # type: ignore[attr-defined]
        expected = record["crc32"][first * CHECKSUM_DIGITS : last * CHECKSUM_DIGITS]
        if count != len(data) or checksums(data, block) != expected:
            path = self.folder / shard["file"]
            raise damaged(path, f"does not match its checksum in {record['name']}")
        return buffer[start - begin : stop - begin]

    @contextmanager
    def _open(self, shard: ShardRecord) -> Iterator[BinaryIO]:
        path = self.folder / shard["file"]
        first_time = shard["file"] not in self._checked_files
        with reading(path):
            if first_time:
                self._check_location_and_size(path, shard)
            with path.open("rb") as stream:
                if first_time:
                    header = stream.read(shard["header_size"])
                    if checksums(header, shard["header_size"]) != shard["header_crc32"]:
                        raise damaged(path, "does not match its checksum in the header")
                    self._checked_files.add(shard["file"])
                yield stream

    def _check_location_and_size(self, path: Path, shard: ShardRecord) -> None:
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise UsageError(
                f"{self.folder / MANIFEST} names {shard['file']}, which is outside its folder.\n"
                "If that is a link, put the file itself in its place."
            )
        size = path.stat().st_size
        if size != shard["size"]:
            raise damaged(path, f"has {size} bytes where {shard['size']} were written")

    def _dtype(self, record: BoxRecord) -> torch.dtype:
        dtype = vars(torch).get(record["dtype"])
        if not isinstance(dtype, torch.dtype):
            raise UsageError(
                f"{record['name']} in {self.folder} has the unknown dtype {record['dtype']!r}.\n"
                "Load it with the version of PyTorch that saved it."
            )
        return dtype


def _size(record: BoxRecord, dtype: torch.dtype) -> int:
    return prod(record["shape"]) * dtype.itemsize


def _new_buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
