"""The grid of files that a v2.5 run saves, one for each tensor rank of each pipeline stage.

The files `mp_rank_*/model_optim_rng.pt` of any layout are presented in our names and coordinates,
with all their padded vocabulary rows. These parts are read:

- GPT's and BERT's weights, also under the names of older releases. Attention's rows are reordered
  in files older than version 2.0, and unlike in v2.5 so are their moments and master weights.
- The state of Adam or SGD, the dynamic loss scale, and the schedule. A parameter that was never
  updated has zero state.
- The counts of samples. A count of 0 is rebuilt from the iteration and the batch size, unless the
  run used `--train-samples`.
- The seed, but not the generators' states.

Other entries keep their path, joined by dots. The files do not say how such a tensor was split, so
it must be equal on all ranks that hold it. Its optimizer state is used only if order, shapes and
weight-decay groups allow exactly one assignment.

Files are loaded with `weights_only=True`, and may also name `argparse.Namespace`, NumPy's `uint32`
arrays and the old loss scalers. Those from PyTorch 1.6 on are mapped, and compared with their zip
checksums. Older ones are read whole, and if there are several, each then moves to a temporary file.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.model import names
from megatron.runtime.placement import Box, Shape
from megatron.storage.checkpoint import Checkpoint, FileCheck, damaged, reading
from megatron.storage.v25.rank_file import RankFile
from megatron.storage.v25.torch_file import can_map, check_archive, load_file, moved_to_disk

_RANK_FOLDER = re.compile(r"mp_rank_([0-9]{2,})(?:_([0-9]{3,}))?")


@dataclass(frozen=True)
class V25Layout:
    """v2.5 loads a checkpoint only on the layout that it was written for."""

    tensor: int = 1
    pipeline: int = 1
    layers_per_chunk: int | None = None

    def paths(self, folder: Path, with_stages: bool = False) -> dict[tuple[int, int], Path]:
        """The files of a save by tensor rank and stage. A lone stage usually has no number."""
        name = "mp_rank_{:02d}_{:03d}" if with_stages or self.pipeline > 1 else "mp_rank_{:02d}"
        ranks = product(range(self.tensor), range(self.pipeline))
        return {rank: folder / name.format(*rank) / "model_optim_rng.pt" for rank in ranks}

    def box(self, shape: Shape, axis: int | None, tensor_rank: int) -> Box:
        """The part that one tensor rank holds of a tensor that is split along `axis`."""
        offset, extent = [0] * len(shape), list(shape)
        if axis is not None:
            extent[axis] //= self.tensor
            offset[axis] = tensor_rank * extent[axis]
        return Box(tuple(offset), tuple(extent), (0,) * len(shape))

    def chunk(self, parameters: Collection[str], layers: range, num_layers: int) -> dict[str, str]:
        """From the names in the chunk that holds `layers`, in v2.5's order, to the global names."""
        chunk = {}
        for name in parameters:
            layer = names.layer_number(name)
            if layer is None:  # the embeddings go with the first layer, and all else with the last
                layer = 0 if name.startswith(names.EMBEDDING) else num_layers - 1
            if layer in layers:
                chunk[names.shift_layer(name, -layers.start)] = name
        if self.pipeline > 1 and layers.stop == num_layers:
            chunk[names.TIED_COPY] = names.WORD_EMBEDDINGS
        return {name: chunk[name] for name in sorted(chunk, key=names.parameter_order)}


def _find_files(
    folder: Path, args: Mapping[str, Any]
) -> tuple[V25Layout, dict[tuple[int, int], Path]]:
    """Only the sizes in the saved `args` can reveal that the last rank's folder is missing."""
    with reading(folder):
        ranks = [match for path in folder.iterdir() if (match := _RANK_FOLDER.fullmatch(path.name))]
    tensor = args.get("tensor_model_parallel_size") or args.get("model_parallel_size")
    tensor = tensor or 1 + max((int(match[1]) for match in ranks), default=0)
    stages = [int(match[2]) for match in ranks if match[2]]
    if 0 < len(stages) < len(ranks):
        raise UsageError(
            f"{folder} mixes rank folders of runs with and without a pipeline.\n"
            "Move away those of the run that you do not want."
        )
    pipeline = (args.get("pipeline_model_parallel_size") or 1 + max(stages)) if stages else 1
    layout = V25Layout(tensor, pipeline)
    return layout, layout.paths(folder, with_stages=bool(stages))


