"""Which entries of a data set each data-parallel rank reads, and the loader that fetches them."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Sampler

from megatron import mpu
from megatron.data.batches import collate_of
from megatron.data.state import DataState, current_state, has_first_rules, setting
from megatron.errors import UsageError
from megatron.mpu.random import derive_seed
from megatron.runtime import device

_FEISTEL_ROUNDS = 4
_POSITIONS_AT_A_TIME = 1 << 20


@dataclass(frozen=True)
class Shuffle:
    """The order of `--dataloader-type cyclic`: one shuffle of all `size` entries after another.

    An entry follows from its position in the run alone, so any layout can read any such order.
    Without a `seed` it is that of older runs, in which the epoch's number is the seed. With
    `data_sharding` too, it is v2.5's on the layout named here: each rank shuffled a range of its
    own, and entries that did not fill a microbatch on every rank were never read.
    """

    size: int
    micro_batch_size: int = 1
    data_parallel_size: int = 1
    data_sharding: bool = False
    seed: int | None = None

    @classmethod
    def of_run(cls, size: int, state: DataState, seed_flag: int) -> "Shuffle":
        if state.cyclic_layout:
            return cls(size, **state.cyclic_layout)
        return cls(size, seed=state.order_seed(seed_flag))

    @property
    def period(self) -> int:
        """The samples of an epoch."""
        return self.size // self._block * self._block

    def entries(self, positions: Sequence[int] | np.ndarray) -> np.ndarray:
        epochs, places = np.divmod(np.asarray(positions, np.int64), self.period)
        entries = np.empty_like(places)
        for epoch in range(epochs.min(), epochs.max() + 1):
            entries[epochs == epoch] = self._in_epoch(epoch, places[epochs == epoch])
        return entries

    def times_read(self, consumed: int) -> tuple[int, np.ndarray]:
        """The last epoch that `consumed` samples reach, and how often they have each entry.

        Epochs count from 0, so an entry was read in the last if its count is above that number.
        """
        epochs = (consumed - 1) // self.period
        times = np.zeros(self.size, np.min_scalar_type(epochs + 1))
        times[: self.period] = epochs
        for first in range(epochs * self.period, consumed, _POSITIONS_AT_A_TIME):
            times[self.entries(np.arange(first, min(first + _POSITIONS_AT_A_TIME, consumed)))] += 1
        return epochs, times

    @property
    def _block(self) -> int:
        block = self.micro_batch_size * self.data_parallel_size
        return block if self.data_sharding and block <= self.size else 1

    def _in_epoch(self, epoch: int, places: np.ndarray) -> np.ndarray:
        if self.seed is not None:
            return _permuted(places, self.size, derive_seed(self.seed, "cyclic", epoch))
        micro = min(self.micro_batch_size, self._block)
        shard_size = self.period // self._block * micro
        turn, in_block = np.divmod(places, self._block)
        rank, in_microbatch = np.divmod(in_block, micro)
        return rank * shard_size + _v25_order(shard_size, epoch)[turn * micro + in_microbatch]


@lru_cache(maxsize=4)  # Train and validation data may each be at the turn of an epoch.
def _v25_order(size: int, epoch: int) -> np.ndarray:
    generator = torch.Generator().manual_seed(epoch)
    return torch.randperm(size, generator=generator, device="cpu").numpy()


def _permuted(places: np.ndarray, size: int, key: int) -> np.ndarray:
    """A random permutation of `range(size)` at `places`, with no table, whatever the size.

    A Feistel network permutes a square of at least `size` cells. A result that falls outside the
    range goes through it again.
    """
    side = math.isqrt(size - 1) + 1
    row, column = np.divmod(places.astype(np.uint64), side)
    for step in range(_FEISTEL_ROUNDS):
        row = (row + _hashed(column + (key + 2 * step * side)) % side) % side
        column = (column + _hashed(row + (key + (2 * step + 1) * side)) % side) % side
    entries = (row * side + column).astype(np.int64)
    if (outside := entries >= size).any():
        entries[outside] = _permuted(entries[outside], size, key)
    return entries


def _hashed(values: np.ndarray) -> np.ndarray:
    """The mixing function of SplitMix64."""
    values = (values ^ (values >> 30)) * 0xBF58476D1CE4E5B9
    values = (values ^ (values >> 27)) * 0x94D049BB133111EB
    return values ^ (values >> 31)


@dataclass(eq=False)
class _MicrobatchSampler(Sampler[list[int]]):
    """Yields one rank's microbatches. A *block* is one microbatch for every rank."""

    total_samples: int
    consumed_samples: int
    micro_batch_size: int
    data_parallel_rank: int
    data_parallel_size: int

    def _check(self, needs_whole_block: bool) -> None:
        size, rank, ranks = self.micro_batch_size, self.data_parallel_rank, self.data_parallel_size
        if size < 1 or self.consumed_samples < 0:
            raise UsageError(
                f"A sampler cannot take microbatches of {size} from sample {self.consumed_samples} "
                "on.\nThe size must be 1 or more, and the sample 0 or more."
            )
        if not 0 <= rank < ranks:
            raise UsageError(
                f"There is no data-parallel rank {rank} among {ranks}.\nRanks count from 0."
            )
        if needs_whole_block and self.total_samples < self._block_size:
            raise UsageError(
                f"A data set of {self.total_samples:,} samples is too small for "
                f"--micro-batch-size {size} at a data-parallel size of {ranks}.\n"
                "Use more data or a smaller --micro-batch-size."
            )

    def __len__(self) -> int:
        """The number of samples, as in v2.5, and not of microbatches."""
        return self.total_samples

    @property
    def _block_size(self) -> int:
        return self.micro_batch_size * self.data_parallel_size

    def _own_part(self, block_start: int) -> range:
        first = block_start + self.data_parallel_rank * self.micro_batch_size
        return range(first, first + self.micro_batch_size)


