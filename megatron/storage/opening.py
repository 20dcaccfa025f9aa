"""From the folder that a user names to the checkpoint that is meant."""

from pathlib import Path

from megatron.errors import UsageError
from megatron.storage import folders
from megatron.storage.checkpoint import Checkpoint
from megatron.storage.files import DamagedCheckpointError, reading
from megatron.storage.legacy.checkpoint import LegacyCheckpoint
from megatron.storage.manifest import MANIFEST
from megatron.storage.sharded import ShardedCheckpoint
from megatron.storage.tracker import read_tracker, tracker_path


def open_checkpoint(root: str | Path, num_attention_heads: int | None = None) -> Checkpoint | None:
    """The checkpoint that the tracker in `root` names, or None if nothing was ever saved there.

    `num_attention_heads` is the whole model's. It serves only to reorder the attention weights of
    v2.5-style files older than version 2.0 that do not hold their arguments.
    """
    root = Path(root)
    tracked = read_tracker(root)
    with reading(root):
        if tracked is None:
            final = folders.untracked_save(root)
        elif tracked == "release":
            final = folders.iteration_folder(root, 0, release=True)
        else:
            final = folders.iteration_folder(root, tracked)
        if final is None:
            _check_nothing_is_saved(root)
            return None
        folder = folders.locate(final)
    if folder is None:
        raise DamagedCheckpointError(
            f"{tracker_path(root)} names {tracked}, but {final} is missing.\n"
            f"Write the iteration to load into it. Checkpoints there: "
            f"{folders.describe_saves(root)}."
        )
    return open_folder(folder, final.name == folders.RELEASE, num_attention_heads)


def open_folder(folder: Path, release: bool, num_attention_heads: int | None = None) -> Checkpoint:
    """The checkpoint in one iteration's folder, whatever the tracker says."""
    with reading(folder):
        ours = (folder / MANIFEST).exists() or any(folder.glob("*/*.safetensors"))
        if ours or not any(folder.glob("mp_rank_*")):
            return ShardedCheckpoint(folder, release)
        return LegacyCheckpoint(folder, release, num_attention_heads)


def _check_nothing_is_saved(root: Path) -> None:
    """A fresh start in the wrong place would go unnoticed, and later save over the real run."""
    path = root.resolve()
    if folders.ITERATION_NAME.fullmatch(path.name) or any(path.glob("mp_rank_*")):
        raise UsageError(
            f"{root} is the folder of a single save.\n"
            f"Load {path.parent} instead; its {folders.TRACKER} says which save is read."
        )
    if path.name.startswith("mp_rank_"):
        raise UsageError(
            f"{root} is the folder of a single rank.\nLoad {path.parent.parent} instead."
        )
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is not a folder.\nName the folder that holds {folders.TRACKER}.")
    if saves := folders.saved_folders(root):
        newest = saves[-1].name
        content = newest if newest == folders.RELEASE else int(newest.removeprefix("iter_"))
        raise UsageError(
            f"{root} holds checkpoints ({folders.describe_saves(root)}) but no {folders.TRACKER}.\n"
            f"To load the newest, run: echo {content} > {tracker_path(root)}"
        )
