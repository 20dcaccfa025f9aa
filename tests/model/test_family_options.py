"""What the comparisons with `transformers` leave open about the families' options."""

import shlex

import pytest
import torch

from megatron.arguments import parse_args
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.model.norms import make_norm
from tests.model.support import TOKENS, config
from tests.support.jobs import TINY

LATENT = "--position-embedding-type rope --multi-latent-attention"


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_zero_centered_gains_begin_as_the_same_model_and_get_the_same_gradients(normalization):
    shared = {"normalization": normalization, "qk_layernorm": True, "mup_base_hidden_size": 4}
    plain, centered = (GPTModel(config=config(**shared, apply_layernorm_1p=on)) for on in (0, 1))
    for model in (plain, centered):
        model(TOKENS, torch.arange(12).expand(2, -1), None, labels=TOKENS).sum().backward()
    for (name, ours), theirs in zip(centered.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours + name.endswith("layernorm.weight"), theirs)
        torch.testing.assert_close(ours.grad, theirs.grad)


def test_a_zero_centered_gain_keeps_what_16_bits_would_round_away():
    sizes = config(normalization="RMSNorm", apply_layernorm_1p=True, params_dtype=torch.bfloat16)
    norm, x = make_norm(sizes, 512, False), torch.linspace(-2, 2, 512).bfloat16()
    unchanged = norm(x)
    norm.weight.data.fill_(0.003)
    assert (1 + norm.weight == 1).all()
    assert norm(x).dtype == torch.bfloat16 and not torch.equal(norm(x), unchanged)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--multi-latent-attention", "needs --position-embedding-type rope"),
        ("--kv-lora-rank 8", "needs --multi-latent-attention"),
        (f"{LATENT} --kv-channels 8", "--kv-channels can change nothing"),
        (f"{LATENT} --group-query-attention", "cannot be combined"),
        (f"{LATENT} --qk-pos-emb-head-dim 3", "is odd"),
        (f"{LATENT} --kv-lora-rank 7 --tensor-model-parallel-size 2", "does not divide 71"),
        ("--qk-layernorm --qk-layernorm-across-heads", "is an RMSNorm"),
        ("--parallel-residual --post-norm", "cannot be combined"),
        ("--branch-norms both --zero-init-projections", "cannot start from zeros"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse_args(argv=shlex.split(f"{TINY} {flags}"))
