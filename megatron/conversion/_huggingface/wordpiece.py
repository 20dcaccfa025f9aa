"""BERT's vocab.txt as a tokenizer.json."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from megatron.conversion._tokenizer import StoredTokenizer
from megatron.errors import UsageError
from megatron.tokenizer._files import decode
from megatron.tokenizer._huggingface_files import CONFIG, DEFINITION, json_object

ROLES = {f"{name}_token": f"[{name.upper()}]" for name in ("cls", "sep", "pad", "mask", "unk")}


def wordpiece_engine(
    vocab: Mapping[str, int], normalizer: normalizers.Normalizer, longest_word: int
) -> tokenizers.Tokenizer:
    model = models.WordPiece(dict(vocab), unk_token="[UNK]", max_input_chars_per_word=longest_word)
    engine = tokenizers.Tokenizer(model)
    engine.normalizer = normalizer
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    engine.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, vocab[token]) for token in ("[CLS]", "[SEP]")],
    )
    engine.decoder = decoders.WordPiece()
    engine.add_special_tokens(list(ROLES.values()))
    return engine


def imported_wordpiece(source: str, files: Mapping[str, bytes]) -> StoredTokenizer:
    """What `BertTokenizer` makes of these files. Our WordPiece would add two ids to them."""
    lines = decode(source, "vocab.txt", files["vocab.txt"]).rstrip(" \t\r\n").split("\n")
    vocab = {line.strip(" \t\r"): number for number, line in enumerate(lines)}
    if missing := [token for token in ROLES.values() if token not in vocab]:
        raise UsageError(
            f"vocab.txt of {source} has no line for {', '.join(missing)}.\n"
            "Add --no-tokenizer, or --tokenizer-type and that tokenizer's flags."
        )
    config = json_object(source, files, CONFIG)
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    with tempfile.TemporaryDirectory() as folder:
        wordpiece_engine(vocab, normalizer, longest_word=100).save(str(Path(folder, DEFINITION)))
        Path(folder, CONFIG).write_text(json.dumps(config), encoding="utf-8")
        flags = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": folder}
        tokenizer = StoredTokenizer.from_flags(flags)
    return replace(tokenizer, args=tokenizer.args | {"tokenizer_model": source})
