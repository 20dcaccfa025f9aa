"""When communication fails, finds out which ranks the others were waiting for, and where they are.

A background thread of each rank answers through the rendezvous store. A rank that is busy or stuck
in Python says where. One that is dead, frozen or cut off says nothing, which is an answer too.
"""

import re
import sys
import threading
import time
import traceback
from pathlib import Path

import torch.distributed as dist

SILENT = "does not answer: it is dead, frozen or cut off"

_ANSWER_SECONDS = 3.0
_WAITING = "waiting"
_PACKAGE = Path(__file__).parents[1]
# A rank whose innermost frame is in one of these waits for other ranks.
_WAITING_PLACES = (
    Path(dist.__file__).parent,
    _PACKAGE / "pipeline" / "transport.py",
    _PACKAGE / "faults.py",
)
_TORCH, _STANDARD_LIBRARY = Path(dist.__file__).parents[1], Path(threading.__file__).parent


def is_communication_error(error: BaseException) -> bool:
    """gloo raises plain `RuntimeError`s, which name the file of its transport."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, dist.DistNetworkError | dist.DistStoreError)


def gist(error: BaseException) -> str:
    """The first sentence of one of PyTorch's errors, without the C++ source line before it."""
    line = re.sub(r"^.*\[\S+\.(?:cc|cpp|h):\d+\] ", "", str(error).partition("\n")[0])
    return line.partition(". ")[0].rstrip(".")


def innermost_place(stack: traceback.StackSummary) -> str:
    """The innermost frame of the job's own code: a queue's `get` would not say what is stuck."""
    own = [frame for frame in stack if not _is_library(Path(frame.filename))] or stack
    return f"{own[-1].name}() at {own[-1].filename}:{own[-1].lineno}" if own else "an unknown place"


def _is_library(file: Path) -> bool:
    is_installed = "site-packages" in file.parts  # which may lie within the standard library
    return file.is_relative_to(_TORCH) or (
        file.is_relative_to(_STANDARD_LIBRARY) and not is_installed
    )


def answer(store: dist.Store, rank: int, has_failed: bool) -> None:
    """Say where this rank's main thread is."""
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    file = Path(stack[-1].filename)
    waits = has_failed or any(file.is_relative_to(place) for place in _WAITING_PLACES)
    where = _WAITING if waits else f"is in {innermost_place(stack)}"
    store.set(f"megatron/whereabouts/{rank}", where)


def whom_they_wait_for(store: dist.Store, others: list[int]) -> str:
    """Collect the answers, and describe the ranks that are not themselves waiting."""
    keys = {rank: f"megatron/whereabouts/{rank}" for rank in others}
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not store.check(list(keys.values())):
        time.sleep(0.1)
    ranks_by_answer: dict[str, list[int]] = {}
    for rank, key in keys.items():
        where = store.get(key).decode() if store.check([key]) else SILENT
        ranks_by_answer.setdefault(where, []).append(rank)
    ranks_by_answer.pop(_WAITING, None)
    if not ranks_by_answer:
        return "the other ranks, which were all waiting too: they call different collectives"
    return "; and for ".join(
        f"{name_ranks(ranks)}, {'each of ' * (len(ranks) > 1)}which {where}"
        for where, ranks in ranks_by_answer.items()
    )


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
