"""A resumed run goes on as the unbroken one does."""

import json
import shutil
from functools import cache

import pytest
import torch

import pretrain_gpt
from megatron import get_args
from megatron.errors import UsageError
from tests.support.jobs import DROPOUT, ONE_PROCESS, TINY, Layout, assert_tensors_close, train
from tests.support.paths import REFERENCE

pytestmark = pytest.mark.slow

SHORT = "--num-layers 4 --global-batch-size 8 --train-iters 6 --eval-interval 2"
RAMP = TINY.replace("--train-iters 4", "--train-samples 80 --rampup-batch-size 4 4 40")
unbroken = cache(train)


def in_folder(folder):
    return f"--save {folder} --load {folder} --save-interval 1000"


def joined(runs, name, kind="train"):
    return [value for run in runs for value in run.values(name, kind)]


def assert_bit_for_bit(runs, expected):
    for name in ("loss", "grad_norm", "learning_rate", "loss_scale", "consumed_samples"):
        assert joined(runs, name) == expected.values(name), name
    assert joined(runs, "loss", "valid") == expected.values("loss", "valid")
    assert_tensors_close(runs[-1].weights, expected.weights, tolerance=0)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("", ONE_PROCESS),
        ("--bf16 --async-save", ONE_PROCESS),
        ("--fp16 --initial-loss-scale 4194304 --loss-scale-window 2", ONE_PROCESS),
        ("--optimizer sgd", ONE_PROCESS),
        ("--async-save", Layout(pipeline=2, data=2, layers_per_chunk=1)),
        ("--bf16", Layout(tensor=2, pipeline=2)),
    ],
    ids=str,
)
def test_with_dropout_bit_for_bit(tmp_path, flags, layout):
    flags = f"{SHORT} --global-batch-size {4 * layout.data} {DROPOUT} {flags} {in_folder(tmp_path)}"
    runs = [train(f"{flags} --exit-interval 3", layout), train(flags, layout)]
    assert [len(run.losses) for run in runs] == [3, 3]
    assert_bit_for_bit(runs, train(f"{flags} {in_folder(tmp_path / 'unbroken')}", layout))


def test_in_the_middle_of_a_ramp(tmp_path):
    flags = f"--num-layers 2 --lr-warmup-samples 20 --eval-interval 3 {DROPOUT}"
    first = train(f"{flags} {in_folder(tmp_path)} --exit-interval 5", base=RAMP)
    second = train(f"{flags} {in_folder(tmp_path)}", base=RAMP)
    assert first.values("global_batch_size")[-1] == 8
    assert second.values("global_batch_size")[-1] == 16
    assert_bit_for_bit([first, second], train(flags, base=RAMP))


def twenty_samples(counts):
    """A user's own data set, which loader workers read."""
    ids = torch.randint(500, (20, 17), generator=torch.Generator().manual_seed(0))
    return [{"text": row} for row in ids], None, None


def test_twice_across_the_end_of_an_epoch_with_workers(tmp_path):
    flags = f"{SHORT} {DROPOUT} --dataloader-type cyclic --num-workers 2"
    stops = ["--exit-interval 2", "--exit-interval 5", ""]
    runs = [train(f"{flags} {in_folder(tmp_path)} {s}", datasets=twenty_samples) for s in stops]
    assert_bit_for_bit(runs, train(flags, datasets=twenty_samples))


OTHERS = [ONE_PROCESS, Layout(pipeline=2, layers_per_chunk=1), Layout(data=2)]
SPLIT = Layout(tensor=2, pipeline=2)


@pytest.fixture(scope="module")
def first_half(tmp_path_factory):
    @cache
    def on(layout):
        folder = tmp_path_factory.mktemp("half")
        return train(f"{SHORT} {in_folder(folder)} --exit-interval 3", layout), folder

    return on


@pytest.mark.parametrize(
    ("before", "after"), [(SPLIT, o) for o in OTHERS] + [(o, SPLIT) for o in OTHERS], ids=str
)
def test_on_another_layout(first_half, before, after):
    first, folder = first_half(before)
    runs, expected = [first, train(f"{SHORT} --load {folder}", after)], unbroken(SHORT)
    for name, kind in [("loss", "train"), ("grad_norm", "train"), ("loss", "valid")]:
        assert joined(runs, name, kind) == pytest.approx(expected.values(name, kind), rel=1e-4)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    """Three of six steps, with dropout and a warm-up."""
    folder = tmp_path_factory.mktemp("halfway")
    train(f"{HALF} {in_folder(folder)} --exit-interval 3")
    return folder


