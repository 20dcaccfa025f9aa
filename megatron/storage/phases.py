"""The folders of a run that has several phases.

The first phase saves in the run's folder itself, and each later one in `phase_N/` within that. So
every phase has its own tracker and its own iterations, and none can replace another's saves.
"""

import re
from pathlib import Path

from megatron.storage.files import reading
from megatron.storage.folders import TRACKER, saved_folders

_NAME = re.compile(r"phase_([1-9][0-9]*)")


def phase_of_folder(folder: Path) -> int:
    match = _NAME.fullmatch(folder.name)
    return int(match[1]) if match else 1


def phase_folder(root: str, phase: int) -> str:
    """Where a phase saves. A `root` that is a phase's folder stands for its run."""
    path = Path(root)
    if phase <= 1 or phase_of_folder(path) == phase:
        return root
    return str((path.parent if phase_of_folder(path) > 1 else path) / f"phase_{phase}")


def newest_phase(root: str, up_to: int | None = None) -> str:
    """The folder of the last phase that has saved, which is `root` if no later one has."""
    with reading(Path(root)):
        later = {phase_of_folder(path): path for path in Path(root).glob("phase_*")}
        phases = [n for n, path in later.items() if 1 < n <= (up_to or n) and has_saves(path)]
    return str(later[max(phases)]) if phases else root


def has_saves(folder: Path) -> bool:
    return (folder / TRACKER).exists() or bool(saved_folders(folder))
