"""Training tokenizers."""

import io
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import sentencepiece

from megatron.errors import UsageError
from megatron.tokenizer._base import without_surrogates

_FIXED_TOKENS = 3 + 256  # <unk>, <s>, </s> and the bytes
_SMALLEST_VOCABULARY = _FIXED_TOKENS + 5
_LARGEST_VOCABULARY = 10_000_000

# SentencePiece learns nothing from NUL or a tab, and drops a passage that has U+2585.
_UNLEARNABLE = "\0\t\u2585"


def _train_sentencepiece(
    passages: Sequence[str], vocab_size: int, model_type: str, prefix: Path
) -> dict[str, str]:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_learnable(passages, (vocab_size - _FIXED_TOKENS) * 3 // 4)),
        model_writer=model,
        model_type=model_type,
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        max_sentence_length=2**20,
        character_coverage=0.9999,
        split_digits=True,
        # These keep the text as it is, so that it can be restored from the ids.
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,  # sums, and so the model, would depend on the number
        minloglevel=2,
    )
    Path(f"{prefix}.model").write_bytes(model.getvalue())
    return {"tokenizer_model": ".model"}


def _learnable(passages: Sequence[str], alphabet_size: int) -> list[str]:
    """The passages, cut at every character but the most common, which alone get tokens.

    The rest are spelled as bytes. Left to itself, SentencePiece fails on a text with more
    characters than the vocabulary has room for, as Chinese has for a small one.
    """
    passages = [without_surrogates(passage) for passage in passages]
    counts: Counter[str] = Counter()
    for passage in passages:
        counts.update(passage)
    rare = "".join(char for char, _ in counts.most_common()[alphabet_size:])
    cuts = dict.fromkeys(map(ord, _UNLEARNABLE + rare), "\0")
    parts = [
        part
        for passage in passages
        for part in passage.translate(cuts).split("\0")
        if part.strip("\r\n")
    ]
    if not parts:
        raise UsageError("--input has no text to learn from.\nCheck --input and --json-keys.")
    return parts


def check_vocab_size(vocab_size: int) -> None:
    if not _SMALLEST_VOCABULARY <= vocab_size <= _LARGEST_VOCABULARY:
        raise UsageError(
            f"--vocab-size {vocab_size} is not between {_SMALLEST_VOCABULARY} and "
            f"{_LARGEST_VOCABULARY:,}.\n"
            f"Bytes and special tokens alone take {_FIXED_TOKENS} ids; 32000 is a common size."
        )


#: A trainer takes passages, the largest vocabulary size, the algorithm and a prefix. It writes its
#: files, and returns their suffixes by the attribute of `args` that `build_tokenizer` reads.
TRAINERS: dict[str, Callable[[Sequence[str], int, str, Path], dict[str, str]]] = {
    "SentencePieceTokenizer": _train_sentencepiece,
    "GPTSentencePieceTokenizer": _train_sentencepiece,
}
