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
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import NoReturn, TypeVar

import torch.distributed as dist

from megatron.distributed import roll_call
from megatron.errors import UsageError, format_error
from megatron.launch import Launch, current_launch

T = TypeVar("T")

_POLL_SECONDS = 0.5
_GRACE_SECONDS = 10.0
_FAILURES, _REPORTED = "megatron/failures", "megatron/reported"

_store: dist.Store | None = None
_has_failed = False
_is_leaving = threading.Event()
_outer_hook = sys.excepthook


def report_errors_briefly() -> None:
    """From now on, an uncaught `UsageError` is shown without a traceback."""
    sys.excepthook = _on_uncaught


def watch_other_ranks(store: dist.Store) -> None:
    """End this process when another reports a failure, even while it waits in a collective."""
    global _store
    # A connection of its own, since the main thread holds its one while it waits for a key.
    _store = store = store.clone()  # type: ignore[attr-defined]
    finished = threading.Event()

    def watch() -> None:
        with suppress(RuntimeError):  # the store goes with its host, which may just be done first
            while not finished.wait(_POLL_SECONDS):
                if store.check([_FAILURES]):
                    if store.check([_REPORTED]):
                        _exit()
                    roll_call.answer(store, _launch().rank, _has_failed)

    thread = threading.Thread(target=watch, name="megatron-fault-watch", daemon=True)
    thread.start()
    atexit.register(thread.join, _GRACE_SECONDS)
    atexit.register(finished.set)  # runs first


def fail(error: BaseException) -> NoReturn:
    """Report `error` unless another rank reports one, and end this process. From any thread."""
    global _has_failed
    _has_failed = True
    if _is_leaving.is_set():
        pass  # the cause has been reported, and this error only comes of other ranks leaving
    elif _store is not None:
        _report_if_first(_store, error)
    elif _launch().local_rank == 0 or not isinstance(error, UsageError):
        _print(_describe(error))
    else:
        # Before the ranks connect, a mistake lies in the flags or in a host's files, so this
        # host's first rank has met it too. The launcher would stop that one, perhaps before it has
        # printed, if this one left at once.
        time.sleep(_GRACE_SECONDS)
    _exit()


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if _launch().world_size > 1:
        fail(error)
    elif isinstance(error, UsageError):
        _print(_describe(error))
    else:
        _outer_hook(kind, error, trace)


def _launch() -> Launch:
    with suppress(UsageError):
        return current_launch()
    return Launch()


def _report_if_first(store: dist.Store, error: BaseException) -> None:
    failures = _ask(lambda: store.add(_FAILURES, 1))
    if failures is not None and failures > 1:
        time.sleep(2 * _GRACE_SECONDS)  # the watch ends this process once the first has reported
    if "connectFullMesh" in str(error):
        _print(_describe_no_route(error))
    elif roll_call.is_communication_error(error):
        _print(_describe_wait(error, None if failures is None else store))
    else:
        _print(_describe(error))
    if failures is not None:
        _ask(lambda: store.set(_REPORTED, ""))


def _ask(question: Callable[[], T]) -> T | None:
    """The store's answer, or None. Across a cut link a call would block for many minutes."""
    answers: list[T] = []

    def ask() -> None:
        with suppress(RuntimeError):
            answers.append(question())

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_GRACE_SECONDS)
    return answers[0] if answers else None


def _describe(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return format_error(error)
    return f"rank {_launch().rank} failed:\n" + "".join(traceback.format_exception(error)).rstrip()


def _describe_no_route(error: BaseException) -> str:
    return format_error(
        RuntimeError(
            f"rank {_launch().rank} could not connect to the others: {roll_call.gist(error)}.\n"
            "If they are running, set GLOO_SOCKET_IFNAME on each host to the network interface "
            "that leads to the rest, such as eth0."
        )
    )


def _describe_wait(error: BaseException, store: dist.Store | None) -> str:
    launch = _launch()
    others = [rank for rank in range(launch.world_size) if rank != launch.rank]
    whom = store and _ask(lambda: roll_call.whom_they_wait_for(store, others))
    whom = whom or f"rank 0 on {launch.master_addr}, which {roll_call.SILENT}"
    timed_out = "timed out" in str(error).lower() or "timeout" in str(error).lower()
    how = "longer than --distributed-timeout-minutes" if timed_out else "in vain"
    place = roll_call.innermost_place(traceback.extract_tb(error.__traceback__))
    return format_error(
        RuntimeError(
            f"rank {launch.rank} waited {how} for {whom}.\n"
            f"Rank {launch.rank} was in {place}: {roll_call.gist(error)}.\n"
            "Once that is put right, start the job again to resume from its last checkpoint."
        )
    )


def _print(text: str) -> None:
    print(text + "\n", end="", file=sys.stderr, flush=True)


def _exit() -> NoReturn:
    """Leave without the interpreter's clean-up, which may wait for ranks that never answer."""
    _is_leaving.set()
    with suppress(OSError):
        sys.stdout.flush()
    if _store is not None:
        # Until the others have seen the report: the store ends with rank 0, or with its launcher.
        time.sleep(3 * _POLL_SECONDS)
    os._exit(1)
