import io
import json
import shlex
import subprocess
import sys
import time

import pytest

from megatron.errors import UsageError
from megatron.tools.generate import main
from tests.generation.support import POSITIONS, greedy, run_tool, spell
from tests.support.jobs import Layout
from tests.support.paths import ROOT

pytestmark = pytest.mark.slow

PROMPTS = [[4, 2, 9], [7], list(range(20)), [4, 2, 9], [30, 4, 4, 11, 5]]
SAMPLED = "--temperature 2 --top-k 20 --top-p 0.95 --seed 5 --max-new-tokens 10 --jsonl"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts").write_bytes("\r\n".join(map(spell, PROMPTS)).encode("utf-8-sig"))
    return f"--prompt-file {shlex.quote(str(tmp_path / 'prompts'))}"


def test_the_script_prints_only_the_text(model, tmp_path):
    flags = shlex.split(f"{model} --prompt '4 2 9' --greedy --max-new-tokens 6")
    command = [sys.executable, ROOT / "tools/generate.py", *flags]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert done.stdout == spell([4, 2, 9, *greedy([4, 2, 9], 6)]) + "\n"


def test_a_file_gives_the_greedy_tokens_of_transformers(model, prompts):
    layout = Layout(tensor=2, pipeline=2)
    flags = f"{model} {prompts} {layout.flags} --greedy --max-new-tokens 10 --micro-batch-size 3"
    text, messages = run_tool(main, flags, layout.ranks)
    expected = [p + greedy(p, min(10, POSITIONS - len(p))) for p in PROMPTS]
    assert text.splitlines() == list(map(spell, expected))
    assert messages.count("line 3: stopped after 4 new tokens") == 1


def test_a_stage_may_have_no_layers(model, prompts):
    flags = f"{model} {prompts} {SAMPLED} --micro-batch-size 3"
    stages = "--pipeline-model-parallel-size 3 --pipeline-layers 0,-1,0"
    assert run_tool(main, f"{flags} {stages}", 3)[0] == run_tool(main, flags)[0]


def test_samples_are_the_same_on_every_layout_and_batch_size(model, prompts):
    alone, _ = run_tool(main, f"{model} {prompts} {SAMPLED} --micro-batch-size 1")
    records = [json.loads(line) for line in alone.splitlines()]
    assert [(r["line"], r["prompt"]) for r in records] == list(enumerate(map(spell, PROMPTS), 1))
    assert all(r["completion"].split() == spell(r["tokens"]).split() for r in records)
    assert records[0]["tokens"] != records[3]["tokens"]
    for layout in (Layout(tensor=2), Layout(pipeline=2, data=2, layers_per_chunk=1)):
        flags = f"{model} {prompts} {SAMPLED} {layout.flags} --micro-batch-size 2"
        assert run_tool(main, flags, layout.ranks)[0] == alone, layout


class SlowTypist(io.StringIO):
    def readline(self):
        time.sleep(0 if self.tell() else 5)
        return super().readline()


def test_a_session_outlasts_the_timeout_and_a_bad_prompt(model):
    flags = f"{model} --interactive --greedy --max-new-tokens 3 {Layout(pipeline=2).flags}"
    typed = SlowTypist("1 2\n\nwords\n7")
    text, messages = run_tool(main, f"{flags} --distributed-timeout-minutes 0.07", 2, typed)
    assert text.splitlines() == [spell(p + greedy(p, 3)) for p in ([1, 2], [7])]
    assert messages.count("error: 'words' is not a token id") == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "--prompt --prompt-file --interactive"),
        ("--prompt 1 --max-new-tokens 0", "--max-new-tokens is 0"),
        ("--prompt-file absent.txt", "cannot read --prompt-file"),
        (f"--prompt '{spell(range(POSITIONS))}'", "the prompt has 24 tokens"),
        ("--prompt '1 2 3' --seq-length 3", "positions end at 3"),
    ],
)
def test_mistakes(model, flags, cause):
    with pytest.raises(UsageError, match=cause):
        run_tool(main, f"{model} {flags}")
