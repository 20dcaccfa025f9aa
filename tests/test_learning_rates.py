import json
import math
from argparse import Namespace

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from megatron.errors import UsageError
from megatron.learning_rates import DECAY_STYLES, AnnealingLR
from tests.support.paths import REFERENCE

CASES = json.loads((REFERENCE / "tables.json").read_text())["annealing_lr"]
SETTINGS = {
    "max_lr": 0.5,
    "min_lr": 0.1,
    "warmup_steps": 10,
    "decay_steps": 110,
    "decay_style": "linear",
}
OTHERS = {
    "max_lr": 0.9,
    "min_lr": 0.2,
    "warmup_steps": 7.5,
    "decay_steps": 90,
    "decay_style": "cosine",
}


def schedule(**changes):
    options = {**SETTINGS, "use_checkpoint_lr_scheduler": False, **changes}
    return AnnealingLR(Namespace(param_groups=[{}, {}]), **options)


def rates(schedule):
    return [group["lr"] for group in schedule.optimizer.param_groups]


@pytest.mark.parametrize("case", CASES)
def test_v25s_table(case):
    annealing = schedule(**{name: case[name] for name in SETTINGS})
    assert rates(annealing) == [case["lr"][0]] * 2
    for position, rate in zip(case["num_steps"], case["lr"], strict=True):
        annealing.step(position - annealing.num_steps)
        assert rates(annealing) == pytest.approx([rate, rate], rel=1e-14, abs=0)


def test_a_state_survives_json():
    first, second = schedule(**OTHERS), schedule(**OTHERS)
    first.step(33)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.state_dict() == {**OTHERS, "num_steps": 33}
    assert rates(second) == rates(first)


def test_loading_sets_the_position_rather_than_adding_to_it():
    annealing = schedule()
    annealing.step(5)
    annealing.load_state_dict({**SETTINGS, "num_steps": 60})
    assert annealing.num_steps == 60


def test_old_names():
    annealing = schedule()
    old = {"start_lr": 0.5, "warmup_iter": 10, "end_iter": 110, "num_iters": 60}
    annealing.load_state_dict({**old, "min_lr": 0.1, "decay_style": "linear"})
    assert rates(annealing) == pytest.approx([0.3, 0.3])


@pytest.mark.parametrize("name", SETTINGS)
def test_a_changed_setting_is_refused_with_both_values(name):
    annealing = schedule()
    with pytest.raises(UsageError) as caught:
        annealing.load_state_dict({**SETTINGS, name: OTHERS[name], "num_steps": 60})
    cause, remedy = str(caught.value).splitlines()
    assert f"is {SETTINGS[name]} but the checkpoint has {OTHERS[name]}" in cause
    assert "--override-lr-scheduler" in remedy
    assert "--use-checkpoint-lr-scheduler" in remedy
    assert annealing.state_dict() == {**SETTINGS, "num_steps": 0}


@pytest.mark.parametrize(
    ("option", "winner"),
    [("override_lr_scheduler", SETTINGS), ("use_checkpoint_lr_scheduler", OTHERS)],
)
def test_one_side_wins_and_the_position_is_restored(option, winner):
    annealing, unbroken = schedule(**{option: True}), schedule(**winner)
    annealing.load_state_dict({**OTHERS, "num_steps": 60})
    unbroken.step(60)
    assert annealing.state_dict() == unbroken.state_dict()
    assert rates(annealing) == rates(unbroken)


@pytest.mark.parametrize(
    ("state", "cause"),
    [(SETTINGS, "no num_steps"), ({**OTHERS, "decay_style": "x", "num_steps": 1}, "x is unknown")],
)
def test_an_unusable_state_changes_nothing(state, cause):
    annealing = schedule(use_checkpoint_lr_scheduler=True)
    with pytest.raises(UsageError, match=cause):
        annealing.load_state_dict(state)
    assert annealing.state_dict() == {**SETTINGS, "num_steps": 0}


