"""Ourselves against ourselves: two ranks, pipeline options, more layers and more microbatches."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.contenders import (
    Contender,
    compare,
    has_fast_bf16,
    heat,
    positive,
    print_machine,
    print_table,
    rate,
)
from benchmarks.workload import MODELS, Workload

OURS = "benchmarks.ours"


def ranks(precision: str, steps: int) -> None:
    """Two ranks of each kind, against twice one core's rate."""
    work = replace(MODELS["small"], precision=precision, microbatches=16)
    with ExitStack() as cleanup:
        contenders = {"one core": Contender(OURS, work, cleanup, threads=1)}
        # The output layer of this GPT costs what two layers do, so `auto` balances it as 3,1.
        for kind, flags in {"data": "", "tensor": "", "pipeline": "--pipeline-layers auto"}.items():
            contenders[kind] = Contender(OURS, replace(work, parallel=kind, flags=flags), cleanup)
        heat(contenders, 1)
        results = heat(contenders, steps)
    print_table(results)
    twice = 2 * rate(results.pop("one core"))
    for kind, taken in results.items():
        ideal = twice / (1 + 1 / work.microbatches) if kind == "pipeline" else twice
        print(f"{kind}: {rate(taken) / ideal:.0%} of the ideal")


def zero_bubble(precision: str, steps: int) -> None:
    """The zero-bubble schedule, against 1F1B."""
    work = replace(MODELS["gpt2"], precision=precision, vocab=512, layers=4, parallel="pipeline")
    _gain(work, "--pipeline-schedule zero-bubble", steps)


def auto(precision: str, steps: int) -> None:
    """--pipeline-layers auto, against equal stages, on GPT-2 124M."""
    work = replace(MODELS["gpt2"], precision=precision, microbatches=16, parallel="pipeline")
    _gain(work, "--pipeline-layers auto", steps)


def _gain(work: Workload, flags: str, steps: int) -> None:
    jobs = {"without": (OURS, work), "with": (OURS, replace(work, flags=flags))}
    before, after = map(rate, compare(jobs, steps).values())
    print(f"{flags}: {after / before:.3f}x the tokens/s")


def linear(precision: str, steps: int) -> None:
    """Ten times the layers, and ten times the microbatches."""
    work = replace(MODELS["small"], precision=precision)
    more = {"layers": replace(work, layers=40), "microbatches": replace(work, microbatches=40)}
    results = compare({name: (OURS, w) for name, w in {"as it is": work, **more}.items()}, steps)
    for name, larger in more.items():
        flops = rate(results[name]) * larger.flops_per_token
        share = rate(results["as it is"]) * work.flops_per_token / flops
        print(f"ten times the {name}: {share:.2f}x the time for each FLOP")


def creep(precision: str, steps: int) -> None:
    """Peak memory over 1,000 steps."""
    work = replace(
        MODELS["small"], precision=precision, seq_length=256, microbatches=2, dropout=0.1
    )
    with ExitStack() as cleanup:
        contender = Contender(OURS, work, cleanup)
        taken = [contender.step() for _ in range(1000)]
    print(", ".join(f"step {n}: {taken[n - 1].peak_mib:.1f} MiB" for n in (10, 100, 500, 1000)))


PARTS: dict[str, Callable[[str, int], None]] = {
    part.__name__.replace("_", "-"): part for part in (ranks, zero_bubble, auto, linear, creep)
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:13}{part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    usual = "bf16" if has_fast_bf16() else "fp32"
    parser.add_argument("--precision", choices=["bf16", "fp32"], default=usual)
    parser.add_argument("--steps", type=positive, default=5, help="timed turns of each contender")
    args = parser.parse_args()
    print_machine()
    for name in args.parts:
        print(f"== {name}, {args.precision}", flush=True)
        PARTS[name](args.precision, args.steps)


if __name__ == "__main__":
    main()
