"""Our contender: the providers of `pretrain_gpt.py` under `train_step`, with no tuning flag."""

import sys
from collections.abc import Callable
from itertools import cycle
from types import ModuleType
from typing import Any

import pretrain_gpt
from benchmarks.workload import Workload, serve
from megatron import get_args, initialize_megatron, mpu
from megatron.training import setup_model_and_optimizer, train_step


def build(work: Workload) -> Callable[[], float]:
    return build_step(work, pretrain_gpt, [{"text": ids} for ids in work.batches()])


def build_step(
    work: Workload, script: ModuleType, batches: list[dict[str, Any]], flags: str = ""
) -> Callable[[], float]:
    sys.argv[1:] = f"{work.our_flags} {flags}".split()
    initialize_megatron()
    model, optimizer, schedule = setup_model_and_optimizer(script.model_provider)
    data = cycle(batches[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()])

    def step() -> float:
        logged, *_ = train_step(script.forward_step, data, model, optimizer, schedule)
        get_args().consumed_train_samples += get_args().global_batch_size
        return float(logged.get("lm loss", 0) + logged.get("sop loss", 0))

    return step


if __name__ == "__main__":
    serve(build)
