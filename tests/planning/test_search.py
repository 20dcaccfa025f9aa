"""The search's shortcuts change no answer."""

from dataclasses import replace

import pytest

from megatron.model.block import Block, Matrix
from megatron.model.blocks import MLPS
from megatron.planning import Search, memory, predict, timing
from megatron.planning.job import Layout, parameters
from megatron.planning.machines import DataSheet, read_hardware
from megatron.planning.timing import layer_seconds
from tests.planning.support import command, sizes


def search_of(flags, devices, **hardware):
    given = command(f"{flags} --bf16")
    machine = DataSheet("test", replace(read_hardware("h100"), **hardware), given.job, False)
    return Search(given.job, machine, devices, given.fixed, given.accepts)


def test_pruning_finds_what_trying_everything_does():
    search = search_of(f"{sizes(4, 2048, 2)} --global-batch-size 4", 4, memory_gib=1.6)
    job, machine = search.job, search.machine
    everything = [predict(job, layout, machine) for layout in search.layouts()]
    for found in everything:
        assert memory.least_memory(job, found.layout, False, 0) <= found.memory.total
        least = timing.PricedStep(job, found.layout, machine).least_seconds()
        assert layer_seconds(job, found.layout, machine) <= least <= found.timing.seconds

    def speed(found):
        return found.timing.seconds

    fitting = [found for found in everything if found.memory.total <= machine.usable_bytes]
    assert min(everything, key=speed) not in fitting
    assert search.fastest(1) == [min(fitting, key=speed)]
    assert search.smallest()[1].total == min(found.memory.total for found in everything)


def test_what_training_would_refuse_is_not_proposed():
    search = search_of(f"{sizes(4, 2048, 2)} --global-batch-size 4", 2)
    best = search.fastest(1)[0].layout
    picky = replace(search, accepts=lambda layout: layout.data != best.data)
    assert {found.layout.data for found in picky.fastest(3)} == {3 - best.data}
    assert search.accepts(best) and not search.accepts(Layout(tensor=4))


@pytest.mark.parametrize(
    ("changes", "bubble"), [({}, 3 / 42), ({"chunks": 2}, 3 / 84), ({"schedule": "zero-bubble"}, 0)]
)
def test_a_few_microbatches_stand_for_many(monkeypatch, changes, bubble):
    search = search_of(f"{sizes(32, 4096, 32)} --global-batch-size 42", 4)
    arguments = search.job, Layout(pipeline=4, **changes), search.machine
    short = predict(*arguments)
    for module in (timing, memory):
        monkeypatch.setattr(module, "enough_microbatches", lambda count, _: count)
    whole = predict(*arguments)
    assert short.timing.seconds == pytest.approx(whole.timing.seconds, rel=0.005)
    assert short.memory == pytest.approx(whole.memory, rel=0.005)
    if bubble:
        assert short.timing.bubble == pytest.approx(bubble, rel=0.1)
    else:
        assert 0 < short.timing.bubble < 3 / 84


def test_a_slow_network_costs_only_those_who_use_it():
    def seconds(devices, network):
        search = search_of(f"{sizes(4, 2048, 16)} --micro-batch-size 1", 1, **network)
        return predict(search.job, Layout(data=devices), search.machine).timing.seconds

    slow = {"network_gb_per_second": 0.5}
    assert seconds(8, slow) == seconds(8, {})
    assert seconds(16, slow) > 10 * seconds(16, {})


class Chain(Block):
    """Three square matrices, which every tensor rank holds whole."""

    def build(self, layer, init):
        raise AssertionError("the planner builds no model")

    def matrices(self):
        return dict.fromkeys("abc", Matrix(2048, 2048, bias=False))


def test_a_new_kind_of_mlp_is_priced_by_its_entry(monkeypatch):
    monkeypatch.setitem(MLPS, "chain", Chain)
    flags = f"{sizes(4, 2048, 2)} --global-batch-size 4 --disable-bias-linear"
    dense, chain = (search_of(f"{flags} --mlp-type {kind}", 1) for kind in ("dense", "chain"))
    assert parameters(dense.job, 1) - parameters(chain.job, 1) == 4 * (8 - 3) * 2048**2
    large, small = (predict(each.job, Layout(), each.machine) for each in (dense, chain))
    assert small.timing.seconds < large.timing.seconds
    assert large.memory.activations - small.memory.activations == 4 * (8 - 4) * 2048**2 * 2


def test_a_long_sequence_is_split_where_no_other_axis_can_be():
    search = search_of(f"{sizes(1, 2048, 1, 2**17)} --global-batch-size 1", 8)
    [best] = search.fastest(1)
    assert best.layout.context == 8 and search.accepts(best.layout)
    alone = predict(search.job, Layout(), search.machine)
    split = predict(search.job, Layout(context=8), search.machine)
    assert split.memory.activations == pytest.approx(alone.memory.activations / 8, rel=0.1)
    assert 4 < alone.timing.seconds / split.timing.seconds < 8  # it has transfers to make
    assert split.batch == alone.batch  # from which the FLOPs follow, with each token counted once
