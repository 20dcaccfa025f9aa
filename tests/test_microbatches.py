import json
from argparse import Namespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.errors import UsageError
from megatron.microbatches import (
    ConstantNumMicroBatches,
    NumMicroBatchesCalculator,
    RampupBatchsizeNumMicroBatches,
    build_num_microbatches_calculator,
    iterations_for_samples,
)
from tests.support.paths import REFERENCE

CASES = json.loads((REFERENCE / "tables.json").read_text())["batch_size_rampup"]


def steps_within(calculator, samples):
    """Walk a run step by step, and list (samples before, batch size, microbatches)."""
    steps, consumed = [], 0
    while True:
        calculator.update(consumed, True)
        size = calculator.get_current_global_batch_size()
        if consumed + size > samples:
            return steps
        steps.append((consumed, size, calculator.get()))
        consumed += size


@pytest.mark.parametrize("case", CASES)
def test_v25s_table(case):
    calculator = build_num_microbatches_calculator(Namespace(**case))
    assert iterations_for_samples(calculator, case["train_samples"]) == case["train_iters"]
    assert calculator.get() == case["num_microbatches"][0]
    columns = "consumed_samples_before", "current_global_batch_size", "num_microbatches"
    expected = list(zip(*(case[column] for column in columns), strict=True))
    assert steps_within(calculator, case["train_samples"]) == expected


@given(
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(0, 7),
    st.integers(0, 500),
    st.integers(0, 900),
)
def test_the_iterations_are_the_steps_that_fit(start, increment, increments, ramp, samples):
    final = start + increment * increments
    calculator = RampupBatchsizeNumMicroBatches(start, increment, ramp, final, 1, 1)
    first = calculator.get()
    steps = steps_within(calculator, samples)
    assert iterations_for_samples(calculator, samples) == len(steps)
    assert calculator.get() == first
    sizes = [start, *(size for _, size, _ in steps), final]
    assert sizes == sorted(sizes)


def test_a_run_that_ends_before_its_ramp():
    calculator = RampupBatchsizeNumMicroBatches(4, 4, 3000, 16, 2, 1)
    assert iterations_for_samples(calculator, 102) == 25


def test_a_long_run_is_not_walked_to_its_end():
    assert iterations_for_samples(ConstantNumMicroBatches(8, 2, 2), 8 * 10**15 + 7) == 10**15
    ramp = RampupBatchsizeNumMicroBatches(4, 4, 8, 8, 2, 2)
    assert iterations_for_samples(ramp, 8 * 10**15) == 10**15 + 1


def test_a_users_own_calculator_is_counted():
    class Doubling(NumMicroBatchesCalculator):
        def update(self, consumed_samples, consistency_check):
            self.num_micro_batches = self.current_global_batch_size = consumed_samples + 1

    assert iterations_for_samples(Doubling(), 1 + 2 + 4 + 8 + 15) == 4


@pytest.mark.parametrize(("start", "samples"), [(16, 100), (4, 0)])
def test_a_ramp_with_no_height_or_no_length_is_constant(start, samples):
    calculator = RampupBatchsizeNumMicroBatches(start, 4, samples, 16, 2, 2)
    assert {step[1:] for step in steps_within(calculator, 200)} == {(16, 4)}


def test_the_size_depends_only_on_the_position():
    calculator = RampupBatchsizeNumMicroBatches(4, 4, 100, 16, 2, 2)
    for consumed, size, _ in reversed(steps_within(calculator, 200)):
        calculator.update(consumed, True)
        assert calculator.get_current_global_batch_size() == size


def test_the_consistency_check_refuses_a_part_of_a_microbatch():
    calculator = RampupBatchsizeNumMicroBatches(4, 2, 20, 8, 2, 2)
    with pytest.raises(UsageError, match="a batch of 6"):
        calculator.update(10, True)
    assert calculator.get_current_global_batch_size() == 4
    calculator.update(10, False)
    assert (calculator.get_current_global_batch_size(), calculator.get()) == (6, 1)


@pytest.mark.parametrize("sizes", [(10, 2, 2), (2, 2, 2), (0, 1, 1), (4, 0, 1), (4, 1, 0)])
def test_impossible_constant_sizes(sizes):
    with pytest.raises(UsageError, match="--global-batch-size"):
        ConstantNumMicroBatches(*sizes)
