import io
from argparse import Namespace

import numpy as np
import pytest
import sentencepiece

from megatron.errors import UsageError
from megatron.tokenizer import TOKENIZER_TYPES, build_tokenizer
from tests.support.paths import REFERENCE

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "un", "##known", "##k", "cafe", "Café"]
WORDS += ["中", "$", "[", "]", "a", "##a"]


def build(tokenizer_type, **flags):
    return build_tokenizer(Namespace(tokenizer_type=tokenizer_type, **flags))


@pytest.fixture
def vocab_file(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8-sig", newline="\r\n")
    return tmp_path / "vocab.txt"


def sentencepiece_model(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat < / s >"]),
        model_writer=model,
        vocab_size=30,
        model_type="bpe",
        minloglevel=2,
        **options,
    )
    (folder / "t.model").write_bytes(model.getvalue())
    return str(folder / "t.model")


@pytest.mark.parametrize(
    ("size", "divisor", "ranks", "padded"),
    [(523, 128, 1, 640), (523, 128, 2, 768), (50257, 128, 8, 51200), (256, 128, 2, 256)],
)
def test_padded_vocab_size(size, divisor, ranks, padded):
    args = Namespace(tokenizer_type="NullTokenizer", vocab_size=size)
    args.make_vocab_size_divisible_by, args.tensor_model_parallel_size = divisor, ranks
    assert build_tokenizer(args).vocab_size == size
    assert args.padded_vocab_size == padded


@pytest.mark.parametrize("name", TOKENIZER_TYPES)
def test_a_missing_flag_is_named(name):
    with pytest.raises(UsageError, match=f"--tokenizer-type {name} needs --"):
        build(name)


@pytest.mark.parametrize("name", [None, "Llama"])
def test_an_unknown_type_lists_the_known_ones(name):
    with pytest.raises(UsageError, match="GPT2BPETokenizer"):
        build(name)


def test_a_flag_of_another_tokenizer_gets_a_warning(capsys):
    build("NullTokenizer", vocab_size=5, merge_file="merges.txt", vocab_extra_ids=0)
    assert capsys.readouterr().out == (
        "warning: --tokenizer-type NullTokenizer does not use --merge-file.\n"
    )


def test_null_tokenizer():
    tokenizer = build("NullTokenizer", vocab_size=70_000)
    assert tokenizer.tokenize(" 0 65536\t69999\n") == [0, 65536, 69999]
    assert tokenizer.eod == 69_999
    assert tokenizer.detokenize(np.array([3, 4])) == "3 4"
    with pytest.raises(UsageError, match="id -1 is outside"):
        tokenizer.detokenize([-1])


@pytest.mark.parametrize("text", ["10", "-1", "1.0", "1_0", "٣", "one", "9" * 5000])
def test_null_tokenizer_refuses_what_is_not_an_id(text):
    with pytest.raises(UsageError, match=text[:10]):
        build("NullTokenizer", vocab_size=10).tokenize(text)


@pytest.mark.parametrize(
    ("case", "text", "tokens"),
    [
        ("LowerCase", "UNknown CAFÉ", "un ##known cafe"),
        ("Case", "UNknown Café cafe", "[UNK] Café cafe"),
        ("Case", "a中a$a", "a 中 a $ a"),
        ("Case", "un\u200b\0\ufffd\ud800k\xa0a\u2028a", "un ##k a a"),
        ("Case", "unknownx", "[UNK]"),
        ("Case", "[MASK]", "[ [UNK] ]"),
        ("Case", "a" * 200, "a" + " ##a" * 199),
        ("Case", "a" * 201, "[UNK]"),
        ("Case", " \n", ""),
    ],
)
def test_wordpiece_ids(vocab_file, case, text, tokens):
    tokenizer = build(f"BertWordPiece{case}", vocab_file=vocab_file)
    expected = [WORDS.index(token) for token in tokens.split()]
    assert tokenizer.tokenize(f"{text} {text}") == expected * 2


def test_wordpiece_special_tokens(vocab_file):
    tokenizer = build("BertWordPieceCase", vocab_file=vocab_file, vocab_extra_ids=2)
    assert (tokenizer.pad, tokenizer.cls, tokenizer.sep, tokenizer.mask) == (0, 2, 3, 4)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (16, 17)
    assert tokenizer.additional_special_tokens_ids == [18, 19]
    assert tokenizer.vocab_size == 20
    assert tokenizer.inv_vocab[19] == "<extra_id_1>"
    assert tokenizer.decode([5, 6, 8]) == "unknown cafe"


def test_wordpiece_refuses_another_kind_of_vocabulary():
    with pytest.raises(UsageError, match=r"--vocab-file .*vocab.json has no line for \[CLS\]"):
        build("BertWordPieceCase", vocab_file=REFERENCE / "tokenizer/vocab.json")


def test_what_a_tokenizer_lacks_is_not_implemented(vocab_file):
    wordpiece = build("BertWordPieceCase", vocab_file=vocab_file)
    with pytest.raises(NotImplementedError):
        wordpiece.detokenize([1])
    null = build("NullTokenizer", vocab_size=5)
    for tokenizer, name in [
        (wordpiece, "eod"),
        *((null, n) for n in ("cls", "sep", "pad", "mask")),
    ]:
        with pytest.raises(NotImplementedError):
            getattr(tokenizer, name)


@pytest.mark.parametrize("name", ["SentencePieceTokenizer", "GPTSentencePieceTokenizer"])
def test_sentencepiece_gives_the_librarys_ids(tmp_path, name):
    path = sentencepiece_model(tmp_path, eos_id=5)
    tokenizer = build(name, tokenizer_model=path)
    ids = tokenizer.tokenize("the cat </s>")
    assert ids == sentencepiece.SentencePieceProcessor(path).encode("the cat </s>")
    assert tokenizer.eod == tokenizer.vocab["</s>"] == 5
    assert tokenizer.eod not in ids
    assert tokenizer.detokenize(np.array(ids)) == "the cat </s>"
    assert tokenizer.detokenize([]) == ""
    assert tokenizer.tokenize("a\ud800") == tokenizer.tokenize("a\ufffd")


def test_sentencepiece_without_eos(tmp_path):
    path = sentencepiece_model(tmp_path, eos_id=-1)
    tokenizer = build("SentencePieceTokenizer", tokenizer_model=path)
    with pytest.raises(UsageError, match=r"--tokenizer-model .* has no EOS"):
        _ = tokenizer.eod


@pytest.mark.parametrize("content", [b"", b'{"a": 0}', b"\n\x0e\n\x05<unk>"])
def test_sentencepiece_refuses_other_files(tmp_path, content):
    (tmp_path / "t.model").write_bytes(content)
    with pytest.raises(UsageError, match=r"--tokenizer-model .*t.model is not a SentencePiece"):
        build("SentencePieceTokenizer", tokenizer_model=tmp_path / "t.model")
