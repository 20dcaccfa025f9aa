"""Reading a tokenizer's files, with errors that name the flag and the file."""

import codecs
import os

from megatron.errors import UsageError

TOKENIZER_FOLDER = "tokenizer"
"""Where a tokenizer's files are within a checkpoint."""


def read_bytes(flag: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UsageError(
            f"cannot read {flag} {path}: {error.strerror}.\n"
            f"Check the path; a relative one starts from {os.getcwd()}."
        ) from None


def decode(flag: str, path: str, data: bytes) -> str:
    """A file's text, without a byte-order mark and with every line break as LF."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{flag} {path}, line {line}: not UTF-8 text.\n"
            "Save it as UTF-8. If it is a SentencePiece model, use --tokenizer-type "
            "SentencePieceTokenizer and --tokenizer-model."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
