import multiprocessing
import os
import warnings
from functools import partial
from itertools import chain, islice, repeat

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from megatron import mpu
from megatron.data.data_samplers import MegatronPretrainingRandomSampler as Cyclic
from megatron.data.data_samplers import MegatronPretrainingSampler as Single
from megatron.data.data_samplers import Shuffle, build_pretraining_data_loader
from megatron.errors import UsageError
from tests.datasets.support import TABLES, build, counting_documents, texts, write_data
from tests.support.ranks import run_ranks


def endless(iterable):
    return chain.from_iterable(repeat(iterable))


def microbatches(make_sampler, ranks, blocks):
    """What all ranks read, in the order of one process."""
    streams = [islice(endless(make_sampler(rank)), blocks) for rank in range(ranks)]
    return list(chain.from_iterable(zip(*streams, strict=True)))


@pytest.mark.parametrize("row", TABLES["samplers"], ids=lambda row: row["type"])
def test_samplers_are_those_of_v2_5(row):
    kind = {"single": Single, "cyclic": Cyclic}[row["type"]]
    sizes = [row[name] for name in ("total_samples", "consumed_samples", "micro_batch_size")]
    for rank, expected in enumerate(row["ranks"]):
        sampler = kind(*sizes, rank, row["data_parallel_size"])
        assert len(sampler) == row["total_samples"]
        assert [batch for _ in range(row["passes"]) for batch in sampler] == expected


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4))
def test_uneven_data_is_read_once_in_equally_many_steps(total, size, ranks):
    steps = [list(Single(total, 0, size, rank, ranks, drop_last=False)) for rank in range(ranks)]
    assert len(set(map(len, steps))) == 1
    assert sorted(entry for rank in steps for batch in rank for entry in batch) == [*range(total)]


@pytest.mark.slow
@given(st.integers(16, 40), st.integers(1, 4), st.integers(1, 4), st.integers(0, 30), st.booleans())
def test_a_resumed_cyclic_sampler_goes_on_as_the_unbroken_one(total, size, ranks, done, sharding):
    def read(consumed, blocks):
        return microbatches(
            lambda rank: Cyclic(total, consumed, size, rank, ranks, sharding), ranks, blocks
        )

    assert read(done * size * ranks, 20) == read(0, done + 20)[done * ranks :]


@pytest.mark.slow
@given(st.integers(16, 40), st.integers(1, 4), st.integers(2, 4), st.integers(0, 100))
def test_without_sharding_the_order_is_that_of_one_rank(total, size, ranks, consumed):
    many = microbatches(lambda rank: Cyclic(total, consumed, size, rank, ranks, False), ranks, 30)
    assert many == microbatches(lambda _: Cyclic(total, consumed, size, 0, 1, False), 1, 30 * ranks)


def test_without_sharding_every_epoch_is_a_new_shuffle_of_everything():
    entries = list(chain(*microbatches(lambda rank: Cyclic(23, 0, 2, rank, 3, False), 3, 8)))
    first, second = entries[:23], entries[23:46]
    assert first != second and sorted(first) == sorted(second) == list(range(23))


@pytest.mark.slow
@given(st.integers(16, 40), st.integers(1, 4), st.integers(1, 4), st.integers(0, 50))
def test_v25s_order_of_one_layout_is_read_on_any_other(total, size, ranks, consumed):
    stored = list(chain(*microbatches(lambda rank: Cyclic(total, 0, 2, rank, 3), 3, 40)))
    shuffle = Shuffle(total, 2, 3, data_sharding=True)
    read = microbatches(
        lambda r: Cyclic(total, consumed, size, r, ranks, shuffle=shuffle), ranks, 9
    )
    assert list(chain(*read)) == stored[consumed : consumed + 9 * size * ranks]


@given(st.integers(1, 300), st.integers(0, 2**31))
def test_each_seeded_epoch_has_every_entry_once(size, seed):
    epochs = Shuffle(size, seed=seed).entries(range(3 * size)).reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()


@pytest.mark.slow
def test_seeded_orders_are_uniform_and_need_no_table():
    orders = np.array([Shuffle(10, seed=seed).entries(range(20)) for seed in range(900)])
    for first, second in (0, 1), (3, 9):  # 90 ordered pairs; χ² has 89 degrees of freedom
        counts = np.bincount(orders[:, first] * 10 + orders[:, second], minlength=100)
        assert ((counts[np.arange(100) % 11 > 0] - 10) ** 2 / 10).sum() < 140
    assert (orders[:, :10] == orders[:, 10:]).mean() == pytest.approx(0.1, abs=0.02)
    huge = Shuffle(2**62, seed=1).entries(range(1000))
    assert huge.astype(float).mean() == pytest.approx(2**61, rel=0.1)


