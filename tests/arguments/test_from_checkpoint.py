import shlex
import shutil

import pytest
import torch

from megatron import storage
from megatron.errors import UsageError
from megatron.storage.folders import iteration_folder
from megatron.storage.publishing import write_tracker
from megatron.storage.writer import write_manifest, write_shard
from tests.storage.helpers import save_legacy, whole
from tests.support.jobs import TINY, Layout, train
from tests.support.paths import REFERENCE

EMBEDDING = "model/language_model.embedding.word_embeddings.weight"

SAVED = {
    "num_layers": 2,
    "hidden_size": 8,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "seq_length": 16,
    "hidden_dropout": 0.0,
    "lr": 0.5,
    "tokenizer_type": "GPT2BPETokenizer",
    "vocab_file": "gone/vocab.json",
    "merge_file": "gone/merges.txt",
}
FILES = {"tokenizer/vocab.json": b"{}", "tokenizer/merges.txt": b""}


def save(root, iteration=1, rows=10, files=FILES, **changes):
    folder = iteration_folder(root, iteration)
    folder.mkdir()
    record = write_shard(folder, "a/b.safetensors", whole({EMBEDDING: torch.ones(rows, 8)}))
    write_manifest(folder, [record], {"args": SAVED | changes, "tokenizer_size": 10}, files)
    write_tracker(root, iteration)
    return folder


@pytest.fixture
def base(tmp_path):
    return f"--use-checkpoint-args --load {tmp_path} --micro-batch-size 1"


def test_the_model_and_tokenizer_are_taken_and_the_run_is_not(parse, base, tmp_path, capsys):
    folder = save(tmp_path, swiglu=True, add_bias_linear=False)
    args = parse(base=base, defaults={"tokenizer_type": "BertWordPieceCase"})
    assert (args.num_layers, args.swiglu, args.add_bias_linear) == (2, True, False)
    assert (args.seq_length, args.hidden_dropout, args.lr) == (16, 0, None)
    assert args.tokenizer_type == "GPT2BPETokenizer"
    assert args.merge_file == str(folder / "tokenizer/merges.txt")
    assert capsys.readouterr().out == ""


def test_the_model_comes_from_the_checkpoint_without_being_asked_for(parse, refusal, tmp_path):
    rope = {"position_embedding_type": "rope", "rotary_base": 5e5, "use_rope_scaling": True}
    folder, base = (
        save(tmp_path, **rope, rope_scaling_factor=32.0),
        f"--load {tmp_path} --micro-batch-size 1",
    )
    args = parse("--position-embedding-type rope --seq-length 8", base=base)
    assert (args.rotary_base, args.use_rope_scaling, args.hidden_dropout) == (5e5, True, 0)
    assert (args.num_layers, args.seq_length, args.vocab_file) == (2, 8, None)

    (tmp_path / "off.yaml").write_text("use-rope-scaling: false")
    defaults = {"model_kind": "gpt", "hidden_dropout": 0.2}
    args = parse(f"--rotary-base 1e4 --config {tmp_path}/off.yaml", base=base, defaults=defaults)
    assert (args.rotary_base, args.use_rope_scaling, args.hidden_dropout) == (1e4, False, 0.2)
    assert args.vocab_file == str(folder / "tokenizer/vocab.json")
    other = "--position-embedding-type learned_absolute"
    assert "learned_absolute but the checkpoint has rope" in refusal(other, base=base)


def test_given_flags_win_even_at_their_defaults(parse, base, tmp_path):
    save(tmp_path, layernorm_epsilon=0.1)
    args = parse("--norm-epsilon=1e-5 --encoder-seq-length 8 --vocab-file mine", base=base)
    assert (args.layernorm_epsilon, args.seq_length, args.vocab_file) == (1e-5, 8, "mine")
    args = parse("--tokenizer-type NullTokenizer --vocab-size 10", base=base)
    assert (args.tokenizer_type, args.vocab_file) == ("NullTokenizer", None)


def test_the_checkpoint_is_chosen_as_in_loading(parse, base, tmp_path, capsys):
    first = save(tmp_path, 1, seq_length=1)
    second, third = save(tmp_path, 2, seq_length=2), save(tmp_path, 3, seq_length=3)
    assert parse(base=base).seq_length == 3
    assert parse("--ckpt-step 1", base=base).seq_length == 1
    (third / "manifest.json").write_text("{")
    (second / "tokenizer/vocab.json").write_text("[]")
    assert parse(base=base).seq_length == 1
    assert f"taken from {first}" in capsys.readouterr().out
    assert parse("--vocab-file a --merge-file b", base=base).seq_length == 2
    with pytest.raises(storage.DamagedCheckpointError, match=r"vocab\.json"):
        parse("--ckpt-step 2", base=base)


@pytest.mark.parametrize(
    ("saved", "masked"), [({}, True), ({"rows": 16}, True), ({"mask_padded_vocab": False}, False)]
)
def test_trained_padding_rows_stay_trained(parse, base, tmp_path, saved, masked):
    save(tmp_path, **saved)
    assert parse(base=base).mask_padded_vocab is masked


def test_nothing_to_load(parse, refusal, base):
    assert "holds no checkpoint" in refusal(base=base)
    assert "needs --load" in refusal("--use-checkpoint-args")
    assert parse(base).num_layers == 12  # the first start of a job that will resume


def test_v25_files_must_still_be_there_or_be_given(parse, refusal, base, tmp_path, monkeypatch):
    save_legacy(tmp_path, {"00": {"model": {"w": torch.ones(1)}}}, SAVED)
    assert "Add --vocab-file and --merge-file" in refusal(base=base)
    args = parse("--vocab-file a --merge-file b", base=base)
    assert (args.hidden_size, args.swiglu, args.mask_padded_vocab) == (8, False, True)
    shutil.copytree(REFERENCE / "tokenizer", tmp_path / "gone")
    monkeypatch.chdir(tmp_path)
    assert parse(base=base).vocab_file == "gone/vocab.json"


@pytest.mark.slow
def test_a_moved_run_goes_on_with_no_model_flags(tmp_path):
    data = shlex.quote(str(REFERENCE / "data/gpt_text_document"))
    tokenizer = shutil.copytree(REFERENCE / "tokenizer", tmp_path / "tokenizer")
    flags = f"""--num-layers 2 --swiglu --position-embedding-type rope --no-mask-padded-vocab
        --vocab-file {tokenizer}/vocab.json --merge-file {tokenizer}/merges.txt
        --save {tmp_path}/first --save-interval 2"""
    whole_run = train(flags, base=TINY)
    shutil.rmtree(tokenizer)
    moved = (tmp_path / "first").rename(tmp_path / "moved")

    run = f"""--use-checkpoint-args --load {moved} --ckpt-step 2 --data-path {data} --split 8,2,0
        --micro-batch-size 2 --global-batch-size 16 --train-iters 4 --lr 0.01 --eval-iters 1"""
    resumed = train(f"--save {tmp_path}/second --save-interval 2", Layout(tensor=2), base=run)
    assert resumed.losses == pytest.approx(whole_run.losses[2:], abs=1e-5)
    carried = storage.open_checkpoint(tmp_path / "second").read_files()
    assert carried == {name: (REFERENCE / name).read_bytes() for name in FILES}
    with pytest.raises(UsageError, match="--num-layers is 4 but the checkpoint has 2"):
        train("--num-layers 4", base=run)
