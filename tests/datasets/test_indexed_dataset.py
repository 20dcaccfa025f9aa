import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron.data import indexed_dataset as files
from megatron.data.gpt_dataset import GPTDataset
from megatron.errors import UsageError
from tests.datasets.support import counting_documents, write_data
from tests.support.paths import REFERENCE, ROOT

DOCUMENTS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9]]
each_reader = pytest.mark.parametrize("impl", ["mmap", "lazy", "cached"])
each_format = pytest.mark.parametrize("impl", ["mmap", "lazy"])


def content(prefix):
    return [Path(f"{prefix}{extension}").read_bytes() for extension in (".bin", ".idx")]


def as_lists(items):
    return [item.tolist() for item in items]


@pytest.mark.parametrize("method", ["items", "bulk", "merge"])
@pytest.mark.parametrize(
    ("name", "impl"),
    [
        ("gpt_text_document", "mmap"),
        ("bert_text_sentence", "mmap"),
        ("gpt_lazy_text_document", "lazy"),
    ],
)
def test_builders_write_the_bytes_of_v2_5(tmp_path, name, impl, method):
    original = REFERENCE / "data" / name
    reader = files.make_dataset(original, impl)
    builder = files.make_builder(tmp_path / "copy.bin", impl, vocab_size=523)
    if method == "items":
        for first, end in zip(reader.doc_idx[:-1], reader.doc_idx[1:], strict=True):
            for item in reader[first:end]:
                builder.add_item(torch.IntTensor(item.tolist()))
            builder.end_document()
    elif method == "bulk":
        builder.add_documents(np.concatenate(reader[:]), reader.sizes, np.diff(reader.doc_idx))
    else:
        builder.merge_file_(original)
    builder.finalize(tmp_path / "copy.idx")
    assert content(tmp_path / "copy") == content(original)


@each_reader
def test_reading(tmp_path, impl):
    reader = files.make_dataset(write_data(tmp_path / "a", DOCUMENTS, impl), impl)
    assert as_lists(reader) == as_lists(reader[:]) == DOCUMENTS
    assert (len(reader), reader.total_tokens, reader.sizes.tolist()) == (4, 9, [3, 0, 1, 5])
    assert as_lists(reader[1:3]) == DOCUMENTS[1:3]
    assert reader[np.int32(-1)].tolist() == DOCUMENTS[-1]
    assert reader.get(3, 1, 2).tolist() == [6, 7]
    assert reader.get(3, offset=3).tolist() == [8, 9]
    assert reader.get_doc_idx().tolist() == [0, 1, 2, 3, 4]
    reader.set_doc_idx(np.array([0, 4]))
    assert reader.doc_idx.tolist() == [0, 4]
    for arguments in [(4,), (0, 2, 2), (0, -1, 1), (0, 4)]:
        with pytest.raises(IndexError):
            reader.get(*arguments)
    with pytest.raises(ValueError, match="contiguous"):
        reader[::2]


@each_reader
def test_a_data_set_may_be_empty(tmp_path, impl):
    assert files.make_dataset(write_data(tmp_path / "a", [], impl), impl)[:] == []


def test_prefetched_items_come_from_memory_and_others_from_the_file(tmp_path):
    prefix = write_data(tmp_path / "a", counting_documents([2] * 5, start=1), "cached")
    reader = files.IndexedCachedDataset(prefix)
    reader.prefetch([4, 1, 2, 1])
    Path(f"{prefix}.bin").write_bytes(bytes(40))
    assert as_lists(reader) == [[0, 0], [3, 4], [5, 6], [0, 0], [9, 10]]


@each_reader
def test_readers_pickle_as_their_path(tmp_path, monkeypatch, impl):
    monkeypatch.chdir(tmp_path)
    documents = counting_documents([5] * 1000)
    reader = files.make_dataset(write_data("a", documents, impl), impl)
    if impl == "cached":
        reader.prefetch(range(1000))
    pickled = pickle.dumps(reader)
    monkeypatch.chdir(ROOT)
    assert len(pickled) < 1000
    assert as_lists(pickle.loads(pickled)) == documents
    write_data(tmp_path / "a", DOCUMENTS, impl)
    with pytest.raises(UsageError, match="have changed"):
        pickle.loads(pickled)


