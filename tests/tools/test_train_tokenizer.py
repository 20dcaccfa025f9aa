import random
from argparse import Namespace

import pytest

from megatron.tokenizer import build_tokenizer
from megatron.tools.train_tokenizer import main
from tests.support.paths import REFERENCE

CORPUS = (REFERENCE / "corpus.jsonl").read_text("utf-8")
AWKWARD = "  Two  spaces,\ttabs\r\n\n ﬁ ① e\u0301 😀 中\0 </s><unk><0x41> \u2585 \n"
CHINESE = "".join(chr(0x4E00 + number) for number in random.Random(0).choices(range(4000), k=9000))


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(content, flags):
        (tmp_path / "in.txt").write_text(content, "utf-8")
        main(f"--input in.txt --output-prefix out/t {flags}".split())
        return build_tokenizer(
            Namespace(tokenizer_type="SentencePieceTokenizer", tokenizer_model="out/t.model")
        )

    return train


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_lossless_repeatable_and_quiet(train, tmp_path, capfd, model_type):
    flags = f"--vocab-size 400 --model-type {model_type}"
    tokenizer = train(CORPUS, flags)
    assert tokenizer.vocab_size == 400
    assert tokenizer.detokenize(tokenizer.tokenize(AWKWARD)) == AWKWARD
    assert tokenizer.eod not in tokenizer.tokenize(AWKWARD)
    printed = capfd.readouterr()
    assert printed.err == ""
    assert "--tokenizer-type SentencePieceTokenizer --tokenizer-model out/t.model" in printed.out

    first = (tmp_path / "out/t.model").read_bytes()
    train(CORPUS, flags)
    assert (tmp_path / "out/t.model").read_bytes() == first


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize(
    "text",
    ["a", "Hello there.", "ab" * 40_000, CHINESE, AWKWARD[:25], '{"text": "a\\ud800 b"}'],
    ids=["letter", "sentence", "one word", "many characters", "whitespace", "surrogate"],
)
def test_any_text_gives_a_tokenizer(train, capsys, text, model_type):
    tokenizer = train(text, f"--vocab-size 2048 --model-type {model_type}")
    assert tokenizer.detokenize(tokenizer.tokenize(text)) == text
    assert tokenizer.vocab_size <= 2048
    assert ("note:" in capsys.readouterr().out) == (tokenizer.vocab_size < 2048)


def test_the_end_of_a_long_line_is_learned(train):
    tokenizer = train("filler " * 3000 + "\u2585" + " zebra" * 50, "--vocab-size 2048")
    assert len(tokenizer.tokenize(" zebra")) == 1


def test_sampling_is_stated(train, capsys):
    train("some words\n" * 100, "--vocab-size 300 --sample-characters 100")
    assert "a sample of 100 of the input's 1,000 characters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "size", "message"), [("\n", 300, "no text"), ("words", 100, "--vocab-size 100")]
)
def test_mistakes(train, tmp_path, capsys, content, size, message):
    with pytest.raises(SystemExit, match="1"):
        train(content, f"--vocab-size {size}")
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))
