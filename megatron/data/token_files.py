"""The three files of a token data set: their names, their formats, and reading them.

`<prefix>.bin` holds the ids, and `<prefix>.idx` says where each item lies. An index is a header and
then some arrays, little-endian and unpadded, in one of v2.5's two layouts:

    mmap           lengths (int32), starts in bytes, document table
    lazy, cached   0..N, starts in tokens and the total, lengths, document table (all int64)

Megatron-Core writes the first, and for multimodal data adds a byte for each item, its mode.

`<prefix>.meta.json` is the record: which tokenizer made the data, and checksums of the other two
files. Neither v2.5 nor Megatron-Core writes or reads it, and data without it loads as well.

Conversations also have a `<prefix>.mask`, which `loss_masks.py` describes. A corpus may be
spread over several such data sets, as `token_shards.py` describes.
"""

import filecmp
import glob
import json
import os
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megatron.data.open_files import MappedFile
from megatron.errors import UsageError
from megatron.runtime.files import reading_input

StrPath = str | os.PathLike[str]

REBUILD = "Copy the .bin and the .idx file again, or run preprocess_data.py again."

ENDING = re.compile(r"\.(bin|idx|mask|meta\.json)$")
SHARD_NAME = re.compile(r"shard-(?P<number>\d{5,})-of-(?P<count>\d{5,})")

_MOST_SUGGESTIONS = 4
_PROBED_BYTES = 1 << 16
_BYTES_AT_A_TIME = 1 << 24
_ITEMS_AT_A_TIME = 1 << 20  # This bounds the temporaries for an index of billions of items.

_INDEX_VERSION = 1
_MMAP_MAGIC = b"MMIDIDX\0\0"
_LAZY_MAGIC = b"TNTIDX\0\0"
_MMAP_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, items, table entries
_LAZY_HEADER = struct.Struct("<8s6Q")  # magic, version, type, its size, items, lengths, entries
_TYPE_NAMES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f8", 8: "<u2"}
CODE_OF_DTYPE = {np.dtype(name): code for code, name in _TYPE_NAMES.items()}

# A record has the lowest version that can hold it, so a release refuses only what it would misread.
_VERSION_FOR_TEXT, _VERSION_FOR_CONVERSATIONS, _RECORD_VERSION = 2, 3, 4
_TEXT_FIELDS: dict[str, Any] = {
    "tokenizer": dict,
    "tokenizer_files": dict,
    "append_eod": bool,
    "idx_crc32": int,
    "bin_crc32": int,
}
_CONVERSATION_FIELDS = _TEXT_FIELDS | {"mask_crc32": int}
_RECORD_FORMS = {
    1: [_TEXT_FIELDS],
    _VERSION_FOR_TEXT: [_TEXT_FIELDS],
    _VERSION_FOR_CONVERSATIONS: [_CONVERSATION_FIELDS],
    _RECORD_VERSION: [_CONVERSATION_FIELDS | {"shard": dict}, _TEXT_FIELDS | {"shard": dict}],
}
_SHARD_FIELDS = {"number": int, "corpus": str, "input_version": str | None}
_TOKENIZER_FIELDS = {"type": str, "vocab_size": int, "eod": int | None, "digest": str | None}
_NUMBERS_SINCE_VERSION_2 = ("bos", "merges", "v25_merges")


def index_file_path(prefix_path: StrPath) -> str:
    return f"{os.fspath(prefix_path)}.idx"


def data_file_path(prefix_path: StrPath) -> str:
    return f"{os.fspath(prefix_path)}.bin"


def mask_file_path(prefix_path: StrPath) -> str:
    return f"{os.fspath(prefix_path)}.mask"


def record_file_path(prefix_path: StrPath) -> str:
    return f"{os.fspath(prefix_path)}.meta.json"


