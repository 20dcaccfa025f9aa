"""Gradient buffers, and what keeps the copies of a weight equal across ranks."""

from megatron.distributed.gradient_buffer import GradientBuffer, main_gradient, wait_for_weights
from megatron.distributed.replicas import (
    broadcast_from_first_replica,
    sum_tied_gradients,
    tie_across_stages,
    tied_weight,
    ties,
)
from megatron.distributed.unsharding import whole_weights

__all__ = [
    "GradientBuffer",
    "broadcast_from_first_replica",
    "main_gradient",
    "sum_tied_gradients",
    "tie_across_stages",
    "tied_weight",
    "ties",
    "wait_for_weights",
    "whole_weights",
]
