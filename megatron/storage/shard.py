"""One rank's boxes in a safetensors file.

The file is written here, box by box, because the safetensors package wants every tensor on the host
at once, contiguous and unshared, and tells neither offsets nor checksums.
"""

import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.placement import Box, Placement
from megatron.storage.files import sync_folder, synced_file, writing

BLOCK_BYTES = 1 << 20
"""How many bytes of a box one checksum covers."""
CHECKSUM_DIGITS = 8

_SAFETENSORS_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


class BoxRecord(TypedDict):
    name: str
    dtype: str
    offset: list[int]
    shape: list[int]
    start: int
    """The position of its first byte in the file."""
    crc32: str
    """The checksums of its blocks, one after the other."""


class ShardRecord(TypedDict):
    """What the manifest needs to know of one file, in plain JSON values."""

    file: str
    size: int
    header_size: int
    header_crc32: str
    block_size: int
    shapes: dict[str, list[int]]
    """The global shape of every tensor that the rank was given, be it written here or elsewhere."""
    boxes: list[BoxRecord]


def checksums(data: bytes | memoryview, block_size: int) -> str:
    """The CRC-32 of each block of `data`, in hexadecimal digits."""
    starts = range(0, len(data), block_size)
    return "".join(f"{zlib.crc32(data[start : start + block_size]):08x}" for start in starts)


def write_shard(folder: Path, file: str, pieces: Iterable[tuple[Placement, Tensor]]) -> ShardRecord:
    """Write and sync the boxes of all pieces but the copies. One box at a time is on the host."""
    shapes: dict[str, list[int]] = {}
    views: list[tuple[Placement, Box, Tensor]] = []
    for placement, tensor in pieces:
        shapes[placement.name] = list(placement.shape)
        if not placement.is_copy:
            views += ((placement, box, view) for box, view in _views(placement, tensor))
    # The format allows no padding. Putting the widest elements first keeps every box aligned.
    views.sort(key=lambda item: -item[2].element_size())
    header = _header(views)

    path = folder / file
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    boxes = []
    with synced_file(path) as stream:
        size = stream.write(header)
        for placement, box, view in views:
            data = _bytes_of(view)
            boxes.append(
                BoxRecord(
                    name=placement.name,
                    dtype=str(view.dtype).removeprefix("torch."),
                    offset=list(box.offset),
                    shape=list(box.shape),
                    start=size,
                    crc32=checksums(data, BLOCK_BYTES),
                )
            )
            size += stream.write(data)
    with writing(path):
        sync_folder(path.parent)
    return ShardRecord(
        file=file,
        size=size,
        header_size=len(header),
        header_crc32=checksums(header, len(header)),
        block_size=BLOCK_BYTES,
        shapes=shapes,
        boxes=boxes,
    )


def _views(placement: Placement, tensor: Tensor) -> list[tuple[Box, Tensor]]:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise UsageError(
            f"Cannot save {placement.name}: it is a sparse, quantized or meta tensor.\n"
            "Make it dense, or register it as a buffer with persistent=False."
        )
    views = list(placement.views(tensor.detach()))
    if any(view.shape != box.shape for box, view in views):
        raise ValueError(f"{placement} does not fit a tensor of shape {list(tensor.shape)}")
    return views


def _header(views: Sequence[tuple[Placement, Box, Tensor]]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for placement, box, view in views:
        code, shape = _SAFETENSORS_DTYPES.get(view.dtype), list(box.shape)
        if code is None:
            code, shape = "U8", [*shape, view.element_size()]
        stop = start + view.nbytes
        entries[_key(placement, box)] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": [start, stop],
        }
        start = stop
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _key(placement: Placement, box: Box) -> str:
    """A box's name in the file, for people and other tools: `name` or `name[0:4,8:16]`."""
    if box.shape == placement.shape:
        return placement.name
    ranges = (f"{a}:{a + n}" for a, n in zip(box.offset, box.shape, strict=True))
    return f"{placement.name}[{','.join(ranges)}]"


def _bytes_of(view: Tensor) -> memoryview:
    dense = view.cpu().resolve_conj().resolve_neg().contiguous()
    # flatten() would keep the arbitrary stride that a single element may have.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
