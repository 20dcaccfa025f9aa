"""The sparse MLP, and its entry in the table of blocks."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from megatron.kernels.grouped import Sorting
from megatron.model.block import Block, InitMethods, Matrix, Microbatch
from megatron.model.mlp import DenseMLP
from megatron.model.moe.exchange import Counts
from megatron.model.moe.experts import Experts
from megatron.model.moe.router import Gate, Router
from megatron.model.stream import Stream
from megatron.mpu import groups, mappings


class SparseMLP(nn.Module):
    """Every tensor rank routes all of their tokens alike, and has a slice of each expert."""

    takes_stream = True
    """It must know which sequence a token is of, and which tokens are padding."""

    def __init__(self, block: "MixtureOfExperts", init: InitMethods) -> None:
        super().__init__()
        config, layer = block.config, block.layer
        self.router = Router(config, layer, init.default)
        self.experts = Experts(config, layer, block.expert.matrices().values(), init)
        self.shared_expert = block.shared.build(layer, init) if block.shared else None
        is_gated = config.moe_shared_expert_gate
        self.shared_expert_gate = Gate(config, 1, init.default) if is_gated else None

    def forward(self, x: Tensor, stream: Stream) -> Tensor:
        choices, weights, counts = self.router(x, stream)
        announced = Counts(counts, self.experts.layer) if groups.get_size("expert") > 1 else None
        sorting = Sorting(choices.flatten().argsort(stable=True), choices.shape[1])
        weights = mappings.copy_to_tensor_model_parallel_region(weights.flatten())
        whole = _for_all_slices(x, stream)
        if announced is None:
            routed = self.experts(whole.flatten(0, 1), weights, sorting, counts)
            shared = self._shared(x)
        else:
            rows = mappings.linear_map(whole.flatten(0, 1), sorting.spread, sorting.collect)
            weights, route = weights.index_select(0, sorting.order), announced.route()
            arrival = route.send(rows, weights)
            shared = self._shared(x)
            rows = self.experts.answer(route, *arrival())
            routed = mappings.linear_map(rows, sorting.collect, sorting.spread)
        if stream.split:
            output = mappings.reduce_scatter_sequence(routed.view(whole.shape))
        else:
            output = mappings.reduce_from_tensor_model_parallel_region(routed.view(whole.shape))
        return output if shared is None else output + shared

    def _shared(self, x: Tensor) -> Tensor | None:
        if self.shared_expert is None:
            return None
        output = self.shared_expert(x)
        return output if self.shared_expert_gate is None else output * self.shared_expert_gate(x)


def _for_all_slices(x: Tensor, stream: Stream) -> Tensor:
    """All tokens, for work of which each tensor rank does a part."""
    if stream.split:
        return mappings.linear_map(x, mappings.gather_sequence, mappings.reduce_scatter_sequence)
    return mappings.copy_to_tensor_model_parallel_region(x)


class MixtureOfExperts(Block):
    """A router, routed experts, and perhaps one that all tokens pass. Each is a dense MLP."""

    is_parallel = True

    @cached_property
    def expert(self) -> DenseMLP:
        width = self.config.moe_ffn_hidden_size or self.config.ffn_hidden_size
        return DenseMLP(replace(self.config, ffn_hidden_size=width), self.layer)

    @cached_property
    def shared(self) -> DenseMLP | None:
        width = self.config.moe_shared_expert_intermediate_size
        return DenseMLP(replace(self.config, ffn_hidden_size=width), self.layer) if width else None

    def build(self, layer: int, init: InitMethods) -> nn.Module:
        return SparseMLP(replace(self, layer=layer), init)

    def matrices(self) -> dict[str, Matrix]:
        config, experts = self.config, self.config.num_experts or 0
        matrices = {"router": Matrix(config.hidden_size, experts, False)}
        for name, matrix in self.expert.matrices().items():
            matrices[f"experts.{name}"] = matrix._replace(
                experts=experts, uses=config.moe_router_topk
            )
        for name, matrix in self.shared.matrices().items() if self.shared else ():
            matrices[f"shared_expert.{name}"] = matrix
        if config.moe_shared_expert_gate:
            matrices["shared_expert_gate"] = Matrix(config.hidden_size, 1, False)
        return matrices

    def buffers(self) -> dict[str, tuple[int, ...]]:
        has_bias, experts = self.config.moe_router_enable_expert_bias, self.config.num_experts or 0
        return {"router.expert_bias": (experts,)} if has_bias else {}

    def activation_bytes(self, microbatch: Microbatch) -> tuple[float, float]:
        """If the loads are even."""
        config, size = self.config, self.config.params_dtype.itemsize
        tokens, choices = microbatch.samples * microbatch.length, config.moe_router_topk
        kept, passing = (choices * each for each in self.expert.activation_bytes(microbatch))
        whole = tokens * config.hidden_size * size
        kept += tokens * (2 * 4 * (config.num_experts or 0) + 4 * torch.int64.itemsize * choices)
        # The router's input in fp32, and the experts' as it was gathered or as it has arrived.
        kept += 2 * whole / (microbatch.tensor if config.sequence_parallel else 1) * (size < 4)
        if config.expert_model_parallel_size > 1:
            kept, passing = kept + choices * whole, passing + 3 * choices * whole
        else:
            kept += whole * config.sequence_parallel
            passing += whole if microbatch.on_cpu else 2 * choices * whole
        shared = self.shared.activation_bytes(microbatch) if self.shared else (0.0, 0.0)
        return kept + shared[0] + whole * config.moe_shared_expert_gate, max(passing, shared[1])
