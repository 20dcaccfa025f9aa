"""An ordered map over worker processes, in which a death is an error and never a hang.

The standard pools share one queue, so a worker that is killed while writing to it blocks the
reader for ever. Here each worker has a pipe of its own, which closes when either end dies.
"""

import multiprocessing
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from megatron.errors import UsageError

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def ordered_map(
    function: Callable[[_Task], _Result], tasks: Iterable[_Task], workers: int
) -> Generator[_Result, None, None]:
    """Like `map`, with at most one task at each worker. Closing the generator ends the workers."""
    if workers == 1:
        yield from map(function, tasks)
        return

    pool: list[_Worker] = []
    try:
        for _ in range(workers):
            pool.append(_Worker())
        for worker in pool:
            worker.send(function)

        busy: deque[_Worker] = deque()
        for task in tasks:
            finished = []
            if len(busy) < workers:
                worker = pool[len(busy)]
            else:
                worker = busy.popleft()
                finished.append(worker.receive())
            worker.send(task)  # before yielding, so that it works while the caller does
            busy.append(worker)
            yield from finished
        for worker in busy:
            yield worker.receive()
    finally:
        for worker in pool:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        # Spawned on every platform: a forked worker would hold its siblings' pipes open.
        context = multiprocessing.get_context("spawn")
        self._pipe, their_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(their_end,), daemon=True)
        self._process.start()
        their_end.close()

    def send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            reply = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(reply, UsageError):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _death(self) -> UsageError:
        self._process.join(timeout=5)
        code = self._process.exitcode
        cause = f"signal {-code}" if code and code < 0 else f"exit status {code}"
        return UsageError(
            f"worker process {self._process.pid} died ({cause}).\n"
            "If the machine ran out of memory, use fewer --workers."
        )


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the parent ends its workers
    with suppress(EOFError, OSError):  # the parent is gone
        function = pipe.recv()
        while True:
            task = pipe.recv()
            try:
                pipe.send(function(task))
            except UsageError as error:
                pipe.send(error)
