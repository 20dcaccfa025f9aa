import json
from argparse import Namespace

import pytest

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
