"""Choosing each token's experts, and the two ways of keeping their loads even."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron import kernels
from megatron.distributed.losses import add_loss, is_collecting
from megatron.model.config import TransformerConfig
from megatron.model.stream import Stream
from megatron.mpu import groups, mappings
from megatron.mpu.initialization import InitMethod, device_for_named_weights
from megatron.mpu.specs import spec_of
from megatron.runtime import device

_TINY = 1e-20
"""DeepSeek's, for sums of sigmoids."""


class Gate(nn.Module):
    """A few logits for each token of the stream, in fp32."""

    def __init__(self, config: TransformerConfig, features: int, init_method: InitMethod) -> None:
        super().__init__()
        self.config, self.init_method = config, init_method
        shape, where = (features, config.hidden_size), device_for_named_weights()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=where))
        spec_of(self.weight).role = "router"

    def logits(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight = self.weight.to(dtype)
        if self.config.sequence_parallel:  # each tensor rank has a part of the gradient
            weight = mappings.copy_to_tensor_model_parallel_region(weight)
        return kernels.linear(x.to(dtype), weight)

    def forward(self, x: Tensor) -> Any:
        return self.logits(x).sigmoid().to(x.dtype)


class Routing(NamedTuple):
    """Of the tokens that the tensor ranks have together, and the same on each of them."""

    experts: Tensor
    """`[tokens, k]`"""
    weights: Tensor
    """`[tokens, k]`, in fp32."""
    counts: Tensor
    """Of each expert's tokens."""


class Router(Gate):
    load: Tensor
    """How many real tokens this rank has sent to each expert, in the step that is under way."""
    expert_bias: Tensor | None

    def __init__(self, config: TransformerConfig, layer: int, init_method: InitMethod) -> None:
        assert config.num_experts is not None
        super().__init__(config, config.num_experts, init_method)
        self.layer = layer
        self.top_k: Callable[[Tensor, int], Tensor] = _top_k
        """Chooses among groups and among experts. `verify_layout` has its own, for near ties."""
        zeros = torch.zeros(config.num_experts, dtype=torch.float32, device=device.current())
        self.register_buffer("load", zeros.long(), persistent=False)
        has_bias = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", zeros if has_bias else None)
        self.last_load: Tensor | None = None
        """The same from all ranks, in the latest global batch. It is on the host, where it may be
        read once the optimizer has waited for the device."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        """A cast of the model leaves the bias in fp32: 16 bits would round its updates away."""
        bias = self.expert_bias
        super()._apply(fn, recurse)
        if bias is not None and self.expert_bias is not None:
            self.expert_bias = bias.to(self.expert_bias.device)
        return self

    def forward(self, x: Tensor, stream: Stream) -> Routing:  # type: ignore[override]
        config, logits = self.config, self.logits(x)
        logits = mappings.gather_sequence(logits) if stream.split else logits
        is_softmax = config.moe_router_score_function == "softmax"
        scores = logits.softmax(-1) if is_softmax else logits.sigmoid()
        experts = self._choose(scores.detach())
        weights = scores.gather(-1, experts)
        if not config.moe_router_pre_softmax:
            weights = _normalized(weights)
        chosen = torch.zeros_like(scores).scatter_(-1, experts, 1)
        if torch.is_grad_enabled() or is_collecting():
            by_sequence = stream.to_grid(chosen).sum(0)
            is_copy = (
                stream.context is None and groups.get_rank("context") > 0
            )  # too short to split
            if self.training and torch.is_grad_enabled() and is_collecting() and not is_copy:
                self.load += by_sequence.sum(0).long()
            self._add_losses(
                logits, scores if is_softmax else _normalized(scores), by_sequence, stream
            )
        weights = weights * config.moe_router_topk_scaling_factor
        return Routing(experts.flatten(0, 1), weights.flatten(0, 1), chosen.sum((0, 1)).long())

    def _choose(self, scores: Tensor) -> Tensor:
        config = self.config
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if config.moe_router_num_groups and config.moe_router_group_topk:
            grouped = scores.unflatten(-1, (config.moe_router_num_groups, -1))
            merits = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
            best = self.top_k(merits, config.moe_router_group_topk)
            barred = torch.full_like(merits, -math.inf).scatter_(-1, best, 0)
            scores = (grouped + barred[..., None]).flatten(-2)
        return self.top_k(scores, config.moe_router_topk)

    def _add_losses(self, logits: Tensor, shares: Tensor, counts: Tensor, stream: Stream) -> None:
        """Each is a mean over sequences, which no layout changes. `counts` is `[b, experts]`.

        A context rank takes the counts of whole sequences, and the scores of its own tokens. The
        terms are linear in those, so their mean over the context ranks is the whole sequence's.
        """
        config, kind = self.config, self.config.moe_router_load_balancing_type
        balances = kind != "none" and config.moe_aux_loss_coeff > 0
        if not (balances or config.moe_z_loss_coeff):
            return
        if (ranks := groups.get_size("context")) > 1:
            dist.all_reduce(counts, group=groups.get_group("context"))

        def tokens(counts: Tensor) -> Tensor:
            return (counts.sum(-1) / config.moe_router_topk).clamp(min=1)

        if balances:
            seen, sums = counts, stream.to_grid(shares).sum(0)
            if kind == "aux_loss":
                seen, sums = seen.sum(0), sums.sum(0)
            factor = ranks * config.moe_aux_loss_coeff * len(self.load) / config.moe_router_topk
            add_loss("balance loss", factor * ((seen * sums).sum(-1) / tokens(seen) ** 2).mean())
        if config.moe_z_loss_coeff:
            squares = stream.to_grid(logits.logsumexp(-1, keepdim=True).square()).sum((0, 2))
            factor = ranks * config.moe_z_loss_coeff
            add_loss("router z loss", factor * (squares / tokens(counts)).mean())


def _top_k(scores: Tensor, k: int) -> Tensor:
    return scores.topk(k).indices


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + _TINY)


def routers_in(chunks: Iterable[nn.Module]) -> list[Router]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, Router)]


@torch.no_grad()
def finish_global_batch(chunks: Iterable[nn.Module]) -> None:
    """Sum the loads over the ranks, which call this together, and move each bias against them."""
    if not (routers := routers_in(chunks)):
        return
    loads = torch.cat([router.load for router in routers])
    if groups.get_size("data x context") > 1:
        dist.all_reduce(loads, group=groups.get_group("data x context"))
    sizes = [len(router.load) for router in routers]
    on_host = loads.to("cpu", non_blocking=True).split(sizes)
    for router, load, copy in zip(routers, loads.split(sizes), on_host, strict=True):
        router.last_load = copy
        router.load.zero_()
        if router.expert_bias is not None and router.weight.requires_grad:
            shortfall = load.sum() - len(load) * load  # in integers, so that a tie is one
            router.expert_bias += router.config.moe_router_bias_update_rate * shortfall.sign()
