"""Exact division of numbers and tensors."""

from torch import Tensor

from megatron.errors import UsageError


def divide(numerator: int, denominator: int) -> int:
    if numerator % denominator:
        raise UsageError(f"{numerator} is not divisible by {denominator}.")
    return numerator // denominator


def split_tensor_along_last_dim(
    tensor: Tensor, num_partitions: int, contiguous_split_chunks: bool = False
) -> tuple[Tensor, ...]:
    """Equal parts of the last axis: views, unless contiguous ones are asked for."""
    parts = tensor.split(divide(tensor.shape[-1], num_partitions), dim=-1)
    return tuple(part.contiguous() if contiguous_split_chunks else part for part in parts)
