"""`evaluate` and `fill-mask` on BERT, against `transformers`."""

import json
import shlex

import pytest
import torch
import torch.nn.functional as F

from megatron.errors import UsageError
from megatron.tools import evaluate, fill_mask, generate
from tests.bert.support import WORDPIECE, wordpiece
from tests.bert.test_huggingface import saved
from tests.conversion.support import convert
from tests.support.jobs import ONE_PROCESS, Layout
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks

TOKENIZER = wordpiece()
LAYOUTS = [ONE_PROCESS, pytest.param(Layout(tensor=2, pipeline=2), marks=pytest.mark.slow)]
LAYOUTS.append(pytest.param(Layout(data=2), marks=pytest.mark.slow))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    theirs = saved("bert", folder / "theirs").requires_grad_(False)
    return convert(folder / "theirs", folder / "ours", "megatron", WORDPIECE), theirs


def run(tool, folder, flags, layout=ONE_PROCESS):
    argv = shlex.split(f"--load {folder} {layout.flags} {flags}")
    return run_ranks(layout.ranks, tool.main, argv).output


def logits_of(model, tokens):
    return model(torch.tensor([[TOKENIZER.cls, *tokens, TOKENIZER.sep]]))[0][0, 1:-1]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_token_is_masked_and_scored_once(models, tmp_path, layout):
    text = "The old harbour was rebuilt after the storm, and the town grew again."
    (tmp_path / "text").write_text(text)
    flags = f"--input {tmp_path}/text --metrics-file {tmp_path}/out --seq-length 12 --mask-every 4"
    output = run(evaluate, models[0], f"{flags} --micro-batch-size 3", layout)

    tokens, rows = torch.tensor(TOKENIZER.tokenize(text)), []
    for window in tokens.split(10):
        for place in range(len(window)):
            masked = window.clone()
            masked[place % 4 :: 4] = TOKENIZER.mask
            rows.append(logits_of(models[1], masked)[place])
    record, logits = json.loads((tmp_path / "out").read_text()), torch.stack(rows)
    assert record["tokens"] == len(tokens) and len(tokens) % 10
    assert record["loss"] == pytest.approx(F.cross_entropy(logits, tokens).item(), rel=1e-5)
    assert record["accuracy"] == pytest.approx((logits.argmax(1) == tokens).float().mean().item())
    assert f"{record['loss']:.6f}" in output


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_masks_are_filled_with_the_likeliest_tokens(models, tmp_path, layout):
    (tmp_path / "prompts").write_text("the [MASK] of the <mask>.\n\n[MASK] was\nand [MASK]\n")
    flags = f"--prompt-file {tmp_path}/prompts --jsonl --top-k 3 --micro-batch-size 2"
    output = run(fill_mask, models[0], flags, layout)
    records = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert [len(record["masks"]) for record in records] == [2, 1, 1]

    first, second, third = map(TOKENIZER.tokenize, ("the", "of the", "."))
    tokens = torch.tensor([*first, TOKENIZER.mask, *second, TOKENIZER.mask, *third])
    top = logits_of(models[1], tokens)[tokens == TOKENIZER.mask].softmax(-1).topk(3)
    for mask, ids, probabilities in zip(records[0]["masks"], top.indices, top.values, strict=True):
        assert [guess["id"] for guess in mask] == ids.tolist()
        assert [guess["probability"] for guess in mask] == pytest.approx(
            probabilities.tolist(), rel=1e-4
        )
    best = [TOKENIZER.inv_vocab[number] for number in top.indices[:, 0].tolist()]
    assert records[0]["filled"] == "the {} of the {}.".format(*best).replace(" ##", "")


@pytest.mark.parametrize(
    ("tool", "flags", "message"),
    [
        (fill_mask, "--prompt nothing", r"--prompt has no \[MASK\]"),
        (fill_mask, f"--prompt '{'[MASK]' * 25}'", "25 tokens, and the model has room for 24"),
        (fill_mask, f"--prompt [MASK] --load {REFERENCE}/gpt_run_blend/initial", "holds GPT"),
        (generate, "--prompt the", "holds BERT, and this tool runs GPT"),
        (evaluate, f"--input {REFERENCE}/README.md --stride 2", "--stride is for GPT"),
    ],
)
def test_mistakes(models, tool, flags, message):
    with pytest.raises(UsageError, match=message):
        run(tool, models[0], flags)
