"""How a job ends when one of its ranks fails: soon, non-zero, and with the cause printed once.

Ranks that are connected agree through the rendezvous store. The first to fail prints its error, and
the rest leave quietly when they see that, whether they failed too or are waiting for it.

If the error was a wait that failed, a roll call finds out whom the ranks were waiting for. A thread
of each rank answers through the store. A rank that is busy or stuck in Python says where. One that
is dead, frozen or cut off says nothing, which is an answer too.
"""

import atexit
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from megatron.errors import UsageError, format_error
from megatron.redaction import redact
from megatron.runtime.launch import Launch, current_launch

T = TypeVar("T")

NCCL_ALARM = "exception_dump"
"""The key, with no prefix, under which NCCL's watchdog stores the rank whose collective has failed.
It raises nothing in Python, and aborts the process a minute later. PyTorch 2.16's stores nothing,
and calls hooks instead."""
_ABORT_HOOK_ID = 0x6D656761  # any number that PyTorch's own hooks do not have

_POLLS_A_SECOND = 4000
_GRACE_SECONDS = 10.0
_FAILURES, _REPORTED = "megatron/failures", "megatron/reported"

_store: dist.Store | None = None
_has_failed = False
_is_leaving, _abort_hook_has_run = threading.Event(), threading.Event()
_outer_hook = sys.excepthook


def report_errors_briefly() -> None:
    """From now on, an uncaught `UsageError` is shown without a traceback."""
    sys.excepthook = _on_uncaught


def poll_seconds(world_size: int, at_least: float = 0.5) -> float:
    """How long a rank pauses between polls, so that the store is no busier in a larger job."""
    return max(at_least, world_size / _POLLS_A_SECOND)


def watch_other_ranks(attempt: dist.PrefixStore, accelerator: torch.device | None = None) -> None:
    """End this process when another reports a failure, even while it waits in a collective.

    `accelerator` is the device on which this rank's collectives run, if they run on one.
    """
    global _store
    # A connection of its own, since the main thread holds its one while it waits for a key.
    _store = store = attempt.clone()  # type: ignore[attr-defined]
    launch, finished = _launch(), threading.Event()

    def watchdog_has_fired() -> bool:
        root = store.underlying_store
        own_rank = launch.rank.to_bytes(4, sys.byteorder)
        is_stored = root.check([NCCL_ALARM]) and root.get(NCCL_ALARM) == own_rank
        return is_stored or _abort_hook_has_run.is_set()

    def watch() -> None:
        answered = None
        with suppress(RuntimeError):  # the store goes with its host, which may just be done first
            while not finished.wait(poll_seconds(launch.world_size)):
                if store.check([_FAILURES]):
                    if store.check([_REPORTED]):
                        _exit()
                    if (where := whereabouts(_has_failed, accelerator)) != answered:
                        answer(store, launch.rank, answered := where)
                elif accelerator is not None and watchdog_has_fired():
                    error = dist.DistBackendError("NCCL's watchdog aborted a late or broken call")
                    threading.Thread(target=fail, args=[error], daemon=True).start()

    thread = threading.Thread(target=watch, name="megatron-fault-watch", daemon=True)
    thread.start()
    atexit.register(thread.join, _GRACE_SECONDS)
    atexit.register(finished.set)  # runs first


def watch_for_abort(group: Any) -> None:
    """Have the watch hear of it when NCCL's watchdog gives up on one of this group's calls."""

    def hook() -> None:
        _abort_hook_has_run.set()
        time.sleep(2 * _patience())  # for the roll call, since the process ends after the hooks

    if _store is not None and getattr(group, "supports_abort_hooks", False):
        group.register_abort_hook(_ABORT_HOOK_ID, hook)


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
        time.sleep(2 * _patience())  # the watch ends this process once the first has reported
    if "connectFullMesh" in str(error):
        _print(_describe_no_route(error))
    elif is_communication_error(error):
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
    thread.join(_patience())
    return answers[0] if answers else None


def _roll_call_seconds() -> float:
    return 2 + 2 * poll_seconds(_launch().world_size)


def _patience() -> float:
    return _GRACE_SECONDS + 2 * poll_seconds(_launch().world_size)


def _describe(error: BaseException) -> str:
    if isinstance(error, UsageError):
        return format_error(error)
    if is_nccl_error(error):
        return _describe_nccl_failure(error)
    return f"rank {_launch().rank} failed:\n" + "".join(traceback.format_exception(error)).rstrip()


def _place_of(error: BaseException) -> str:
    """An error that was never raised is the watchdog's, and the main thread still waits."""
    stack = traceback.extract_tb(error.__traceback__) or main_stack()
    return innermost_place(stack)


def _describe_nccl_failure(error: BaseException) -> str:
    cause = gist(error)
    if "out of memory" in str(error) or "Failed to CUDA" in str(error):
        remedy = "NCCL needs memory of its own on the GPU. Leave it some: lower --micro-batch-size."
    elif "Duplicate GPU" in cause:
        remedy = "Give each rank a GPU of its own, or let them share: --distributed-backend gloo."
    else:
        remedy = "Set NCCL_DEBUG=WARN, and run `megatron doctor` under the same launcher."
    who = f"rank {_launch().rank} on {socket.gethostname()}"
    return format_error(
        RuntimeError(f"NCCL failed on {who}: {cause}.\nIt was in {_place_of(error)}.\n{remedy}")
    )


def _describe_no_route(error: BaseException) -> str:
    return format_error(
        RuntimeError(
            f"rank {_launch().rank} could not connect to the others: {gist(error)}.\n"
            f"It listens on {os.environ.get('GLOO_SOCKET_IFNAME')}. If the others are running, "
            "open the hosts' ports to each other, or set GLOO_SOCKET_IFNAME to another interface."
        )
    )


