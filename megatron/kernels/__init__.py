"""The operations that training spends its time in, tuned for each device.

A kernel is chosen by the CPU's features and the tensors' sizes, never by timing, so that a run can
be repeated bit for bit. Tests compare each with its textbook form, in `plain` or in PyTorch.
"""

from megatron.kernels.attention import attention
from megatron.kernels.dropout import dropout_add
from megatron.kernels.gelu import gelu_tanh
from megatron.kernels.gradients import deferred_weight_gradients
from megatron.kernels.linear import InputExchange, embedding, linear
from megatron.kernels.loss import Regularizers, VocabShard, cross_entropy, linear_cross_entropy
from megatron.kernels.masks import AttentionMask
from megatron.kernels.norms import layer_norm, rms_norm, squared_norms

__all__ = [
    "AttentionMask",
    "InputExchange",
    "Regularizers",
    "VocabShard",
    "attention",
    "cross_entropy",
    "deferred_weight_gradients",
    "dropout_add",
    "embedding",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "rms_norm",
    "squared_norms",
]
