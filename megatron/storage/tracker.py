"""The files that name the newest checkpoint, and the one with the lowest validation loss."""

import json
import re
from pathlib import Path
from typing import Literal

from megatron.storage.files import (
    DamagedCheckpointError,
    reading,
    sync_folder,
    synced_file,
    writing,
)
from megatron.storage.folders import RELEASE, TRACKER, clear_untracked_marks, describe_saves

BEST_TRACKER = "best_checkpointed_iteration.txt"

Tracked = int | Literal["release"]


def tracker_path(root: str | Path, best: bool = False) -> Path:
    return Path(root) / (BEST_TRACKER if best else TRACKER)


def write_tracker(root: str | Path, iteration: Tracked, best: bool = False) -> None:
    """Replace the tracker in one step: a reader sees the old content or the new."""
    path = tracker_path(root, best)
    draft = path.with_name("incomplete_" + path.name)
    with synced_file(draft) as stream:
        stream.write(str(iteration).encode())
    with writing(path):
        draft.replace(path)
        sync_folder(path.parent)
        if not best:
            clear_untracked_marks(path.parent)


def read_tracker(root: str | Path, best: bool = False) -> Tracked | None:
    """What the tracker names, or None if there is no tracker."""
    path = tracker_path(root, best)
    with reading(path):
        try:
            content = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
    # People write this file by hand, and some editors and shells save UTF-16 or add a BOM.
    text = content.decode(json.detect_encoding(content), errors="replace").strip()
    if text == RELEASE:
        return "release"
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text)
    problem = f"holds {text[:40]!r}, not an iteration or 'release'" if text else "is empty"
    raise DamagedCheckpointError(
        f"{path} {problem}.\n"
        f"Write the iteration to load into it. Checkpoints there: {describe_saves(path.parent)}."
    )