def _describe_wait(error: BaseException, store: dist.Store | None) -> str:
    launch = _launch()
    place = _place_of(error)
    call = launch.rank, launch.world_size, _roll_call_seconds()
    whom = store and _ask(lambda: whom_they_wait_for(store, *call))
    whom = whom or f"rank 0 on {launch.master_addr}, which {SILENT}"
    timed_out = "timed out" in str(error).lower() or "timeout" in str(error).lower()
    how = "longer than --distributed-timeout-minutes" if timed_out else "in vain"
    return format_error(
        RuntimeError(
            f"rank {launch.rank} waited {how} for {whom}.\n"
            f"Rank {launch.rank} was in {place}: {gist(error)}.\n"
            "Once that is put right, start the job again to resume from its last checkpoint."
        )
    )


def _print(text: str) -> None:
    print(redact(text) + "\n", end="", file=sys.stderr, flush=True)


def _exit() -> NoReturn:
    """Leave without the interpreter's clean-up, which may wait for ranks that never answer."""
    _is_leaving.set()
    with suppress(OSError):
        sys.stdout.flush()
    if _store is not None:
        # Until the others have seen the report: the store ends with rank 0, or with its launcher.
        time.sleep(3 * poll_seconds(_launch().world_size))
    os._exit(1)


SILENT = "does not answer: it is dead, frozen or cut off"

_ANSWERS = "megatron/whereabouts"
_WAITING = "waiting"
# A rank whose innermost frame is in one of these waits for other ranks.
_WAITING_PLACES = (
    Path(dist.__file__).parent,
    Path(__file__).parents[1] / "pipeline" / "transport.py",
    Path(__file__),
)
_TORCH, _STANDARD_LIBRARY = Path(dist.__file__).parents[1], Path(threading.__file__).parent
# PyTorch raises a plain `RuntimeError` where a transfer fails at once, and in 2.16 for any call.
_NCCL_FAILED = re.compile(r"NCCL Error|NCCL [\w ]+ failed|Failed to [\w ]*NCCL")
# What PyTorch and NCCL say when the cause lies with another rank.
_NCCL_WAITED = re.compile("remote process exited|ncclUniqueId|timeout|timed out|aborted", re.I)
# gloo raises plain `RuntimeError`s. They name the file of its transport, except in the operations
# that were under way beside one that timed out.
_GLOO_WAITED = re.compile("gloo/transport|timeout caused pair closure")


def is_nccl_error(error: BaseException) -> bool:
    is_plain = isinstance(error, RuntimeError) and bool(_NCCL_FAILED.match(str(error)))
    return is_plain or isinstance(error, dist.DistBackendError)


def is_communication_error(error: BaseException) -> bool:
    """Whether a wait for another rank has failed."""
    if is_nccl_error(error):
        return bool(_NCCL_WAITED.search(str(error).partition("\nException raised from")[0]))
    from_gloo = isinstance(error, RuntimeError) and bool(_GLOO_WAITED.search(str(error)))
    return from_gloo or isinstance(error, dist.DistNetworkError | dist.DistStoreError)


def gist(error: BaseException) -> str:
    """The first sentence of one of PyTorch's errors, without the C++ source line before it."""
    # PyTorch appends NCCL's own last warning, which says more than the kind of the error.
    warning = re.search("(?:\nLast error:\n|NCCL Last Error: )(.+)", str(error))
    text = warning[1] if warning else str(error)
    source = r"^.*\[\S+\.(?:cc|cpp|h):\d+\] |^NCCL error in: \S+ "
    line = re.sub(source, "", text.partition("\n")[0])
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


def main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])


def whereabouts(has_failed: bool, accelerator: torch.device | None) -> str:
    """Where this rank's main thread is."""
    stack = main_stack()
    file = Path(stack[-1].filename)
    waits = has_failed or any(file.is_relative_to(place) for place in _WAITING_PLACES)
    # NCCL's collectives return at once, and the host waits wherever it next reads a result. So a
    # rank that waits is known by the work that is left on its device.
    if not waits and accelerator is not None:
        with suppress(RuntimeError):  # a device that has failed holds the others up
            waits = not torch.accelerator.current_stream(accelerator).query()
    return _WAITING if waits else f"is in {innermost_place(stack)}"


def answer(store: dist.Store, rank: int, where: str) -> None:
    """All answers share one key, so that one request reads them however many ranks there are."""
    store.append(_ANSWERS, f"{rank} {where}\n")  # type: ignore[attr-defined]


def whom_they_wait_for(store: dist.Store, rank: int, world_size: int, seconds: float) -> str:
    """Collect the answers for so long, and describe the ranks that are not themselves waiting."""
    answer(store, rank, _WAITING)
    answers: dict[str, str] = {}
    deadline = time.monotonic() + seconds
    while len(answers) < world_size and time.monotonic() < deadline:
        time.sleep(seconds / 30)
        answers = dict(re.findall(r"(?m)^(\d+) (.*)$", store.get(_ANSWERS).decode()))
    ranks_by_answer: dict[str, list[int]] = {}
    for other in range(world_size):
        if other != rank:
            ranks_by_answer.setdefault(answers.get(str(other), SILENT), []).append(other)
    ranks_by_answer.pop(_WAITING, None)
    if not ranks_by_answer:
        return (
            "the other ranks, which were all waiting too: they call different collectives, or a "
            "device or a link has failed"
        )
    # The silent and the few are the likeliest cause, and a large job may be in many places.
    likeliest = sorted(ranks_by_answer.items(), key=lambda item: (item[0] != SILENT, len(item[1])))
    return "; and for ".join(
        f"{name_ranks(ranks)}, {'each of ' * (len(ranks) > 1)}which {where}"
        for where, ranks in likeliest[:4]
    )


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"
