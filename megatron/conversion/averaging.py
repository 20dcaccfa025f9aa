"""The mean of several checkpoints' weights, which is worked out box by box as it is read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron.arguments.differences import architecture_of
from megatron.arguments.stored import stored_args
from megatron.conversion.architecture import mismatch
from megatron.conversion.contents import EMBEDDINGS, Contents, read_contents
from megatron.errors import UsageError
from megatron.runtime.placement import Box
from megatron.storage.checkpoint import Checkpoint, FileCheck

_REMEDY = "Average saves of one run, or of runs that branched from one."


class MeanCheckpoint(Checkpoint):
    """A release with the flags, the types and the tokenizer of the last of its parts.

    With `moving_average`, each part stands for the average that `--ema-decay` has kept in it.
    """

    origin, release = "megatron", True

    def __init__(self, checkpoints: Sequence[Checkpoint], moving_average: bool = False) -> None:
        for checkpoint in checkpoints if moving_average else ():
            _check_has_average(checkpoint)
        parts = [read_contents(checkpoint) for checkpoint in checkpoints]
        _check_alike(parts)
        # v2.5 pads the vocabulary by the tensor size, and stores the padding.
        if len(rows := {part.shapes.get(EMBEDDINGS, (0,))[0] for part in parts}) > 1:
            parts = [part.with_vocabulary_rows(min(rows)) for part in parts]
            parts[-1] = parts[-1].with_args({"padded_vocab_size": min(rows)})
        self._parts, self._last = parts, parts[-1].as_release()
        self._kinds = ("average",) * moving_average + ("master", "model")
        self.folder, self.version = self._last.source.folder, self._last.source.version
        self.metadata, self.shapes = self._last.metadata, self._last.shapes
        for part in parts:
            if problem := mismatch(part.as_release().shapes, self.shapes, f"in {self.folder}"):
                raise UsageError(f"{part.source.folder} is another model: {problem}.\n{_REMEDY}")

    def _fill(self, name: str, box: Box, tensor: Tensor) -> int:
        alone = replace(box, local_offset=(0,) * len(box.shape))
        if not self.dtype(name).is_floating_point:  # a count or an index has no mean
            tensor[box.local_slices] = self._last.read(name, alone)
            return box.numel
        total = torch.zeros(box.shape, dtype=torch.float64, device="cpu")
        for part in self._parts:
            # A 16-bit run's exact weights are its masters. A buffer is only among the model's.
            names = (f"{kind}/{name.removeprefix('model/')}" for kind in self._kinds)
            total += part.read(next(each for each in names if each in part.shapes), alone)
        tensor[box.local_slices] = total.div_(len(self._parts))
        return box.numel

    def dtype(self, name: str) -> torch.dtype:
        return self._last.source.dtype(name)

    def read_files(self) -> dict[str, bytes]:
        return dict(self._last.files)

    def check_files(self) -> list[FileCheck]:
        return [check for part in self._parts for check in part.source.check_files()]

    def close(self) -> None:
        for part in self._parts:
            part.source.close()


def _check_has_average(checkpoint: Checkpoint) -> None:
    if not (checkpoint.metadata["optimizer"] or {}).get("average_total"):
        raise UsageError(
            f"{checkpoint.folder} holds no moving average.\n"
            "Train with --ema-decay, or remove --moving-average."
        )


def _check_alike(parts: Sequence[Contents]) -> None:
    """Equal shapes do not prove that the weights mean the same."""

    def meaning(part: Contents) -> dict[str, Any]:
        flags = architecture_of(stored_args(part.source))
        # Where only one is masked, no padding row could be told from a token's.
        names = ("tokenizer_fingerprint", "mask_padded_vocab")
        return flags | {name: part.args.get(name) for name in names}

    last = meaning(parts[-1])
    for part in parts:
        for name, value in meaning(part).items():
            if None not in (value, last.get(name)) and value != last[name]:
                raise UsageError(
                    f"{part.source.folder} has the {name} {value}, and "
                    f"{parts[-1].source.folder} has {last[name]}.\n{_REMEDY}"
                )
