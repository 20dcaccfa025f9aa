"""A SentencePiece model as an engine of the `tokenizers` package."""

import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megatron.errors import UsageError

_SPACE = "\u2581"

# Numbers of fields and of enumerated values in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


class _Message:
    """One level of a protocol buffer, which the sentencepiece package has found to be valid."""

    def __init__(self, data: bytes) -> None:
        self._data, self._position = data, 0
        self.fields: dict[int, list[Any]] = defaultdict(list)
        while self._position < len(data):
            number, wire_type = divmod(self._integer(), 8)
            if wire_type == 0:
                self.fields[number].append(self._integer())
                continue
            length = self._integer() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            self.fields[number].append(data[self._position : self._position + length])
            self._position += length

    def get(self, number: int, default: Any) -> Any:
        return self.fields.get(number, [default])[-1]

    def _integer(self) -> int:
        value = shift = 0
        while True:
            byte = self._data[self._position]
            self._position += 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value


def sentencepiece_engine(model_file: bytes) -> tokenizers.Tokenizer:
    model = _Message(model_file)
    trainer, normalizer = _Message(model.get(_TRAINER, b"")), _Message(model.get(_NORMALIZER, b""))
    pieces = [_piece(_Message(data)) for data in model.fields[_PIECES]]
    _check_features(trainer, normalizer, pieces)

    build = _bpe if trainer.get(_MODEL_TYPE, _UNIGRAM) == _BPE else _unigram
    engine = build(pieces, bool(trainer.get(_BYTE_FALLBACK, False)))
    engine.normalizer = normalizers.Sequence(_normalizers(normalizer))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer.get(_DUMMY_PREFIX, True):
        steps.append(decoders.Strip(" ", left=1))
    engine.decoder = decoders.Sequence(steps)
    engine.add_special_tokens([piece.text for piece in pieces if piece.kind == _CONTROL])
    return engine


def _piece(message: _Message) -> _Piece:
    [score] = struct.unpack("<f", message.get(_SCORE, bytes(4)))
    return _Piece(message.get(_TEXT, b"").decode(), score, message.get(_KIND, _NORMAL))


def _check_features(trainer: _Message, normalizer: _Message, pieces: Sequence[_Piece]) -> None:
    kinds = {piece.kind for piece in pieces}
    features = {
        "model_type word or char": trainer.get(_MODEL_TYPE, _UNIGRAM) not in (_UNIGRAM, _BPE),
        "treat_whitespace_as_suffix": trainer.get(_SPACE_AS_SUFFIX, False),
        "escape_whitespaces off": not normalizer.get(_ESCAPE_SPACES, True),
        "user_defined_symbols": _USER_DEFINED in kinds,
        "unused pieces": _UNUSED in kinds,
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UsageError(
            f"a SentencePiece model with {' and '.join(used)} cannot be exported.\n"
            "Give its equal as a HuggingFaceTokenizer, or add --no-tokenizer."
        )


def _normalizers(spec: _Message) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = []
    if character_map := spec.get(_CHARACTER_MAP, b""):
        steps.append(normalizers.Precompiled(character_map))
    if spec.get(_SQUEEZE_SPACES, True):
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
        steps.append(normalizers.Replace(Regex(r"\A | \z"), ""))
    if spec.get(_DUMMY_PREFIX, True):
        steps.append(normalizers.Prepend(_SPACE))
    return [*steps, normalizers.Replace(" ", _SPACE)]


def _bpe(pieces: Sequence[_Piece], byte_fallback: bool) -> tokenizers.Tokenizer:
    """SentencePiece joins whichever neighbours give the best piece, so every cut is a merge."""
    normal = sorted((p for p in pieces if p.kind == _NORMAL), key=lambda piece: -piece.score)
    texts = {piece.text for piece in normal}
    cuts = ((text[:n], text[n:]) for text, _, _ in normal for n in range(1, len(text)))
    model = models.BPE(
        {piece.text: number for number, piece in enumerate(pieces)},
        [cut for cut in cuts if texts.issuperset(cut)],
        unk_token=next(piece.text for piece in pieces if piece.kind == _UNKNOWN),
        fuse_unk=True,
        byte_fallback=byte_fallback,
    )
    return tokenizers.Tokenizer(model)


def _unigram(pieces: Sequence[_Piece], byte_fallback: bool) -> tokenizers.Tokenizer:
    """This engine would match `<s>` and `<0x41>` in text like any piece, and must be kept from it.

    They score worse than their characters do. Where a character has no score, text is cut at it.
    """
    normal = [piece for piece in pieces if piece.kind == _NORMAL]
    reserved = [piece.text for piece in pieces if piece.kind != _NORMAL]
    worst = min(piece.score for piece in normal) * (max(map(len, reserved)) + 1)
    scores = [(piece.text, piece.score if piece.kind == _NORMAL else worst) for piece in pieces]
    unknown = next(number for number, piece in enumerate(pieces) if piece.kind == _UNKNOWN)
    engine = tokenizers.Tokenizer(models.Unigram(scores, unknown, byte_fallback))
    unscored = set("".join(reserved)) - set("".join(piece.text for piece in normal))
    if unscored and byte_fallback:  # without it, neighbouring unknown characters are one token
        characters = "".join(f"\\x{{{ord(character):x}}}" for character in sorted(unscored))
        engine.pre_tokenizer = pre_tokenizers.Split(Regex(f"[{characters}]"), "isolated")
    return engine
