"""Our tokenizers as the files that `AutoTokenizer` loads."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from megatron.conversion._huggingface.sentencepiece import sentencepiece_engine
from megatron.conversion._huggingface.wordpiece import ROLES, wordpiece_engine
from megatron.data.masking import SpecialTokens
from megatron.errors import UsageError
from megatron.tokenizer import Tokenizer
from megatron.tokenizer._base import UnsupportedError
from megatron.tokenizer._files import decode
from megatron.tokenizer._huggingface_files import CONFIG, DEFINITION, json_object, special_token

_ROLES = ("bos_token", "eos_token")
_REMEDY = "Add --no-tokenizer to export the model alone."
# Without a class, the model's family picks one, which may cut text by rules of its own.
_PLAIN_CLASS = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "model_input_names": ["input_ids", "attention_mask"],
}
_PROBES = (
    "The quick brown fox doesn't jump over 1234.5 lazy dogs, and there is nothing to it.",
    "  two spaces  before,\ta tab,\n\nblank lines and one after ",
    "na\u00efve \u4e2d\u6587 \U0001f600 \ufb01",
)


class ExportedTokenizer(NamedTuple):
    files: Mapping[str, bytes]
    ids: dict[str, int | None]
    """Fields of the model's config, whose defaults would be the ids of another tokenizer."""
    is_qwen2: bool = False


def export_tokenizer(tokenizer: Tokenizer | None) -> ExportedTokenizer:
    """A Hugging Face tokenizer's own files, or a translation of another."""
    if tokenizer is None:
        return ExportedTokenizer({}, dict.fromkeys(("bos_token_id", "eos_token_id")))
    files = _with_class(tokenizer) if DEFINITION in tokenizer.files else _translated(tokenizer)
    ids = {
        f"{role}_id": tokenizer.vocab.get(special_token(tokenizer.name, files, role) or "")
        for role in _ROLES
    }
    class_name = json_object(tokenizer.name, files, CONFIG).get("tokenizer_class")
    return ExportedTokenizer(files, ids, is_qwen2=str(class_name).startswith("Qwen2"))


def export_encoder_tokenizer(tokenizer: Tokenizer | None) -> ExportedTokenizer:
    """The same for BERT, whose users need its special tokens by their roles, and token types."""
    if tokenizer is None:
        return ExportedTokenizer({}, {})
    special = SpecialTokens.of(tokenizer)
    roles = {f"{role}_token": tokenizer.inv_vocab[i] for role, i in special._asdict().items()}
    config = json_object(tokenizer.name, tokenizer.files, CONFIG)
    if DEFINITION in tokenizer.files:
        files = dict(tokenizer.files)
    elif "vocab.txt" in tokenizer.files:
        lower = tokenizer.name == "BertWordPieceLowerCase"
        normalizer = normalizers.BertNormalizer(lowercase=lower)
        engine = wordpiece_engine(tokenizer.vocab, normalizer, longest_word=200)
        _check_same_ids(engine, tokenizer)
        files = {DEFINITION: engine.to_str().encode()}
    else:
        raise UsageError(
            f"--tokenizer-type {tokenizer.name} cannot be exported with BERT.\n{_REMEDY}"
        )
    if not config.get("tokenizer_class"):
        inputs = ["input_ids", "attention_mask"]
        if roles["cls_token"] == "[CLS]":
            roles, inputs = ROLES | roles, ["input_ids", "token_type_ids", "attention_mask"]
        config = roles | config | _PLAIN_CLASS | {"model_input_names": inputs}
        files[CONFIG] = json.dumps(config, indent=2).encode() + b"\n"
    return ExportedTokenizer(files, {"pad_token_id": special.pad})


def _with_class(tokenizer: Tokenizer) -> Mapping[str, bytes]:
    config = json_object(tokenizer.name, tokenizer.files, CONFIG)
    if config.get("tokenizer_class"):
        return tokenizer.files
    start, end = (special_token(tokenizer.name, tokenizer.files, role) for role in _ROLES)
    config |= _PLAIN_CLASS | {"bos_token": start or end}
    return {**tokenizer.files, CONFIG: json.dumps(config, indent=2).encode() + b"\n"}


def _translated(tokenizer: Tokenizer) -> dict[str, bytes]:
    if "merges.txt" in tokenizer.files:
        engine = _byte_level_engine(tokenizer)
    elif "tokenizer.model" in tokenizer.files:
        engine = sentencepiece_engine(tokenizer.files["tokenizer.model"])
    else:
        raise UsageError(f"--tokenizer-type {tokenizer.name} cannot be exported.\n{_REMEDY}")
    config: dict[str, Any] = {
        **_PLAIN_CLASS,
        "split_special_tokens": True,  # as in training, text that spells one stays text
        "clean_up_tokenization_spaces": False,
    }
    try:
        end = tokenizer.inv_vocab[tokenizer.eod]
    except UnsupportedError:
        pass
    else:
        # What precedes a document in training is the end of the one before.
        config |= {"bos_token": end, "eos_token": end}
        engine.add_special_tokens([end])
    _check_same_ids(engine, tokenizer)
    return {
        DEFINITION: engine.to_str().encode(),
        CONFIG: json.dumps(config, indent=2).encode() + b"\n",
    }


def _check_same_ids(engine: tokenizers.Tokenizer, tokenizer: Tokenizer) -> None:
    for text in _PROBES:
        if engine.encode(text, add_special_tokens=False).ids != tokenizer.tokenize(text):
            raise UsageError(
                f"this {tokenizer.name} has no equal in Hugging Face's format: the ids of "
                f"{text!r} would differ.\n{_REMEDY}"
            )


def _byte_level_engine(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    vocab = tokenizer.vocab
    # As in v2.5, neither the first line nor one without a line break is a merge.
    lines = decode("--merge-file", "merges.txt", tokenizer.files["merges.txt"]).split("\n")[1:-1]
    merges = list(dict.fromkeys((pair[0], pair[1]) for line in lines if (pair := line.split())))
    for left, right in merges:
        if not {left, right, left + right} <= vocab.keys():
            raise UsageError(
                f"the vocabulary lacks a symbol of the merge {left} {right}, which Hugging Face's "
                f"format does not allow.\n{_REMEDY}"
            )
    # A byte that the vocabulary lacks gets id 0.
    lacks_bytes = not vocab.keys() >= set(pre_tokenizers.ByteLevel.alphabet())
    unknown = {"unk_token": tokenizer.inv_vocab[0]} if lacks_bytes else {}
    engine = tokenizers.Tokenizer(models.BPE(vocab, merges, **unknown))
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine
