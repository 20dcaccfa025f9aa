"""What runs where a private part of PyTorch is missing, or FlexAttention cannot be compiled."""

from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from megatron import cpu, kernels
from megatron.distributed import GradientBuffer
from megatron.kernels import AttentionMask, gradients, plain
from tests.kernels.support import assert_near, assert_twins, make_mask, randn

attention = import_module("megatron.kernels.attention")
flex = import_module("megatron.kernels.document_attention")
matmul = import_module("megatron.kernels.matmul")


def heads():
    return [randn(2, 2, 20, 16, seed=seed) for seed in range(3)]


def test_attention_without_the_private_softmax_gradient(monkeypatch):
    bare = SimpleNamespace(**vars(torch) | {"ops": SimpleNamespace(aten=object())})
    monkeypatch.setattr(attention, "torch", bare)
    assert_twins(
        lambda *qkv: kernels.attention(*qkv, AttentionMask(causal=True), 0.0, 0),
        lambda *qkv: plain.attention(*qkv, make_mask("causal", 20)),
        heads(),
    )


@pytest.mark.parametrize(
    "operator",
    [Mock(side_effect=AttributeError), Mock(return_value=torch.zeros(3, 3))],
    ids=["missing", "wrong"],
)
def test_onednn_is_left_alone_unless_its_operator_works(operator, monkeypatch):
    monkeypatch.setattr(cpu, "capabilities", lambda: {"cpu_name": "AMD EPYC", "avx512_f": True})
    monkeypatch.setattr(matmul, "_onednn", operator)
    assert not matmul._onednn_beats_blas.__wrapped__()
    assert operator.called


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_ordinary_gradients_reach_the_buffer_too(precision, monkeypatch):
    monkeypatch.setattr(gradients, "_is_whole_pass", lambda: False)
    x, weight = randn(4, 6, dtype=precision), randn(10, 6, dtype=precision).requires_grad_()
    GradientBuffer([weight])
    for _ in range(2):
        kernels.linear(x, weight).sum().backward()
    assert_near(weight.main_grad, 2 * x.double().sum(0).expand(10, -1), precision)


def test_documents_take_a_bias_once_flex_attention_has_failed(monkeypatch):
    monkeypatch.setattr(flex, "_has_failed", False)
    monkeypatch.setattr(flex, "_compiled", broken := Mock(side_effect=RuntimeError("no Triton")))
    hidden = make_mask("documents", 20)
    with pytest.warns(UserWarning, match="no Triton"):
        for _ in range(2):
            output = attention._fused_attention(*heads(), AttentionMask.of(hidden, 20), 0.0, 0)
            assert_near(output, plain.attention(*heads(), hidden), torch.float32)
    assert broken.call_count == 1
