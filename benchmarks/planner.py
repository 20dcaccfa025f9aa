"""The planner's predictions for this machine, against real runs.

A machine's speed may drift by more than the error that is looked for. So planning and timing take
turns, for several rounds, and medians are compared. Memory is that of a run of `pretrain_gpt.py`.
It fails if a peak is off by over 15%, a step by over 20%, or a first choice by over 5%.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.contenders import ROOT, Contender
from benchmarks.jobs import run_job
from benchmarks.memory import MIB, MODEL, Bench
from benchmarks.workload import Workload

Row = dict[str, Any]

SMALL = Workload(4, 256, 4, MODEL.vocab, seq_length=256, micro_batch=2, dropout=0.1)
LLAMA = Workload(4, 384, 6, MODEL.vocab, seq_length=128, llama_mlp=1024, query_groups=2)
WIDE = replace(MODEL, layers=4, microbatches=2)
LONG = Workload(4, 384, 6, MODEL.vocab, seq_length=1024, microbatches=1)

# Each has its model, its ranks, and the flags of its layout, or None to search for one.
CASES = {
    "small": (SMALL, 2, None),
    "llama": (LLAMA, 2, None),
    "alone": (SMALL, 1, ""),
    "recompute": (LONG, 1, "--recompute-granularity full"),
    "sequence": (LONG, 2, "--tensor-model-parallel-size 2 --sequence-parallel"),
    "fsdp": (WIDE, 2, "--use-torch-fsdp2"),
    "bf16": (LLAMA, 1, "--bf16"),
}
FINAL_TURNS = 30
LIMITS = {"memory": 0.15, "time": 0.2, "first choice": 0.05}


def plan(flags: str, ranks: int) -> dict[str, Row]:
    """The rows by their flags, the best first."""
    command = [sys.executable, "tools/plan.py", *flags.split(), "--devices", str(ranks)]
    command += ["--hardware", "local", "--json"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return {row["flags"]: row for row in json.loads(done.stdout)}


def shortlist(rows: dict[str, Row]) -> list[str]:
    """The first two, and the best for each other grid and schedule."""
    best = {(r["tensor"], r["pipeline"], r["schedule"]): f for f, r in reversed(rows.items())}
    return [flags for place, flags in enumerate(rows) if place < 2 or flags in best.values()]


class Case:
    """One model on each layout that is tried, all of which wait for their turns."""

    def __init__(self, work: Workload, ranks: int, layout: str | None, cleanup: ExitStack) -> None:
        self.work, self.ranks, self.cleanup = replace(work, flags=layout or ""), ranks, cleanup
        self.question = f"{self.work.our_flags} --no-search"
        if layout is None:
            free = work.our_flags.replace(f"--micro-batch-size {work.micro_batch}", "")
            self.question = f"{free} --top 100"
        self.plans: list[dict[str, Row]] = []
        self.runs: dict[str, Contender] = {}
        self.turns: list[dict[str, float]] = []
        self.final: list[dict[str, float]] = []

    def take_round(self) -> None:
        self.plans.append(rows := plan(self.question, self.ranks))
        for layout in shortlist(rows)[: 1 if self.runs else None]:
            if layout not in self.runs:
                self._start(layout, rows[layout])
        for _ in range(2):
            self.turns.append({layout: self._seconds(run) for layout, run in self.runs.items()})

    def take_final(self) -> None:
        """Single steps vary by more than the best layouts differ, so those take many more turns."""
        firsts = {next(iter(rows)) for rows in self.plans}
        usual = {name: median(t[name] for t in self.turns if name in t) for name in self.runs}
        finalists = [*{*firsts, *sorted(usual, key=usual.__getitem__)[:3]}]
        self.final = [
            {layout: self._seconds(self.runs[layout]) for layout in finalists}
            for _ in range(FINAL_TURNS if len(finalists) > 1 else 0)
        ]

    def _start(self, layout: str, row: Row) -> None:
        work = replace(
            self.work,
            micro_batch=row["micro_batch"],
            microbatches=row["global_batch"] // row["micro_batch"],
            parallel="data" if self.ranks > 1 else None,
            flags=f"{self.work.flags} {layout}",
        )
        self.runs[layout] = Contender("benchmarks.ours", work, self.cleanup)
        self.runs[layout].step()

    def _seconds(self, run: Contender) -> float:
        run.step()  # a process that has just woken is slow for a moment
        return self.work.tokens_per_step / run.step().tokens_per_second

    def first_choice_errors(self) -> list[float]:
        """For each plan, how much longer its first takes than the fastest, in the same turns."""

        return [
            max(median(turn[first] / turn[rival] for turn in self.final) for rival in self.final[0])
            - 1
            for first in (next(iter(rows)) for rows in self.plans)
        ]


def peak_bytes(case: Case, layout: str, folder: Path) -> int:
    data = f"--data-path {folder}/ids_text_document --split 1,0,0"
    job = f"{case.work.our_flags} {layout} {data} --train-iters 4 --eval-iters 0"
    return run_job(job, folder, case.ranks)[-1]["peak_memory_bytes"]


def describe(row: Row) -> str:
    options = (row["schedule"], row["recompute"], row["sharding"])
    words = [f"t{row['tensor']} p{row['pipeline']} d{row['data']} b{row['micro_batch']}"]
    return " ".join(words + [option for option in options if option not in ("1f1b", "none")])


def report(name: str, case: Case, folder: Path, errors: dict[str, list[float]]) -> None:
    for layout in case.runs:
        rows = [rows[layout] for rows in case.plans if layout in rows]
        each = [row["step_seconds"] for row in rows]
        seconds = median(turn[layout] for turn in case.turns if layout in turn)
        predicted, peak = rows[0]["peak_memory_bytes"], peak_bytes(case, layout, folder)
        errors["memory"].append(predicted / peak - 1)
        errors["time"].append(median(each) / seconds - 1)
        print(
            f"{name:10}{describe(rows[0]):26}{predicted / MIB:4.0f} for{peak / MIB:5.0f} MiB "
            f"{errors['memory'][-1]:+4.0%}   {median(each):.3f} "
            f"({min(each):.3f} to {max(each):.3f}) for {seconds:.3f} s {errors['time'][-1]:+4.0%}",
            flush=True,
        )
    if len(case.runs) > 1:
        errors["first choice"].append(median(each := case.first_choice_errors()))
        print(f"{name:10}each plan's first is slower by {', '.join(f'{x:.0%}' for x in each)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    errors: dict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Bench(Path(temporary)).folder  # which has the data
        for name in args.cases:
            with ExitStack() as cleanup:
                case = Case(*CASES[name], cleanup)
                for _ in range(args.rounds):
                    case.take_round()
                case.take_final()
            report(name, case, folder, errors)
    worst = {name: max(map(abs, found)) for name, found in errors.items()}
    for name, error in worst.items():
        print(f"{name}: off by at most {error:.0%}, where {LIMITS[name]:.0%} is allowed")
    if missed := [name for name, error in worst.items() if error > LIMITS[name]]:
        sys.exit(f"missed: {', '.join(missed)}")


if __name__ == "__main__":
    main()
