"""When communication fails, finds out which ranks the others were waiting for, and where they are.

A background thread of each rank answers through the rendezvous store. A rank that is busy or stuck
in Python says where. One that is dead, frozen or cut off says nothing, which is an answer too.
"""

import sys
import threading
import time
from pathlib import Path

import torch.distributed as dist

_ANSWER_SECONDS = 3.0
_WAITING = "waiting"
_PACKAGE = Path(__file__).parents[1]
# A rank whose innermost frame is in one of these waits for other ranks.
_WAITING_PLACES = (
    Path(dist.__file__).parent,
    _PACKAGE / "pipeline" / "transport.py",
    _PACKAGE / "faults.py",
)


def is_communication_error(error: BaseException) -> bool:
    """gloo raises plain `RuntimeError`s, which name the file of its transport."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return from_gloo or isinstance(error, dist.DistNetworkError | dist.DistStoreError)


def answer(store: dist.Store, rank: int, has_failed: bool) -> None:
    """Say where this rank's main thread is."""
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    file = Path(frame.f_code.co_filename)
    waits = has_failed or any(file.is_relative_to(place) for place in _WAITING_PLACES)
    where = f"is in {frame.f_code.co_name}() at {file}:{frame.f_lineno}"
    store.set(f"megatron/whereabouts/{rank}", _WAITING if waits else where)


def whom_they_wait_for(store: dist.Store, others: list[int]) -> str:
    """Collect the answers, and describe the ranks that are not themselves waiting."""
    keys = {rank: f"megatron/whereabouts/{rank}" for rank in others}
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline and not store.check(list(keys.values())):
        time.sleep(0.1)
    ranks_by_answer: dict[str, list[int]] = {}
    for rank, key in keys.items():
        silent = "does not answer: it is dead, frozen or cut off"
        where = store.get(key).decode() if store.check([key]) else silent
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