HALF = f"{SHORT} {DROPOUT} --lr-warmup-iters 2"


def test_another_learning_rate_is_named_or_chosen(halfway):
    flags = f"{HALF} --load {halfway} --lr 0.02"
    with pytest.raises(UsageError, match=r"--lr is 0\.02 but the checkpoint has 0\.01"):
        train(flags)
    rates = unbroken(HALF).values("learning_rate")[3:]
    assert train(f"{flags} --use-checkpoint-lr-scheduler").values("learning_rate") == rates
    doubled = train(f"{flags} --override-lr-scheduler").values("learning_rate")
    assert doubled == pytest.approx([2 * rate for rate in rates])


@pytest.mark.parametrize(
    ("flag", "keeps_optimizer", "keeps_schedule"),
    [
        ("--no-load-optim", False, False),
        ("--no-load-optimizer-state", False, True),
        ("--no-load-lr-scheduler", True, False),
    ],
)
def test_optimizer_and_schedule_are_dropped_separately(
    halfway, tmp_path, flag, keeps_optimizer, keeps_schedule
):
    run, expected = train(f"{HALF} {in_folder(tmp_path)} --load {halfway} {flag}"), unbroken(HALF)
    assert run.losses[0] == expected.losses[3]
    rates = expected.values("learning_rate")
    assert run.values("learning_rate") == (rates[3:] if keeps_schedule else rates[:3])
    manifest = json.loads((tmp_path / "iter_0000006" / "manifest.json").read_text())
    assert manifest["metadata"]["optimizer"]["step"] == (6 if keeps_optimizer else 3)


def test_a_run_past_the_end_of_its_schedule_or_length_is_told(tmp_path):
    train(f"--num-layers 1 {in_folder(tmp_path)}")
    flags = f"--num-layers 1 --load {tmp_path} --use-checkpoint-lr-scheduler"
    with pytest.raises(UsageError, match="has decayed to 0"):
        train(f"{flags} --train-iters 5")
    assert "nothing to train" in train(f"{flags} --train-iters 3").output


def test_finetuning_restarts_all_but_the_weights(halfway):
    run, fresh = train(f"{HALF} --load {halfway} --finetune --bf16"), unbroken(HALF)
    for name in ("iteration", "consumed_samples", "learning_rate"):
        assert run.values(name) == fresh.values(name)
    # The second loss follows an update of the master weights, which must be the loaded ones.
    assert max(run.losses[:2]) < min(fresh.losses[:2]) - 0.02


def test_an_fp32_run_goes_on_from_the_master_weights(tmp_path):
    half = train(f"{SHORT} --bf16 {in_folder(tmp_path)}").weights
    full = train(f"{SHORT} --load {tmp_path}").weights
    name = "language_model.encoder.layers.0.mlp.dense_h_to_4h.weight"
    assert torch.equal(full[name].bfloat16(), half[name])
    assert not torch.equal(full[name], half[name].float())


def test_the_seed_of_dropout_is_stored_unless_told_otherwise(halfway):
    flags = f"{HALF} --load {halfway}"
    with pytest.raises(UsageError, match="--seed was 1234, and is 5"):
        train(f"{flags} --seed 5")
    stored = unbroken(HALF).losses[3]
    assert train(f"{flags} --no-load-rng").losses[0] == stored
    assert train(f"{flags} --seed 5 --no-load-rng").losses[0] != stored


def test_without_a_saved_optimizer_a_resume_says_what_to_add(tmp_path):
    train(f"{SHORT} {in_folder(tmp_path)} --no-save-optim --exit-interval 1")
    with pytest.raises(UsageError, match="--no-load-optim"):
        train(f"{SHORT} --load {tmp_path}")
    assert train(f"{SHORT} --load {tmp_path} --no-load-optim").values("iteration")[0] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hidden-size 32", "--hidden-size is 32 but the checkpoint has 16"),
        ("--optimizer sgd", "--optimizer is sgd but the checkpoint has adam"),
        (
            f"--tokenizer-type BertWordPieceCase --vocab-file {REFERENCE}/tokenizer/vocab.txt",
            "--tokenizer-type is BertWordPieceCase but",
        ),
    ],
)
def test_another_model_is_refused(halfway, flags, message):
    with pytest.raises(UsageError, match=message):
        train(f"{HALF} --load {halfway} {flags}")


