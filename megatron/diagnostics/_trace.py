"""Events in the Trace Event Format: joining those of several ranks. Times are microseconds."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

Event = dict[str, Any]
Interval = tuple[float, float]

MEETING = "meeting of all ranks"
"""The name of a span within which there is a moment that it shares with every rank's."""


def meetings(events: Sequence[Event]) -> list[Interval]:
    spans = (e for e in events if e.get("name") == MEETING and e.get("cat") == "user_annotation")
    return sorted((event["ts"], event["ts"] + event["dur"]) for event in spans)


def clock_offset(own: Sequence[Interval], first: Sequence[Interval], claimed: float) -> float:
    """How far one rank's times are ahead of the first's, from when both saw the same meetings.

    What the system clocks claim is exact on one host, so it stands unless the meetings refute it.
    """
    pairs = list(zip(own, first, strict=True))
    least = max(entered - left for (entered, _), (_, left) in pairs)
    most = min(left - entered for (_, left), (entered, _) in pairs)
    return claimed if least <= claimed <= most else (least + most) / 2


def of_rank(events: Sequence[Event], rank: int, ranks: int, label: str, zero: float) -> list[Event]:
    """One rank's events, with times from `zero`, and with ids that no other rank's have."""
    # The profiler's own markers have names in place of process ids.
    timed = [e for e in events if isinstance(e.get("pid"), int) and e["pid"] >= 0]
    host = next(e["pid"] for e in timed if e.get("cat") == "user_annotation")
    gpus = sorted({event["pid"] for event in timed if event["ph"] != "M"} - {host})
    pids = {pid: 1 + rank + number * ranks for number, pid in enumerate([host, *gpus])}

    joined: list[Event] = []
    for number, pid in enumerate(pids.values()):
        about = {"ph": "M", "pid": pid, "tid": 0}
        name = f"{label} GPU" if number else label
        joined.append({**about, "name": "process_name", "args": {"name": name}})
        joined.append({**about, "name": "process_sort_index", "args": {"sort_index": rank}})
    threads: dict[object, int] = {}
    for event in _nested(timed):
        if event["pid"] not in pids or (event["ph"] == "M" and event["name"].startswith("process")):
            continue
        # Hosts may use the same thread ids, and viewers take those to be unique.
        thread = threads.setdefault((event["pid"], event.get("tid")), len(threads))
        moved = {**event, "pid": pids[event["pid"]], "tid": 1 + rank + thread * ranks}
        if event["ph"] == "M":
            moved.pop("ts", None)
        elif event["ts"] < zero:  # of the first meeting, which this rank reached early
            continue
        else:
            moved["ts"] = round(event["ts"] - zero, 3)
        if isinstance(event.get("id"), int):  # which joins the two ends of an arrow
            moved["id"] = event["id"] * ranks + rank
        joined.append(moved)
    return joined


def _nested(events: Sequence[Event]) -> Iterator[Event]:
    """Perfetto drops a span that outlasts the one in which it began, as a send does its call.

    Such spans go to further rows of their own.
    """
    yield from (event for event in events if event["ph"] != "X")
    open_spans: dict[object, list[int]] = defaultdict(list)  # each row's ends, in nanoseconds
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        start = round(1000 * event["ts"])
        end = start + round(1000 * event["dur"])
        for number in count():
            row = f"in flight {number}" if number else event["tid"]
            is_new = (event["pid"], row) not in open_spans
            ends = open_spans[event["pid"], row]
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (end <= ends[-1] and not number):
                break
        ends.append(end)
        if number and is_new:
            about = {"ph": "M", "pid": event["pid"], "tid": row}
            yield {**about, "name": "thread_name", "args": {"name": row}}
        yield {**event, "tid": row}
