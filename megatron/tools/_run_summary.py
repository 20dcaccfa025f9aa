"""Print a run's last validation loss beside that of a unigram model on the same split."""

import argparse
import json
import math
from pathlib import Path

import numpy as np

from megatron.data.dataset_utils import get_train_valid_test_split_
from megatron.data.indexed_dataset import open_dataset


def unigram_loss(prefix: str, split: str) -> float:
    """Token frequencies of the training documents, each count plus one, scored on validation."""
    documents = open_dataset(prefix, "infer")
    bounds = documents.doc_idx[get_train_valid_test_split_(split, len(documents.doc_idx) - 1)]
    train, valid = (np.concatenate(documents[bounds[i] : bounds[i + 1]]) for i in (0, 1))
    counts = np.bincount(train, minlength=int(valid.max()) + 1) + 1
    return float(-np.log(counts[valid] / counts.sum()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("metrics_file", type=Path)
    parser.add_argument("data_prefix")
    parser.add_argument("split")
    args = parser.parse_args()

    records = map(json.loads, args.metrics_file.read_text().splitlines())
    losses = [record["loss"] for record in records if record["kind"] == "valid"]
    if not losses:
        print("The text is too short to validate on: its last tenth holds less than one sample.")
        return
    baseline = unigram_loss(args.data_prefix, args.split)
    print(f"validation loss {losses[-1]:.3f}, perplexity {math.exp(losses[-1]):.1f}")
    print(f"a unigram model's loss {baseline:.3f}, perplexity {math.exp(baseline):.1f}")


if __name__ == "__main__":
    main()
