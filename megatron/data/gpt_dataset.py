"""GPT samples from token files, in v2.5's order."""

import operator
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
from torch.utils.data import Dataset

from megatron.console import print_rank_0
from megatron.data._cache import cached_index
from megatron.data._sample_index import EpochPlan, build_sample_index
from megatron.data._settings import setting
from megatron.data._vocabulary import check_file, check_ids
from megatron.data.blendable_dataset import BlendableDataset
from megatron.data.dataset_utils import (
    _split_shares,
    get_datasets_weights_and_num_samples,
    get_train_valid_test_split_,
)
from megatron.data.indexed_dataset import IndexedCachedDataset, TokenReader, open_dataset
from megatron.data.indexed_dataset._files import StrPath
from megatron.errors import UsageError

__all__ = ["GPTDataset", "build_train_valid_test_datasets"]

_SPLITS = ("train", "valid", "test")


class GPTDataset(Dataset[dict[str, np.ndarray]]):
    """At least `num_samples` shuffled samples of `seq_length + 1` tokens, as `{"text": ids}`.

    `documents` lists the items of `indexed_dataset` to use. They are repeated for as many whole
    epochs as the request takes. The order depends on the request as well as on the seed.
    """

    def __init__(
        self,
        name: str,
        data_prefix: StrPath,
        documents: np.ndarray | Sequence[int],
        indexed_dataset: TokenReader,
        num_samples: int,
        seq_length: int,
        seed: int,
        *,
        cache_path: StrPath | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self.name = name
        self.data_prefix = data_prefix
        self.indexed_dataset = indexed_dataset
        self._seed = seed
        self._vocab_size = setting("trained_vocab_size", vocab_size)

        documents, sizes = np.asarray(documents, np.int64), indexed_dataset.sizes
        if len(documents) and not 0 <= documents.min() <= documents.max() < len(sizes):
            raise IndexError(f"{data_prefix} has only the documents 0 to {len(sizes) - 1}")
        lengths = sizes[documents]
        self.plan = EpochPlan(int(lengths.sum(dtype=np.int64)), int(seq_length), int(num_samples))
        self._check_plan(len(documents))
        self.fingerprint = f"{len(documents)}:{zlib.crc32(lengths.astype('<i8').tobytes()):08x}"
        """Stands for the documents' lengths, on which the order depends, wherever the files are."""
        self._index = cached_index(
            partial(build_sample_index, documents, sizes, self.plan, seed),
            kind="gpt",
            names=("documents", "starts", "order"),
            inputs=(documents, lengths, num_samples, seq_length, seed),
            entries=self.plan.epochs * len(documents) + self.plan.samples,
            cache_path=cache_path,
            data_prefix=data_prefix,
        )

    def one_epoch(self) -> "GPTDataset":
        """The samples of a single pass over the same documents."""
        return GPTDataset(
            self.name,
            self.data_prefix,
            np.unique(self.doc_idx),
            self.indexed_dataset,
            num_samples=1,
            seq_length=self.plan.seq_length,
            seed=self._seed,
            vocab_size=self._vocab_size,
        )

    @property
    def doc_idx(self) -> np.ndarray:
        """The documents of all epochs, in the order in which they are joined."""
        return self._index.arrays[0]

    @property
    def sample_idx(self) -> np.ndarray:
        """[len + 1, 2]: where each sample starts, as a place in `doc_idx` and an offset."""
        return self._index.arrays[1]

    @property
    def shuffle_idx(self) -> np.ndarray:
        """The row of `sample_idx` that each entry reads."""
        return self._index.arrays[2]

    def __len__(self) -> int:
        return len(self.shuffle_idx)

    def __getitem__(self, idx: SupportsIndex) -> dict[str, np.ndarray]:
        place, offset = self.sample_idx[self.shuffle_idx[operator.index(idx)]].tolist()
        pieces, needed = [], self.plan.seq_length + 1
        while needed:
            document = self.doc_idx.item(place)
            length = min(self.indexed_dataset.sizes.item(document) - offset, needed)
            pieces.append(self.indexed_dataset.get(document, offset, length))
            place, offset, needed = place + 1, 0, needed - length
        ids = np.concatenate(pieces).astype(np.int64, copy=False)
        if self._vocab_size is not None:
            check_ids(ids, self._vocab_size, self.data_prefix)
        return {"text": ids}

    def _check_plan(self, documents: int) -> None:
        plan, split = self.plan, f"{self.name} split of {self.data_prefix}"
        if plan.request and not plan.samples_in(1):
            raise UsageError(
                f"The {split} {_describe_shortage(documents, plan)}.\n"
                "Use more data or a smaller --seq-length."
            )
        index_bytes = 4 * plan.epochs * documents + 12 * plan.samples
        if index_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise UsageError(
                f"{plan.request:,} samples take {plan.epochs:,} epochs of the {split}, and an "
                f"index of {index_bytes / 2**30:,.0f} GiB, which is more than this host's memory.\n"
                "Check --train-iters, --eval-iters and --global-batch-size."
            )


@dataclass(frozen=True)
class _Source:
    """One prefix of `--data-path`, with its documents and its request for each split."""

    reader: TokenReader
    weight: float
    requests: Sequence[int]
    boundaries: Sequence[int]

    def documents(self, split: int) -> range:
        return range(max(self.boundaries[split], 0), self.boundaries[split + 1])

    def shortage(self, split: int, seq_length: int) -> str | None:
        """Why the split cannot give a sample, or None if it can."""
        documents = self.documents(split)
        first = documents.start
        tokens = int(self.reader.sizes[first : first + len(documents)].sum(dtype=np.int64))
        plan = EpochPlan(tokens, seq_length, self.requests[split])
        if plan.samples_in(1):
            return None
        return (
            f"the {_SPLITS[split]} split of {self.reader.path} (of {len(self.reader):,} documents "
            f"in all) {_describe_shortage(len(documents), plan)}"
        )


def build_train_valid_test_datasets(
    data_prefix: Sequence[StrPath | float] | StrPath,
    data_impl: str,
    splits_string: str,
    train_valid_test_num_samples: Sequence[int],
    seq_length: int,
    seed: int,
    skip_warmup: bool,
    *,
    cache_path: StrPath | None = None,
    vocab_size: int | None = None,
) -> tuple[GPTDataset | BlendableDataset | None, ...]:
    """The train, valid and test data of `--data-path`. A split with no samples is None.

    Any ranks may call this, at any time: it does not communicate. `cache_path` defaults to
    `--data-cache-path`. Ids must be below `vocab_size`, by default the number that the run trains.
    """
    vocab_size = setting("trained_vocab_size", vocab_size)
    shares = _split_shares(splits_string)
    prefixes, weights, requests = _parse_data_path(data_prefix, train_valid_test_num_samples)
    sources = []
    for prefix, weight, source_requests in zip(prefixes, weights, requests, strict=True):
        reader = _open_for_training(prefix, data_impl, skip_warmup, vocab_size)
        boundaries = get_train_valid_test_split_(splits_string, len(reader))
        sources.append(_Source(reader, weight, source_requests, boundaries))

    def build(split: int, usable: list[_Source]) -> GPTDataset | BlendableDataset | None:
        datasets = [
            GPTDataset(
                _SPLITS[split],
                source.reader.path,
                np.arange(source.documents(split).start, source.documents(split).stop),
                source.reader,
                source.requests[split],
                seq_length,
                seed,
                cache_path=cache_path,
                vocab_size=vocab_size,
            )
            for source in usable
        ]
        if not datasets or len(sources) == 1:
            return datasets[0] if datasets else None
        return BlendableDataset(datasets, [s.weight for s in usable], cache_path=cache_path)

    # All splits are checked before the first index is built, so that a refusal comes quickly.
    usable = [
        _usable_sources(sources, split, seq_length, splits_string, wanted=share > 0 and request > 0)
        for split, (share, request) in enumerate(
            zip(shares, train_valid_test_num_samples, strict=True)
        )
    ]
    return tuple(build(split, usable[split]) for split in range(len(_SPLITS)))


def _parse_data_path(
    data_prefix: Any, requests: Sequence[int]
) -> tuple[list[str], list[float], list[list[int]]]:
    if not data_prefix:
        raise UsageError("--data-path is missing.\nGive the prefix of a .bin and an .idx file.")
    entries = [data_prefix] if isinstance(data_prefix, str | os.PathLike) else data_prefix
    if len(entries) == 1:
        return [os.fspath(entries[0])], [1.0], [list(requests)]
    return get_datasets_weights_and_num_samples(entries, requests)


def _open_for_training(
    prefix: str, data_impl: str, skip_warmup: bool, vocab_size: int | None
) -> TokenReader:
    reader = open_dataset(prefix, data_impl, skip_warmup)
    if vocab_size is not None:
        check_file(reader, vocab_size)
    # Only when asked by name: `infer` picks this reader too, for data of any size.
    if data_impl == "cached" and isinstance(reader, IndexedCachedDataset):
        reader.prefetch(range(len(reader)))
    return reader


def _usable_sources(
    sources: list[_Source], split: int, seq_length: int, splits_string: str, wanted: bool
) -> list[_Source]:
    """The sources that make up a split; none if it is to be skipped."""
    shortages = [(source, source.shortage(split, seq_length)) for source in sources]
    usable = [source for source, shortage in shortages if not shortage]
    shortage = next((text for source, text in shortages if text and source.weight), None)
    if shortage is None:
        return usable
    # Going on with only some of the sources would quietly measure another mix.
    if wanted and (_SPLITS[split] == "train" or any(source.weight for source in usable)):
        raise UsageError(
            f"With --split {splits_string}, {shortage}.\n"
            "Give that split a larger share or more data, or use a smaller --seq-length."
        )
    if wanted:
        print_rank_0(f"warning: with --split {splits_string}, {shortage}; it is skipped.")
    return []


def _describe_shortage(documents: int, plan: EpochPlan) -> str:
    if documents == 0:
        return "has no documents"
    return f"has {plan.tokens_per_epoch:,} tokens, and one sample takes {plan.seq_length + 1:,}"