@pytest.mark.parametrize(
    "changes",
    [
        {"min_lr": 0.6},
        {"min_lr": -0.1},
        {"max_lr": float("nan")},
        {"warmup_steps": 110},
        {"warmup_steps": 0, "decay_steps": 0},
        {"decay_style": "exponential"},
        {"use_checkpoint_lr_scheduler": True, "override_lr_scheduler": True},
    ],
)
def test_impossible_settings(changes):
    with pytest.raises(UsageError):
        schedule(**changes)


def test_another_style_plugs_in(monkeypatch):
    monkeypatch.setitem(DECAY_STYLES, "quadratic", lambda progress: (1 - progress) ** 2)
    annealing = schedule(decay_style="quadratic")
    annealing.step(60)
    assert annealing.get_lr() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decay_style": "inverse-square-root"}, {5: 0.25, 10: 0.5, 40: 0.25, 111: 0.1}),
        ({"decay_style": "inverse-square-root", "warmup_steps": 0}, {0: 0.5, 4: 0.25, 99: 0.1}),
        ({"decay_style": "WSD"}, {5: 0.25, 100: 0.5, 105: 0.1 + 0.4 * (2**0.5 - 1), 120: 0.1}),
        *(
            (
                {"decay_style": "WSD", "wsd_decay_steps": 36, "wsd_decay_style": style},
                {74: 0.5, position: rate, 110: 0.1},
            )
            for style, position, rate in [
                ("linear", 83, 0.4),
                ("cosine", 86, 0.4),
                ("minus_sqrt", 83, 0.3),
            ]
        ),
        (
            {"decay_style": "cyclic-cosine", "decay_steps": 70, "cycles": 2},
            {20: 0.4, 30: 0.2, 40: 0.5, 55: 0.3, 70: 0.1, 100: 0.1},
        ),
        ({"decay_style": "plateau"}, {5: 0.25, 500: 0.5}),
    ],
)
def test_further_styles_and_their_states(options, expected):
    annealing = schedule(**options)
    for position, rate in expected.items():
        annealing.step(position - annealing.num_steps)
        resumed = schedule(use_checkpoint_lr_scheduler=True)
        resumed.load_state_dict(json.loads(json.dumps(annealing.state_dict())))
        assert rates(resumed) == rates(annealing) == pytest.approx([rate, rate])


def test_a_styles_own_settings_are_checked():
    with pytest.raises(UsageError, match="--lr-cycles is 4 but the checkpoint has 3"):
        stored = schedule(decay_style="cyclic-cosine", cycles=3).state_dict()
        schedule(decay_style="cyclic-cosine").load_state_dict(stored)
    with pytest.raises(UsageError, match="decay of 101 samples does not fit"):
        schedule(decay_style="WSD", wsd_decay_steps=101)


def test_plateau_is_pytorchs_though_resumed_at_every_step_with_a_later_end():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    oracle = ReduceLROnPlateau(optimizer, factor=0.6, patience=1, threshold=0, min_lr=0.1)
    options = {"decay_style": "plateau", "plateau_patience": 1, "plateau_decay_rate": 0.6}
    annealing = schedule(**options)
    annealing.step(11)
    for number, loss in enumerate([5, 4, 4, 3, 6, 3, 2, math.nan, 7, 7, 1, 2, 2, 2, 2, 2, 2]):
        oracle.step(loss)
        annealing.observe(loss, samples=["a", 1])
        state = json.loads(json.dumps(annealing.state_dict(), allow_nan=False))
        annealing = schedule(**options, decay_steps=200 + number)
        annealing.load_state_dict(state)
        assert rates(annealing) == pytest.approx([optimizer.param_groups[0]["lr"]] * 2)
    assert annealing.get_lr() == 0.1


def test_plateau_counts_neither_the_warm_up_nor_other_samples():
    annealing = schedule(decay_style="plateau", plateau_patience=0)
    annealing.observe(1)
    annealing.observe(2)
    annealing.step(11)
    annealing.observe(3, samples="others")
    assert annealing.get_lr() == 0.5
    annealing.observe(3, samples="others")
    assert annealing.get_lr() == 0.25
