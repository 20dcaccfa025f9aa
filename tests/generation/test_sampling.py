import math

import pytest
import torch

from megatron.errors import UsageError
from megatron.generation import Sampling, number_repeats, top_k_logits

CHANCES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [
        (0, 0, [0, 1, 2, 3, 4]),
        (99, 1.0, [0, 1, 2, 3, 4]),
        (2, 0, [1, 3]),
        (0, 0.01, [1]),
        (0, 0.5, [1, 3]),
        (0, 0.7, [1, 3, 4]),
        (2, 0.6, [1]),  # 0.4 is 0.62 of what top-k has left
    ],
)
def test_filters_work_in_place_row_by_row(top_k, top_p, kept):
    logits = torch.stack([CHANCES, CHANCES.flip(0)]).log()
    expected = torch.full((5,), -math.inf)
    expected[kept] = logits[0, kept]
    assert top_k_logits(logits, top_k, top_p) is logits
    assert torch.equal(logits, torch.stack([expected, expected.flip(0)]))


def test_top_k_spares_ties():
    assert top_k_logits(torch.tensor([[3.0, 2, 1, 2]]), 2, 0, -9).tolist() == [[3, 2, -9, 2]]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 2, "top_k": 3}, CHANCES.sqrt() * (CHANCES > 0.15)),
        ({"top_p": 0.5}, CHANCES * (CHANCES > 0.2)),
        ({"temperature": 1e-300}, CHANCES > 0.3),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, weights):
    prompts = list(number_repeats([[1]] * 2000))
    tokens = Sampling(**settings).choose(CHANCES.log().repeat(2000, 1), prompts, step=0)
    shares, expected = tokens.bincount(minlength=5) / 2000, weights / weights.sum()
    assert ((shares - expected).abs() <= 4 * (expected * (1 - expected) / 2000).sqrt()).all()


def test_each_seed_step_and_prompt_has_its_own_draw():
    prompts, logits = list(number_repeats([[1], [2], [1]])), torch.zeros(3, 10000)
    draws = [Sampling(seed=s).choose(logits, prompts, step) for s in (0, 1) for step in (0, 1)]
    assert len(torch.cat(draws).unique()) == 12


@pytest.mark.parametrize(
    "settings", [{"temperature": -1}, {"temperature": math.nan}, {"top_k": -1}, {"top_p": 1.5}]
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UsageError, match=f"--{next(iter(settings)).replace('_', '-')} is"):
        Sampling(**settings)


def test_logits_that_are_not_numbers_are_refused():
    with pytest.raises(UsageError, match="not finite"):
        Sampling(temperature=0).choose(torch.tensor([[1, math.nan]]), [*number_repeats([[1]])], 0)
