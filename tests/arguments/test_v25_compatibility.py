"""The parser against v2.5's list of flags, and against the values that v2.5 derived."""

import json
from argparse import Namespace

import pytest
import torch

from megatron.arguments import print_arguments
from megatron.arguments.foreign import REFUSALS
from megatron.arguments.groups import FLAGS
from megatron.arguments.parser import build_parser
from megatron.arguments.run_checks import lr_schedule_lengths
from megatron.learning_rates import AnnealingLR
from megatron.microbatches import build_num_microbatches_calculator, iterations_for_samples
from tests.support.paths import REFERENCE, reference

V25_FLAGS = json.loads((REFERENCE / "flags.json").read_text())["arguments"]
REFUSED = {flag.name for refusal in REFUSALS for flag in refusal.flags}
RETIRED = {
    "--batch-size": "--micro-batch-size",
    "--warmup": "--lr-warmup-fraction",
    "--model-parallel-size": "--tensor-model-parallel-size",
}
ACTIONS = {
    "store": "_StoreAction",
    "store_true": "_StoreTrueAction",
    "store_false": "_StoreFalseAction",
}


def test_every_flag_is_declared_as_in_v25():
    actions = build_parser()[0]._option_string_actions
    for flag in V25_FLAGS:
        name, action = flag["name"], actions[flag["name"]]
        assert action.dest == flag["dest"], name
        assert repr(action.default) == repr(flag["default"]), name
        assert type(action).__name__ == ACTIONS[flag["action"]], name
        assert action.required == flag["required"], name
        if flag["action"] == "store":
            assert (action.type or str).__name__ == (flag["type"] or "str"), name
            assert action.nargs == flag["nargs"], name
        if name in ("--tokenizer-type", "--optimizer", "--lr-decay-style"):
            assert set(action.choices) > set(flag["choices"])
        else:
            assert action.choices == flag["choices"], name


def test_exactly_the_flags_that_v25_lacks_are_marked_new():
    ours = set(build_parser()[0]._option_string_actions) - {"-h", "--help"}
    assert ours - {flag["name"] for flag in V25_FLAGS} == {f.name for f in FLAGS if f.is_new}


@pytest.mark.parametrize(
    "run", ["gpt_run", "gpt_run_blend", "gpt_run_interleaved", "gpt_run_tp2_pp2", "bert_run"]
)
def test_values_equal_those_in_v25s_checkpoints(parse, run):
    folder = reference(run)
    with torch.serialization.safe_globals([Namespace]):
        file = min(folder.glob("initial/release/*/*.pt"))
        expected = vars(torch.load(file, weights_only=True)["args"])
    args = parse(
        f"--save {run}/initial --save-interval 10 --no-save-optim --no-save-rng",
        base=(folder / "flags.txt").read_text(),
        ranks=json.loads((folder / "losses.json").read_text())["world_size"],
    )

    set_later = {"iteration", "padded_vocab_size"}
    set_later |= {name for name in ("train_iters", "lr_decay_iters") if getattr(args, name) is None}
    names = expected.keys() - set_later
    assert {n: repr(getattr(args, n)) for n in names} == {n: repr(expected[n]) for n in names}


@pytest.mark.parametrize(
    "run", ["gpt_run", "gpt_run_blend", "gpt_run_interleaved", "gpt_run_tp2_pp2"]
)
def test_flags_give_the_batches_and_rates_of_v25s_runs(parse, run):
    folder = reference(run)
    recorded = json.loads((folder / "losses.json").read_text())
    args = parse(base=(folder / "flags.txt").read_text(), ranks=recorded["world_size"])
    calculator = build_num_microbatches_calculator(args)
    assert (args.train_iters or iterations_for_samples(calculator, args.train_samples)) == 30
    optimizer = Namespace(param_groups=[{}])
    lengths = lr_schedule_lengths(args)
    schedule = AnnealingLR(optimizer, args.lr, args.min_lr, *lengths, args.lr_decay_style)

    for step in recorded["train"]:
        assert schedule.get_lr() == pytest.approx(step["learning_rate_applied"], rel=1e-14, abs=0)
        calculator.update(schedule.num_steps, True)
        schedule.step(calculator.get_current_global_batch_size())
        assert schedule.num_steps == step["consumed_samples"]


def test_refused_flags_are_named_even_at_their_default(refusal):
    for flag in V25_FLAGS:
        if flag["name"] in REFUSED:
            value = f"={flag['default'] or 1}" if flag["action"] == "store" else ""
            message = refusal(flag["name"] + value, ignore_unknown_args=True)
            assert message.startswith(flag["name"] + " ")
            assert RETIRED.get(flag["name"], "Remove the flag") in message


def test_refused_flags_keep_their_attributes_and_retired_ones_do_not(parse):
    args = parse()
    for flag in V25_FLAGS:
        if flag["name"] in RETIRED:
            assert not hasattr(args, flag["dest"])
        elif flag["name"] in REFUSED:
            assert getattr(args, flag["dest"]) == flag["default"]


def test_arguments_are_printed_as_a_sorted_table_on_the_first_rank(parse, capsys):
    print_arguments(parse(ranks=2, rank=1))
    assert capsys.readouterr().out == ""

    args = parse(ranks=2)
    print_arguments(args)
    header, *rows, footer = capsys.readouterr().out.splitlines()
    assert (header.strip("- "), footer.strip("- ")) == ("arguments", "end of arguments")
    assert [row.split()[0] for row in rows] == sorted(vars(args), key=str.lower)
    assert "  world_size ...................................... 2" in rows
