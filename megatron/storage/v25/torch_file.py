"""PyTorch's file format: read without running code from it, and written lazily.

`torch.save` wants every tensor at once, and one rank's file can hold a whole model with its
optimizer. It is also free to name helpers that the PyTorch of 2021 lacks.
"""

import io
import pickle
import re
import struct
import tempfile
import zipfile
import zlib
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.runtime.outputs import synced_file, writing
from megatron.runtime.placement import Shape
from megatron.storage.checkpoint import damaged, reading


class _LossScaler:
    """An inert stand-in for the loss scalers that old 16-bit optimizers pickled whole."""


_reconstruct_array = np.empty(0).__reduce__()[0]

# Beyond the tensors, dtypes and containers that PyTorch itself allows.
_ALLOWED: list[Any] = [
    Namespace,
    np.ndarray,
    np.dtype,
    type(np.dtype(np.uint32)),  # of NumPy's generator state
    (_reconstruct_array, "numpy._core.multiarray._reconstruct"),
    (_reconstruct_array, "numpy.core.multiarray._reconstruct"),
    *(
        (_LossScaler, f"{package}fp16.loss_scaler.{name}")
        for package in ("", "megatron.")
        for name in ("LossScaler", "DynamicLossScaler")
    ),
]


def can_map(path: Path) -> bool:
    """Whether it is a zip file, as PyTorch has written since 1.6."""
    return _starts_with(path, b"PK\x03\x04")


def check_archive(path: Path, with_tensors: bool = True) -> bool:
    """Compare a file with its zip's checksums, which `torch.load` ignores. False if it has none."""
    if not can_map(path):
        return False
    with reading(path):
        try:
            archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return False  # if PyTorch opens it, this proves only that the two readers differ
        with archive:
            records = archive.infolist()
            if not any(record.CRC for record in records):
                return False  # `torch.serialization.set_crc32_options` can turn them off
            for record in records:
                is_wanted = with_tensors or not re.search("/data/[^/]+$", record.filename)
                if is_wanted and not _matches_checksum(archive, record):
                    raise damaged(path, f"does not match its checksum in {record.filename}")
    return True


def _matches_checksum(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    if record.header_offset < 0:  # seeking there would look like a failure of the disk
        return False
    try:
        with archive.open(record) as stream:
            while stream.read(1 << 20):
                pass
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError, zlib.error):
        return False
    return True


def _starts_with(path: Path, magic: bytes) -> bool:
    with reading(path), path.open("rb") as stream:
        return stream.read(len(magic)) == magic


def load_file(path: Path) -> dict[str, Any]:
    """The saved dictionary, with its tensors on the CPU and, if possible, still on the disk.

    All but the tensors' values have been checked.
    """
    check_archive(path, with_tensors=False)
    mmap = can_map(path)
    # On leaving, `safe_globals` would also withdraw what the user's script has allowed.
    already_allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([x for x in _ALLOWED if x not in already_allowed]):
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle can fail in any way at all.
        refused = re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise UsageError(
                f"{path} needs {refused[1] or refused[2]}, which is not on the list of what a "
                "checkpoint may hold, since loading it could run code.\nIf you trust the file, "
                "remove that object where the file was made and save it again."
            ) from error
        if "not in the zipfile format" in str(error) and _starts_with(path, pickle.PROTO):
            raise UsageError(
                f"{path} has the format of PyTorch before 1.6, which this PyTorch cannot load "
                "without running its code.\nUnder PyTorch 2.13, convert it once: "
                "megatron convert-checkpoint --to megatron."
            ) from error
        problem = f"is cut off or is not a PyTorch file ({type(error).__name__})"
        raise damaged(path, problem) from error
    if not isinstance(state, dict):
        raise damaged(path, f"holds a {type(state).__name__}, not a checkpoint's dictionary")
    return state


def moved_to_disk(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, mapped from a temporary file that goes away with them."""
    with writing(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile() as file:
        torch.save(tensors, file)
        file.flush()
        return torch.load(file.name, weights_only=True, mmap=True)


STORAGE_TYPES = {
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
}

_ALIGNMENT = 64
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES, _FIELD_HEADER_BYTES = 30, 20, 4


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """Stands for a tensor in what is saved. `load` is called when its bytes are written."""

    shape: Shape
    dtype: torch.dtype
    load: Callable[[], Tensor]

    def __reduce__(self) -> tuple[Any, ...]:
        strides = tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        hooks: OrderedDict[int, Any] = OrderedDict()
        arguments = (_StorageOf(self), 0, self.shape, strides, False, hooks)
        return torch._utils._rebuild_tensor_v2, arguments


@dataclass(frozen=True)
class _StorageOf:
    tensor: LazyTensor


class _Pickler(pickle.Pickler):
    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, protocol=2)
        self.tensors: list[LazyTensor] = []

    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if not isinstance(value, _StorageOf):
            return None
        key, tensor = str(len(self.tensors)), value.tensor
        self.tensors.append(tensor)
        return "storage", STORAGE_TYPES[tensor.dtype], key, "cpu", prod(tensor.shape)


def save_file(path: Path, state: dict[str, Any]) -> None:
    """Write and sync `state`, whose tensors are all lazy, in the zip format of PyTorch 1.6."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(state)
    with synced_file(path) as stream, zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, data: memoryview) -> None:
            _add_record(archive, stream.tell(), f"{path.stem}/{name}", data)

        add("data.pkl", pickled.getbuffer())
        for key, tensor in enumerate(pickler.tensors):
            add(f"data/{key}", tensor.load().flatten().view(torch.uint8).numpy().data)
        add("version", memoryview(b"3\n"))


def _add_record(archive: zipfile.ZipFile, position: int, name: str, data: memoryview) -> None:
    """A field of padding aligns the data, as readers that map the file need."""
    zip64 = len(data) >= 1 << 30  # below `zipfile`'s own limit, so the header's size is known
    header = _LOCAL_HEADER_BYTES + len(name) + _FIELD_HEADER_BYTES + zip64 * _ZIP64_FIELD_BYTES
    padding = -(position + header) % _ALIGNMENT
    record = zipfile.ZipInfo(name)
    record.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
    with archive.open(record, "w", force_zip64=zip64) as target:
        target.write(data)
