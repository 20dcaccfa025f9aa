"""Putting a converted checkpoint in place, whole or not at all."""

import shutil
from pathlib import Path
from typing import Protocol

from megatron import storage
from megatron.conversion._contents import Contents
from megatron.errors import UsageError
from megatron.storage.folders import describe_saves, saved_folders


class Writer(Protocol):
    """One format's files. Making a writer refuses what its format cannot hold."""

    contents: Contents
    notes: list[str]
    """What a user of the result has to know, one line each."""

    def write(self, folder: Path) -> None:
        """Write and sync all files of one save in an empty folder."""


def save(writer: Writer, root: str | Path) -> Path:
    """Write a save and its tracker under `root`, which must have none, and return its folder."""
    root, contents = Path(root), writer.contents
    _check_vacant(root, contents.source.folder)
    storage.lock_folder(root)
    _check_vacant(root, contents.source.folder)  # a job may have saved there, and ended, since
    iteration = contents.metadata["iteration"]
    final = storage.iteration_folder(root, iteration, contents.release)
    storage.prepare_staging(final)
    try:
        writer.write(storage.staging_folder(final))
    except BaseException:
        shutil.rmtree(storage.staging_folder(final), ignore_errors=True)
        raise
    storage.commit(final)
    storage.write_tracker(root, "release" if contents.release else iteration)
    return final


def _check_vacant(root: Path, source: Path) -> None:
    if root.resolve().is_relative_to(source.resolve()):
        problem = f"is within {source}, which is being converted"
    elif root.exists() and not root.is_dir():
        problem = "is not a folder"
    elif saved_folders(root):
        problem = f"already holds checkpoints ({describe_saves(root)})"
    elif storage.tracker_path(root).exists():
        problem = f"already has a {storage.tracker_path(root).name}"
    else:
        return
    raise UsageError(f"{root} {problem}.\nSave to a new folder.")
