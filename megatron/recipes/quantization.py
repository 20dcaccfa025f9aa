"""Making a model's linear layers compute as in int8. Their parameters stay as they are."""

from collections.abc import Sequence
from copy import copy
from itertools import chain, tee
from typing import Any

import torch
from torch import Tensor, nn

from megatron import mpu
from megatron.distributed.collectives import from_all_ranks
from megatron.distributed.losses import scaling_losses
from megatron.errors import UsageError
from megatron.kernels.quantization import Int8
from megatron.model.layers import Dense
from megatron.model.module import unwrapped
from megatron.model.moe import GroupedLinear
from megatron.mpu.mappings import stack_across_tensor_ranks
from megatron.mpu.random import Replay
from megatron.mpu.specs import local_shard, spec_of
from megatron.pipeline.microbatch import ForwardStepFunc, loss_of
from megatron.reductions import Metric
from megatron.runtime import device
from megatron.runtime.console import print_rank_0
from megatron.runtime.tensors import copied_buffers

_WHOLE_ROWS, _SPLIT_ROWS = Int8(), Int8(stack_across_tensor_ranks)
_INT8_SHARE = 0.2
"""Of the loss of `--mixed-qat`."""


def _linear_layers(model: nn.Module) -> list[Any]:
    """Those that can be quantized: ours, and each `nn.Linear` that computes as the stock one does.

    `nn.MultiheadAttention` has one that it never calls, but only reads the weights of.
    """
    uncalled = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    return [
        layer
        for layer in model.modules()
        if isinstance(
            layer, mpu.ColumnParallelLinear | mpu.RowParallelLinear | Dense | GroupedLinear
        )
        or (type(layer).forward is nn.Linear.forward and layer not in uncalled)
    ]


def quantize(model: nn.Module, on: bool = True) -> None:
    """Turn the rounding of weights and inputs on, or off again."""
    for layer in _linear_layers(model):
        if not hasattr(layer, "quantization"):  # one of PyTorch's, met for the first time
            layer.register_forward_pre_hook(_round_operands, with_kwargs=True)
            layer.register_forward_hook(_restore_weight, always_call=True)
        is_stack = isinstance(layer, GroupedLinear)
        is_row = layer.split == "row" if is_stack else isinstance(layer, mpu.RowParallelLinear)
        rounding = _SPLIT_ROWS if is_row else _WHOLE_ROWS
        layer.quantization = rounding if on else None


def _round_operands(layer: Any, inputs: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> Any:
    """For one call, the rounded weight hides the parameter, as in `torch.nn.utils.prune`."""
    if layer.quantization is None:
        return None
    x, vars(layer)["weight"] = layer.quantization.operands(
        *inputs, *keywords.values(), layer.weight
    )
    return (x,), {}


def _restore_weight(layer: nn.Module, *unused: Any) -> None:
    vars(layer).pop("weight", None)


def prepare_quantization(chunks: Sequence[Any], mixed: bool) -> None:
    """Quantize this rank's chunks, and say what stays in float. All ranks call this together."""
    model, flag = nn.ModuleList(chunks), "--mixed-qat" if mixed else "--qat"
    layers = set(_linear_layers(model))
    others = [
        type(module).__name__
        for module in model.modules()
        if module not in layers and any(p.dim() > 1 for p in module.parameters(recurse=False))
    ]
    stages = from_all_ranks((len(layers), others), mpu.get_pipeline_model_parallel_group())
    if not (count := sum(count for count, _ in stages)):
        raise UsageError(
            f"{flag} quantizes linear layers, and {type(chunks[0]).__name__} has none.\n"
            "Build it with nn.Linear or with mpu's parallel layers, or remove the flag."
        )
    quantize(model)
    kinds = ", ".join(sorted(set(chain.from_iterable(names for _, names in stages))))
    rest = f"; the matrices of {kinds} stay in float" if kinds else ""
    print_rank_0(f"> {flag} rounds the weights and inputs of {count} linear layers to int8{rest}")
    if mixed:
        chunks[0].mixed_qat_guard = chunks[0].register_forward_pre_hook(_refuse_own_loop)
        chunks[0].register_forward_pre_hook(_evaluate_as_int8)


def _refuse_own_loop(chunk: nn.Module, inputs: Any) -> None:
    if chunk.training:
        raise UsageError(
            "--mixed-qat runs each microbatch twice, which only pretrain() does.\n"
            "In a loop of your own, use --qat."
        )


def _evaluate_as_int8(chunk: nn.Module, inputs: Any) -> None:
    if not chunk.training:
        quantize(chunk)


def in_float_and_int8(
    step: ForwardStepFunc, uses_fsdp: bool, data_iterator: Any, model: nn.Module
) -> Any:
    """Two passes over the same samples, with the same dropout. Evaluation takes only the second."""
    unwrapped(model).mixed_qat_guard.remove()
    quantize(model)
    if not model.training:
        return step(data_iterator, model)
    # After two reentrant recomputations FSDP2 keeps a block gathered, where no update goes.
    sharded = (p for p in model.parameters() if p.dim() and not spec_of(p).is_expert)
    if uses_fsdp and any(local_shard(p) is p for p in sharded):
        raise UsageError(
            "--use-torch-fsdp2 has lost track of weights in the two passes of --mixed-qat.\n"
            "Call torch.utils.checkpoint with use_reentrant=False."
        )
    first, second = (None, None) if data_iterator is None else tee(data_iterator)
    accelerators = [device.current()] if device.is_accelerator() else []
    quantize(model, on=False)
    with (
        Replay(),
        torch.random.fork_rng(accelerators),
        copied_buffers(model.modules()),
        scaling_losses(1 - _INT8_SHARE),
    ):
        float_output, plain = loss_of(step(first, model))
    # Recomputation must run as the pass itself did. Autograd takes the later pass first, and all
    # of it before it comes to this loss.
    if plain.loss.requires_grad:
        plain.loss.register_hook(lambda _: quantize(model, on=False))
    quantize(model)
    with scaling_losses(_INT8_SHARE):
        int8_output, int8 = loss_of(step(second, model))

    logged = {name: _mixed(plain.logged.get(name, x), x) for name, x in int8.logged.items()}
    loss = _mixed(plain.loss, int8.loss)
    logged = (logged or {"loss": loss}) | {"float loss": plain.loss, "int8 loss": int8.loss}
    return (float_output, int8_output), lambda _: int8._replace(loss=loss, logged=logged)


def _mixed(in_float: Any, in_int8: Any) -> Any:
    if not isinstance(in_int8, Metric):
        return (1 - _INT8_SHARE) * in_float + _INT8_SHARE * in_int8
    metric = copy(in_int8)
    if metric.kind == "mean":  # a sum or a maximum has no mix
        metric.total = _mixed(in_float.total, in_int8.total)
    return metric
