"""Init methods, and a plain linear layer that uses one."""

import math

from torch import nn

from megatron.mpu.initialization import InitMethod, NormalInit


def init_method_normal(sigma: float) -> InitMethod:
    return NormalInit(sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """For the two weights of each layer that write to the residual stream."""
    return NormalInit(sigma / math.sqrt(2 * num_layers))


def get_linear_layer(rows: int, columns: int, init_method: InitMethod) -> nn.Linear:
    """An unsplit layer from `rows` inputs to `columns` outputs, with a zero bias."""
    layer = nn.Linear(rows, columns)
    init_method(layer.weight.data)
    nn.init.zeros_(layer.bias)
    return layer