def describe_missing_files(prefix: StrPath) -> str | None:
    """Which file is missing and what was probably meant, or None if both are there."""
    if not (missing := missing_files(prefix)):
        return None
    if len(missing) == 1:
        return (
            f"{missing[0]} does not exist, though the other file of its data set does.\n"
            "Copy the .bin and the .idx file together, or run preprocess_data.py again."
        )
    cause = f"There is no data set {prefix}: neither {missing[0]} nor {missing[1]} exists."
    stem, extension = os.path.splitext(prefix)
    if extension and SHARD_NAME.match(os.path.basename(stem)):  # as from a shell's `shard*`
        return f"{cause}\nGive the shards' folder: {os.path.dirname(stem) or '.'}"
    if glob.has_magic(os.fspath(prefix)) and glob.glob(os.fspath(prefix)):
        return f"{cause}\nA pattern is for shards of --num-shards. Blend or merge other data sets."
    if extension in (".bin", ".idx"):
        return f"{cause}\nLeave out the extension: {stem}"
    start = os.path.join(prefix, "") if os.path.isdir(prefix) else os.fspath(prefix)
    longer = (path.removesuffix(".idx") for path in glob.glob(f"{glob.escape(start)}*.idx"))
    if similar := sorted(each for each in longer if not missing_files(each))[:_MOST_SUGGESTIONS]:
        return f"{cause}\nGive the whole name up to the extension: {' or '.join(similar)}"
    return f"{cause}\nGive the path of preprocess_data.py's output, without .bin or .idx."


def missing_files(prefix: StrPath) -> list[str]:
    paths = (data_file_path(prefix), index_file_path(prefix))
    return [path for path in paths if not os.path.exists(path)]


def open_for_reading(path: str) -> BinaryIO:
    with reading_input(path, "the token file"):
        return open(path, "rb")


def read_blocks(path: str) -> Iterator[bytes]:
    with open_for_reading(path) as file:
        while block := file.read(_BYTES_AT_A_TIME):
            yield block