def check_rank_files(folder: Path) -> list[FileCheck]:
    """Check each file on its own, which works even if the checkpoint cannot be opened."""
    args: dict[str, Any] = {}
    for path in sorted(folder.glob("mp_rank_*/*.pt")):
        with suppress(UsageError):
            args = getattr(load_file(path).get("args"), "__dict__", {})
            break
    return [_check_file(path) for path in _find_files(folder, args)[1].values()]


def _check_file(path: Path) -> FileCheck:
    try:
        load_file(path)
        return FileCheck(path, has_checksums=check_archive(path))
    except UsageError as error:
        return FileCheck(path, error)


class _Source(NamedTuple):
    """Where the slices of one tensor are."""

    stage: int
    chunk: int
    local_name: str
    axis: int | None
    """The axis that is split among the tensor ranks, or None if each holds the whole."""


class V25Checkpoint(Checkpoint):
    """A save of any layout, in global names and coordinates, and in today's row order.

    Opening maps one file of each stage. A file is checked whole before any values leave it.
    """

    origin = "v2.5"

    def __init__(self, folder: Path, release: bool, num_attention_heads: int | None = None) -> None:
        self.folder, self.release = folder, release
        first = RankFile(_find_files(folder, {})[1][0, 0], release)
        self.metadata, self._num_chunks = dict(first.metadata), len(first.chunks)
        self._layout, self._paths = _find_files(folder, self.metadata["args"])
        stages = range(self._layout.pipeline)
        for path in self._paths.values():
            if not path.is_file():
                sizes = f"tensor size {self._layout.tensor}, pipeline size {len(stages)}"
                raise damaged(path, f"is missing ({sizes})")
        self._files: dict[tuple[int, int], RankFile] = {}
        self._checked: set[Path] = set()
        self._keep(0, 0, first)

        self.version = self.metadata["checkpoint_version"]
        if self.version < 2 and self.version not in (0, 1):
            raise UsageError(
                f"{folder} has checkpoint version {self.version}, whose row order is unknown.\n"
                "The versions that can be read are 0, 1.0, and 2.0 and later."
            )
        self._num_heads = self.metadata["args"].get("num_attention_heads") or num_attention_heads
        if not all(self._file(0, stage).metadata["optimizer"] for stage in stages):
            self.metadata["optimizer"] = None

        self._sources: dict[str, _Source] = {}
        first_layer = 0
        # The model runs through every stage's first chunk, then through every stage's second.
        for chunk, stage in product(range(self._num_chunks), stages):
            first_layer += self._index_chunk(stage, chunk, first_layer)
        self.shapes = {name: self._global_shape(source) for name, source in self._sources.items()}

    def dtype(self, name: str) -> torch.dtype:
        return self._slice(self._sources[name], 0).dtype

    def check_files(self) -> list[FileCheck]:
        checks = {path: _check_file(path) for path in self._paths.values()}
        for rank, path in self._paths.items():
            if checks[path].error is None:
                try:
                    self._file(*rank)  # which compares it with the other ranks' files
                    self._checked.add(path)
                except UsageError as error:
                    checks[path] = FileCheck(path, error)
        return list(checks.values())

    def close(self) -> None:
        self._files.clear()
        self._checked.clear()

    def _file(self, tensor_rank: int, stage: int) -> RankFile:
        if (tensor_rank, stage) not in self._files:
            file = RankFile(path := self._paths[tensor_rank, stage], self.release)
            if (
                file.metadata["iteration"] != self.metadata["iteration"]
                or len(file.chunks) != self._num_chunks
                or (tensor_rank and file.shapes() != self._file(0, stage).shapes())
            ):
                raise damaged(path, "is not from the same save as the other ranks' files")
            self._keep(tensor_rank, stage, file)
        return self._files[tensor_rank, stage]

    def _keep(self, tensor_rank: int, stage: int, file: RankFile) -> None:
        """Files from before PyTorch 1.6 are read whole, and together might not fit in memory."""
        if len(self._paths) > 1 and not can_map(self._paths[tensor_rank, stage]):
            file.chunks = [moved_to_disk(chunk) for chunk in file.chunks]
        self._files[tensor_rank, stage] = file

    def _index_chunk(self, stage: int, chunk: int, first_layer: int) -> int:
        """Enter a chunk's tensors under their global names, and return its number of layers."""
        layers = set()
        tensors = self._file(0, stage).chunks[chunk]
        has_bert_head = "model/lm_head.layernorm.weight" in tensors
        for local_name, tensor in tensors.items():
            kind, _, name = local_name.partition("/")
            if kind != "model" and self.metadata["optimizer"] is None:
                continue
            if (
                name == names.TIED_COPY
                and stage
                and f"model/{names.WORD_EMBEDDINGS}" in self._sources
            ):
                continue
            # Outside the language model, a user's `lm_head.bias` may be anything.
            is_ours = name.startswith("language_model.") or has_bert_head
            is_standard = is_ours and names.is_standard(name)
            layers.add(names.layer_number(name))
            source = _Source(stage, chunk, local_name, names.split_axis(name) if is_ours else None)
            others = (self._slice(source, rank) for rank in range(1, self._layout.tensor))
            if not is_standard and not all(_same(tensor, other) for other in others):
                raise self._in_doubt(name, "tensor", "how to join them")
            global_name = f"{kind}/{names.shift_layer(name, first_layer)}"
            earlier = self._sources.setdefault(global_name, source)
            if earlier is not source and not _same(tensor, self._slice(earlier, 0)):
                raise self._in_doubt(name, "pipeline", "which of them is which")
        return len(layers - {None})

    def _in_doubt(self, name: str, parallelism: str, question: str) -> UsageError:
        self.verify()  # a changed byte would make them differ too
        return UsageError(
            f"{name} differs between the {parallelism} ranks of {self.folder}, and as it is not a "
            f"parameter of GPT or BERT, the files do not tell {question}.\n"
            f"Merge the checkpoint to a {parallelism} size of 1 with the code that defines it."
        )

    def _global_shape(self, source: _Source) -> Shape:
        sizes = enumerate(self._slice(source, 0).shape)
        return tuple(n * self._layout.tensor if axis == source.axis else n for axis, n in sizes)

    def _slice(self, source: _Source, tensor_rank: int) -> Tensor:
        return self._file(tensor_rank, source.stage).chunks[source.chunk][source.local_name]

    def _stored_boxes(self, name: str) -> list[Box]:
        axis = self._sources[name].axis
        ranks = range(1 if axis is None else self._layout.tensor)
        return [self._layout.box(self.shapes[name], axis, rank) for rank in ranks]

    def _copy(self, name: str, index: int, part: Box, target: Tensor) -> None:
        source = self._sources[name]
        tensor = self._slice(source, index)
        if (path := self._paths[index, source.stage]) not in self._checked:
            check_archive(path)
            self._checked.add(path)
        if self.version < 2 and (parts := fused_parts(name)):
            if self._num_heads is None:
                raise UsageError(
                    f"{self.folder} has version {self.version} and no saved arguments, so its "
                    "attention weights cannot be reordered.\nGive the number of attention heads."
                )
            slices = 1 if source.axis is None else self._layout.tensor
            tensor = reorder_query_key_value(tensor, self.version, self._num_heads // slices, parts)
        target.copy_(tensor[part.local_slices])


def _same(a: Tensor, b: Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a, b)


def fused_parts(name: str) -> int | None:
    """How many projections of attention the parameter of this name fuses, if it is such a one."""
    match = re.search(r"\.(query_key_value|key_value)\.(weight|bias)$", name)
    return len(match[1].split("_")) if match else None


def reorder_query_key_value(
    tensor: Tensor, version: float, num_heads: int, parts: int = 3
) -> Tensor:
    """One tensor rank's slice, of `num_heads` heads, with its rows as [head][part][channel].

    The order changed twice before version 2.0. `parts` is 2 for cross-attention's keys and values.
    """
    if version >= 2:
        return tensor
    if version not in (0, 1):
        raise UsageError(
            f"There is no checkpoint version {version}.\nThe versions are 0, 1.0, 2.0 and 3.0."
        )
    if num_heads < 1 or len(tensor) % (num_heads * parts):
        raise UsageError(
            f"{len(tensor)} rows of attention weights are not {parts} parts of {num_heads} heads.\n"
            "Give the --num-attention-heads that the checkpoint was trained with."
        )
    if version == 0:
        rows = tensor.unflatten(0, (parts, num_heads, -1)).transpose(0, 1)
    else:
        rows = tensor.unflatten(0, (num_heads, -1, parts)).transpose(1, 2)
    return rows.reshape(tensor.shape)
