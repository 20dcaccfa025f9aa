"""Tokenizers. Importing this package loads no engine; `build_tokenizer` loads the one it needs."""

from megatron.tokenizer._base import Tokenizer
from megatron.tokenizer._build import TOKENIZER_TYPES, build_tokenizer

__all__ = ["TOKENIZER_TYPES", "Tokenizer", "build_tokenizer"]
