"""Predictions as the rows of `megatron plan --json`, and those rows as tables."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from megatron.model.blocks import flops_of_run
from megatron.planning import Prediction, predict
from megatron.planning.command import layout_flags
from megatron.planning.job import (
    Job,
    active_parameters,
    layer_counts,
    parameters,
    ranks_of,
)
from megatron.planning.machines import Machine

Row = dict[str, Any]


def row_of(prediction: Prediction, job: Job, machine: Machine) -> Row:
    layout, memory, (seconds, bubble) = prediction.layout, prediction.memory, prediction.timing
    tokens_per_second = prediction.batch * job.args.seq_length / seconds
    model_flops = (flops_of_run(job.args) or 0) * tokens_per_second / layout.devices
    return {
        "devices": layout.devices,
        "tensor": layout.tensor,
        "pipeline": layout.pipeline,
        "data": layout.data,
        "context": layout.context,
        "expert": layout.expert,
        "chunks": layout.chunks,
        "schedule": "interleaved" if layout.chunks > 1 else layout.schedule,
        "stage_layers": list(layer_counts(job, layout)),
        "micro_batch": layout.micro_batch,
        "global_batch": prediction.batch,
        "recompute": layout.recompute,
        "sharding": layout.sharding,
        "sequence_parallel": layout.sequence_parallel,
        "offload": layout.offload,
        "parameters": parameters(job, layout.tensor),
        "active_parameters": active_parameters(job, layout.tensor),
        "rank_parameters": [r.parameters for r in ranks_of(job, layout) for _ in r.numbers],
        "peak_memory_bytes": memory.total,
        "memory_bytes": memory._asdict(),
        "fits": memory.total <= machine.usable_bytes,
        "bubble": bubble,
        "step_seconds": seconds,
        "tokens_per_second": tokens_per_second,
        "tflops_per_device": model_flops / 1e12,
        "model_flops_utilization": model_flops / machine.peak_flops,
        "days": _run_seconds(prediction, job, machine) / 86400 or None,
        "flags": shlex.join(layout_flags(layout)),
    }


def _run_seconds(prediction: Prediction, job: Job, machine: Machine) -> float:
    """Along a ramp, a step's time is taken to be linear between the first size and the last."""
    args, final, last = job.args, prediction.batch, prediction.timing.seconds
    left, seconds = args.train_samples or (args.train_iters or 0) * final, 0.0
    start, increment, ramp = map(int, args.rampup_batch_size or (final, 1, 0))
    if ramp and (sizes := range(start, final, increment)):
        first = predict(replace(job, global_batch=start), prediction.layout, machine).timing.seconds
        for size in sizes:
            samples = min(left, ramp / len(sizes))
            seconds += samples / size * (first + (last - first) * (size - start) / (final - start))
            left -= samples
    return seconds + left * prediction.seconds_per_sample


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _gib(size: int) -> str:
    return f"{size / 2**30:.{1 if size >= 10 * 2**30 else 2}f}"


def _has_experts(row: Row) -> bool:
    return row["active_parameters"] < row["parameters"] or row["expert"] > 1


def _layout_cells(row: Row, has_context: bool) -> dict[str, Any]:
    sharding = [row["sharding"]] * (row["sharding"] != "none")
    sharding += ["sequence"] * row["sequence_parallel"] + ["offload"] * row["offload"]
    axes = [
        "tensor",
        "pipeline",
        "data",
        *["context"] * has_context,
        *["expert"] * _has_experts(row),
    ]
    names = (*axes, "chunks", "schedule", "micro_batch", "recompute")
    cells = {name.replace("_", "-"): row[name] for name in names}
    return cells | {"sharding": "+".join(sharding) or "none"}


def _result_cells(row: Row) -> dict[str, Any]:
    memory = row["memory_bytes"]
    return {
        "weights": _gib(memory["weights"]),
        "grads": _gib(memory["gradients"]),
        "optim.": _gib(memory["optimizer"]),
        "activ.": _gib(memory["activations"]),
        "other": _gib(memory["workspace"] + memory["runtime"]),
        "GiB": _gib(row["peak_memory_bytes"]),
        "bubble": f"{row['bubble']:.1%}",
        "step s": _figure(row["step_seconds"]),
        "tokens/s": _figure(row["tokens_per_second"]),
        "TFLOP/s": _figure(row["tflops_per_device"]),
        "MFU": f"{row['model_flops_utilization']:.1%}",
        "days": _figure(row["days"]),
    }


def _table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [["#", *rows[0]]]
    lines += [[str(number), *map(str, row.values())] for number, row in enumerate(rows, 1)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def as_tables(rows: Sequence[Row], machine: Machine) -> str:
    """Under a heading. There are two, so that each fits a terminal."""
    first = rows[0]
    active = f" ({first['active_parameters']:,} active)" * _has_experts(first)
    heading = (
        f"Predictions for {first['parameters']:,} parameters{active} on {first['devices']} x "
        f"{machine.name}, with {machine.usable_bytes / 2**30:.1f} GiB usable on each."
    )
    has_context = any(row["context"] > 1 for row in rows)
    layouts = _table([_layout_cells(row, has_context) for row in rows])
    return "\n\n".join([heading, layouts, _table([_result_cells(row) for row in rows])])
