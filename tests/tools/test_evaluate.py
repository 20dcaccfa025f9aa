import csv
import json
import math
import shlex
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from io import StringIO
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from megatron.data.indexed_dataset import make_builder
from megatron.errors import UsageError
from megatron.generation.scoring import Windows
from megatron.inference import load_model
from megatron.tokenizer import build_tokenizer
from megatron.tools import evaluate, preprocess_data
from megatron.tools.evaluate import read_input
from tests.support.jobs import ONE_PROCESS, Layout, train
from tests.support.paths import REFERENCE, ROOT
from tests.support.plain_gpt import plain_losses
from tests.support.ranks import run_ranks

TEXT = "The café by the river\n\n  opens at nine, <|endoftext|> and shuts at ten.\n" * 4
TOKENIZER = build_tokenizer(
    Namespace(
        tokenizer_type="GPT2BPETokenizer",
        vocab_file=REFERENCE / "tokenizer/vocab.json",
        merge_file=REFERENCE / "tokenizer/merges.txt",
    )
)
IDS = TOKENIZER.tokenize(TEXT)
SCORED_BYTES = len(TOKENIZER.detokenize(IDS[1:]).encode())
DOCUMENTS = ['The "café",\nby the river.', "", "It opens.", "At nine", "日本 shuts at ten."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    flags = "--num-layers 4 --train-iters 1 --init-method-std 0.5 --hidden-dropout 0.5"
    weights = train(f"{flags} --save {folder} --save-interval 1").weights
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return Namespace(weights=weights, flags=f"--load {folder} --input {folder}/text.txt")


def _main(argv):
    with redirect_stdout(StringIO()) as output:
        evaluate.main(argv)
    return output.getvalue()


def run(flags, layout=ONE_PROCESS):
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        argv = shlex.split(f"{layout.flags} {flags} --metrics-file {metrics}")
        printed = "".join(run_ranks(layout.ranks, _main, argv).values)
        [record] = map(json.loads, metrics.read_text().splitlines())
    assert len(printed.splitlines()) == 5
    assert f"{record['loss']:.6f}" in printed
    return record


def plain_loss(weights, length, stride):
    """Each token gets its loss from the first window that predicts it."""
    losses = {}
    for start in range(0, len(IDS) - 1, stride):
        window = plain_losses(weights, torch.tensor([IDS[start : start + length + 1]]), heads=4)
        for position, loss in enumerate(window[0].tolist(), start + 1):
            losses.setdefault(position, loss)
    return sum(losses.values()) / (len(IDS) - 1)


def test_windows_score_every_token_but_the_first_once():
    for tokens, length in product(range(2, 30), range(1, 12)):
        for stride in range(1, length + 1):
            windows = list(Windows(tokens, length, stride))
            scored = [n + 1 for start, stop, old in windows for n in range(start + old, stop)]
            assert scored == list(range(1, tokens))
            assert all(old < stop - start <= length for start, stop, old in windows)


@pytest.mark.slow
def test_the_figures(model):
    record, loss = run(model.flags), plain_loss(model.weights, 16, 16)
    expected = {
        "iteration": 1,
        "tokens": len(IDS) - 1,
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_token": loss / math.log(2),
        "bits_per_byte": loss / math.log(2) * (len(IDS) - 1) / SCORED_BYTES,
    }
    assert record["kind"] == "test"
    assert {name: record[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "length", "stride", "batch"),
    [
        (Layout(data=3), 7, 1, 2),
        (Layout(tensor=2, pipeline=2), 11, 4, 3),
        (Layout(pipeline=2, data=2, layers_per_chunk=1), 16, 5, 1),
        (Layout(pipeline=2, data=2), 16, 16, 64),
    ],
    ids=str,
)
def test_layouts(model, layout, length, stride, batch):
    flags = f"--seq-length {length} --stride {stride} --micro-batch-size {batch}"
    record = run(f"{model.flags} {flags}", layout)
    assert record["tokens"] == len(IDS) - 1
    assert record["loss"] == pytest.approx(plain_loss(model.weights, length, stride), abs=1e-5)


@pytest.mark.slow
def test_bf16(model):
    loss, exact = run(f"{model.flags} --bf16", Layout(pipeline=2))["loss"], run(model.flags)["loss"]
    assert 1e-6 < abs(loss - exact) < 0.05


def _describe_loaded(argv):
    [chunk] = load_model(argv=argv)
    weights = [(w.dtype, w.requires_grad, hasattr(w, "main_grad")) for w in chunk.parameters()]
    return type(chunk).__name__, chunk.training, set(weights)


def test_a_loaded_model_has_nothing_of_training(model):
    [described] = run_ranks(1, _describe_loaded, shlex.split(model.flags)[:2]).values
    assert described == ("GPTModel", False, {(torch.float32, False, False)})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stride 17", "--stride 17 is above --seq-length 16"),
        ("--seq-length 17", "--seq-length 17 is above --max-position-embeddings 16"),
        ("--lr 1 --save x", "has no use for --lr, --save"),
        ("--load nowhere", "--load nowhere holds no checkpoint"),
        ("--input nowhere", "--input nowhere is neither a file nor"),
    ],
)
def test_mistakes(model, flags, message):
    with pytest.raises(UsageError, match=message):
        run(f"{model.flags} {flags}")


