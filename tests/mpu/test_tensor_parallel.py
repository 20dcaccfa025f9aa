"""Split layers and collectives on real ranks, against whole ones in plain PyTorch."""

import weakref
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from megatron import mpu
from megatron.errors import UsageError
from megatron.mpu.mappings import stack_across_tensor_ranks
from tests.kernels.support import randn
from tests.mpu.support import connect, own
from tests.support.ranks import run_ranks


def check_mappings(rank, size):
    values = [randn(3, 8, seed=r) for r in range(size)]
    mine, total, joined = values[rank], sum(values), torch.cat(values, -1)
    for name, given, expected, grad, expected_grad in [
        ("copy_to", values[0], values[0], mine, total),
        ("reduce_from", mine, total, values[0], values[0]),
        ("scatter_to", joined, mine, mine, joined),
        ("gather_from", mine, joined, joined, mine),
    ]:
        x, handed = given.clone().requires_grad_(), grad.clone()
        output = getattr(mpu, f"{name}_tensor_model_parallel_region")(x)
        output.backward(handed)
        assert_close((output, x.grad, x, handed), (expected, expected_grad, given, grad))
    share = mpu.split_tensor_into_1d_equal_chunks(joined.t())
    assert torch.equal(share, own(joined.t().flatten(), 0))
    assert torch.equal(mpu.gather_split_1d_tensor(share), joined.t().flatten())


def check_broadcast_data(rank, size):
    data = {"a": torch.arange(5), "b": torch.arange(24).view(1, 2, 3, 4).mT, "unlisted": None}
    shared = mpu.broadcast_data(["a", "b"], data if rank == 0 else None, torch.int64)
    assert_close(shared, {key: data[key] for key in "ab"})
    if rank == 0:
        with pytest.raises(AssertionError, match="'a' has type"):
            mpu.broadcast_data(["a"], data, torch.int32)
        with pytest.raises(AssertionError, match="5 axes"):
            mpu.broadcast_data(["b"], {"b": data["b"][None]}, torch.int64)


def check_linear_layers(rank, size):
    for axis, whole_ends, skip in product((0, 1), (False, True), (False, True)):
        torch.manual_seed(0)
        kind, option = [
            (mpu.ColumnParallelLinear, whole_ends),
            (mpu.RowParallelLinear, not whole_ends),
        ][axis]
        layer = kind(8, 12, True, option, keep_master_weight_for_test=True, skip_bias_add=skip)
        torch.manual_seed(0)
        weight = torch.nn.init.xavier_normal_(torch.empty(12, 8)).requires_grad_()
        assert torch.equal(layer.master_weight, weight) and not layer.bias.any()
        assert (layer.weight.tensor_model_parallel, layer.weight.partition_dim) == (True, axis)

        x, bias, grad = randn(5, 8).requires_grad_(), randn(12).requires_grad_(), randn(5, 12)
        expected = F.linear(x, weight, None if skip else bias)
        expected.backward(grad)

        def part(tensor, split):
            return own(tensor, -1) if split else tensor

        split_input, split_output = axis == 1 and not whole_ends, axis == 0 and not whole_ends
        layer.bias.data.copy_(part(bias, axis == 0))
        given = part(x, split_input).detach().requires_grad_()
        output, returned = layer(given)
        output.backward(part(grad, split_output))
        assert returned is (layer.bias if skip else None)
        assert_close(output, part(expected, split_output))
        assert_close(given.grad, part(x.grad, split_input))
        assert_close(layer.weight.grad, own(weight.grad, axis))
        assert_close(layer.bias.grad, None if skip else part(bias.grad, axis == 0))


def check_stride(rank, size):
    layer = mpu.ColumnParallelLinear(4, 24, False, stride=3, keep_master_weight_for_test=True)
    assert layer.bias is None
    assert torch.equal(layer.weight, torch.cat([own(p, 0) for p in layer.master_weight.chunk(3)]))


def check_embedding(rank, size):
    table, ids = randn(12, 5).requires_grad_(), torch.tensor([[0, 11, 5, 6], [6, 6, 2, 3]])
    layer = mpu.VocabParallelEmbedding(12, 5, lambda weight: weight.copy_(table))
    output, expected = layer(ids), table[ids]
    for result in (output, expected):
        result.backward(randn(2, 4, 5))
    assert_close((output, layer.weight.grad), (expected, own(table.grad, 0)))
    for wrong in (-1, 12):
        with pytest.raises(UsageError, match=f"token id {wrong} is outside"):
            layer(torch.tensor([1, wrong]))


def check_cross_entropy(rank, size):
    whole, target = randn(2, 3, 12) * 20, torch.tensor([[0, 11, 5], [6, 2, 3]])
    whole[0, 0, 6:] = -torch.inf  # all of some rank's columns
    logits = own(whole, -1).clone().requires_grad_()
    loss = mpu.vocab_parallel_cross_entropy(logits, target)
    expected = F.cross_entropy(whole.requires_grad_().mT, target, reduction="none")
    for result in (loss, expected):
        result.backward(randn(2, 3))
    assert_close((loss, logits.grad), (expected, own(whole.grad, -1)))
    ignored = mpu.vocab_parallel_cross_entropy(logits, torch.full_like(target, -1))
    assert_close(ignored, -whole.log_softmax(-1).amax(-1))


def check_seeds(rank, size):
    mpu.model_parallel_cuda_manual_seed(5)
    with mpu.get_cuda_rng_tracker().fork():
        forked = torch.rand(4)
    assert torch.equal(forked, torch.rand(4, generator=torch.Generator().manual_seed(2723 + rank)))
    assert len(stack_across_tensor_ranks(torch.rand(1)).unique()) == 1


def check_distributed_activations(rank, size):
    def input_is_kept(**options):
        leaf = randn(4, 6).requires_grad_()
        x = leaf * 2
        storage = weakref.ref(x.untyped_storage())
        output = mpu.checkpoint(lambda x, power: x.sin() ** power, x, 2, **options)
        del x
        kept = storage() is not None
        mpu.reset_checkpointed_activations_memory_buffer()
        output.sum().backward()
        assert_close(leaf.grad, 2 * (4 * leaf).sin())
        return kept

    assert input_is_kept()
    assert not input_is_kept(distribute=True)
    mpu.init_checkpointed_activations_memory_buffer()
    assert not input_is_kept()
    assert input_is_kept(distribute=False)
    assert mpu.checkpoint(lambda n, x: n * x, 3, torch.ones(())) == 3  # nothing to share out


def check_all(size):
    connect(tensor=size)
    for check in [
        check_mappings,
        check_broadcast_data,
        check_linear_layers,
        check_stride,
        check_embedding,
        check_cross_entropy,
        check_seeds,
        check_distributed_activations,
    ]:
        check(mpu.get_tensor_model_parallel_rank(), size)


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_split_equals_whole(size):
    run_ranks(size, check_all, size)
