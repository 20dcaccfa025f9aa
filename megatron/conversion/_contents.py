"""What is converted: a checkpoint's tensors and metadata, apart from any format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from megatron.conversion._tokenizer import StoredTokenizer, check_same_vocabulary, other_files
from megatron.errors import UsageError
from megatron.model.kinds import TOWERS, model_kind
from megatron.placement import Box, Placement, Shape
from megatron.storage import Checkpoint
from megatron.storage.legacy.metadata import EXPORT_RECORD
from megatron.storage.legacy.names import WORD_EMBEDDINGS

WEIGHT_ORDER_VERSION = 3.0
EMBEDDINGS = f"model/{WORD_EMBEDDINGS}"
OUTPUT_LAYER = "model/output_layer.weight"
OUTPUT_BIAS = "model/lm_head.bias"


@dataclass(frozen=True)
class Contents:
    """Tensors are named `<kind>/<parameter>`, and are read from `source` when asked for."""

    source: Checkpoint
    metadata: dict[str, Any]
    shapes: Mapping[str, Shape]
    release: bool
    files: Mapping[str, bytes] = field(default_factory=dict)
    """What the checkpoint carries besides tensors: its tokenizer."""

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """A tensor, or one box of it, in its stored type. Rows beyond the stored ones are zeros."""
        box = box or Box.whole(self.shapes[name])
        tensor = torch.zeros(box.shape, dtype=self.source.dtype(name), device="cpu")
        stored = self.source.shapes[name]
        self.source.read_into(Placement(name, stored, (box,)).cropped(stored), tensor)
        return tensor

    def as_release(self) -> Contents:
        """Only the weights, for a run that starts at iteration 0."""
        # v2.5 takes the sample counts even from a release, and would start in mid-data.
        counts = {"consumed_train_samples": 0, "consumed_valid_samples": 0}
        dropped = dict.fromkeys(("optimizer", "lr_scheduler", "rng"))
        metadata = self.metadata | counts | dropped | {"args": self.metadata["args"] | counts}
        shapes = {name: shape for name, shape in self.shapes.items() if name.startswith("model/")}
        return replace(self, metadata=metadata, shapes=shapes, release=True)

    def with_vocabulary_rows(self, rows: int) -> Contents:
        """With the tensors that have a row for each token cut or padded to `rows`."""
        resized = {name: (rows, *self.shapes[name][1:]) for name in _vocabulary_tensors(self)}
        return replace(self, shapes={**self.shapes, **resized})

    def without_padding_rows(self) -> Contents:
        """With only the rows of the tokenizer's ids, as our training stores when it masks."""
        size = self.metadata.get("tokenizer_size")
        if size is None:
            raise UsageError(
                "the checkpoint does not say how many of its rows are padding.\n"
                "Add --tokenizer-type and that tokenizer's flags."
            )
        args = self.metadata["args"] | {"mask_padded_vocab": True}
        return replace(self.with_vocabulary_rows(size), metadata=self.metadata | {"args": args})

    def with_tokenizer(self, flags: Mapping[str, Any]) -> Contents:
        """Carrying the tokenizer that `tokenizer_type` and its like describe, in place of any."""
        tokenizer = StoredTokenizer.from_flags(flags)
        if EMBEDDINGS in self.shapes:
            tokenizer.check_fits(self.shapes[EMBEDDINGS][0], self.metadata.get("tokenizer_size"))
        check_same_vocabulary(self.metadata["args"], tokenizer.args)
        args = self.metadata["args"] | tokenizer.args
        metadata = self.metadata | {"args": args, "tokenizer_size": tokenizer.size}
        return replace(self, metadata=metadata, files=other_files(self.files) | tokenizer.files)

    def without_tokenizer_files(self) -> Contents:
        return replace(self, files=other_files(self.files))


def read_contents(checkpoint: Checkpoint) -> Contents:
    """All that `checkpoint` holds. One that we wrote for v2.5 is given as it was before that."""
    if checkpoint.origin == "v2.5":
        # Ours are checked as they are read. Damage here would come out under new, valid checksums.
        checkpoint.verify()
    # Older orders of the attention weights are mended by the reader.
    metadata = checkpoint.metadata | {"checkpoint_version": WEIGHT_ORDER_VERSION}
    files = checkpoint.read_files()
    contents = Contents(checkpoint, metadata, checkpoint.shapes, checkpoint.release, files)
    if EXPORT_RECORD in checkpoint.metadata["args"]:
        contents = _before_export(contents)
    return contents.as_release() if contents.release else contents


def _before_export(contents: Contents) -> Contents:
    args = dict(contents.metadata["args"])
    record = args.pop(EXPORT_RECORD)
    rows = record["vocabulary_rows"]
    # v2.5 saves new arguments, without the record. Another script might train and keep them.
    if not any(_has_values_from(contents, name, rows) for name in _vocabulary_tensors(contents)):
        contents = contents.with_vocabulary_rows(rows)
        args = {name: value for name, value in args.items() if name not in record["added_args"]}
        args |= record["replaced_args"]
    return replace(contents, metadata=contents.metadata | {"args": args})


def _vocabulary_tensors(contents: Contents) -> list[str]:
    """The embeddings, an untied output layer and BERT's bias, with the optimizer's state."""
    tables = [EMBEDDINGS, OUTPUT_LAYER, *(f"model/{tower}.{WORD_EMBEDDINGS}" for tower in TOWERS)]
    tables += [OUTPUT_BIAS] if model_kind(contents.shapes) == "bert" else []
    return [name for name in contents.shapes if f"model/{name.partition('/')[2]}" in tables]


def _has_values_from(contents: Contents, name: str, row: int) -> bool:
    rows, *others = contents.shapes[name]
    origin = [0] * len(others)
    return bool(contents.read(name, Box((row, *origin), (rows - row, *others), (0, *origin))).any())