@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_the_same_however_it_was_saved(tmp_path, encoding, line_break):
    (tmp_path / "a").write_text(TEXT, encoding=encoding, newline=line_break)
    stream = read_input(str(tmp_path / "a"), TOKENIZER, "cp1252" if encoding == "cp1252" else None)
    assert (stream.tokens.tolist(), stream.text_bytes) == (IDS, len(TEXT.encode()))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "has 0 token"), (b"a", "has 1 token"), (b"ok\ncaf\xe9", "line 2: .* after 'caf'")],
)
def test_bad_text(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_input(str(tmp_path / "a"), TOKENIZER)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_records_are_scored_as_their_documents(tmp_path, name):
    records = [{"id": 1, "body": text} for text in DOCUMENTS]
    with (path := tmp_path / name).open("w", encoding="utf-8", newline="") as file:
        if name == "a.csv":
            csv.writer(file).writerows([("id", "body"), *enumerate(DOCUMENTS)])
        else:
            file.write(
                json.dumps(records) if name == "a.json" else "\n".join(map(json.dumps, records))
            )
    if name == "a.parquet":
        table = pytest.importorskip("pyarrow").Table.from_pylist(records)
        pytest.importorskip("pyarrow.parquet").write_table(table, path)
    stream = read_input(str(path), TOKENIZER, keys=["body"])
    ids = [i for text in DOCUMENTS if text for i in (*TOKENIZER.tokenize(text), TOKENIZER.eod)]
    assert (stream.tokens.tolist(), stream.text_bytes) == (ids, len("".join(DOCUMENTS).encode()))


@pytest.mark.parametrize(("text", "first_bytes"), [(" the end", 4), ("日本", 1), ("\n\na\n", 1)])
def test_the_first_tokens_bytes_do_not_count(tmp_path, text, first_bytes):
    (tmp_path / "a").write_text(text, encoding="utf-8")
    stream = read_input(str(tmp_path / "a"), TOKENIZER)
    assert stream.scored_bytes(TOKENIZER, False) == len(text.encode()) - first_bytes


@pytest.mark.slow
def test_a_model_is_run_as_it_was_trained(tmp_path):
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": t}) for t in DOCUMENTS))
    files = "--vocab-file {0}/vocab.json --merge-file {0}/merges.txt".format(
        REFERENCE / "tokenizer"
    )
    flags = (
        f"--input {tmp_path}/a.jsonl --output-prefix {tmp_path}/a --tokenizer-type GPT2BPETokenizer"
    )
    preprocess_data.main(f"{flags} {files}".split())
    trained = train(
        f"--num-layers 1 --train-iters 1 --init-method-std 0.5 --save {tmp_path} --save-interval 1 "
        "--seq-length 64 --max-position-embeddings 64 --split 8,1,1 "
        "--reset-attention-mask --reset-position-ids --eod-mask-loss"
    )
    sizes = "--num-layers 1 --seq-length 64 --max-position-embeddings 64 --split 8,1,1"
    again, weights = train(f"{sizes} --load {tmp_path} --skip-train"), trained.weights
    assert again.values("loss", "test") == trained.values("loss", "test") != []
    # Each document is then on its own, and its first token is not predicted.
    alone = [[*TOKENIZER.tokenize(text), TOKENIZER.eod] for text in DOCUMENTS if text]
    losses = torch.cat([plain_losses(weights, torch.tensor([each]), heads=4)[0] for each in alone])
    for name in ("a.jsonl", "a_text_document"):
        record = run(f"--load {tmp_path} --input {tmp_path}/{name}")
        assert (record["tokens"], record["loss"]) == (
            len(losses),
            pytest.approx(losses.mean().item(), 1e-5),
        )
        spelled = [TOKENIZER.inv_vocab[token] for each in alone for token in each[1:-1]]
        assert record["bytes"] == len("".join(spelled))


def test_a_damaged_set_is_not_scored(tmp_path):
    shutil.copytree(ROOT / "tests/data/record-v1", tmp_path, dirs_exist_ok=True)
    prefix = f"{tmp_path}/tiny_text_document"
    assert read_input(prefix, TOKENIZER).text_bytes
    with open(f"{prefix}.bin", "r+b") as file:
        file.write(bytes(8))
    with pytest.raises(UsageError, match="does not match its checksum"):
        read_input(prefix, TOKENIZER)


@pytest.mark.parametrize(("impl", "suffix"), [("mmap", ""), ("lazy", ".bin")])
def test_a_preprocessed_set(tmp_path, impl, suffix):
    builder = make_builder(tmp_path / "a.bin", impl, TOKENIZER.vocab_size)
    document = [*IDS, TOKENIZER.eod]
    for _ in range(2):
        builder.add_item(np.array(document))
        builder.end_document()
    builder.finalize(tmp_path / "a.idx")
    path = f"{tmp_path}/a{suffix}"
    stream = read_input(path, TOKENIZER)
    assert (stream.tokens.tolist(), stream.text_bytes) == (2 * document, 2 * len(TEXT.encode()))

    def ids_only(size):
        return build_tokenizer(Namespace(tokenizer_type="NullTokenizer", vocab_size=size))

    assert read_input(path, ids_only(TOKENIZER.vocab_size)).text_bytes is None
    with pytest.raises(UsageError, match=f"holds the token id {max(document)}"):
        read_input(path, ids_only(10))


@pytest.mark.slow
def test_the_script_prints_only_its_result(model, tmp_path):
    command = [sys.executable, ROOT / "tools/evaluate.py", *shlex.split(model.flags)]
    done = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert done.stdout.startswith(f"tokens scored:  {len(IDS) - 1} ")
    assert "end of arguments" not in done.stdout + done.stderr
