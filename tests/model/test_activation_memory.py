"""Sequence parallelism, recomputation and packing keep less, and change no result."""

import time

import pytest
import torch
from torch.testing import assert_close

from megatron import kernels
from megatron.distributed import GradientBuffer
from megatron.model import get_language_model
from megatron.model.enums import AttnMaskType
from megatron.mpu import random
from tests.kernels.support import PeakBytes, randn
from tests.model.support import LABELS, TEXT, TOKENS, batch, config, gpt, pieces
from tests.mpu.support import connect
from tests.support.jobs import assemble, assert_tensors_close
from tests.support.plain_gpt import plain_losses
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

SPLIT = {"sequence_parallel": True}
FULL = {"checkpoint_num_layers": 1}
SELECTIVE = {"recompute_attention": True}
DISTRIBUTED = FULL | {"distribute_checkpointed_activations": True}
OPTIONS = [SPLIT, SELECTIVE, DISTRIBUTED, SPLIT | SELECTIVE, SPLIT | DISTRIBUTED]
LLAMA = {"normalization": "RMSNorm", "position_embedding_type": "rope", "activation": "swiglu"}
LLAMA |= {"num_query_groups": 2, "qk_layernorm": True}
DROPOUT = {"hidden_dropout": 0.2, "attention_dropout": 0.2}


def with_biases(model):
    """Every bias starts as zeros, which would hide one that is added twice."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.fill_(0.1)
    return model


def gradients(length=12, defer=False, **options):
    model = with_biases(gpt(**options))
    GradientBuffer(model.parameters())
    random.set_dropout_seed(1)
    loss = model(*batch(TOKENS[:, :length]), labels=LABELS[:, :length]).mean()
    if not defer:
        loss.backward()
        return pieces(model, lambda weight: weight.main_grad)
    with kernels.deferred_weight_gradients() as work:
        loss.backward()
    matrix = model.language_model.encoder.layers[0].mlp.dense_h_to_4h.weight
    assert len(work) == 2 * 4 + 1 and not matrix.main_grad.any()
    for _, add_gradient in work:
        add_gradient()
    return pieces(model, lambda weight: weight.main_grad)


def kept_bytes(**options):
    """What one more layer keeps for the backward pass."""

    def kept_by(model):
        with PeakBytes() as memory:
            loss = model(*batch(), labels=LABELS)
        time.sleep(0.02)
        assert loss.requires_grad
        return memory.now

    # The least of several, since gloo's threads let go of a tensor some time after its collective.
    one, two = (min(map(kept_by, [gpt(num_layers=layers, **options)] * 3)) for layers in (1, 2))
    return two - one


def on_two_tensor_ranks():
    connect(tensor=2)
    return {
        **{index: gradients(**options) for index, options in enumerate(OPTIONS)},
        "odd": gradients(length=11, **SPLIT),
        "deferred": gradients(defer=True, **SPLIT),
        "llama": gradients(**LLAMA, **SPLIT),
        "post-norm": gradients(post_norm=True, **SPLIT),
        "dropout": gradients(**DROPOUT, **SPLIT),
        "recomputed dropout": gradients(**DROPOUT, **SPLIT, **FULL),
        "selective dropout": gradients(**DROPOUT, **SPLIT, **SELECTIVE),
        "packed": padded_body(packed=True, **SPLIT),
        "kept": [kept_bytes(**options) for options in ({}, SPLIT, SELECTIVE, FULL, DISTRIBUTED)],
    }


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, on_two_tensor_ranks).values


def whole(ranks, case):
    """`assemble` also checks that the ranks' copies of norms and biases are equal bit for bit."""
    return assemble(rank[case] for rank in ranks)


@pytest.mark.parametrize("case", [*range(len(OPTIONS)), "odd", "deferred"])
def test_gradients_are_those_of_a_plain_model(ranks, case):
    weights = assemble([pieces(with_biases(gpt()))])
    weights = {name: weight.requires_grad_() for name, weight in weights.items()}
    plain_losses(weights, TEXT[:, :12] if case == "odd" else TEXT, heads=4).mean().backward()
    assert_tensors_close(whole(ranks, case), {name: w.grad for name, w in weights.items()})


@pytest.mark.parametrize(
    ("case", "options"), [("llama", LLAMA), ("post-norm", {"post_norm": True})]
)
def test_other_architectures_agree_with_one_process(ranks, case, options):
    assert_tensors_close(whole(ranks, case), assemble([gradients(**options)]))


@pytest.mark.parametrize("case", ["recomputed dropout", "selective dropout"])
def test_recomputation_draws_the_same_masks(ranks, case):
    assert_tensors_close(whole(ranks, case), whole(ranks, "dropout"), tolerance=1e-6)


def test_each_option_keeps_what_arithmetic_says(ranks):
    plain, split, selective, full, distributed = ranks[0]["kept"]
    stream = 12 * 2 * 16 * 4
    statistics = 2 * 2 * 12 * 2 * 4  # the means and deviations of two norms
    stacked_norms = 2 * 2 * 16 * 4
    # The inputs and the outputs of the two norms are halved.
    assert plain - split == (4 * stream + statistics) // 2 - stacked_norms
    assert plain - selective == 2 * 2 * 12 * 12 * 4
    assert (full, distributed) == (stream, stream // 2)


REAL = torch.arange(12) < torch.tensor([[12], [5], [0]])


def padded_body(packed, **options):
    body = get_language_model(0, False, AttnMaskType.padding, config=config(**options))[0]
    inputs = torch.cat([TOKENS, TOKENS[:1]]), torch.arange(12).expand(3, -1)
    if packed:
        output = with_biases(body)(*inputs, None, real_tokens=REAL)
        assert not output[~REAL].any()
    else:
        output = with_biases(body)(*inputs, ~REAL[:, None, None])
    (output * randn(*output.shape))[REAL].sum().backward()
    return pieces(body, lambda weight: weight.grad)


def test_leaving_out_padding_equals_masking_it(ranks):
    expected = assemble([padded_body(packed=False)])
    assert_tensors_close(assemble([padded_body(packed=True)]), expected)
    assert_tensors_close(whole(ranks, "packed"), expected)


def test_a_microbatch_of_nothing_but_padding_gives_zeros():
    body = get_language_model(0, False, AttnMaskType.padding, config=config())[0]
    output = body(*batch()[:2], None, real_tokens=torch.zeros_like(TOKENS, dtype=torch.bool))
    output.sum().backward()
    assert_close(output, torch.zeros(2, 12, 16))
    assert not any(weight.grad.any() for weight in body.parameters())
