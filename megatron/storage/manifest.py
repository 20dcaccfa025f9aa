"""The JSON file that says what a checkpoint holds and where."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, TypedDict

from megatron.errors import UsageError
from megatron.placement import Box
from megatron.storage.attachments import write_attachments
from megatron.storage.files import damaged, reading, synced_file
from megatron.storage.shard import BoxRecord, ShardRecord

MANIFEST = "manifest.json"
FORMAT = "megatron-anywhere"
VERSION = 1


class Manifest(TypedDict):
    format: str
    version: int
    metadata: dict[str, Any]
    shapes: dict[str, list[int]]
    shards: list[dict[str, Any]]
    """Each file's `ShardRecord`, less its shapes."""
    files: dict[str, str]
    """The SHA-256 of each file that holds no tensors. A manifest may lack this key."""


def box_of(record: BoxRecord) -> Box:
    return Box(tuple(record["offset"]), tuple(record["shape"]), (0,) * len(record["shape"]))


def write_manifest(
    folder: Path,
    records: Sequence[ShardRecord],
    metadata: dict[str, Any],
    files: Mapping[str, bytes] = {},
) -> None:
    """Write and sync the index of all ranks' files, if they hold every element exactly once.

    `files`, by their paths within the folder, are written with it and covered by its checksums.
    """
    if len({record["file"] for record in records}) != len(records):
        raise ValueError("two ranks wrote their shards to the same file")
    if MANIFEST in files:
        raise ValueError(f"{MANIFEST!r} is not a free name inside {folder}")
    manifest = Manifest(
        format=FORMAT,
        version=VERSION,
        metadata=metadata,
        shapes=_checked_shapes(records),
        shards=[{k: v for k, v in record.items() if k != "shapes"} for record in records],
        files=write_attachments(folder, files),
    )
    _check_files_are_visible(folder, records)
    entries = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    body = (",\n".join(entries) + "}\n").encode()
    with synced_file(folder / MANIFEST) as stream:
        stream.write(_first_line(body) + b"\n" + body)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with reading(path):
        content = path.read_bytes()
    try:
        manifest = json.loads(content)
        name, version = manifest["format"], manifest["version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise damaged(path, "is cut off or is not a manifest") from None
    # The version comes first, since a later one may be summed in another way.
    if name == FORMAT and isinstance(version, int) and version > VERSION:
        raise UsageError(
            f"{path} is in checkpoint format {version}, and this release reads up to {VERSION}.\n"
            "Upgrade megatron-anywhere to load it."
        )
    first_line, _, body = content.partition(b"\n")
    if first_line != _first_line(body):
        raise damaged(path, "does not match its checksum")
    if (name, version) != (FORMAT, VERSION):
        raise damaged(path, f"names the unknown format {name!r}, version {version!r}")
    return manifest


def _first_line(body: bytes) -> bytes:
    """The opening of the JSON object, which holds the checksum of all the lines after it."""
    return f'{{"sha256": "{hashlib.sha256(body).hexdigest()}",'.encode()


def _check_files_are_visible(folder: Path, records: Sequence[ShardRecord]) -> None:
    for record in records:
        if not (folder / record["file"]).is_file():
            raise UsageError(
                f"{folder / record['file']} was written by another rank but is not visible here.\n"
                "Save to a folder on storage that all hosts share."
            )


def _checked_shapes(records: Sequence[ShardRecord]) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    boxes = defaultdict(list)
    for record in records:
        for name, shape in record["shapes"].items():
            if shapes.setdefault(name, shape) != shape:
                raise _unsavable(name, f"ranks give it the shapes {shapes[name]} and {shape}")
        for box in record["boxes"]:
            boxes[box["name"]].append(box_of(box))
    for name, shape in shapes.items():
        _check_covered_once(name, shape, [box for box in boxes[name] if box.numel])
    return shapes


def _check_covered_once(name: str, shape: list[int], boxes: list[Box]) -> None:
    whole = Box.whole(shape)
    # A sweep down the rows, since a sharded optimizer cuts a tensor into thousands of boxes.
    open_boxes: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offset):
        if len(box.shape) != len(shape) or box.overlap(whole) != box:
            raise _unsavable(name, f"the box at {list(box.offset)} is not inside its shape {shape}")
        if shape:
            open_boxes = [b for b in open_boxes if b.offset[0] + b.shape[0] > box.offset[0]]
        if any(box.overlap(other) for other in open_boxes):
            raise _unsavable(name, f"the box at {list(box.offset)} is written more than once")
        open_boxes.append(box)
    written = sum(box.numel for box in boxes)
    if written != prod(shape):
        raise _unsavable(name, f"the ranks wrote {written} of its {prod(shape)} elements")


def _unsavable(name: str, problem: str) -> UsageError:
    return UsageError(
        f"Cannot save {name}: {problem}.\n"
        "Give different tensors different names, and mark those that are split across ranks."
    )