@pytest.mark.parametrize("size", [522, 600])
def test_another_vocabulary_is_refused(halfway, size):
    flags = f"{HALF} --load {halfway} --tokenizer-type NullTokenizer --vocab-size {size}"
    with pytest.raises(UsageError, match=f"has {size} entries.* trained with 523"):
        train(flags, base=TINY.partition("--vocab-file")[0])


def test_a_vocabulary_of_the_same_size_with_other_ids_is_noticed(halfway, tmp_path):
    vocab = json.loads((REFERENCE / "tokenizer/vocab.json").read_text())
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    flags = f"{HALF} --load {halfway} --vocab-file {tmp_path / 'vocab.json'} --exit-interval 1"
    with pytest.raises(UsageError, match="vocabulary is not the checkpoint's"):
        train(flags)
    with pytest.raises(UsageError, match="vocabulary is not the checkpoint's"):
        train(f"{flags} --finetune")


def test_finetuning_from_a_mistyped_folder_is_an_error(tmp_path):
    with pytest.raises(UsageError, match="holds no checkpoint"):
        train(f"--load {tmp_path / 'mistyped'} --finetune")


def print_samples(data_iterator, model):
    batch = next(data_iterator)
    if model.training:
        print("samples", json.dumps(batch["text"].tolist()))
    return pretrain_gpt.forward_step(iter([batch]), model)


def samples_of(*runs):
    lines = [line for run in runs for line in run.output.splitlines() if line.startswith("samples")]
    return [tuple(sample) for line in lines for sample in json.loads(line.removeprefix("samples"))]


def first_index(counts):
    """Prints the whole of the index that the first request makes."""
    datasets = pretrain_gpt.train_valid_test_datasets_provider(counts)
    print("samples", json.dumps([sample["text"].tolist() for sample in datasets[0]]))
    get_args().train_iters = 0
    return datasets


def test_a_longer_run_finishes_its_index_and_goes_on_in_another(tmp_path):
    # 2 of 334 documents: 3 steps take several epochs, whose order depends on the request.
    flags = "--num-layers 1 --global-batch-size 8 --split 2,166,166 --lr-decay-iters 99"
    index = samples_of(train(f"{flags} --train-iters 3", datasets=first_index))
    assert 24 < len(index) < 48

    def run(folder, more):
        return train(f"{flags} {in_folder(tmp_path / folder)} {more}", forward_step=print_samples)

    in_one_go = samples_of(run("a", "--train-iters 3"), run("a", "--train-iters 9"))
    assert in_one_go[: len(index)] == index
    assert in_one_go[len(index) :] != index[: 72 - len(index)]
    with_a_stop = ["--train-iters 3", "--train-iters 9 --exit-interval 7", "--train-iters 9"]
    assert samples_of(*(run("b", more) for more in with_a_stop)) == in_one_go
    assert samples_of(run("c", "--train-iters 9"))[:24] != index[:24]  # as v2.5 would have resumed


@pytest.mark.parametrize(("micro_batch", "steps"), [(4, 10), (20, 2)])
def test_a_length_in_samples_holds_when_the_batch_changes(tmp_path, micro_batch, steps):
    base = TINY.replace("--train-iters 4", "--train-samples 80").replace(
        "--global-batch-size 16", ""
    )
    flags = f"--num-layers 1 {in_folder(tmp_path)}"
    train(f"{flags} --micro-batch-size 8 --exit-interval 5", base=base)
    run = train(f"{flags} --micro-batch-size {micro_batch}", base=base)
    assert (len(run.losses), run.values("consumed_samples")[-1]) == (steps, 80)
    assert "--global-batch-size was 8" in run.output


def test_other_data_under_the_same_name_is_announced_and_moved_data_is_not(halfway, tmp_path):
    for name, warns in [("gpt", False), ("gpt2nd", True)]:
        for ending in ("bin", "idx"):
            shutil.copy(REFERENCE / f"data/{name}_text_document.{ending}", tmp_path / f"x.{ending}")
        run = train(f"{HALF} --load {halfway} --data-path {tmp_path / 'x'} --exit-interval 4")
        assert ("changed since the checkpoint" in run.output) == warns
