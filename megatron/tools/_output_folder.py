"""A folder that a tool fills anew on each run, without deleting what others put there."""

import fcntl
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from megatron.errors import UsageError

_RECORD = ".made-by-megatron.json"
"""The size and time of each file that the last run left. Whatever it does not match is kept."""

_Stamps = dict[str, list[int]]


@contextmanager
def made_anew(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Clear these names in `folder`, for a run that writes them. Other names are left alone."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            record = stack.enter_context((folder / _RECORD).open("a+b"))
            with suppress(OSError):  # some shared file systems have no locks
                try:
                    fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise UsageError(
                        f"another run is writing to {folder}.\nWait for it to end."
                    ) from None
            record.seek(0)
            made = _parse(record.read())
            _clear(folder, names, made)
        except OSError as error:
            raise UsageError(
                f"cannot write to {folder}: {error.strerror}.\nChoose another with --output."
            ) from None
        try:
            yield
        finally:
            made |= {name: _stamps(folder / name) for name in names}
            with suppress(OSError):  # without a record, the next run only keeps more
                record.truncate(0)
                record.write(json.dumps(made).encode())


def _parse(text: bytes) -> dict[str, _Stamps]:
    with suppress(ValueError, RecursionError):
        if isinstance(made := json.loads(text), dict):
            return made
    return {}


def _stamps(top: Path) -> _Stamps:
    inside = top.rglob("*") if top.is_dir() and not top.is_symlink() else [top]
    files = [path for path in inside if path.is_symlink() or path.is_file()]
    return {
        str(path.relative_to(top)): [path.lstat().st_size, path.lstat().st_mtime_ns]
        for path in files
    }


def _clear(folder: Path, names: Sequence[str], made: dict[str, _Stamps]) -> None:
    present = [folder / name for name in names if _exists(folder / name)]
    if any(_stamps(path) != made.get(path.name) for path in present):
        # All of them, since a checkpoint is of little use without its tokenizer and data.
        aside = next(path for n in count(1) if not _exists(path := folder / f"earlier-{n}"))
        aside.mkdir()
        for path in present:
            path.rename(aside / path.name)
        print(f"note: files in the way were not as a last run left them. They are now in {aside}.")
        return
    for path in present:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()
