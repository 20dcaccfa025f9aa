"""A checkpoint as the files of a v2.5 run on one layout.

v2.5 pads the vocabulary to a multiple of `--make-vocab-size-divisible-by` times the tensor size.
Missing rows are added with zero optimizer state: GPT's as the mean of its rows, and BERT's with a
bias of -10,000. If the checkpoint has more rows, that multiple is raised until v2.5 wants them all.
The saved `args` get an attribute `megatron_anywhere`, which v2.5 ignores, and by which a conversion
back removes the added rows.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from megatron.arguments.groups import FLAG_OF
from megatron.conversion.architecture import (
    SIZES,
    count_layers,
    differences,
    mismatch,
    own_block,
    parameter_shapes,
    stored_architecture,
)
from megatron.conversion.contents import EMBEDDINGS, NO_SAMPLES, OUTPUT_BIAS, Contents
from megatron.conversion.writers import Writer
from megatron.errors import UsageError
from megatron.learning_rates import AnnealingLR
from megatron.model.names import model_kind, split_axis
from megatron.mpu.topology import Topology, chunks_per_rank, stage_layers
from megatron.storage.huggingface.fields import Flags
from megatron.storage.v25 import V25Layout
from megatron.storage.v25.rank_file import EXPORT_RECORD, MOMENTS, build_rank_state
from megatron.storage.v25.torch_file import STORAGE_TYPES, LazyTensor, save_file

_TOKENIZERS = ("GPT2BPETokenizer", "BertWordPieceLowerCase", "BertWordPieceCase")
# The metadata for which v2.5's files have a place.
_WRITTEN = {"args", "checkpoint_version", "iteration", "optimizer", "lr_scheduler", *NO_SAMPLES}
_OWN_RATES = ("embedding_lr_multiplier", "output_lr_multiplier", "decoupled_lr", "use_mup")

_TENSOR = "--tensor-model-parallel-size"
_PIPELINE = "--pipeline-model-parallel-size"
_CHUNK = "--num-layers-per-virtual-pipeline-stage"
_DIVISOR = "--make-vocab-size-divisible-by"
_ROWS_AT_ONCE = 1024


class V25Writer(Writer):
    """One slice of one tensor is in memory at a time.

    `vocab_divisor` is the `--make-vocab-size-divisible-by` that v2.5 will be given.
    """

    def __init__(
        self, contents: Contents, layout: V25Layout, vocab_divisor: int | None = None
    ) -> None:
        self._layout, self._is_bert = layout, model_kind(contents.shapes) == "bert"
        weights = contents.as_release().shapes
        self._shapes = {name.removeprefix("model/"): shape for name, shape in weights.items()}
        flags = self._checked_architecture(contents)
        self._topology = _checked_topology(layout, flags)
        if contents.metadata["iteration"] == 0 and not contents.release:
            raise UsageError("v2.5 cannot resume at iteration 0.\nAdd --release.")
        rows = contents.shapes[EMBEDDINGS][0]
        padded, divisor = _padding(contents, layout.tensor, vocab_divisor)
        self.contents = self._with_unlikely_rows(contents, padded) if padded > rows else contents
        settings = {name: flags[name] for name in SIZES}
        settings |= {"make_vocab_size_divisible_by": divisor, "padded_vocab_size": padded}
        self._args = self._arguments(settings, rows)
        self._schedule = self._checked_schedule()
        self._check_order()
        self.notes = list(self._notes(flags, added_rows=padded - rows))

    def write(self, folder: Path) -> None:
        layout, topology, schedule = self._layout, self._topology, self._schedule
        num_layers = self._args["num_layers"]
        counts = topology.layer_counts(num_layers)
        metadata = self.contents.metadata | {"lr_scheduler": schedule and schedule.state_dict()}
        for (tensor_rank, rank), path in layout.paths(folder).items():
            layers = (stage_layers(counts, stage) for stage in topology.stages_of(rank))
            state = build_rank_state(
                metadata | {"args": self._args | {"rank": rank * layout.tensor + tensor_rank}},
                chunks=[layout.chunk(self._shapes, held, num_layers) for held in layers],
                slice_of=partial(self._slice, tensor_rank),
                lr=schedule.get_lr() if schedule else None,
            )
            save_file(path, state)

    def _slice(self, tensor_rank: int, kind: str, parameter: str) -> LazyTensor:
        name = f"{kind}/{parameter}"
        if kind == "master" and name not in self.contents.shapes:
            name = f"model/{parameter}"  # an fp32 parameter in a 16-bit model is its own master
        box = self._layout.box(self.contents.shapes[name], split_axis(parameter), tensor_rank)
        dtype = self.contents.source.dtype(name) if kind == "model" else torch.float32
        return LazyTensor(box.shape, dtype, lambda: self.contents.read(name, box).to(dtype))

    def _checked_architecture(self, contents: Contents) -> Flags:
        """The flags from which v2.5 builds exactly the stored weights. Refuses any other model."""
        title = f"v2.5's {'BERT' if self._is_bert else 'GPT'}"

        def refuse(problem: str) -> UsageError:
            return UsageError(
                f"the model is not {title}: {problem}.\n"
                "v2.5 has only its own GPT and BERT; keep this model in the megatron format."
            )

        if EMBEDDINGS not in contents.shapes:
            raise refuse(f"it lacks {EMBEDDINGS}")
        flags = stored_architecture(contents)
        if problem := own_block(contents, flags, ["dense"]):
            raise refuse(problem)
        if problems := differences(flags, {}, free=["apply_residual_connection_post_layernorm"]):
            raise refuse(f"it {', '.join(problems)}")
        # v2.5's BERT has two token types with the binary head, and otherwise none.
        flags["num_token_types"] = 2 if flags.get("bert_binary_head") else 0
        flags["num_layers"] = count_layers(contents.shapes)
        if problem := mismatch(self._shapes, parameter_shapes(flags), f"in {title} of these sizes"):
            raise refuse(problem)
        for name in self._shapes:
            if (dtype := contents.source.dtype(f"model/{name}")) not in STORAGE_TYPES:
                raise refuse(f"{name} is {dtype}, in which v2.5 does not train")
        return flags

    def _with_unlikely_rows(self, contents: Contents, rows: int) -> Contents:
        """Padded to `rows`, for v2.5's softmax, which does not mask the added ones.

        A row of zeros has the logit 0, which takes all probability from a model whose logits are
        far below that, as GPT-2's are. The mean row has the mean logit, and so at most the mean
        probability. BERT has a bias, with which it gets none.
        """
        if self._is_bert:
            name, filler = OUTPUT_BIAS, torch.tensor(-1e4, device="cpu")
        else:
            name, count = EMBEDDINGS, contents.shapes[EMBEDDINGS][0]
            boxes = (
                contents.rows(name, n, n + _ROWS_AT_ONCE) for n in range(0, count, _ROWS_AT_ONCE)
            )
            sums = [contents.read(name, box).sum(0, dtype=torch.float64) for box in boxes]
            filler = torch.stack(sums).sum(0) / count
        names = (name, name.replace("model/", "master/", 1))
        fillers = dict.fromkeys(names, filler.to(contents.source.dtype(EMBEDDINGS)))
        return replace(contents.with_vocabulary_rows(rows), fillers=fillers)

    def _arguments(self, settings: Flags, rows: int) -> dict[str, Any]:
        """The `args` that v2.5 compares with its own, with a record of how to undo our changes.

        Our arguments include all of v2.5's, and it pays no attention to the others. The embedding
        had `rows` rows before it was padded.
        """
        contents, layout, saved = self.contents, self._layout, self.contents.args
        dtype = contents.source.dtype(EMBEDDINGS)
        usual_tokenizer = "BertWordPieceLowerCase" if self._is_bert else "GPT2BPETokenizer"
        changes = {
            **settings,
            **{name: contents.metadata[name] for name in NO_SAMPLES},
            "tensor_model_parallel_size": layout.tensor,
            "pipeline_model_parallel_size": layout.pipeline,
            "num_layers_per_virtual_pipeline_stage": layout.layers_per_chunk,
            "virtual_pipeline_model_parallel_size": layout.layers_per_chunk
            and self._topology.chunks,
            "data_parallel_size": 1,
            "world_size": layout.tensor * layout.pipeline,
            "tokenizer_type": saved.get("tokenizer_type") or usual_tokenizer,
            "fp16": dtype == torch.float16,
            "bf16": dtype == torch.bfloat16,
            "params_dtype": dtype,
            "rank": 0,
        }
        record = {
            "vocabulary_rows": rows,
            "fillers": {name: filler.tolist() for name, filler in contents.fillers.items()},
            "replaced_args": {name: saved[name] for name in changes if name in saved},
            "added_args": [name for name in changes if name not in saved],
            "metadata": {key: x for key, x in contents.metadata.items() if key not in _WRITTEN},
        }
        return saved | changes | {EXPORT_RECORD: record}

    def _checked_schedule(self) -> AnnealingLR | None:
        """The saved schedule at its saved position, if v2.5 can resume it and the optimizer."""
        self.contents.check_optimizer_was_read()
        optimizer, state = (self.contents.metadata[key] for key in ("optimizer", "lr_scheduler"))
        if not optimizer:
            return None
        if not state:
            raise _needs_release("v2.5 loads no optimizer without a schedule")
        if optimizer["type"] not in MOMENTS:
            raise _needs_release(f"v2.5 has no optimizer called {optimizer['type']}")
        for kind, name in product(MOMENTS[optimizer["type"]], self._shapes):
            if f"{kind}/{name}" not in self.contents.shapes:
                raise _needs_release(f"{name} is frozen, and v2.5 needs its {kind}")
        schedule = AnnealingLR(SimpleNamespace(param_groups=[]), 0, 0, 0, 1, "constant")
        with suppress(UsageError):
            schedule.load_state_dict(state)
            if schedule.decay_style in ("constant", "linear", "cosine"):
                return schedule
        raise _needs_release(f"v2.5 has no learning-rate schedule with the state {dict(state)}")

    def _check_order(self) -> None:
        """v2.5 knows only how many samples were read, and derives their order from its flags."""
        args = self._args
        requests, position = args.get("data_requests"), args.get("data_position") or {}
        if self.contents.release or not requests:
            return
        length = args.get("train_samples") or args["train_iters"] * args["global_batch_size"]
        effect = "so v2.5 would go on in another order, and repeat some samples"
        if requests[0][0] != length or len(requests) > 1 or len(position.get("stages", ())) > 1:
            raise _needs_release(
                f"the length or the data of this run was changed on the way, {effect}"
            )
        if args.get("dataloader_type") == "cyclic" and (args.get("sample_rules") or 1) > 1:
            raise _needs_release(
                f"v2.5 shuffles otherwise under --dataloader-type cyclic, {effect}"
            )

    def _notes(self, architecture: Flags, added_rows: int) -> Iterator[str]:
        args, layout, release = self._args, self._layout, self.contents.release
        flags = {
            f"{_TENSOR} {layout.tensor} {_PIPELINE} {layout.pipeline}": True,
            f"{_CHUNK} {layout.layers_per_chunk}": layout.layers_per_chunk,
            f"{_DIVISOR} {args['make_vocab_size_divisible_by']}": True,
            "--fp16": args["fp16"],
            "--bf16": args["bf16"],
            "--bert-no-binary-head": architecture.get("bert_binary_head") is False,
            "--no-load-rng": not release,
            "--no-load-optim": not release and self._schedule is None,
        }
        yield f"give v2.5 the model's flags and {' '.join(flag for flag in flags if flags[flag])}"
        if added_rows and not self._is_bert:
            rows = args["padded_vocab_size"]
            yield (
                f"v2.5 needs {rows} embedding rows. The {added_rows} added ones are the mean row, "
                f"which raises its loss by at most {math.log(rows / (rows - added_rows)):.2g}."
            )
        if args["tokenizer_type"] not in _TOKENIZERS:
            yield f"v2.5 has no {args['tokenizer_type']}; add it there to train or generate."
        rates = [FLAG_OF[name] for name in _OWN_RATES]
        used = [flag.name for flag in rates if args.get(flag.dest, flag.default) != flag.default]
        if used and not release:
            yield f"v2.5 has no {', '.join(used)}, and goes on with one rate for all weights."
        if not release and args.get("train_samples") and not args["consumed_valid_samples"]:
            yield "with --train-samples, v2.5 cannot resume from before the first validation."
        if self._schedule is None and args["params_dtype"] != torch.float32:
            yield (
                "v2.5's 16-bit pretraining does not refresh its master weights when it loads no "
                "optimizer; call optimizer.reload_model_params() there after loading."
            )


def _needs_release(cause: str) -> UsageError:
    return UsageError(f"{cause}.\nAdd --release to convert only the weights.")


def _checked_topology(layout: V25Layout, flags: Flags) -> Topology:
    """Refuses a layout on which v2.5 cannot run a model of these sizes."""

    def check_divides(flag: str, value: int, size: int, what: str) -> None:
        if value < 1 or size % value:
            raise UsageError(
                f"{flag} {value} does not divide the {size} {what}.\nChoose a divisor of {size}."
            )

    layers, chunk = flags["num_layers"], layout.layers_per_chunk
    check_divides(_TENSOR, layout.tensor, flags["num_attention_heads"], "attention heads")
    check_divides(_TENSOR, layout.tensor, flags["ffn_hidden_size"], "hidden units of the MLP")
    check_divides(_PIPELINE, layout.pipeline, layers, "layers")
    if chunk is None:
        return Topology(pipeline=layout.pipeline)
    if layout.pipeline <= 2:
        raise UsageError(
            f"v2.5 takes {_CHUNK} only with more than 2 stages, and {_PIPELINE} is "
            f"{layout.pipeline}.\nRemove the flag, or use more stages."
        )
    check_divides(_CHUNK, chunk, layers // layout.pipeline, "layers of a stage")
    return Topology(
        pipeline=layout.pipeline, chunks=chunks_per_rank(layers, layout.pipeline, chunk)
    )


def _padding(contents: Contents, tensor_size: int, divisor: int | None) -> tuple[int, int]:
    """How many embedding rows v2.5 is given, and the divisor with which it arrives at those.

    That is its padding for `divisor`, by default the run's own, unless stored rows would be lost.
    """
    args, stored = contents.args, contents.shapes[EMBEDDINGS][0]
    own_divisor = args.get("make_vocab_size_divisible_by")
    ranks = args.get("tensor_model_parallel_size") or args.get("model_parallel_size")
    # v2.5 does not save the tokenizer's size, so its padding has to give a lower bound.
    fewest = max(1, stored - ranks * own_divisor + 1) if ranks and own_divisor else 1
    tokens = contents.metadata.get("tokenizer_size") or fewest
    usual = divisor or own_divisor or 128
    if (rows := tokens + -tokens % (usual * tensor_size)) >= stored:
        return rows, usual
    # With a divisor of a whole slice, v2.5 pads any smaller vocabulary to exactly these rows.
    slice_rows = math.ceil(stored / tensor_size)
    if divisor is not None:
        raise UsageError(
            f"with {_DIVISOR} {divisor}, v2.5 may have fewer than the {stored} embedding rows "
            f"that were trained.\nGive {slice_rows}, or leave the flag out."
        )
    return slice_rows * tensor_size, slice_rows
