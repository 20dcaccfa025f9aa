"""Logits and losses over a vocabulary that is split across the tensor ranks."""

from torch import Tensor

from megatron import kernels
from megatron.mpu import mappings
from megatron.mpu.groups import get_tensor_model_parallel_rank


def _shard(width: int, vocab_size: int | None = None) -> kernels.VocabShard:
    start = get_tensor_model_parallel_rank() * width
    real = width if vocab_size is None else min(max(vocab_size - start, 0), width)
    return kernels.VocabShard(start, real, mappings.stack_across_tensor_ranks)


def vocab_parallel_cross_entropy(vocab_parallel_logits: Tensor, target: Tensor) -> Tensor:
    """The fp32 loss of each token, from logits `[..., vocabulary / ranks]` and targets `[...]`.

    A target outside the vocabulary, such as -1, gives a finite loss for a mask to remove.
    """
    shard = _shard(vocab_parallel_logits.shape[-1])
    return kernels.cross_entropy(vocab_parallel_logits, target, shard)


def vocab_parallel_output_loss(
    hidden: Tensor, weight: Tensor, target: Tensor, vocab_size: int | None = None
) -> Tensor:
    """The same loss from hidden states `[..., h]`, fused with the output layer `weight`."""
    hidden = mappings.copy_to_tensor_model_parallel_region(hidden)
    return kernels.linear_cross_entropy(hidden, weight, target, _shard(len(weight), vocab_size))


def vocab_parallel_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None = None, vocab_size: int | None = None
) -> Tensor:
    """This rank's logits. Those of padding rows, from `vocab_size` on, give no probability."""
    hidden = mappings.copy_to_tensor_model_parallel_region(hidden)
    return _shard(len(weight), vocab_size).mask_padding_(kernels.linear(hidden, weight, bias))
