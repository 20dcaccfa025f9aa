"""How a job ends when one of its ranks fails: soon, non-zero, and with the cause printed once.

Ranks that are connected agree through the rendezvous store. The first to fail prints its error, and
the rest leave quietly when they see that, whether they failed too or are waiting for it.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist

from megatron.errors import UsageError, format_error
from megatron.launch import Launch, current_launch

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 10.0
_FAILURES, _REPORTED = "megatron/failures", "megatron/reported"

_store: dist.Store | None = None
_outer_hook = sys.excepthook


def report_errors_briefly() -> None:
    """From now on, an uncaught `UsageError` is shown without a traceback."""
    sys.excepthook = _on_uncaught


def watch_other_ranks(store: dist.Store) -> None:
    """End this process when another reports a failure, even while it waits in a collective."""
    global _store
    _store = store
    finished = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # the store goes with its host, which may just be done first
            while not finished.wait(_POLL_SECONDS):
                if store.check([_REPORTED]):
                    _exit()

    thread = threading.Thread(target=watch, name="megatron-fault-watch", daemon=True)
    thread.start()
    atexit.register(thread.join, _GRACE_SECONDS)
    atexit.register(finished.set)  # runs first


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    launch = Launch()
    with suppress(UsageError):
        launch = current_launch()
    is_mistake = isinstance(error, UsageError)
    if launch.world_size == 1 and not is_mistake:
        _outer_hook(kind, error, trace)
    elif launch.world_size == 1:
        _report(error, launch)
    elif _store is not None:
        _report_if_first(_store, error, launch)
    elif launch.local_rank == 0 or not is_mistake:
        _report(error, launch)
    else:
        # Before the ranks connect, a mistake lies in the flags or in a host's files, so this
        # host's first rank has met it too. The launcher would stop that one, perhaps before it has
        # printed, if this one left at once.
        time.sleep(_GRACE_SECONDS)
    if launch.world_size > 1:
        _exit()


def _report_if_first(store: dist.Store, error: BaseException, launch: Launch) -> None:
    try:
        if store.add(_FAILURES, 1) > 1:
            store.wait([_REPORTED], timedelta(seconds=_GRACE_SECONDS))
            return
    except RuntimeError:
        pass  # with no store to ask, better twice than never
    _report(error, launch)
    with suppress(RuntimeError):
        store.set(_REPORTED, "")


def _report(error: BaseException, launch: Launch) -> None:
    if isinstance(error, UsageError):
        text = format_error(error) + "\n"
    else:
        text = f"rank {launch.rank} failed:\n" + "".join(traceback.format_exception(error))
    print(text, end="", file=sys.stderr, flush=True)


def _exit() -> NoReturn:
    """Leave without the interpreter's clean-up, which may wait for ranks that never answer."""
    with suppress(OSError):
        sys.stdout.flush()
    if _store is not None and current_launch().rank == 0:
        time.sleep(2 * _POLL_SECONDS)  # it may host the store, where the others have yet to look
    os._exit(1)