def first_copies(paths: Iterable[str]) -> dict[str, str]:
    """For each path, the first of `paths` that is the same file, or a copy of it byte for byte."""
    firsts: dict[str, str] = {}
    candidates: dict[tuple[int, int], list[str]] = defaultdict(list)
    for path in paths:
        with open_for_reading(path) as file:
            size = os.fstat(file.fileno()).st_size
            alike = candidates[size, zlib.crc32(os.pread(file.fileno(), _PROBED_BYTES, size // 2))]
        same = (o for o in alike if os.path.samefile(o, path) or filecmp.cmp(o, path, False))
        firsts[path] = next(same, path)
        if firsts[path] == path:
            alike.append(path)
    return firsts


def stored_impl(prefix: StrPath) -> str:
    """The `--data-impl` that the index's header calls for: `mmap` or `cached`."""
    if problem := describe_missing_files(prefix):
        raise UsageError(problem)
    with open_for_reading(path := index_file_path(prefix)) as file:
        head = file.read(len(_MMAP_MAGIC))
    if not head.startswith((_MMAP_MAGIC, _LAZY_MAGIC)):
        raise UsageError(f"{path} does not begin as an index of token data does.\n{REBUILD}")
    return "mmap" if head == _MMAP_MAGIC else "cached"


class TokenIndex:
    """An `.idx` file. Opening it checks its header and length, and `check` its arrays.

    `sizes` and `starts` have each item's tokens and its position in the layout's own unit, and
    `doc_idx` the item at which each document begins. They are read-only views of the file.
    """

    def __init__(self, prefix: StrPath, impl: str) -> None:
        self._path, is_mmap = index_file_path(prefix), stored_impl(prefix) == "mmap"
        if is_mmap != (impl == "mmap"):
            stored = "mmap" if is_mmap else "lazy"
            raise UsageError(
                f"{self._path} is in the {stored} format, which --data-impl {impl} cannot read.\n"
                f"Use --data-impl {stored}, or leave the flag out."
            )
        self.file, header = MappedFile(self._path), _MMAP_HEADER if is_mmap else _LAZY_HEADER
        if len(self.file.content) < header.size:
            raise self._damaged("it ends inside its header")
        _, version, code, *counts = header.unpack_from(self.file.content)
        if version != _INDEX_VERSION:
            raise self._damaged(f"it claims version {version} of the format, not {_INDEX_VERSION}")
        if code not in _TYPE_NAMES:
            raise self._damaged(f"{code} is not the code of an element type")
        self.dtype = np.dtype(_TYPE_NAMES[code])
        self._units_per_token = self.dtype.itemsize if is_mmap else 1
        parse = self._parse_mmap if is_mmap else self._parse_lazy
        self.sizes, self.starts, self.doc_idx = parse(*counts)

    def _parse_mmap(self, items: int, entries: int) -> Sequence[np.ndarray]:
        layout = [("<i4", items), ("<i8", items), ("<i8", entries)]
        if len(self.file.content) == _MMAP_HEADER.size + 13 * items + 8 * entries:
            layout.append(("i1", items))
        return self._arrays(_MMAP_HEADER.size, layout)[:3]

    def _parse_lazy(
        self, size: int, items: int, lengths: int, entries: int
    ) -> Sequence[np.ndarray]:
        layout = [("<i8", items + 1), ("<i8", items + 1), ("<i8", lengths), ("<i8", entries)]
        _, starts, sizes, doc_idx = self._arrays(_LAZY_HEADER.size, layout)
        if size != self.dtype.itemsize:
            raise self._damaged(f"it gives {size} bytes as the size of {self.dtype}")
        if lengths != items:
            raise UsageError(
                f"{self._path} holds items with several dimensions.\n"
                "Only sequences of ids can be read."
            )
        return sizes, starts[:-1], doc_idx

    def _arrays(self, offset: int, layout: list[tuple[str, int]]) -> list[np.ndarray]:
        content, arrays = self.file.content, []
        expected = offset + sum(np.dtype(dtype).itemsize * count for dtype, count in layout)
        if len(content) != expected:
            raise self._damaged(
                f"it has {len(content):,} bytes where its header implies {expected:,}"
            )
        for dtype, count in layout:
            arrays.append(np.frombuffer(content, dtype, count, offset))
            offset += arrays[-1].nbytes
        return arrays

    def check(self) -> None:
        """Refuse items that do not lie back to back, and documents that are out of order."""
        for items, starts in _starts_in_pieces(self.sizes, self._units_per_token):
            if (wrong := (self.starts[items] != starts) | (self.sizes[items] < 0)).any():
                item = items.start + int(wrong.argmax())
                raise self._damaged(f"the lengths and the starts disagree at item {item}")
        table = self.doc_idx
        is_in_range = not len(table) or (table[0] == 0 and table[-1] <= len(self.sizes))
        if not is_in_range or (table[1:] < table[:-1]).any():
            raise self._damaged("its table of documents is out of order or out of range")

    def first_token(self, item: int) -> int:
        return self.starts.item(item) // self._units_per_token

    def _damaged(self, symptom: str) -> UsageError:
        return UsageError(f"{self._path} is cut off or damaged: {symptom}.\n{REBUILD}")


def write_index(
    file: BinaryIO, impl: str, dtype: np.dtype, sizes: np.ndarray, doc_idx: np.ndarray
) -> None:
    def write(values: np.ndarray, stored_as: str = "<i8") -> None:
        file.write(np.ascontiguousarray(values, stored_as).data)

    head, items = (_INDEX_VERSION, CODE_OF_DTYPE[dtype]), len(sizes)
    if impl == "mmap":
        file.write(_MMAP_HEADER.pack(_MMAP_MAGIC, *head, items, len(doc_idx)))
        write(sizes, "<i4")
        for _, starts in _starts_in_pieces(sizes, dtype.itemsize):
            write(starts)
    else:
        counts = dtype.itemsize, items, items, len(doc_idx)
        file.write(_LAZY_HEADER.pack(_LAZY_MAGIC, *head, *counts))
        write(np.arange(items + 1))
        write(np.append(0, np.cumsum(sizes, dtype=np.int64)))
        write(sizes)
    write(doc_idx)


def _starts_in_pieces(sizes: np.ndarray, unit: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Where items of these sizes begin if they lie back to back, at `unit` for each token."""
    position = 0
    for first in range(0, len(sizes), _ITEMS_AT_A_TIME):
        items = slice(first, first + _ITEMS_AT_A_TIME)
        ends = position + np.cumsum(sizes[items], dtype=np.int64)
        yield items, (ends - sizes[items]) * unit
        position = int(ends[-1])


@dataclass(frozen=True)
class DataRecord:
    tokenizer: dict[str, Any]
    """As `Tokenizer.identity` gives it. Version 1 has no `bos`, `merges` or `v25_merges`."""
    tokenizer_files: dict[str, str]
    """Where they were, from the data's folder, by the attribute of `args` that names each."""
    append_eod: bool
    idx_crc32: int
    bin_crc32: int
    mask_crc32: int | None = None
    """Of conversations, whose `tokenizer` has the `chat_template` that they were rendered with."""
    shard: dict[str, Any] | None = None
    """Its `number`; a digest of the `corpus` and the flags, which all shards of a set share; and an
    `input_version` that changes when its own input files do, if their store tells that."""

    @property
    def chat_template(self) -> str | None:
        return self.tokenizer.get("chat_template")


def write_record(
    prefix: StrPath,
    tokenizer: dict[str, Any],
    tokenizer_files: dict[str, str],
    append_eod: bool,
    shard: dict[str, Any] | None = None,
) -> None:
    """Describe the finished files with this prefix."""
    checksums = checksum_of(index_file_path(prefix)), checksum_of(data_file_path(prefix))
    mask = checksum_of(path) if os.path.exists(path := mask_file_path(prefix)) else None
    record = DataRecord(tokenizer, tokenizer_files, append_eod, *checksums, mask, shard)
    version = _VERSION_FOR_TEXT if mask is None else _VERSION_FOR_CONVERSATIONS
    stored: dict[str, Any] = {"version": _RECORD_VERSION if shard else version}
    stored |= {name: value for name, value in asdict(record).items() if value is not None}
    if mask is None:
        stored["tokenizer"].pop("chat_template", None)
    content = json.dumps(stored, indent=2)
    Path(record_file_path(prefix)).write_text(content + "\n", encoding="utf-8")


def read_record(prefix: StrPath) -> DataRecord | None:
    if not os.path.exists(path := record_file_path(prefix)):
        return None
    with open_for_reading(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError):
            content = None
    version = content.get("version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > _RECORD_VERSION:
        raise UsageError(
            f"{path} has version {version}, and this release reads up to {_RECORD_VERSION}.\n"
            "Upgrade, or delete that file to use the data unchecked."
        )
    forms = _RECORD_FORMS.get(version, ()) if isinstance(version, int) else ()
    types = next((form for form in forms if form.keys() <= content.keys()), None)
    if not (
        types
        and _has(content, types)
        and ("shard" not in types or _has(content["shard"], _SHARD_FIELDS))
        and _has(content["tokenizer"], _TOKENIZER_FIELDS)
        and all(isinstance(content["tokenizer"].get(n) or 0, int) for n in _NUMBERS_SINCE_VERSION_2)
        and isinstance(content["tokenizer"].get("chat_template", ""), str)
        and all(isinstance(file, str) for file in content["tokenizer_files"].values())
    ):
        raise UsageError(
            f"{path} is not the record of a data set, or is damaged.\n"
            "Copy it again, or delete it to use the data unchecked."
        )
    return DataRecord(**{name: content[name] for name in types})


def _has(content: dict[str, Any], types: dict[str, Any]) -> bool:
    return all(name in content and isinstance(content[name], kind) for name, kind in types.items())


def relative_paths(files: Mapping[str, str], prefix: StrPath) -> dict[str, str]:
    """Those of `files` that exist, as the record of the data set `prefix` names them."""
    folder = os.path.realpath(os.path.dirname(prefix))
    return {name: os.path.relpath(p, folder) for name, p in files.items() if os.path.exists(p)}


def recorded_paths(record: DataRecord, prefix: StrPath) -> dict[str, str]:
    """The reverse of `relative_paths`."""
    folder = os.path.realpath(os.path.dirname(prefix))
    paths = record.tokenizer_files.items()
    return {name: os.path.normpath(os.path.join(folder, path)) for name, path in paths}


def checksum_of(path: str) -> int:
    checksum = 0
    for block in read_blocks(path):
        checksum = zlib.crc32(block, checksum)
    return checksum
