"""Train the same GPT with us and with `transformers`, step by step in turn, and print the ratio.

The machine's speed drifts, so only figures from one run can be compared.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.workload import MODELS, Workload
from megatron import cpu, device

CONTENDERS = {"megatron": "benchmarks.ours", "transformers": "benchmarks.transformers_gpt2"}
WARM_UP_STEPS = 2


class Contender:
    """A process that takes a step when it is told to, and otherwise sleeps."""

    def __init__(self, module: str, work: Workload, cleanup: ExitStack) -> None:
        self._log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, json.dumps(asdict(work))],
            cwd=Path(__file__).parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
        )
        cleanup.enter_context(self._process)

    def step(self) -> dict[str, float]:
        assert self._process.stdin and self._process.stdout
        print(file=self._process.stdin, flush=True)
        if reply := self._process.stdout.readline():
            return json.loads(reply)
        self._log.seek(0)
        raise SystemExit(f"a contender failed:\n{self._log.read()[-3000:]}")


def compare(work: Workload, steps: int, modules: dict[str, str] = CONTENDERS) -> None:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in modules}
    with ExitStack() as cleanup:
        contenders = {name: Contender(module, work, cleanup) for name, module in modules.items()}
        for _ in range(WARM_UP_STEPS + steps):
            for name, contender in contenders.items():
                results[name].append(contender.step())

    print(f"{'':14}{'tokens/s':>10}{'slowest':>10}{'fastest':>10}{'peak MiB':>10}{'loss':>16}")
    rates, peaks = {}, {}
    for name, replies in results.items():
        each = [work.tokens_per_step / reply["seconds"] for reply in replies[WARM_UP_STEPS:]]
        rates[name], peaks[name] = statistics.median(each), replies[-1]["peak_bytes"] / 2**20
        figures = (rates[name], min(each), max(each), peaks[name])
        losses = f"{replies[0]['loss']:.2f} -> {replies[-1]['loss']:.2f}"
        print(f"{name:14}" + "".join(f"{figure:10.0f}" for figure in figures) + f"{losses:>16}")
    speed, memory = (table["megatron"] / table["transformers"] for table in (rates, peaks))
    print(f"ratio: {speed:.2f}x the tokens/s, with {memory:.2f}x the peak memory\n", flush=True)


def main() -> None:
    fast_bf16 = device.is_accelerator() or cpu.is_native(torch.bfloat16)
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2", help="gpt2 is GPT-2 124M")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["bf16", "fp32"],
        default=["bf16", "fp32"] if fast_bf16 else ["fp32"],
        help="by default both, or only fp32 on a CPU without native bf16",
    )
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each contender")
    sizes = {"seq_length": int, "micro_batch": int, "microbatches": int, "dropout": float}
    for name, kind in sizes.items():
        default = getattr(MODELS["gpt2"], name)
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind, default=default)
    args = parser.parse_args()

    hardware = device.name() if device.is_accelerator() else cpu.capabilities().get("cpu_name")
    print(
        f"{hardware}, {torch.get_num_threads()} threads, {'' if fast_bf16 else 'no '}native bf16; "
        f"torch {torch.__version__}, transformers {version('transformers')}\n"
    )
    for precision in args.precision:
        changes = {name: getattr(args, name) for name in sizes}
        work = replace(MODELS[args.model], precision=precision, **changes)
        print(work, flush=True)
        compare(work, args.steps)


if __name__ == "__main__":
    main()
