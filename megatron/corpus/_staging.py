"""Output files that appear only when all of them are complete."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.data.indexed_dataset._files import record_file_path
from megatron.errors import UsageError


@contextmanager
def staged_output(output_prefix: str) -> Iterator[Path]:
    """Give a stand-in for `output_prefix`. Files made from it move into place if all goes well."""
    folder_name, name = os.path.split(output_prefix)
    if name in ("", ".", ".."):
        raise UsageError(
            f"--output-prefix {output_prefix} is a folder.\n"
            f"Add the start of a file name, as in {os.path.join(output_prefix, 'corpus')}."
        )
    folder = Path(folder_name)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=f"{name}.incomplete-", dir=folder))
        try:
            (staging / "new").mkdir()
            yield staging / "new" / name
            _publish(sorted((staging / "new").iterdir()), folder, staging / "old")
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot write --output-prefix {output_prefix}: {error}.\n"
            "Choose a folder that you can write to, on a disk with room."
        ) from None


def _publish(files: list[Path], folder: Path, aside: Path) -> None:
    """Move `files` into `folder`, or else leave it as it was.

    Two files cannot be replaced in one step. All old ones go before any new one comes, so that
    even a power cut cannot leave a new `.bin` beside an old `.idx`.
    """
    for file in files:
        with open(file, "rb+") as written:
            os.fsync(written.fileno())
    aside.mkdir()
    targets = [folder / file.name for file in files]
    # The record of earlier token files goes with them, even if the new ones have none.
    records = [Path(record_file_path(t.with_suffix(""))) for t in targets if t.suffix == ".idx"]
    old = dict.fromkeys([*targets, *records])
    moves = [(target, aside / target.name) for target in old if target.is_file()]
    moves += zip(files, targets, strict=True)

    begun = []
    try:
        for source, destination in moves:
            begun.append((source, destination))
            os.replace(source, destination)
    except BaseException:
        for source, destination in reversed(begun):
            if not source.exists():
                os.replace(destination, source)
        raise
