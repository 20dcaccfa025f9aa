import json
import shlex
from argparse import ArgumentParser

import pytest
import torch

from megatron import get_args
from megatron import text_generation_utils as utils
from megatron.errors import UsageError
from megatron.inference import load_model
from megatron.tools.generate_samples_gpt import add_text_generate_args, main
from tests.generation.support import EOD, greedy, run_tool, spell
from tests.support.jobs import Layout
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks


def test_the_tool_has_every_old_flag():
    parser = add_text_generate_args(ArgumentParser())
    for flag in json.loads((REFERENCE / "flags.json").read_text())["generate_samples_gpt"]:
        action = parser._option_string_actions[flag["name"]]
        kind = action.type and action.type.__name__
        assert (action.dest, action.default, kind) == (flag["dest"], flag["default"], flag["type"])


def test_switch():
    chosen = utils.switch(torch.tensor([1, 2]), torch.tensor([3, 4]), torch.tensor([0, 1]))
    assert chosen.tolist() == [1, 4]


def _call_functions(flags, eos):
    [model] = load_model(add_text_generate_args, shlex.split(flags))
    args, prompts = get_args(), [[4, 2, 9], [7]]
    text = utils.generate_samples_eval(model, "4 2 9", 2, EOD)
    padded, lengths = utils.pad_batch([[1, 2], [3]], EOD, args)
    tokens, mask, positions = utils.get_batch(torch.tensor(padded).flatten())
    assert (lengths, tokens[:, :3].tolist()) == ([2, 1], [[1, 2, EOD], [3, EOD, EOD]])
    assert (mask.shape[-2:], positions[1].tolist()) == ((24, 24), list(range(24)))
    args.eos_id = eos
    stream = utils.get_token_stream(model, prompts if args.rank == 0 else [[0]])
    return text, [[None if x is None else x.tolist() for x in pair] for pair in stream]


@pytest.mark.slow
def test_the_functions_on_a_pipeline(model):
    long, short = greedy([4, 2, 9], 4), greedy([7], 4)
    eos = short[1]
    assert eos not in [*long, short[0]]
    flags = f"{model} --greedy --out-seq-length 4 --micro-batch-size 2 {Layout(pipeline=4).flags}"
    texts, streams = zip(*run_ranks(4, _call_functions, flags, eos).values, strict=True)
    assert set(texts) == {" " + spell(long[:2])}
    whole = [[4, 2, 9, *long], [7, *short[:2], *[EOD] * 4]]
    tokens = [[row[:length] for row in whole] for length in range(2, 8)]
    assert streams[0] == [[rows, None] for rows in tokens]
    assert streams[1] == streams[2] == [[None, None]] * 6
    assert streams[3] == [[rows, [6, 2 if step else 4]] for step, rows in enumerate(tokens)]


@pytest.mark.slow
def test_every_line_of_a_file_is_answered(model, tmp_path):
    prompts = [[4, 2, 9], list(range(30)), list(range(15)), [7]]
    (tmp_path / "in").write_text("\n".join(map(spell, prompts)))
    flags = f"{model} --greedy --out-seq-length 4 --recompute --lr 0.1 --micro-batch-size 2"
    _, messages = run_tool(main, f"{flags} --sample-input-file {shlex.quote(str(tmp_path / 'in'))}")
    del prompts[1]
    expected = [f"\nContext:{spell(p)}\n\n\nMegatron-LM: {spell(greedy(p, 4))}\n" for p in prompts]
    assert (tmp_path / "in.out").read_text() == "".join(expected)
    assert "line 2 of" in messages


@pytest.mark.slow
def test_the_prompts_are_not_overwritten(model, tmp_path):
    (tmp_path / "in").write_text("1\n")
    path = shlex.quote(str(tmp_path / "in"))
    with pytest.raises(UsageError, match="holds the prompts"):
        run_tool(main, f"{model} --sample-input-file {path} --sample-output-file {path}")
    assert (tmp_path / "in").read_text() == "1\n"


@pytest.mark.slow
def test_a_session_ends_at_stop(model):
    text, _ = run_tool(main, f"{model} --greedy --out-seq-length 3", stdin="7\nstop\n8\n")
    assert text == f"\nContext:7\n\nMegatron-LM: {spell(greedy([7], 3))}\n"


@pytest.mark.slow
def test_unconditional_samples_are_whole_and_the_same_on_any_layout(model, tmp_path):
    flags = f"{model} --num-samples 7 --out-seq-length 15 --temperature 5"
    flags += f" --genfile {shlex.quote(str(tmp_path / 'out'))}"
    run_tool(main, flags)
    alone = (tmp_path / "out").read_text()
    samples = [json.loads(line) for line in alone.splitlines()]
    assert len({sample["text"] for sample in samples}) == 7
    assert {sample["finished"] for sample in samples} == {True, False}
    for sample in samples:
        assert len(sample["text"].split()) == sample["length"]
        assert sample["finished"] == (sample["length"] < 15)
    (tmp_path / "out").unlink()
    run_tool(main, f"{flags} --micro-batch-size 3 {Layout(tensor=2, data=2).flags}", 4)
    assert (tmp_path / "out").read_text() == alone
