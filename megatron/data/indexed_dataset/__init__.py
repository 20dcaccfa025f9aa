"""Token data on disk: `<prefix>.bin` holds the ids, `<prefix>.idx` says where each item lies.

The files are those of Megatron-LM v2.5, byte for byte. Nothing here imports PyTorch.
"""

import numpy as np

from megatron.data.indexed_dataset._builders import IndexedDatasetBuilder, MMapIndexedDatasetBuilder
from megatron.data.indexed_dataset._files import (
    StrPath,
    data_file_path,
    describe_missing_files,
    index_file_path,
)
from megatron.data.indexed_dataset._index import stored_impl
from megatron.data.indexed_dataset._readers import (
    IndexedCachedDataset,
    IndexedDataset,
    MMapIndexedDataset,
    TokenReader,
)
from megatron.errors import UsageError

__all__ = [
    "IndexedCachedDataset",
    "IndexedDataset",
    "IndexedDatasetBuilder",
    "MMapIndexedDataset",
    "MMapIndexedDatasetBuilder",
    "TokenReader",
    "data_file_path",
    "dataset_exists",
    "index_file_path",
    "infer_dataset_impl",
    "make_builder",
    "make_dataset",
    "open_dataset",
]

_UINT16_VOCABULARY_LIMIT = 65500  # v2.5's threshold, a little short of 2**16


def open_dataset(path: StrPath, impl: str = "infer", skip_warmup: bool = True) -> TokenReader:
    """The reader `impl` on the files with the prefix `path`. Any fault is a `UsageError`."""
    if impl == "infer":
        impl = stored_impl(path)
    if impl == "mmap":
        return MMapIndexedDataset(path, skip_warmup)
    if impl == "lazy":
        return IndexedDataset(path)
    if impl == "cached":
        return IndexedCachedDataset(path)
    raise UsageError(f"--data-impl {impl} is unknown.\nChoose infer, mmap, lazy or cached.")


def make_dataset(path: StrPath, impl: str, skip_warmup: bool = False) -> TokenReader | None:
    """As `open_dataset`, but missing files give a printed message and None."""
    if problem := describe_missing_files(path):
        print(problem)
        return None
    return open_dataset(path, impl, skip_warmup)


def make_builder(
    out_file: StrPath, impl: str, vocab_size: int | None = None
) -> MMapIndexedDatasetBuilder | IndexedDatasetBuilder:
    """A builder that writes the `.bin` file `out_file`, in two bytes an id where that is enough."""
    if impl == "mmap":
        is_small = vocab_size is not None and vocab_size < _UINT16_VOCABULARY_LIMIT
        return MMapIndexedDatasetBuilder(out_file, np.uint16 if is_small else np.int32)
    if impl in ("lazy", "cached"):
        return IndexedDatasetBuilder(out_file)
    raise UsageError(f"--dataset-impl {impl} is unknown.\nChoose mmap, lazy or cached.")


def infer_dataset_impl(path: StrPath) -> str | None:
    """`mmap` or `cached`, by the index's header. If it is neither, prints why and gives None."""
    try:
        return stored_impl(path)
    except UsageError as error:
        print(error)
        return None


def dataset_exists(path: StrPath, impl: str) -> bool:
    """Whether both files are there. Their names are the same for every `impl`."""
    return describe_missing_files(path) is None
