"""Print the documentation strings of Python's standard library, one a line."""

import ast
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "idlelib", "encodings", "lib2to3"}


def docstrings(path: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, DOCUMENTED) and (text := ast.get_docstring(node)):
            yield " ".join(text.split())


def write_docstrings(file: BinaryIO) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    files = [*library.glob("*.py"), *library.glob("*/*.py")]
    files = [path for path in files if path.parent.name not in NOT_THE_LIBRARY]
    # Sorted by file name alone, so that the last tenth, which validates, comes from many packages.
    files.sort(key=lambda path: (path.name, path))
    for text in dict.fromkeys(text for path in files for text in docstrings(path)):
        file.write(text.encode(errors="replace") + b"\n")


if __name__ == "__main__":
    write_docstrings(sys.stdout.buffer)