def test_lazy_reads_share_no_file_position(tmp_path):
    documents = counting_documents([3] * 500)
    reader = files.IndexedDataset(write_data(tmp_path / "a", documents, "lazy"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(as_lists, [reader] * 4)) == [documents] * 4


@each_format
def test_merging_joins_the_document_tables(tmp_path, impl):
    other = write_data(tmp_path / "other", DOCUMENTS, impl)
    builder = files.make_builder(tmp_path / "all.bin", impl)
    builder.add_item([10])
    builder.add_item(np.array([11, 12]))
    builder.merge_file_(other)
    builder.add_documents([13, 14, 15], [1, 2], [2])
    builder.finalize(tmp_path / "all.idx")
    merged = files.open_dataset(tmp_path / "all")
    assert as_lists(merged) == [[10], [11, 12], *DOCUMENTS, [13], [14, 15]]
    assert merged.doc_idx.tolist() == [0, 2, 3, 4, 5, 6, 8]


@pytest.mark.parametrize(
    ("vocab_size", "dtype"), [(65499, np.uint16), (65500, np.int32), (200_000, np.int32)]
)
def test_the_largest_id_is_stored_whole(tmp_path, vocab_size, dtype):
    reader = files.open_dataset(write_data(tmp_path / "a", [[vocab_size - 1]], "mmap", vocab_size))
    assert (reader.dtype, as_lists(reader)) == (dtype, [[vocab_size - 1]])


def test_refused_calls_write_nothing(tmp_path):
    builder = files.make_builder(tmp_path / "a.bin", "mmap", vocab_size=100)
    for bad in (65536, -1, 1.5, 2**70):
        with pytest.raises(UsageError, match=f"id {bad} does not fit uint16"):
            builder.add_item([1, bad])
    with pytest.raises(UsageError, match="id 70000"):
        builder.add_documents(np.array([70000]), [1], [1])
    with pytest.raises(ValueError, match="item_lengths"):
        builder.add_documents([1, 2], [3], [1])
    with pytest.raises(ValueError, match="items_per_document"):
        builder.add_documents([1, 2], [2], [2])
    with pytest.raises(UsageError, match="holds int32 ids"):
        builder.merge_file_(write_data(tmp_path / "wide", DOCUMENTS))
    builder.add_item([65535])
    builder.finalize(tmp_path / "a.idx")
    assert as_lists(files.open_dataset(tmp_path / "a")) == [[65535]]


@pytest.mark.parametrize(
    ("given", "remedy"),
    [
        ("web_text_document.bin", "Leave out the extension"),
        ("web_text_document.idx", "Leave out the extension"),
        ("web", "Give the whole name"),
        ("", "Give the whole name"),
    ],
)
def test_a_near_miss_is_told_the_right_prefix(tmp_path, given, remedy):
    prefix = write_data(tmp_path / "web_text_document", DOCUMENTS)
    with pytest.raises(UsageError) as refusal:
        files.open_dataset(tmp_path / given)
    last_line = str(refusal.value).splitlines()[-1]
    assert last_line.startswith(remedy) and last_line.endswith(f": {prefix}")


def test_missing_files_give_none_and_a_message(tmp_path, capsys):
    prefix = write_data(tmp_path / "a", DOCUMENTS)
    assert files.dataset_exists(prefix, "mmap")
    os.remove(files.data_file_path(prefix))
    assert not files.dataset_exists(prefix, "mmap")
    assert files.make_dataset(prefix, "infer") is None
    assert files.infer_dataset_impl(prefix) is None
    assert capsys.readouterr().out.count("a.bin does not exist") == 2


@pytest.mark.parametrize(
    ("stored", "inferred", "wrong"), [("mmap", "mmap", "cached"), ("lazy", "cached", "mmap")]
)
def test_formats_are_told_apart(tmp_path, stored, inferred, wrong):
    prefix = write_data(tmp_path / "a", DOCUMENTS, stored)
    assert files.infer_dataset_impl(prefix) == inferred
    with pytest.raises(UsageError, match=rf"a\.idx .*\nUse --data-impl {stored}"):
        files.make_dataset(prefix, wrong)


@each_format
@pytest.mark.parametrize("extension", ["bin", "idx"])
def test_a_file_of_any_other_length_is_refused(tmp_path, impl, extension):
    prefix = write_data(tmp_path / "a", DOCUMENTS, impl)
    path = Path(f"{prefix}.{extension}")
    whole = path.read_bytes()
    for changed in [whole + bytes(8), *(whole[:length] for length in range(len(whole)))]:
        path.write_bytes(changed)
        with pytest.raises(UsageError, match=rf"a\.{extension}"):
            files.open_dataset(prefix)


@each_format
def test_an_altered_index_gives_an_error_or_the_right_tokens(tmp_path, impl):
    prefix = write_data(tmp_path / "a", DOCUMENTS, impl)
    path = Path(files.index_file_path(prefix))
    whole = path.read_bytes()
    for place in range(len(whole)):
        for bit in (1, 128):
            path.write_bytes(whole[:place] + bytes([whole[place] ^ bit]) + whole[place + 1 :])
            try:
                assert as_lists(files.open_dataset(prefix)) == DOCUMENTS
            except UsageError as error:
                assert prefix in str(error)


@each_format
def test_offsets_beyond_32_bits(tmp_path, impl):
    long, tail = 2**31 - 1, list(range(1, 11))
    sizes, starts = [long, long, long, 10], [0, long, 2 * long, 3 * long]
    if impl == "mmap":
        header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 4, 2)
        arrays = struct.pack("<4i6q", *sizes, *(2 * start for start in starts), 0, 4)
    else:
        header = b"TNTIDX\0\0" + struct.pack("<6Q", 1, 8, 2, 4, 4, 2)
        arrays = struct.pack("<16q", *range(5), *starts, sum(sizes), *sizes, 0, 4)
    (tmp_path / "a.idx").write_bytes(header + arrays)
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.seek(2 * starts[-1])
        sparse.write(struct.pack("<10H", *tail))

    reader = files.open_dataset(tmp_path / "a")
    assert reader[3].tolist() == tail
    assert reader.get(np.int32(2), np.int32(long - 2), np.int32(2)).tolist() == [0, 0]

    seq_length = 2**16
    dataset = GPTDataset("train", reader.path, range(4), reader, 1, seq_length, seed=4)
    assert len(dataset) == (sum(sizes) - 1) // seq_length
    place = dataset.doc_idx.tolist().index(3)
    assert place == 2, "with this seed, the short document lies 2**32 - 2 tokens into the stream"
    entry = dataset.shuffle_idx.tolist().index(2**32 // seq_length)
    assert dataset[entry]["text"][:9].tolist() == [*tail[2:], 0]


def test_token_files_need_no_torch():
    script = "import sys, megatron.data.indexed_dataset; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0
