"""A checkpoint as a folder that `transformers` loads."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron.conversion._architecture import effective_architecture, name_mismatch
from megatron.conversion._contents import EMBEDDINGS, OUTPUT_BIAS, Contents
from megatron.conversion._huggingface.config import CONFIG, write_config
from megatron.conversion._huggingface.families import QWEN2, Family, family_of
from megatron.conversion._huggingface.tensor_files import DTYPES, PendingTensor, write_tensors
from megatron.conversion._huggingface.tokenizer import export_encoder_tokenizer, export_tokenizer
from megatron.conversion._huggingface.weights import Weight
from megatron.conversion._tokenizer import carried_tokenizer
from megatron.conversion._v25.model import v25_sizes
from megatron.errors import UsageError
from megatron.model.kinds import flags_of_tensors, model_kind
from megatron.model.sizes import MODEL_SIZES
from megatron.placement import Placement
from megatron.storage.files import synced_file

_SIZES = (*MODEL_SIZES, "ffn_hidden_size", "kv_channels")
_REMEDY = "Only GPTModel and BertModel have that form. Export this one with --to state-dict."


class HuggingFaceWriter:
    """One tensor is in memory at a time. Every stored row of the vocabulary is written."""

    def __init__(self, contents: Contents) -> None:
        self.contents = contents = contents.as_release()
        flags = _flags(contents)
        family = family_of(flags)
        tokenizer = carried_tokenizer(contents.metadata["args"], contents.files)
        export = export_encoder_tokenizer if family.output else export_tokenizer
        self._tokenizer = export(tokenizer)
        if family.skips_positions:
            flags["first_position"] = (self._tokenizer.ids.setdefault("pad_token_id", 1) or 0) + 1
        self._weights = family.weights(flags, flags["padded_vocab_size"])
        if family.output and flags["untie_embeddings_and_output_weights"]:
            # Their head has a second bias, which it would report as missing.
            bias = next(weight for weight in self._weights if weight.ours == OUTPUT_BIAS)
            self._weights.append(replace(bias, theirs=f"{family.output}.bias"))
        self._check_tensors(family)

        dtype = str(contents.source.dtype(EMBEDDINGS)).removeprefix("torch.")
        self._config = write_config(family, flags) | self._tokenizer.ids | {"torch_dtype": dtype}
        self.notes = list(self._notes(family, flags))

    def write(self, folder: Path) -> None:
        config = json.dumps(self._config, indent=2).encode() + b"\n"
        for name, content in {**self._tokenizer.files, CONFIG: config}.items():
            with synced_file(folder / name) as stream:
                stream.write(content)
        dtype_of = self.contents.source.dtype
        pending = [
            PendingTensor(w.theirs, dtype_of(w.ours), w.their_shape, partial(self._read, w))
            for w in self._weights
        ]
        write_tensors(folder, pending)

    def _read(self, weight: Weight) -> Tensor:
        source = self.contents.source
        shape = weight.their_shape[::-1] if weight.transposed else weight.their_shape
        tensor = torch.zeros(shape, dtype=source.dtype(weight.ours), device="cpu")
        placement = Placement(weight.ours, weight.shape, tuple(weight.boxes()))
        source.read_into(placement.cropped(source.shapes[weight.ours]), tensor)
        return tensor.T if weight.transposed else tensor

    def _check_tensors(self, family: Family) -> None:
        stored, expected = self.contents.shapes, {w.ours: w.shape for w in self._weights}
        if problem := name_mismatch(stored, expected):
            raise UsageError(f"the model is no {family.class_name}: it {problem}.\n{_REMEDY}")
        for name, shape in expected.items():
            if stored[name] != shape:
                raise UsageError(
                    f"{name} has shape {list(stored[name])}, and {list(shape)} by the "
                    f"checkpoint's flags.\n{_REMEDY}"
                )
            if (dtype := self.contents.source.dtype(name)) not in DTYPES.values():
                raise UsageError(f"{name} is {dtype}, which is not exported.\n{_REMEDY}")

    def _notes(self, family: Family, flags: Mapping[str, Any]) -> Iterator[str]:
        size, rows = self.contents.metadata.get("tokenizer_size"), self._config["vocab_size"]
        if not self._tokenizer.files:
            yield (
                "no tokenizer was written, as the checkpoint carries none. "
                "--tokenizer-type and that tokenizer's flags add one."
            )
        elif family is QWEN2 and not self._tokenizer.is_qwen2:
            yield (
                "for a qwen2 model, AutoTokenizer of transformers 5 cuts text by Qwen's rules, "
                "which gives other ids. Load this tokenizer with PreTrainedTokenizerFast."
            )
        if family.output and flags["bias_gelu_fusion"] and not flags["openai_gelu"]:
            yield (
                "transformers has one GELU for the layers and the head, so the head gets the "
                "layers' tanh form, which is within 0.0005 of its own. A model that is trained "
                "with --no-bias-gelu-fusion or --openai-gelu is exported exactly."
            )
        if size is not None and size < rows:
            yield (
                f"{rows - size} embedding rows have no token. They were trained as part of the "
                "softmax, so they are kept and can be sampled; --drop-padded-vocab leaves them out."
            )


def _flags(contents: Contents) -> dict[str, Any]:
    args = contents.metadata["args"]
    if model_kind(contents.shapes) == "biencoder":
        raise UsageError(f"transformers has no class for a two-tower model.\n{_REMEDY}")
    if EMBEDDINGS not in contents.shapes:
        raise UsageError(f"the model lacks {EMBEDDINGS}.\n{_REMEDY}")
    if not all(map(args.get, _SIZES)):  # as in files from before v2.5
        args = args | v25_sizes(contents)
    return effective_architecture(args) | {
        "padded_vocab_size": contents.shapes[EMBEDDINGS][0],
        **flags_of_tensors(contents.shapes),
        **{name: args[name] for name in ("attention_dropout", "hidden_dropout") if name in args},
    }
