"""Jobs that a test can watch and harm while they run: bare ranks, or a launch script."""

import atexit
import json
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache

import torch

import pretrain_gpt
from tests.support.jobs import DROPOUT, ONE_PROCESS, TINY, train
from tests.support.paths import QUICK_START, REFERENCE, ROOT
from tests.support.ranks import free_port, launch_environment

PATIENCE_SECONDS = 120

# The run is too long to end before a test has had its turn. `--exit-interval` ends it.
ENDLESS = f"""
    --num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 4 {DROPOUT}
    --train-iters 20000 --lr 0.01 --lr-decay-style cosine --lr-warmup-iters 2 --adam-beta2 0.95
    --weight-decay 0.1 --init-method-std 0.1 --eval-iters 0 --log-interval 1000 --split 8,1,1
"""


def wait_until(condition, what, pause=0.01):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause)


def errors(output):
    """Our messages, each with its further lines."""
    return re.findall(r"^error: .*(?:\n {7}.*)*", output, re.MULTILINE)


@cache
def unbroken_losses(steps, layout=ONE_PROCESS):
    return train(f"{ENDLESS} --exit-interval {steps}", layout).losses


class RunFolder:
    """What all attempts at one run write."""

    def __init__(self, path, checkpoints=None):
        self.path, self.checkpoints = path, checkpoints or path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        path.mkdir(exist_ok=True)
        self.metrics.touch()

    def steps(self):
        """The (iteration, loss) of every step taken, in order, with those that were taken again."""
        records = []
        for line in self.metrics.read_text().splitlines():
            with suppress(json.JSONDecodeError):  # being written, or cut off by a kill
                records.append(json.loads(line))
        return [(r["iteration"], r["loss"]) for r in records if r["kind"] == "train"]

    def tracked(self):
        tracker = self.checkpoints / "latest_checkpointed_iteration.txt"
        return int(tracker.read_text()) if tracker.exists() else 0

    def assert_as_if_unbroken(self, layout=ONE_PROCESS):
        steps = self.steps()
        iterations = {iteration for iteration, _ in steps}
        expected = unbroken_losses(max(iterations), layout)
        assert len(iterations) == len(expected)
        assert steps == [(iteration, expected[iteration - 1]) for iteration, _ in steps]


class Ranks:
    """`pretrain()` with no launcher, so nothing ends a rank but the job itself or the test."""

    def __init__(self, run, flags="", layout=ONE_PROCESS, forward_step=pretrain_gpt.forward_step):
        own = f"--save {run.checkpoints} --load {run.checkpoints} --metrics-file {run.metrics}"
        argv = shlex.split(f"{TINY} {ENDLESS} {layout.flags} {own} {flags}")
        self._log = run.path / "ranks.log"
        self._log.write_text("")
        port, context = free_port(), multiprocessing.get_context("forkserver")
        self.processes = [
            context.Process(
                target=_rank_main,
                args=(launch_environment(rank, layout.ranks, port), self._log, argv, forward_step),
            )
            for rank in range(layout.ranks)
        ]

    def __enter__(self):
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *unused):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()
        print(self.output.rpartition("end of arguments")[2])

    @property
    def output(self):
        return self._log.read_text()

    def send(self, number, rank):
        os.kill(self.processes[rank].pid, number)

    def run_until(self, condition, what, pause=0.01):
        def is_met():
            assert all(process.is_alive() for process in self.processes), f"ended before {what}"
            return condition()

        wait_until(is_met, what, pause)

    def statuses(self, but=None):
        """Wait for the ranks to end by themselves."""
        awaited = [process for rank, process in enumerate(self.processes) if rank != but]
        wait_until(lambda: not any(process.is_alive() for process in awaited), "the ranks to end")
        return [process.exitcode for process in awaited]


def _rank_main(env, log, argv, forward_step):
    """Begins and ends as `python pretrain_gpt.py` does, which `multiprocessing` would not."""
    os.environ.update(env, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv, status = ["pretrain_gpt.py", *argv], 0
    datasets, model = pretrain_gpt.train_valid_test_datasets_provider, pretrain_gpt.model_provider
    try:
        pretrain_gpt.pretrain(datasets, model, forward_step)
    except SystemExit as error:
        status = error.code
    except BaseException:
        status = 1
        sys.excepthook(*sys.exc_info())
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(status)


def script_variables(run):
    """The whole environment, so that no launcher's variable of the test's own gets in."""
    inherited = ("PATH", "HOME", "TMPDIR", "LD_LIBRARY_PATH")
    return {name: os.environ[name] for name in inherited if name in os.environ} | {
        "PYTHON": sys.executable,
        "PYTHONPATH": str(QUICK_START),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "DATA_PATH": str(REFERENCE / "data/gpt_text_document"),
        "VOCAB_FILE": str(REFERENCE / "tokenizer/vocab.json"),
        "MERGE_FILE": str(REFERENCE / "tokenizer/merges.txt"),
        "CHECKPOINT_PATH": str(run.checkpoints),
    }


class Script:
    """A launch script that is running, from the run's folder."""

    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def run_until(self, condition, what):
        def is_met():
            assert self.process.poll() is None, f"ended before {what}"
            return condition()

        wait_until(is_met, what)

    def status(self):
        return self.process.wait(PATIENCE_SECONDS)


@contextmanager
def script(name, run, flags="", prefix=(), log="script.log", **variables):
    command = [*prefix, ROOT / "scripts" / name, *shlex.split(f"{ENDLESS} {flags}")]
    with (run.path / log).open("w") as file:
        process = subprocess.Popen(
            [*command, "--metrics-file", run.metrics],
            cwd=run.path,
            env=script_variables(run) | {name: str(value) for name, value in variables.items()},
            stdout=file,
            stderr=file,
        )
    running = Script(process, run.path / log)
    try:
        yield running
    finally:
        process.send_signal(signal.SIGHUP)  # which a launcher passes on, and which ends a rank
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        process.kill()
        process.wait()
        print(re.sub(r"(?m)^  \w+ \.{2,}.*\n", "", running.output))
