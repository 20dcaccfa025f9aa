"""Streams and events, the copies that are under way on them, and the host's waits.

Kernels run at once. What is held back is a `non_blocking` copy: its target holds garbage until the
reader has waited as it would have to on a GPU.
"""

import threading
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.simulator.memory import NAME, bits, garbage

host_waits = []
"""For each time that the host has waited for the device, what it waited for and where."""

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
_streams = []


class _Local(threading.local):
    stream = None


_local = _Local()


def note_wait(what):
    frames = traceback.walk_stack(None)
    frame, line = next(
        ((f, n) for f, n in frames if not f.f_code.co_filename.startswith(_LIBRARIES)), (None, 0)
    )
    host_waits.append(f"{what} at {frame and Path(frame.f_code.co_filename).name}:{line}")


class Copy:
    """One direction of a `non_blocking` copy between pinned memory and the device."""

    def __init__(self, target, source, to_host):
        self._target, self._values, self._to_host = target, source.clone(), to_host
        self._read = None if to_host else (source, bits(source))
        garbage(target)

    def reach(self, by_host):
        """A later kernel, or the host, has waited for this copy."""
        if self._target is not None and (by_host or not self._to_host):
            self._target.copy_(self._values)
            self._target = None
        if by_host and self._read is not None:
            (source, before), self._read = self._read, None
            if not torch.equal(bits(source), before):
                raise RuntimeError("pinned memory was changed while a copy was reading it")


class Event:
    """Complete only once the host has waited for it or for a later point, as on a busy GPU."""

    def __init__(self, enable_timing=False, **unused):
        self._stream, self._place, self._time = None, 0, 0.0

    def record(self, stream=None):
        self._stream, self._time = stream or current_stream(), time.perf_counter()
        self._place = self._stream.enqueue(None)

    def query(self):
        return self._stream is None or self._place <= self._stream.host_has_reached

    def synchronize(self):
        note_wait("Event.synchronize()")
        self.reach(by_host=True)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def reach(self, by_host):
        if self._stream is not None:
            self._stream.advance(by_host, self._place)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("both events must be complete before their time is read")
        return 1000 * (end._time - self._time)


class Stream:
    device_index, device_type = 0, int(torch._C._autograd.DeviceType.PrivateUse1)

    def __init__(self, *unused, **also_unused):
        self.device, self.stream_id = torch.device(NAME, 0), len(_streams)
        self.host_has_reached = self._device_has_reached = 0
        self._queue = []
        _streams.append(self)

    def enqueue(self, work):
        """`work` has a method `reach`, or is None for a mere mark. Returns its place."""
        self._queue.append(work)
        return len(self._queue)

    def advance(self, by_host, place=None):
        place = len(self._queue) if place is None else place
        start = self.host_has_reached if by_host else self._device_has_reached
        if place <= start:
            return
        self._device_has_reached = max(self._device_has_reached, place)
        self.host_has_reached = place if by_host else self.host_has_reached
        for index in range(start, place):
            if (work := self._queue[index]) is not None:
                self._queue[index] = None if by_host else work
                work.reach(by_host)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        then = Event()  # the event may be recorded again meanwhile
        vars(then).update(vars(event))
        self.enqueue(then)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self, why="Stream.synchronize()"):
        note_wait(why)
        self.advance(by_host=True)


def default_stream(device=None):
    return _streams[0] if _streams else Stream()


def current_stream(device=None):
    return _local.stream or default_stream()


@contextmanager
def stream(chosen):
    before, _local.stream = current_stream(), chosen
    try:
        yield
    finally:
        _local.stream = before


def synchronize(device=None):
    note_wait("synchronize()")
    for each in _streams:
        each.advance(by_host=True)
