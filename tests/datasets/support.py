"""Small token files, and v2.5's rules written as plain loops."""

import json

import numpy as np

from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.data.indexed_dataset import make_builder
from tests.support.paths import REFERENCE

TABLES = json.loads((REFERENCE / "tables.json").read_text())


def write_data(prefix, documents, impl="mmap", vocab_size=None):
    builder = make_builder(f"{prefix}.bin", impl, vocab_size)
    for document in documents:
        builder.add_item(document)
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def counting_documents(lengths, start=0):
    """Documents in which no id occurs twice."""
    ids = iter(range(start, start + sum(lengths)))
    return [[next(ids) for _ in range(length)] for length in lengths]


def build(*data_path, split="8,1,1", requests=(20, 2, 2), seq_length=4, seed=1, **keywords):
    impl = keywords.pop("impl", "infer")
    return build_train_valid_test_datasets(
        list(data_path), impl, split, requests, seq_length, seed, True, **keywords
    )


def texts(dataset):
    return [dataset[entry]["text"].tolist() for entry in range(len(dataset))]


def plain_samples(documents, request, seq_length, seed):
    tokens = sum(map(len, documents))
    epochs = 1
    while (epochs * tokens - 1) // seq_length < request:
        epochs += 1
    samples = (epochs * tokens - 1) // seq_length
    earlier = ((epochs - 1) * tokens - 1) // seq_length
    separate = epochs > 1 and request - earlier < int(0.8 * ((tokens - 1) // seq_length))
    generator = np.random.RandomState(seed)

    def shuffled(values):
        array = np.array(values, np.int64)
        generator.shuffle(array)
        return array.tolist()

    numbers = list(range(len(documents)))
    if separate:
        joined = shuffled(numbers * (epochs - 1)) + shuffled(numbers)
        order = shuffled(range(earlier)) + shuffled(range(earlier, samples))
    else:
        joined = shuffled(numbers * epochs)
        order = shuffled(range(samples))
    stream = [token for number in joined for token in documents[number]]
    return [stream[j * seq_length : (j + 1) * seq_length + 1] for j in order]


def plain_blend(weights, size):
    """The source of each entry, and how many entries that source had before."""
    weights = (np.array(weights, np.float64) / np.sum(weights)).tolist()
    counts, entries = [0] * len(weights), []
    for entry in range(size):
        errors = [w * max(entry, 1) - count for w, count in zip(weights, counts, strict=True)]
        source = errors.index(max(errors))
        entries.append((source, counts[source]))
        counts[source] += 1
    return entries
