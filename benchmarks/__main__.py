"""Train the same model with us and with `transformers`, step by step in turn, and print the ratio.

The peer runs eager and compiled, first as shipped and then with our allocator setting. The
machine's speed drifts, so only figures from one run can be compared.
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from itertools import product

from benchmarks.contenders import (
    Contender,
    Step,
    has_fast_bf16,
    heat,
    print_machine,
    print_table,
    rate,
)
from benchmarks.matmul_rate import best_flops
from benchmarks.workload import KEEP_PAGES, MODELS, PARALLEL, Workload
from megatron import device

ROWS = {
    "gpt2": MODELS["gpt2"],
    "gpt2-dropout": replace(MODELS["gpt2"], dropout=0.1),
    "smollm2": MODELS["smollm2"],
    "small": MODELS["small"],
    "small-dropout": replace(MODELS["small"], dropout=0.1),
    **{f"small-{kind}": replace(MODELS["small"], parallel=kind) for kind in PARALLEL},
    "1.3b": MODELS["1.3b"],
}
_PEERS = {"eager": "", "compiled": "--compile"}


def run_row(work: Workload, steps: int, peers: list[str], with_allocator: bool) -> None:
    module = "benchmarks.peer_parallel" if work.parallel else "benchmarks.peer"
    with ExitStack() as cleanup:
        contenders = {"megatron": Contender("benchmarks.ours", work, cleanup)}
        for name in peers:
            peer = Contender(module, replace(work, flags=_PEERS[name]), cleanup)
            contenders[f"transformers {name}"] = peer
        heat(contenders, 1)
        ceiling = best_flops(work.precision)
        results = heat(contenders, steps)
        ceiling = max(ceiling, best_flops(work.precision)) * (
            work.ranks if device.is_accelerator() else 1
        )
        _report("as shipped", results)
        flops = rate(results["megatron"]) * work.flops_per_token
        print(f"ours: {flops / 1e9:.0f} GFLOP/s, {flops / ceiling:.0%} of the matmul rate")
        if with_allocator:
            for contender in contenders.values():
                contender.step(KEEP_PAGES)
            _report("with our allocator setting", heat(contenders, steps))


def _report(title: str, results: dict[str, list[Step]]) -> None:
    print_table(results)
    ours, *peers = results.values()
    fastest = max(peers, key=rate)
    print(
        f"against the faster peer {title}: {rate(ours) / rate(fastest):.2f}x the tokens/s, "
        f"with {ours[-1].peak_mib / fastest[-1].peak_mib:.2f}x the peak memory",
        flush=True,
    )


def main() -> None:
    on_gpu = device.is_accelerator()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    usual = ["gpt2", "smollm2", "1.3b"] if on_gpu else [row for row in ROWS if row != "1.3b"]
    add("--rows", nargs="+", choices=ROWS, default=usual)
    precisions = ["bf16"] * has_fast_bf16() + ["fp32"] * (not on_gpu)
    add("--precision", nargs="+", choices=["bf16", "fp32"], default=precisions)
    add(
        "--peers",
        nargs="+",
        choices=_PEERS,
        default=list(_PEERS),
        help="compiling needs a compiler",
    )
    add("--as-shipped-only", action="store_true", default=on_gpu, help="leave out the second heat")
    add("--steps", type=int, default=5, help="timed turns of each contender in each heat")
    add("--flags", help="more flags for us, as in --flags=--compile")
    sizes = ["layers", "hidden", "heads", "vocab", "seq_length", "micro_batch", "microbatches"]
    for name in sizes:
        add(f"--{name.replace('_', '-')}", type=int, help="instead of the row's own")
    args = vars(parser.parse_args())

    print_machine()
    changes = {name: args[name] for name in [*sizes, "flags"] if args[name] is not None}
    for row, precision in product(args["rows"], args["precision"]):
        print(f"== {row}, {precision}", flush=True)
        work = replace(ROWS[row], precision=precision, **changes)
        run_row(work, args["steps"], args["peers"], not args["as_shipped_only"])
        print()


if __name__ == "__main__":
    main()
