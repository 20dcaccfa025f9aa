"""Building the model, the optimizer and the learning-rate schedule."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megatron import device, mpu
from megatron.arguments import check_training_args, lr_schedule_lengths
from megatron.checkpointing import load_checkpoint
from megatron.console import print_rank_0
from megatron.distributed import tie_across_stages
from megatron.errors import UsageError
from megatron.global_vars import get_args, get_timers
from megatron.learning_rates import AnnealingLR
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples
from megatron.model import DistributedDataParallel, Float16Module
from megatron.mpu import groups
from megatron.mpu.placements import placement_of
from megatron.optimizer import MegatronOptimizer, get_megatron_optimizer
from megatron.utils import ALL_WRAPPERS, unwrap_model

ModelProvider = Callable[..., nn.Module]


def setup_model_and_optimizer(
    model_provider_func: ModelProvider,
) -> tuple[list[DistributedDataParallel], MegatronOptimizer, AnnealingLR]:
    """Build all three, load `--load` into them, and set `args.iteration`."""
    args = get_args()
    model = get_model(model_provider_func)
    optimizer = get_megatron_optimizer(unwrap_model(model, ALL_WRAPPERS))
    lr_scheduler = get_learning_rate_scheduler(optimizer)
    args.iteration = 0
    if args.load is not None:
        with get_timers()("load-checkpoint"):
            args.iteration = load_checkpoint(model, optimizer, lr_scheduler)
        get_timers().log(["load-checkpoint"])
    return model, optimizer, lr_scheduler


def get_model(model_provider_func: ModelProvider) -> list[DistributedDataParallel]:
    """This rank's chunks, on the device and wrapped for the run's precision and its replicas."""
    args = get_args()
    chunks = []
    for chunk in range(args.virtual_pipeline_model_parallel_size or 1):
        groups.select_chunk(chunk)
        chunks.append(_provide(model_provider_func).to(device.current()))
    for parameter in nn.ModuleList(chunks).parameters():
        mpu.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    if args.fp16 or args.bf16:
        wrapped = [DistributedDataParallel(Float16Module(chunk, args)) for chunk in chunks]
    else:
        wrapped = [DistributedDataParallel(chunk) for chunk in chunks]
    tie_across_stages(chunks)
    print_rank_0(f"> number of parameters: {_count_parameters(chunks):,}")
    return wrapped


def _provide(provider: ModelProvider) -> nn.Module:
    pipelined = mpu.get_pipeline_model_parallel_world_size() > 1
    ends = {
        "pre_process": mpu.is_pipeline_first_stage(),
        "post_process": mpu.is_pipeline_last_stage(),
    }
    try:
        inspect.signature(provider).bind(**ends)
    except TypeError:
        if pipelined:
            raise UsageError(
                "with a pipeline, the model provider must take pre_process and post_process.\n"
                "They say whether the chunk to build is the first and the last stage."
            ) from None
        ends = {}
    module = provider(**ends)
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"the model provider returned {type(module).__name__}.\n"
            "It must return one torch.nn.Module."
        )
    if pipelined and not hasattr(module, "set_input_tensor"):
        raise UsageError(
            f"with a pipeline, {type(module).__name__} needs a method set_input_tensor(tensor).\n"
            "It is handed the previous stage's output before each forward pass."
        )
    return module


def _count_parameters(chunks: list[nn.Module]) -> int:
    places = map(placement_of, nn.ModuleList(chunks).parameters())
    own = sum(box.numel for place in places if not place.is_copy for box in place.boxes)
    count = torch.tensor(own, device=device.current())
    dist.all_reduce(count, group=mpu.get_model_parallel_group())
    return int(count)


def update_train_iters(args: Namespace) -> None:
    """Derive `args.train_iters` for a run whose length is given in samples."""
    if not args.train_iters:
        calculator = build_num_microbatches_calculator(args)
        args.train_iters = iterations_for_samples(calculator, args.train_samples)
        print_rank_0(f"> {args.train_samples} samples are {args.train_iters} iterations")


def get_learning_rate_scheduler(optimizer: Any) -> AnnealingLR:
    args = get_args()
    check_training_args(args)
    if args.train_samples is None:
        args.lr_decay_iters = args.lr_decay_iters or args.train_iters
    else:
        update_train_iters(args)
        args.lr_decay_samples = args.lr_decay_samples or args.train_samples
    warmup, decay = lr_schedule_lengths(args)
    return AnnealingLR(
        optimizer,
        args.lr,
        args.min_lr,
        warmup,
        decay,
        args.lr_decay_style,
        args.use_checkpoint_lr_scheduler,
        args.override_lr_scheduler,
    )