@dataclass(eq=False)
class MegatronPretrainingSampler(_MicrobatchSampler):
    """`--dataloader-type single`: one pass, in order, from `consumed_samples` on.

    Without `drop_last`, every rank yields its part of a last incomplete block, even if that part
    is empty, so that all ranks take the same number of steps.
    """

    drop_last: bool = True

    def __post_init__(self) -> None:
        self._check(needs_whole_block=self.drop_last)
        if not self._block_starts():
            raise UsageError(
                f"The data set is used up: {self.consumed_samples:,} of its {len(self):,} samples "
                f"have been read, and a microbatch on every rank takes {self._block_size:,}.\n"
                "Use more data, or --dataloader-type cyclic to go through it again."
            )

    def __iter__(self) -> Iterator[list[int]]:
        for start in self._block_starts():
            yield [entry for entry in self._own_part(start) if entry < self.total_samples]

    def _block_starts(self) -> range:
        last_start = self.total_samples - (self._block_size if self.drop_last else 1)
        return range(self.consumed_samples, last_start + 1, self._block_size)


@dataclass(eq=False)
class MegatronPretrainingRandomSampler(_MicrobatchSampler):
    """`--dataloader-type cyclic`: each iteration yields the rest of an epoch, in shuffled order.

    With `data_sharding` the order is v2.5's: each rank shuffles a range of its own. Without it, the
    ranks take turns at shuffles of the whole data set. A `shuffle` takes the place of both.
    """

    data_sharding: bool = True
    shuffle: Shuffle | None = None

    def __post_init__(self) -> None:
        self._check(needs_whole_block=True)

    def __iter__(self) -> Iterator[list[int]]:
        """The blocks that begin in this epoch. The last may reach into the next."""
        layout = self.micro_batch_size, self.data_parallel_size, self.data_sharding
        shuffle = self.shuffle or Shuffle(self.total_samples, *layout)
        epoch_end = (self.consumed_samples // shuffle.period + 1) * shuffle.period
        for start in range(self.consumed_samples, epoch_end, self._block_size):
            self.consumed_samples += self._block_size
            yield shuffle.entries(self._own_part(start)).tolist()


def build_pretraining_data_loader(
    dataset: Any,
    consumed_samples: int,
    *,
    micro_batch_size: int | None = None,
    dataloader_type: str | None = None,
    num_workers: int | None = None,
    data_sharding: bool | None = None,
    seed: int | None = None,
    data_parallel_rank: int | None = None,
    data_parallel_size: int | None = None,
) -> DataLoader[Any] | None:
    """This rank's microbatches of `dataset` from `consumed_samples` on, or None for None.

    What is left out comes from the run's flags and process groups. Outside a run, only
    `micro_batch_size` is needed. `seed` seeds the workers' generators. The `cyclic` order is the
    run's own; outside a run, or with `data_sharding` given, it is the sampler's of that setting.
    """
    if dataset is None:
        return None
    # In an older run, a script's own sizes were part of the order.
    has_own_sizes = has_first_rules() and (micro_batch_size or data_parallel_size)
    state = current_state() if data_sharding is None and not has_own_sizes else None
    micro_batch_size = setting("micro_batch_size", micro_batch_size)
    if micro_batch_size is None:
        raise UsageError(
            "The data loader has no micro-batch size.\n"
            "Pass micro_batch_size, or call initialize_megatron() first."
        )
    if data_parallel_rank is None:
        data_parallel_rank = mpu.get_data_parallel_rank()
    if data_parallel_size is None:
        data_parallel_size = mpu.get_data_parallel_world_size()
    dataloader_type = setting("dataloader_type", dataloader_type, "single")
    num_workers = setting("num_workers", num_workers, 0)

    sizes = len(dataset), consumed_samples, micro_batch_size, data_parallel_rank, data_parallel_size
    sampler: _MicrobatchSampler
    if dataloader_type == "single":
        sampler = MegatronPretrainingSampler(*sizes)
    elif dataloader_type == "cyclic":
        data_sharding = setting("data_sharding", data_sharding, True)
        shuffle = Shuffle.of_run(len(dataset), state, setting("seed", default=0)) if state else None
        sampler = MegatronPretrainingRandomSampler(*sizes, data_sharding, shuffle)
    else:
        raise UsageError(
            f"--dataloader-type {dataloader_type} is unknown.\nChoose single or cyclic."
        )
    seed = setting("seed", seed, 0) + data_parallel_rank
    return make_loader(dataset, sampler, num_workers, seed, persistent=dataloader_type == "cyclic")


def make_loader(
    dataset: Any,
    microbatches: Iterable[list[int]],
    num_workers: int,
    seed: int,
    persistent: bool = False,
) -> DataLoader[Any]:
    """A loader of the given entries. The workers' seeds follow from `seed` and their numbers."""
    return _Loader(
        dataset,
        batch_sampler=microbatches,
        collate_fn=collate_of(dataset),
        num_workers=num_workers,
        persistent_workers=num_workers > 0 and persistent,
        pin_memory=device.is_accelerator(),
        # Without a generator of its own, every new iterator would draw from the global one.
        generator=torch.Generator().manual_seed(seed),
        worker_init_fn=_leave_signals_to_the_rank,
        multiprocessing_context=_start_method() if num_workers else None,
    )


def _start_method() -> str | None:
    """Python's own, unless that is a fork server, as on Linux from 3.14.

    A server's workers would lack the globals that scripts' data sets read. They would also not be
    the rank's children, so they would ignore its SIGTERM, and it would wait for them forever.
    """
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" else method


class _Loader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """Do not warn of more workers than cores: these mostly wait, for the disk or the step."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        batches = super().__iter__()
        return _with_short_errors(batches) if self.num_workers else batches


def _with_short_errors(batches: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from batches
    except UsageError as error:
        # PyTorch raises a worker's error again with the worker's whole traceback as its message.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].rstrip("\n")
        raise UsageError(message) from None


def _leave_signals_to_the_rank(worker_id: int) -> None:
    """Terminals and schedulers signal all of a job's processes, yet its last step needs data.

    SIGTERM from the rank itself still ends the worker, as that is how PyTorch cleans up.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):  # macOS has none
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_obey_only, args=(os.getppid(),), daemon=True).start()


def _obey_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