def test_a_runs_cyclic_loader_follows_the_seed_and_not_the_layout(flags, state):
    def read(seed, size, ranks):
        vars(flags).update(seed=seed, dataloader_type="cyclic")
        layout = {"micro_batch_size": size, "data_parallel_size": ranks}
        load = partial(build_pretraining_data_loader, range(23), 0, **layout)
        batches = microbatches(lambda r: load(data_parallel_rank=r), ranks, 48 // (size * ranks))
        return torch.cat(batches).tolist()

    assert read(1, 2, 3) == read(1, 4, 1) != read(2, 4, 1)


def test_resuming_does_not_count_up_to_its_place():
    assert next(iter(Single(10**18, 10**17, 2, 1, 2))) == [10**17 + 2, 10**17 + 3]
    for sharding in (True, False):
        assert sorted(chain(*Cyclic(8, 8 * 10**15, 2, 0, 1, sharding))) == list(range(8))


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (Single, (0, 0, 2, 0, 2), "too small"),
        (Single, (3, 0, 2, 0, 2), "too small"),
        (Cyclic, (3, 0, 2, 0, 2), "too small"),
        (Cyclic, (3, 0, 2, 0, 2, False), "too small"),
        (Single, (10, 8, 2, 0, 2), "used up"),
        (Single, (10, 10, 2, 0, 2, False), "used up"),
        (Single, (10, 0, 0, 0, 1), "1 or more"),
        (Single, (10, 0, 2, 2, 2), "no data-parallel rank 2"),
    ],
)
def test_impossible_samplers_are_refused(kind, arguments, message):
    with pytest.raises(UsageError, match=message):
        kind(*arguments)


def test_the_loader_outside_a_run():
    assert build_pretraining_data_loader(None, 0) is None
    loader = build_pretraining_data_loader(range(7), 2, micro_batch_size=2)
    assert [batch.tolist() for batch in loader] == [[2, 3], [4, 5]]
    with pytest.raises(UsageError, match="micro_batch_size"):
        build_pretraining_data_loader(range(7), 0)
    with pytest.raises(UsageError, match="--dataloader-type"):
        build_pretraining_data_loader(range(7), 0, micro_batch_size=2, dataloader_type="other")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sharding", [True, False])
def test_the_loader_follows_the_flags_across_epochs(flags, monkeypatch, workers, sharding):
    vars(flags).update(
        micro_batch_size=2, dataloader_type="cyclic", num_workers=workers, data_sharding=sharding
    )
    monkeypatch.setattr(mpu, "get_data_parallel_rank", lambda: 1)
    monkeypatch.setattr(mpu, "get_data_parallel_world_size", lambda: 2)
    unbroken = list(islice(endless(Cyclic(22, 0, 2, 1, 2, sharding)), 20))
    state = torch.get_rng_state()
    for done in (3, 8):
        loader = build_pretraining_data_loader(range(22), 4 * done)
        assert loader.num_workers == workers
        assert [b.tolist() for b in islice(endless(loader), 20 - done)] == unbroken[done:]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("impl", ["mmap", "lazy", "cached"])
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_read_what_the_main_process_does(tmp_path, impl, start):
    prefix = write_data(tmp_path / "a", counting_documents([7] * 50), impl)
    other = write_data(tmp_path / "b", counting_documents([7] * 50, 500), impl)
    train = build("1", prefix, "2", other, impl=impl, cache_path=tmp_path)[0]
    workers = 2 if start == "fork" else 1
    loader = DataLoader(train, batch_size=5, num_workers=workers, multiprocessing_context=start)
    assert torch.cat([batch["text"] for batch in loader]).tolist() == texts(train)


class Refusing:
    def __len__(self):
        return 4

    def __getitem__(self, entry):
        raise UsageError("The cause.\nThe remedy.")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_worker_stays_short(workers):
    loader = build_pretraining_data_loader(Refusing(), 0, micro_batch_size=2, num_workers=workers)
    with pytest.raises(UsageError) as refusal:
        next(iter(loader))
    assert str(refusal.value) == "The cause.\nThe remedy."


class ReadsAGlobal:
    offset = 0

    def __len__(self):
        return 100

    def __getitem__(self, entry):
        return entry + ReadsAGlobal.offset


def first_batch_and_the_workers_end():
    multiprocessing.set_start_method("forkserver", force=True)
    ReadsAGlobal.offset = 10
    loader = build_pretraining_data_loader(ReadsAGlobal(), 0, micro_batch_size=2, num_workers=1)
    first = next(batches := iter(loader))
    (worker,) = multiprocessing.active_children()
    worker.terminate()  # as Python does at its exit
    worker.join(10)
    batches.close()
    return first.tolist(), worker.exitcode


def test_under_python_314s_default_workers_have_the_globals_and_end_with_the_rank():
    assert run_ranks(1, first_batch_and_the_workers_end).values == [([10, 11], 0)]


def test_more_workers_than_cores_give_no_warning(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        loader = build_pretraining_data_loader(range(4), 0, micro_batch_size=2, num_workers=2)
        assert len(list(iter(loader))) == 2
