"""SentencePiece models."""

from collections.abc import Iterable
from functools import cached_property
from typing import SupportsInt

import sentencepiece

from megatron.errors import UsageError
from megatron.tokenizer._base import Tokenizer, no_eod, without_surrogates
from megatron.tokenizer._files import read_bytes


class SentencePieceTokenizer(Tokenizer):
    """Gives the ids that the library gives. The model's EOS token ends a document."""

    name = "SentencePieceTokenizer"

    def __init__(self, model_file: str) -> None:
        self._model_file = model_file
        self.files = {"tokenizer.model": read_bytes("--tokenizer-model", model_file)}
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(self.files["tokenizer.model"])
        except (RuntimeError, ValueError):
            raise UsageError(
                f"--tokenizer-model {model_file} is not a SentencePiece model, or is damaged.\n"
                "Give the .model file; `megatron train-tokenizer` makes one."
            ) from None

    @property
    def vocab_size(self) -> int:
        return self._model.get_piece_size()

    @cached_property
    def vocab(self) -> dict[str, int]:
        return {self._model.id_to_piece(index): index for index in range(self.vocab_size)}

    def _own_eod(self) -> int:
        if self._model.eos_id() < 0:
            raise no_eod(f"--tokenizer-model {self._model_file} has no EOS token", "<s>")
        return self._model.eos_id()

    def tokenize(self, text: str) -> list[int]:
        return self._model.encode(without_surrogates(text))

    def detokenize(self, token_ids: Iterable[SupportsInt]) -> str:
        ids = self._checked(token_ids)
        return self._model.decode(ids) if ids else ""
