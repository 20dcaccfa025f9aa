"""Where the time of our step goes, by PyTorch's profiler."""

import argparse
import sys
from collections import defaultdict
from contextlib import redirect_stdout
from dataclasses import replace

import torch

from benchmarks import ours
from benchmarks.workload import MODELS
from megatron import device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="gpt2")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--dropout", type=float, default=0.0)
    args = parser.parse_args()
    with redirect_stdout(sys.stderr):
        step = ours.build(
            replace(MODELS[args.model], precision=args.precision, dropout=args.dropout)
        )
    step()
    with torch.profiler.profile() as profile:
        step()
    own_time = "self_device_time_total" if device.is_accelerator() else "self_cpu_time_total"
    times: dict[str, float] = defaultdict(float)
    for event in profile.key_averages():
        times[event.key] += getattr(event, own_time)
    for name in sorted(times, key=times.__getitem__, reverse=True)[:20]:
        print(f"{times[name] / sum(times.values()):6.1%}  {name}")


if __name__ == "__main__":
    main()
