"""Reading users' text files and turning them into token files."""

from pathlib import Path

from megatron.corpus._lines import open_text

__all__ = ["read_text_file"]


def read_text_file(path: str | Path, encoding: str | None = None) -> str:
    """A whole file, compressed or not. Without a byte-order mark or `encoding` it is UTF-8."""
    with open_text(str(path), encoding) as file:
        return file.read_whole()
