"""One training step, and its record."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron.arguments.unread import check_flags_were_read
from megatron.distributed import sum_tied_gradients, wait_for_weights
from megatron.distributed.collectives import max_over_ranks
from megatron.distributed.losses import scale_gradients, start_averaging
from megatron.distributed.scalars import StepScalars
from megatron.errors import UsageError
from megatron.model.distributed import ALL_WRAPPERS, overlapping_communication, unwrap_model
from megatron.mpu.groups import get_shard_size, get_size
from megatron.mpu.specs import local_shard, placement_of
from megatron.optimizer import MegatronOptimizer
from megatron.optimizer.shards import global_norm
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.pipeline.passes import forward_backward
from megatron.run.state import Hook, Record, RunState, merged_over_ranks
from megatron.runtime import device, signals

StepResult = tuple[dict[str, Tensor], int, float | None, int | None]


def train_step(
    run: RunState,
    forward_step: ForwardStepFunc,
    data_iterator: Any,
    model: Sequence[Any],
    optimizer: Any,
    lr_scheduler: Any,
    before_update: Callable[[StepScalars], None] = lambda scalars: None,
    shows_gradients: bool = False,
) -> StepResult:
    """The ranks reduce all their scalars together, and the host waits for a GPU once, for those.

    `before_update` may add to the scalars. The copies to the host that it starts need no wait of
    their own. It may read the gradients only with `shows_gradients`: otherwise these still lack
    the factors that the optimizer applies as it updates.
    """
    timers, microbatches = run.timers, run.microbatches.get()
    if get_shard_size() > 1 and isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            f"{type(optimizer).__name__} cannot update sharded optimizer state.\n"
            "Build the optimizer with get_megatron_optimizer(), or remove the flag that shards."
        )
    for chunk in model:
        chunk.zero_grad_buffer()
    # A script's wrapper or subclass may read or change the gradients in its `step`.
    scalars, is_stock = StepScalars(), type(optimizer) is MegatronOptimizer
    postpones = is_stock and not shows_gradients

    with overlapping_communication(model):
        logged = forward_backward(
            run.args,
            forward_step,
            data_iterator,
            model,
            optimizer,
            microbatches=microbatches,
            timers=timers,
            scalars=scalars if postpones else None,
        )
        if postpones:
            _postpone_averaging(run, model, scalars)
        with timers("backward-params-all-reduce"):
            for chunk in model:
                chunk.allreduce_gradients()
        with timers("backward-embedding-all-reduce"):
            sum_tied_gradients(unwrap_model(list(model), ALL_WRAPPERS))
        averages = start_averaging(logged, scalars)
        before_update(scalars)

        with timers("optimizer"):
            if is_stock:
                optimizer.measure_gradients(scalars)
            scalars.start()
            updated, grad_norm, num_zeros = optimizer.step()
    if updated:
        lr_scheduler.step(increment=run.global_batch_size)
    return averages(), int(not updated), grad_norm, num_zeros


def _postpone_averaging(run: RunState, model: Sequence[Any], scalars: StepScalars) -> None:
    """Leave the sums over the replicas undivided: this factor cancels that of the reducers."""
    replicas = get_size("replica" if run.args.use_torch_fsdp2 else "data x context")
    if replicas > 1:
        scale_gradients(model, replicas)
        scalars.gradient_factors.append(lambda: 1 / replicas)


def hooks_read_gradients(run: RunState) -> bool:
    """Whether a hook of any rank has a `before_update`. All ranks call this together."""
    methods = (hook.before_update for hook in (*run.hooks, *run.builtin_hooks))
    own = any(getattr(method, "__func__", None) is not Hook.before_update for method in methods)
    return bool(max_over_ranks(own)[0])


def take_step(
    run: RunState,
    forward_step: ForwardStepFunc,
    data_iterator: Any,
    record: Record,
    shows_gradients: bool,
) -> None:
    """Take the next step, or pass over it, and fill in its record."""
    optimizer, start, rates, polls = run.optimizer, time.monotonic(), [], []

    def take_readings(scalars: StepScalars) -> None:
        rates.append(optimizer.param_groups[0]["lr"])
        # The previous step's loss reaches every stage here, with no collective of its own.
        readings = device.peak_memory_bytes(), loss_to_share(run.step), *signals.signs_to_stop()
        polls.append(scalars.max(readings))

    def before_update(scalars: StepScalars) -> None:
        run.call_hooks("before_update")
        take_readings(scalars)

    if run.passes_over(record.iteration):
        result = pass_over(run, data_iterator)
        take_readings(StepScalars())
    else:
        parts = run.model, optimizer, run.lr_scheduler
        result = train_step(
            run, forward_step, data_iterator, *parts, before_update, shows_gradients
        )
        _refuse_unread_flags(run)
    logged, skipped, grad_norm, num_zeros = result
    run.iteration = record.iteration
    run.consumed_train_samples += run.global_batch_size

    peak_memory, previous_loss, *signs_to_stop = polls[0]().tolist()
    record.values = {name: float(value) for name, value in logged.items()}
    record.fields = {
        "loss": record.loss,
        "grad_norm": None if skipped else getattr(optimizer, "last_grad_norm", grad_norm),
        "learning_rate": rates[0],
        "consumed_samples": run.consumed_train_samples,
        "consumed_tokens": run.consumed_train_tokens,
        "step_seconds": time.monotonic() - start,
        "peak_memory_bytes": int(peak_memory),
        "global_batch_size": run.global_batch_size,
        "loss_scale": getattr(getattr(optimizer, "grad_scaler", None), "value", 1.0),
        "skipped": bool(skipped),
    }
    if run.args.log_params_norm:
        record.fields["params_norm"] = calc_params_l2_norm(run.model)
    if num_zeros is not None:
        record.fields["num_zeros_in_grad"] = num_zeros
    # v2.5 shows the next step's rate, and the gradient's norm only if it clips.
    record.details = {"learning_rate": optimizer.param_groups[0]["lr"], "grad_norm": grad_norm}
    record.details |= {"signs_to_stop": signs_to_stop, "previous_loss": previous_loss}
    run.step = record


def loss_to_share(record: Record) -> float:
    """For a maximum over the ranks, of which only the last stage has it. NaN becomes infinity."""
    if not record.values:
        return -math.inf
    return math.inf if math.isnan(record.loss) else record.loss


def pass_over(run: RunState, data_iterator: Any) -> StepResult:
    """Read the step's batches, and count it as a skipped step."""
    for iterator in data_iterator if isinstance(data_iterator, list) else [data_iterator]:
        for _ in range(0 if iterator is None else run.microbatches.get()):
            next(iterator)
    return {}, 1, None, None


def _refuse_unread_flags(run: RunState) -> None:
    """After its first step, a job has read every flag of the model that it acts on."""
    read, run.flags_read = run.flags_read, None
    if read is not None:
        on_any_rank = set(merged_over_ranks(dict.fromkeys(read)))
        check_flags_were_read(run.args, run.command_line.given, on_any_rank)


def calc_params_l2_norm(model: nn.Module | Sequence[nn.Module]) -> float:
    """The norm of the whole logical model's weights. All ranks call this together."""
    chunks = model if isinstance(model, nn.Module) else nn.ModuleList(model)
    wait_for_weights([chunks])
    weights = ((placement_of(p), local_shard(p)) for p in chunks.parameters())
    return global_norm(weights, across_replicas=False)
