"""Which checkpoints are kept and loaded, and the validation that judges them."""

import pytest
import torch

import pretrain_gpt
from megatron import get_args
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.errors import UsageError
from tests.support.jobs import ONE_PROCESS, Layout, train
from tests.support.paths import REFERENCE
from tests.support.plain_gpt import plain_losses

pytestmark = pytest.mark.slow

FLAGS = "--num-layers 2 --global-batch-size 4 --train-iters 8"
SCRIPTED = {2: 3.0, 4: 1.0, 6: 2.0, 8: 1.5}


def saves(root):
    return sorted(int(path.name.removeprefix("iter_")) for path in root.glob("iter_*"))


def scripted_validation(data_iterator, model):
    output, loss_func = pretrain_gpt.forward_step(data_iterator, model)
    if model.training:
        return output, loss_func
    loss = torch.tensor(SCRIPTED[get_args().consumed_train_samples // 4])
    return output, lambda output: (loss, {"lm loss": loss})


@pytest.mark.parametrize(
    ("mode", "layout"),
    [("", ONE_PROCESS), ("--async-save", Layout(pipeline=2))],
    ids=str,
)
def test_the_best_is_tracked_across_a_resume_and_never_pruned(tmp_path, mode, layout):
    flags = (
        f"{FLAGS} --save {tmp_path} --load {tmp_path} --save-interval 3 --eval-interval 2 {mode}"
    )
    flags += " --save-best --keep-last-n-checkpoints 2"
    train(f"{flags} --exit-interval 5", layout, forward_step=scripted_validation)
    assert saves(tmp_path) == [4, 5]
    train(flags, layout, forward_step=scripted_validation)
    assert saves(tmp_path) == [4, 6, 8]
    assert (tmp_path / "best_checkpointed_iteration.txt").read_text() == "4"
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == "8"
    assert train(f"{FLAGS} --load {tmp_path} --ckpt-step best").values("iteration")[0] == 5


def test_a_checkpoint_is_chosen_by_number_or_by_folder(tmp_path):
    losses = train(f"{FLAGS} --save {tmp_path} --save-interval 3").losses
    assert saves(tmp_path) == [3, 6, 8]
    assert train(f"{FLAGS} --load {tmp_path} --ckpt-step 3").losses == losses[3:]
    assert train(f"{FLAGS} --load {tmp_path / 'iter_0000006'}").losses == losses[6:]
    for choice in ("--ckpt-step 5", f"--load {tmp_path / 'iter_0000005'}"):
        with pytest.raises(UsageError, match=r"does not exist.\n.*iter_0000003, iter_0000006"):
            train(f"{FLAGS} --load {tmp_path} {choice}")


def test_the_best_is_judged_on_the_same_samples(tmp_path):
    frozen = f"{FLAGS} --lr 0 --eval-interval 2 --eval-iters 2"
    moving = train(frozen).values("loss", "valid")
    fixed = train(f"{frozen} --save {tmp_path} --save-interval 99 --save-best").values(
        "loss", "valid"
    )
    assert len(set(moving)) == 5
    assert fixed == [moving[0]] * 5


def test_the_best_needs_validation_data(tmp_path):
    with pytest.raises(UsageError, match="--save-best needs a validation loss"):
        train(f"{FLAGS} --save {tmp_path} --save-interval 9 --save-best --split 1,0,0")


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--eval-iters 20", ONE_PROCESS),  # a request of many epochs
        ("--eval-iters 0 --calculate-per-token-loss", Layout(tensor=2, data=2)),
        ("", Layout(pipeline=2, data=2, layers_per_chunk=1)),
    ],
    ids=str,
)
def test_full_validation_scores_every_sample_once(flags, layout):
    sizes = "--num-layers 4 --micro-batch-size 7 --global-batch-size 28 --train-iters 1"
    run = train(f"{sizes} --split 8,1,1 --full-validation {flags}", layout)
    prefix = [REFERENCE / "data/gpt_text_document"]
    valid = build_train_valid_test_datasets(prefix, "mmap", "8,1,1", [1, 1, 1], 16, 1234, True)[1]
    assert len(valid) % 7  # so one microbatch is short
    text = torch.stack([torch.from_numpy(sample["text"]) for sample in valid])
    expected = plain_losses(run.weights, text, heads=4).mean().item()
    assert run.values("loss", "valid") == pytest.approx([expected], rel=1e-6)


def test_the_best_survives_a_rewind_and_other_validation_samples(tmp_path):
    flags = f"{FLAGS} --save {tmp_path} --load {tmp_path} --save-interval 2 --eval-interval 2"
    flags += " --save-best --lr-decay-style constant --override-lr-scheduler"
    train(f"{flags} --exit-interval 6")
    best = (tmp_path / "iter_0000006" / "manifest.json").read_bytes()
    flags += " --keep-last-n-checkpoints 1"
    train(f"{flags} --ckpt-step 2 --lr 1e-5 --exit-interval 6")
    assert (tmp_path / "abandoned_iter_0000006" / "manifest.json").read_bytes() == best
    assert "starts anew" in train(f"{flags} --eval-iters 2").output
    assert saves(tmp_path) == [6, 8]
