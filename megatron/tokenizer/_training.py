"""Training tokenizers."""

import io
import json
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import sentencepiece
import tokenizers
from tokenizers import models, pre_tokenizers, trainers

from megatron.errors import UsageError
from megatron.tokenizer._base import without_surrogates
from megatron.tokenizer._gpt2 import _END_OF_TEXT
from megatron.tokenizer._wordpiece import _LONGEST_WORD, split_words

_FIXED_TOKENS = 3 + 256  # <unk>, <s>, </s> and the bytes
_SMALLEST_VOCABULARY = _FIXED_TOKENS + 5
_LARGEST_VOCABULARY = 10_000_000
_BERT_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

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
        raise _nothing_to_learn()
    return parts


def _train_byte_level_bpe(
    passages: Sequence[str], vocab_size: int, model_type: str, prefix: Path
) -> dict[str, str]:
    if not passages:
        raise _nothing_to_learn()
    engine = tokenizers.Tokenizer(models.BPE())
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - 1, initial_alphabet=alphabet, show_progress=False
    )
    engine.train_from_iterator(map(without_surrogates, passages), trainer)
    model = json.loads(engine.to_str())["model"]
    vocab = {**model["vocab"], _END_OF_TEXT: len(model["vocab"])}  # last, as in GPT-2
    _write_lines(f"{prefix}-vocab.json", [json.dumps(vocab, ensure_ascii=False)])
    _write_lines(f"{prefix}-merges.txt", ["#version: 0.2", *map(" ".join, model["merges"])])
    return {"vocab_file": "-vocab.json", "merge_file": "-merges.txt"}


def _train_wordpiece(
    passages: Sequence[str], vocab_size: int, model_type: str, prefix: Path, lower_case: bool
) -> dict[str, str]:
    """Merges the most frequent pairs, as `tokenizers` does for WordPiece."""
    words: Counter[str] = Counter()
    for chunk, count in Counter(c for passage in passages for c in passage.split(" ")).items():
        for word in split_words(chunk, lower_case):
            words[word] += count if len(word) <= _LONGEST_WORD else 0
    characters: Counter[str] = Counter()
    for word, count in (+words).items():
        for character in word:
            characters[character] += count
    if not characters:
        raise _nothing_to_learn()

    # A character may take two ids, and a quarter of all are left for longer pieces.
    alphabet = {character for character, _ in characters.most_common(vocab_size * 3 // 8)}
    known = {word: count for word, count in (+words).items() if alphabet.issuperset(word)}
    inner = {f"##{character}" for word in known for character in word[1:]}
    engine = tokenizers.Tokenizer(models.WordPiece())
    engine.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    trainer = trainers.WordPieceTrainer(
        vocab_size=vocab_size - 2,  # loading adds [BOS] and [EOS]
        # Left to the trainer, these get their ids, and so break ties, in a random order.
        special_tokens=[*_BERT_TOKENS, *sorted(alphabet), *sorted(inner)],
        show_progress=False,
    )
    engine.train_from_iterator((f"{word} " * count for word, count in known.items()), trainer)
    vocab = engine.get_vocab(with_added_tokens=False)
    _write_lines(f"{prefix}-vocab.txt", sorted(vocab, key=vocab.__getitem__))
    return {"vocab_file": "-vocab.txt"}


def _write_lines(path: str, lines: Sequence[str]) -> None:
    Path(path).write_bytes("".join(f"{line}\n" for line in lines).encode())


def _nothing_to_learn() -> UsageError:
    return UsageError("--input has no text to learn from.\nCheck --input and --json-keys.")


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
    "GPT2BPETokenizer": _train_byte_level_bpe,
    "BertWordPieceLowerCase": partial(_train_wordpiece, lower_case=True),
    "BertWordPieceCase": partial(_train_wordpiece, lower_case=False),
}
