"""Experiment trackers. Each is fed from the journal by a thread, so training never waits for it."""

import re
import tempfile
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron.arguments.differences import plain
from megatron.extras import needs_extra
from megatron.redaction import note_secrets
from megatron.run.journal import JournalReader, Point, line_of, tracked_run_id
from megatron.run.lines_file import LinesFile
from megatron.run.state import Record, RunState, Sink
from megatron.runtime.console import print_here
from megatron.runtime.outputs import staged_file

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 30.0
"""How long the end of a job waits for a tracker that takes nothing."""
_LONGEST_PAUSE = 60.0
_POINTS_AT_A_TIME = 500


class Tracker(ABC):
    """One service. The constructor runs at start-up, and the methods in a thread."""

    title: str
    confirms_each_send: bool
    """Otherwise what was sent is safe only once `close` has returned."""

    @abstractmethod
    def open(self, run_id: str, flags: dict[str, Any]) -> str:
        """Find the tracked run, or make it. Returns what tells it from those in other places."""

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None:
        """After a failure or a kill, the same points may come again."""

    @abstractmethod
    def close(self) -> None: ...


class WeightsAndBiases(Tracker):
    title, confirms_each_send = "W&B", False

    def __init__(self, args: Any) -> None:
        with needs_extra("--wandb-project"):
            import wandb
        self._wandb, self._args = wandb, args

    def open(self, run_id: str, flags: dict[str, Any]) -> str:
        args = self._args
        # W&B would itself record the command line, the output and git's remote, with their secrets.
        private = {"console": "off", "x_disable_meta": True, "disable_git": True}
        unmonitored = {"x_disable_stats": True, "x_disable_machine_info": True}  # of one host only
        # The process cannot exit while W&B is still trying to begin the run, or to finish it.
        ending = dict.fromkeys(("init_timeout", "finish_timeout"), PATIENCE_SECONDS)
        ending["finish_timeout_raises"] = True
        self._run = run = self._wandb.init(
            id=run_id,
            resume="allow",
            reinit="create_new",  # A script may have a run of its own.
            project=args.wandb_project,
            entity=args.wandb_entity,
            name=args.wandb_exp_name,
            dir=args.wandb_save_dir or args.save,
            config=flags,
            settings=self._wandb.Settings(silent=True, **private, **unmonitored, **ending),
        )
        self._first_step = self._step = run.step  # The server has those before it.
        return f"{args.wandb_project}/{run_id}, offline" if run.offline else str(run.url)

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            if point.iteration >= self._first_step:
                self._step = max(self._step, point.iteration)  # A background save ends late.
                self._run.log(point.values, step=self._step)

    def close(self) -> None:
        self._run.finish()


class MLflow(Tracker):
    title, confirms_each_send = "MLflow", True
    _TAG, _MOST_METRICS, _LONGEST_NAME, _LONGEST_VALUE = "megatron_run", 1000, 250, 6000

    def __init__(self, args: Any) -> None:
        with needs_extra("--mlflow-experiment"):
            import mlflow
        note_secrets(mlflow.get_tracking_uri())
        self._mlflow, self._args = mlflow, args

    def open(self, run_id: str, flags: dict[str, Any]) -> str:
        self._client = client = self._mlflow.MlflowClient()
        name, tags = self._args.mlflow_experiment, {self._TAG: run_id}
        experiment = client.get_experiment_by_name(name)
        number = experiment.experiment_id if experiment else client.create_experiment(name)
        found = client.search_runs([number], f"tags.{self._TAG} = '{run_id}'")
        run = found[0] if found else client.create_run(number, None, tags)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING", self._args.mlflow_run_name)
        parameters = [  # MLflow refuses to change one, so each keeps the value that it first had.
            self._mlflow.entities.Param(self._name(flag), str(value)[: self._LONGEST_VALUE])
            for flag, value in flags.items()
            if self._name(flag) not in run.data.params
        ]
        client.log_batch(self._id, params=parameters)
        return str(self._id)

    def send(self, points: Sequence[Point]) -> None:
        # The server takes a metric with the same time and value only once.
        metrics = [
            self._mlflow.entities.Metric(self._name(name), value, int(1000 * when), iteration)
            for iteration, when, values in points
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), self._MOST_METRICS):
            self._client.log_batch(self._id, metrics[start : start + self._MOST_METRICS])

    def close(self) -> None:
        self._client.set_terminated(self._id)

    def _name(self, name: str) -> str:
        """MLflow takes only what would be a plain relative path."""
        parts = re.sub(r"[^\w.\- /]", "_", name[-self._LONGEST_NAME :]).split("/")
        return "/".join(part.lstrip(".") for part in parts if part.strip(".")) or "_"


