"""The experts that a rank holds, as stacks of matrices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from megatron.kernels.grouped import Groups, Sorting, grouped_linear, groups_for
from megatron.kernels.quantization import Quantization
from megatron.model.block import InitMethods, Matrix
from megatron.model.config import TransformerConfig
from megatron.model.mlp import ACTIVATIONS
from megatron.model.moe.exchange import IDLE, Counts, Route
from megatron.mpu import groups
from megatron.mpu.initialization import InitMethod, device_for_named_weights
from megatron.mpu.specs import set_tensor_model_parallel_attributes, spec_of
from megatron.mpu.topology import divide
from megatron.runtime import device


class GroupedLinear(nn.Module):
    """One matrix of each expert, which the tensor ranks split as they split a dense MLP's."""

    quantization: Quantization | None = None

    def __init__(self, config: TransformerConfig, matrix: Matrix, init_method: InitMethod) -> None:
        super().__init__()
        assert config.num_experts is not None
        self.init_method, self.split = init_method, matrix.split
        shape = [
            divide(config.num_experts, groups.get_size("expert")),
            matrix.outputs,
            matrix.inputs,
        ]
        axis = 1 if matrix.split == "column" else 2
        shape[axis] = divide(shape[axis], groups.get_size("tensor"))

        def zeros(shape: list[int], where: torch.device) -> nn.Parameter:
            parameter = nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=where))
            if axis < len(shape):
                set_tensor_model_parallel_attributes(parameter, True, axis, matrix.stride)
            spec_of(parameter).is_expert = True
            return parameter

        self.weight = zeros(shape, device_for_named_weights())
        spec_of(self.weight).role = "matrix"
        self.bias = zeros(shape[:2], device.for_parameters()) if matrix.bias else None

    def forward(self, x: Tensor, rows: Groups, scales: Tensor | None = None) -> Tensor:
        bias: Tensor | None = self.bias
        if bias is not None and self.split == "row" and groups.get_rank("tensor") > 0:
            bias = bias - bias.detach()  # zeros with the bias's gradient, as in a dense layer
        # An expert gets the tokens of all expert ranks, so it takes the mean over those at once.
        share = 1 / groups.get_size("expert")
        return grouped_linear(x, self.weight, bias, rows, scales, share, self.quantization)


class Experts(nn.Module):
    """Gives this tensor rank's part of each token's weighted sum of its experts' outputs."""

    holds_experts = True
    """FSDP shards it over the ranks that hold the same experts."""

    def __init__(
        self, config: TransformerConfig, layer: int, matrices: Iterable[Matrix], init: InitMethods
    ) -> None:
        super().__init__()
        first, second = matrices
        self.config, self.layer = config, layer
        self.activation = ACTIVATIONS[config.activation].function
        self.dense_h_to_4h = GroupedLinear(config, first, init.default)
        self.dense_4h_to_h = GroupedLinear(config, second, init.output)

    def forward(
        self,
        x: Tensor,
        weights: Tensor,
        sorting: Sorting,
        counts: Tensor,
        sizes: list[int] | None = None,
    ) -> Tensor:
        """`weights` has those of each token's choices, one token after another."""
        first = self.dense_h_to_4h
        rows = groups_for(first.weight, sorting, counts, sizes, first.quantization)
        inner = self.activation(first(x, rows))
        return self.dense_4h_to_h(inner, rows, weights.index_select(0, sorting.order))

    def answer(self, route: Route, x: Tensor, weights: Tensor) -> Tensor:
        """Run the rows that have arrived. Returns what the expert ranks have made of this one's."""
        return route.send_back(self(x, weights, route.by_expert(), route.counts, route.sizes))


@contextmanager
def serving_experts(chunks: Iterable[nn.Module]) -> Iterator[None]:
    """For forward passes of which the expert ranks may make different numbers, as in generating.

    All of them enter this together. One that has finished goes on running the others' tokens.
    """
    held = {m.layer: m for chunk in chunks for m in chunk.modules() if isinstance(m, Experts)}
    yield
    if not held or groups.get_size("expert") == 1:
        return
    config, where = next(iter(held.values())).config, device.current()
    nothing = torch.zeros(config.num_experts or 0, dtype=torch.int64, device=where)
    while (route := Counts(nothing, IDLE).route()).layer != IDLE:
        experts = held[route.layer]
        x = experts.dense_h_to_4h.weight.new_empty(0, config.hidden_size)
        weights = x.new_empty(0, dtype=torch.promote_types(x.dtype, torch.float32))
        with torch.no_grad():
            experts.answer(route, *route.send(x, weights)())
