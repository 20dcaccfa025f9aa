"""One writer at a time in a checkpoint root."""

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

from megatron.errors import UsageError
from megatron.storage.files import writing

_LOCK_FILE = ".lock"
_PATIENCE_SECONDS = 3  # for a job that has been killed and is not quite gone

_held: dict[tuple[int, Path], bool] = {}


def lock_folder(root: str | Path) -> bool:
    """Make `root`, and keep other writers out of it for as long as this process lives.

    Returns False if its file system has no locks. The lock is `lockf`'s: the system frees it when
    its owner dies, however that happens, and unlike `flock`'s no forked worker inherits it.
    """
    if Path(root).is_file():
        raise UsageError(f"{root} is a file.\nName a folder to save in.")
    key = os.getpid(), Path(root).resolve()
    if key not in _held or not (key[1] / _LOCK_FILE).exists():
        with writing(Path(root)):
            key[1].mkdir(parents=True, exist_ok=True)
            # Never closed, since closing any descriptor of the file would give the lock up.
            descriptor = os.open(key[1] / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o666)
            _held[key] = _acquire(descriptor, Path(root))
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    return _held[key]


def _acquire(descriptor: int, root: Path) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                return False
        time.sleep(0.1)
    owner = os.read(descriptor, 200).decode(errors="replace")
    os.close(descriptor)
    raise UsageError(
        f"another job is saving to {root}: {owner}.\nStop that job, or save to another folder."
    )