TRACKERS: dict[str, type[WeightsAndBiases | MLflow]] = {
    "wandb_project": WeightsAndBiases,
    "mlflow_experiment": MLflow,
}
"""By the flag that asks for each."""


class _Feeder(threading.Thread):
    """Sends a journal's points to a tracker, and tries again for as long as the job lasts."""

    def __init__(self, tracker: Tracker, journal: Path, flags: dict[str, Any]) -> None:
        super().__init__(name=f"megatron-{tracker.title}", daemon=True)
        self.tracker, self._journal, self._flags = tracker, journal, flags
        self._is_ending, self._last_progress = threading.Event(), 0.0
        self._reader, self._unsent = JournalReader(journal), list[Point]()
        self._receipt: Path | None = None
        """The file that counts the points which the tracked run has."""
        self._read = self._sent = 0
        self.has_all = False

    def run(self) -> None:
        pause, is_down = POLL_SECONDS, False
        while not self.has_all:
            is_last_try = self._is_ending.is_set()
            try:
                self._catch_up(closes=is_last_try)
                if is_down:
                    print_here(f"> {self.tracker.title} is back, and has caught up")
                pause, is_down = POLL_SECONDS, False
            except Exception as error:  # Whatever a client raises, training goes on.
                if not is_down:
                    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                    again = "" if self._is_ending.is_set() else ", and is tried again"
                    print_here(f"warning: {self.tracker.title} failed{again}: {cause}")
                pause, is_down = min(2 * pause, _LONGEST_PAUSE), True
            if is_last_try:
                return
            self._is_ending.wait(pause)

    def begin_to_end(self) -> None:
        self._last_progress = time.monotonic()
        self._is_ending.set()

    def wait(self) -> None:
        while self.is_alive() and time.monotonic() < self._last_progress + PATIENCE_SECONDS:
            self.join(POLL_SECONDS)

    def _catch_up(self, closes: bool) -> None:
        if self._receipt is None:
            place = self.tracker.open(self._journal.stem, self._flags)
            print_here(f"> {self.tracker.title} tracks this run as {place}")
            self._receipt = self._journal.with_suffix(f".{zlib.crc32(place.encode()):08x}.sent")
            with suppress(FileNotFoundError, ValueError):
                self._sent = int(self._receipt.read_bytes())
        while self._unsent or self._fetch():
            if self._unsent:
                self.tracker.send(self._unsent)
                self._sent, self._unsent = self._read, []
                if self.tracker.confirms_each_send:
                    self._write_receipt()
            self._last_progress = time.monotonic()
        if closes:
            self.tracker.close()
            self._write_receipt()
            self.has_all = True

    def _fetch(self) -> bool:
        points = self._reader.read(_POINTS_AT_A_TIME)
        self._unsent = points[max(self._sent - self._read, 0) :]
        self._read += len(points)
        return bool(points)

    def _write_receipt(self) -> None:
        assert self._receipt is not None
        with staged_file(self._receipt) as file:
            file.write(str(self._sent).encode())


class Tracking(Sink):
    """Keeps the journal, and feeds all the trackers that the flags ask for."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._journal: LinesFile | None = None
        self._trackers = [
            kind(run.args) for flag, kind in TRACKERS.items() if getattr(run.args, flag)
        ]

    def start(self) -> None:
        run = self._run
        # Only a job that has taken --save may write there.
        self._scratch = None if run.saves.run_origin else tempfile.TemporaryDirectory()
        folder = Path(self._scratch.name) if self._scratch else Path(run.args.save) / "tracking"
        origin = run.saves.run_origin or {}
        step = origin.get("ckpt_step")
        branch = step is not None and [step, origin["skip_train_iteration_range"]]
        path = folder / f"{tracked_run_id(folder, branch or None)}.jsonl"
        self._journal = LinesFile(path, "the trackers' journal")
        self._journal.append(line_of(Record("job", run.iteration), settled=-1))
        flags = {name: plain(value) for name, value in vars(run.script_args).items()}
        self._feeders = [_Feeder(tracker, path, flags) for tracker in self._trackers]
        for feeder in self._feeders:
            feeder.start()

    def write(self, record: Record) -> None:
        if self._journal:  # A script's own loop may evaluate, and never starts the sinks.
            self._journal.append(line_of(record, self._run.iteration - self._run.unsettled_steps))

    def flush(self) -> None:
        self.write(Record("job", self._run.iteration))
        for feeder in self._feeders:
            feeder.begin_to_end()
        for feeder in self._feeders:
            feeder.wait()
            if not feeder.has_all:
                remedy = "" if self._scratch else " The same command sends the rest."
                print_here(f"warning: {feeder.tracker.title} lacks a part of this run.{remedy}")
