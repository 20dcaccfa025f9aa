"""Whole runs of `pretrain_gpt.py`, for what is read from their metrics."""

import json
import resource
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.contenders import ROOT, rank_environments


class JobFailed(Exception):
    """Has the end of the job's output."""


def run_job(
    flags: str, folder: Path, ranks: int = 1, cap: int | None = None
) -> list[dict[str, Any]]:
    """The records of `--metrics-file`. `cap` limits each rank's writable memory, in bytes."""
    metrics, log = folder / "metrics.jsonl", folder / "log"
    metrics.unlink(missing_ok=True)
    command = [sys.executable, "pretrain_gpt.py", *flags.split(), "--metrics-file", str(metrics)]
    limit = partial(resource.setrlimit, resource.RLIMIT_DATA, (cap, cap)) if cap else None
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=output, stderr=output, preexec_fn=limit
            )
            for env in rank_environments(ranks)
        ]
        statuses = [process.wait() for process in processes]
    if any(statuses):
        raise JobFailed(log.read_text()[-2000:])
    return [json.loads(line) for line in metrics.read_text().splitlines()]


def run_tool(name: str, flags: str) -> None:
    command = [sys.executable, f"tools/{name}.py", *flags.split()]
    if (done := subprocess.run(command, cwd=ROOT, capture_output=True, text=True)).returncode:
        raise JobFailed(done.stderr[-2000:])
