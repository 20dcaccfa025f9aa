"""The planner's predictions for this machine, against whole runs of `pretrain_gpt.py`.

It fails if a peak is off by over 15%, a step by over 20%, or a first choice by over 5%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import ROOT
from benchmarks.jobs import run_job
from benchmarks.memory import MIB, MODEL, Bench
from benchmarks.workload import Workload

STEPS, WARM_UP = 7, 2
SMALL = Workload(4, 256, 4, MODEL.vocab, seq_length=256, micro_batch=2, dropout=0.1)
LLAMA = Workload(4, 384, 6, MODEL.vocab, seq_length=128, llama_mlp=1024, query_groups=2)
WIDE = replace(MODEL, layers=4, microbatches=2)
LONG = Workload(4, 384, 6, MODEL.vocab, seq_length=1024, microbatches=1)

SEARCHES = {"small GPT": SMALL, "Llama": LLAMA}
SINGLES = [
    ("small GPT", SMALL, 1, ""),
    ("long GPT", LONG, 1, "--recompute-granularity full"),
    ("long GPT", LONG, 2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    ("wide GPT", WIDE, 2, "--use-torch-fsdp2"),
    ("Llama", LLAMA, 1, "--bf16"),
]


def plan(flags: str, ranks: int) -> list[dict[str, Any]]:
    command = [sys.executable, "tools/plan.py", *flags.split(), "--devices", str(ranks)]
    command += ["--hardware", "local", "--json"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.folder = Bench(folder).folder  # which has the data
        self.errors: dict[str, list[float]] = {"memory": [], "time": [], "first choice": []}

    def measure(self, flags: str, row: dict[str, Any]) -> tuple[float, int]:
        data = f"--data-path {self.folder}/ids_text_document --split 1,0,0"
        job = f"{flags} {row['flags']} {data} --train-iters {STEPS} --eval-iters 0"
        records = run_job(job, self.folder, row["devices"])
        seconds = median(record["step_seconds"] for record in records[WARM_UP:])
        return seconds, records[-1]["peak_memory_bytes"]

    def compare(self, name: str, flags: str, row: dict[str, Any]) -> float:
        seconds, peak = self.measure(flags, row)
        self.errors["memory"].append(row["peak_memory_bytes"] / peak - 1)
        self.errors["time"].append(row["step_seconds"] / seconds - 1)
        options = (row["schedule"], row["recompute"], row["sharding"])
        layout = f"t{row['tensor']} p{row['pipeline']} d{row['data']} b{row['micro_batch']} "
        layout += " ".join(option for option in options if option not in ("1f1b", "none"))
        layout += " sequence" * row["sequence_parallel"] + " bf16" * ("--bf16" in flags)
        print(
            f"{name:10}{layout:28}"
            f"{row['peak_memory_bytes'] / MIB:6.0f} for{peak / MIB:6.0f} MiB "
            f"{self.errors['memory'][-1]:+4.0%}   "
            f"{row['step_seconds']:6.3f} for {seconds:.3f} s {self.errors['time'][-1]:+4.0%}",
            flush=True,
        )
        return seconds

    def search(self, name: str, work: Workload) -> None:
        """Runs the planner's first two, and its best for each other grid and schedule."""
        flags = work.our_flags.replace(f"--micro-batch-size {work.micro_batch}", "")
        rows = plan(f"{flags} --top 100", ranks=2)
        best = {(row["tensor"], row["pipeline"], row["schedule"]): row for row in reversed(rows)}
        tried = [row for row in rows if row in rows[:2] or row in best.values()]
        first, *others = (self.compare(name, flags, row) for row in tried)
        # The machine's speed drifts, so the two that matter get a second turn each.
        rival = min(min(others), self.measure(flags, tried[1 + others.index(min(others))])[0])
        first = min(first, self.measure(flags, tried[0])[0])
        self.errors["first choice"].append(max(0.0, first / rival - 1))
        print(f"{name:10}the first choice takes {first / rival:.2f} of its fastest rival's time")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(Path(folder))
        for name, work in SEARCHES.items():
            comparison.search(name, work)
        for name, work, ranks, more in SINGLES:
            flags = f"{work.our_flags} {more}"
            comparison.compare(name, flags, plan(f"{flags} --no-search", ranks)[0])
    missed = []
    for name, limit in (("memory", 0.15), ("time", 0.2), ("first choice", 0.05)):
        worst = max(map(abs, comparison.errors[name]))
        print(f"{name}: off by at most {worst:.0%}, where {limit:.0%} is allowed")
        missed += [name] * (worst > limit)
    if missed:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
