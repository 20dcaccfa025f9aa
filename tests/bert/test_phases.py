"""`--phase`, and the recipes that use it."""

import os
import shutil
import subprocess

import pytest
import torch

from megatron.arguments import parse_args
from megatron.arguments.run_checks import check_training_args
from megatron.errors import UsageError
from tests.bert.support import train
from tests.conversion.support import convert, snapshot, stored
from tests.support.jobs import DROPOUT, Layout
from tests.support.paths import ROOT
from tests.test_launch_scripts import SHOW_COMMAND, install

FIRST = f"{DROPOUT} --optimizer lamb --seq-length 16 --save-interval 2"
SECOND = (
    f"{FIRST} --seq-length 32 --global-batch-size 4 --train-iters 4 --lr 0.005 --lr-warmup-iters 1"
)


@pytest.fixture(scope="module")
def first_phase(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    train(f"{FIRST} --phase 1 --save {root} --load {root}")
    return root


@pytest.fixture(scope="module")
def finetuned(first_phase):
    return train(f"{SECOND} --load {first_phase} --finetune")


@pytest.mark.slow
@pytest.mark.parametrize("same_folder", [True, False])
def test_a_later_phase_takes_the_weights_once(first_phase, finetuned, tmp_path, same_folder):
    load = shutil.copytree(first_phase, tmp_path / "first")
    save = load if same_folder else tmp_path / "second"
    kept = snapshot(load)
    flags = f"{SECOND} --phase 2 --load {load} --save {save}"
    before, after = train(f"{flags} --exit-interval 3"), train(flags)
    assert before.values("iteration") + after.values("iteration") == [1, 2, 3, 4]
    assert before.losses + after.losses == finetuned.losses
    assert kept.items() <= snapshot(load).items()

    tensors, metadata = stored(convert(save, tmp_path / "newest", "megatron"))
    assert (metadata["iteration"], metadata["args"]["phase"]) == (4, 2)
    assert torch.equal(tensors["model/lm_head.bias"], finetuned.weights["lm_head.bias"])
    if same_folder:
        assert "nothing to train" in train(f"{FIRST} --phase 1 --load {load} --save {save}").output
        with pytest.raises(UsageError, match="is of phase 2, and this run is phase 1"):
            train(f"{SECOND} --load {load} --save {save}")


@pytest.mark.slow
def test_a_later_phase_may_have_more_positions_and_no_binary_head(first_phase):
    flags = "--max-position-embeddings 48 --bert-no-binary-head --num-token-types 2 --lr 0"
    run = train(f"{SECOND} {flags} --phase 2 --load {first_phase}", Layout(pipeline=2))
    name = "language_model.embedding.position_embeddings.weight"
    assert torch.equal(run.weights[name][:32], stored(first_phase)[0][f"model/{name}"])
    assert run.weights[name][32:].std() == pytest.approx(0.1, rel=0.2)


def test_a_later_phase_never_starts_from_random_weights(tmp_path):
    with pytest.raises(UsageError, match="--phase 2 needs weights"):
        train(f"--phase 2 --load {tmp_path}")
    with pytest.raises(UsageError, match="--phase 2 needs --load"):
        train("--phase 2")


@pytest.mark.parametrize(
    ("phase", "expected"), [(1, (128, 65536, 7038, 6e-3)), (2, (512, 32768, 1563, 4e-3))]
)
def test_the_large_recipe_is_a_valid_command(tmp_path, phase, expected):
    install(tmp_path, python=SHOW_COMMAND)
    variables = {"DATA_PATH": "data", "VOCAB_FILE": "vocab.txt", "CHECKPOINT_PATH": str(tmp_path)}
    variables |= {"PYTHON": str(tmp_path / "python"), "NPROC_PER_NODE": "1"}
    command = [ROOT / "scripts/bert_large.sh", str(phase), "--bf16"]
    words = subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()
    args = parse_args(argv=words[words.index(str(ROOT / "pretrain_bert.py")) + 1 :])
    check_training_args(args)
    assert (args.seq_length, args.global_batch_size, args.train_iters, args.lr) == expected
    assert (args.phase, args.optimizer, args.bf16) == (phase, "lamb", True)
