"""Building the model, the optimizer and the learning-rate schedule."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from megatron import device, mpu
from megatron.arguments.flag import spell
from megatron.checkpointing import load_checkpoint
from megatron.console import print_rank_0
from megatron.distributed import tie_across_stages
from megatron.errors import UsageError
from megatron.global_vars import get_args, get_own_args, get_timers
from megatron.learning_rates import AnnealingLR
from megatron.model import DistributedDataParallel, Float16Module
from megatron.model.compiling import compile_layers
from megatron.model.transformer import ParallelTransformer
from megatron.mpu import groups
from megatron.mpu.deferred import build_deferred
from megatron.mpu.placements import is_first_among_replicas, placement_of
from megatron.optimizer import MegatronOptimizer, get_megatron_optimizer
from megatron.training.rate import get_learning_rate_scheduler
from megatron.training.recipes import prepare_chunks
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
    if args.load is not None or args.bert_load is not None:
        with get_timers()("load-checkpoint"):
            args.iteration = load_checkpoint(model, optimizer, lr_scheduler)
        get_timers().log(["load-checkpoint"])
    return model, optimizer, lr_scheduler


def get_model(model_provider_func: ModelProvider) -> list[DistributedDataParallel]:
    """This rank's chunks, on the device and wrapped for the run's precision and its replicas."""
    args = get_own_args()
    chunks = []
    for chunk in range(args.virtual_pipeline_model_parallel_size or 1):
        groups.select_chunk(chunk)
        build = partial(_provide, model_provider_func)
        chunks.append(_on_device(build_deferred(build) if args.use_torch_fsdp2 else build()))
    for parameter in nn.ModuleList(chunks).parameters():
        mpu.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
    _check_options_apply(args, chunks[0])
    prepare_chunks(chunks)
    for module in chunks if args.compile else ():
        compile_layers(module)
    in_precision = [Float16Module(c, args) if args.fp16 or args.bf16 else c for c in chunks]
    tie_across_stages(chunks)
    wrapped = [DistributedDataParallel(chunk) for chunk in in_precision]
    print_rank_0(f"> number of parameters: {_count_parameters(chunks):,}")
    return wrapped


def _on_device(module: nn.Module) -> nn.Module:
    """Deferred weights stay on the meta device until they are sharded."""
    waiting = {id(p) for p in module.parameters() if hasattr(p, "fill_later")}
    return module._apply(lambda t: t if id(t) in waiting else t.to(device.current()))


def _check_options_apply(args: Namespace, chunk: nn.Module) -> None:
    """Some flags act only on our transformer, which a script's own model need not contain."""
    transformer = next((m for m in chunk.modules() if isinstance(m, ParallelTransformer)), None)
    stages = groups.get_num_stages()
    if transformer is not None:
        if stages > 1:
            print_rank_0(f"> layers on each stage: {','.join(map(str, transformer.layer_counts))}")
        return
    name = type(chunk).__name__
    for dest in ("pipeline_layers", "sequence_parallel", "recompute_granularity"):
        # A model that acts on such a flag itself says so, with an attribute of that name.
        if getattr(args, dest) and not any(getattr(m, dest, None) for m in chunk.modules()):
            raise UsageError(
                f"{spell(dest)} acts on this package's transformer, and {name} has none.\n"
                "Remove the flag, or build the model with get_language_model()."
            )
    if args.num_layers % stages and not args.pipeline_layers:
        raise UsageError(
            f"--num-layers {args.num_layers} is not divisible by the {stages} stages, and {name} "
            "shares out its layers itself.\nChoose a number of stages that divides them."
        )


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
    places = filter(is_first_among_replicas, map(placement_of, nn.ModuleList(chunks).parameters()))
    own = sum(box.numel for place in places if not place.is_copy for box in place.boxes)
    count = torch.tensor(own, device=device.current())
    dist.all_reduce(count)
    return int(count)
