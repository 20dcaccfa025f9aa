"""A layout changes speed and memory, never the result."""

from functools import cache

import pytest
import torch

import pretrain_gpt
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from tests.support import jobs
from tests.support.jobs import (
    ONE_PROCESS,
    Layout,
    assert_same_run,
    assert_tensors_close,
    train,
)
from tests.support.paths import REFERENCE
from tests.support.plain_gpt import plain_losses

pytestmark = pytest.mark.slow

TWENTY = "--global-batch-size 8 --train-iters 20 --lr 0.003 --log-params-norm"
SHORT = "--num-layers 4 --global-batch-size 8"
DROPOUT = f"{jobs.DROPOUT} {SHORT}"
LAYOUTS = [
    Layout(tensor=2),
    Layout(pipeline=2),
    Layout(pipeline=2, layers_per_chunk=2),
    Layout(pipeline=4, layers_per_chunk=1),
    Layout(data=2),
    Layout(tensor=2, pipeline=2, data=2),
]
cached_train = cache(train)


def first_weights(flags=""):
    """A first step under warm-up has a rate of 0, so it leaves the weights as they were drawn."""
    run = cached_train(f"{flags} --lr-warmup-iters 1 --exit-interval 1")
    return {name: tensor.requires_grad_() for name, tensor in run.weights.items()}


def batches(count, size=16):
    data = [REFERENCE / "data/gpt_text_document"]
    samples = build_train_valid_test_datasets(
        data, "mmap", "8,2,0", [count * size, 1, 1], 16, 1234, True
    )[0]
    text = [torch.from_numpy(samples[index]["text"]) for index in range(count * size)]
    return torch.stack(text).split(size)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--optimizer sgd --sgd-momentum 0.8 --lr 0.3", {}),
        ("--no-bias-gelu-fusion --kv-channels 6 --ffn-hidden-size 24", {"gelu": "none"}),
        ("--apply-residual-connection-post-layernorm", {"post": True}),
    ],
)
def test_one_process_equals_a_plain_pytorch_loop(flags, options):
    run = train(f"{flags} --lr-decay-style constant --weight-decay 0.1 --clip-grad 0.3")
    weights = first_weights(flags)
    groups = [
        {"params": [w for w in weights.values() if w.dim() == 2], "weight_decay": 0.1},
        {"params": [w for w in weights.values() if w.dim() == 1], "weight_decay": 0.0},
    ]
    sgd = "sgd" in flags
    optimizer = torch.optim.SGD(groups, 0.3, 0.8) if sgd else torch.optim.AdamW(groups, 0.01)
    losses, norms = [], []
    for text in batches(4):
        optimizer.zero_grad()
        loss = plain_losses(weights, text, heads=4, **options).mean()
        loss.backward()
        if not losses:
            assert_tensors_close(run.gradients, {name: w.grad for name, w in weights.items()})
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), 0.3).item())
        optimizer.step()
    assert max(norms) > 0.3
    assert run.losses == pytest.approx(losses, rel=1e-5)
    assert run.values("grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_every_layout_equals_one_process(layout):
    flags = f"{TWENTY} --num-layers {8 if layout.layers_per_chunk else 4}"
    run, expected = train(flags, layout), cached_train(flags)
    assert len(run.losses) == 20
    assert_same_run(run, expected)
    assert run.values("params_norm") == pytest.approx(expected.values("params_norm"), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--micro-batch-size 8", Layout(pipeline=2, layers_per_chunk=1)),
        ("--micro-batch-size 1 --sequence-parallel", Layout(tensor=2)),
        ("", Layout(tensor=2, pipeline=2, data=2)),
    ],
    ids=str,
)
def test_dropout_is_the_same_on_every_layout_and_micro_batch_size(flags, layout):
    run, expected = train(f"{DROPOUT} {flags}", layout), cached_train(DROPOUT, ONE_PROCESS)
    assert_same_run(run, expected)
    assert run.losses == pytest.approx(expected.losses, abs=1e-5, rel=0)
    assert expected.losses[0] != pytest.approx(cached_train(SHORT).losses[0], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--checkpoint-num-layers 3", ONE_PROCESS),
        ("", Layout(pipeline=2, layers_per_chunk=1)),
        ("--distribute-checkpointed-activations", Layout(tensor=2)),
    ],
    ids=str,
)
def test_recomputation_draws_the_same_masks(flags, layout):
    run = train(f"{DROPOUT} --checkpoint-activations {flags}", layout)
    assert_same_run(run, cached_train(DROPOUT, ONE_PROCESS), tolerance=1e-5)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--global-batch-size 2", Layout(pipeline=4)),  # fewer microbatches than stages
        ("--global-batch-size 10", Layout(pipeline=4)),
        ("--global-batch-size 4", Layout(pipeline=2, layers_per_chunk=1)),
        ("--no-scatter-gather-tensors-in-pipeline", Layout(tensor=2, pipeline=2)),
        ("--make-vocab-size-divisible-by 256", Layout(tensor=4)),  # the last rank is all padding
        ("--dataloader-type cyclic", Layout(data=2)),
        ("--reset-position-ids --reset-attention-mask --eod-mask-loss", Layout(2, 2, 1, 1)),
        ("--DDP-impl torch --log-num-zeros-in-grad", Layout(pipeline=2, data=2)),
    ],
    ids=str,
)
def test_corner_cases_equal_one_process(flags, layout):
    flags = f"{SHORT} {flags}"
    assert_same_run(train(flags, layout), train(flags))


def test_evaluation_and_loader_workers_leave_training_alone():
    run = train(f"{DROPOUT} --eval-interval 1 --num-workers 2")
    assert run.losses == cached_train(DROPOUT, ONE_PROCESS).losses


def test_evaluation_has_no_dropout():
    frozen = f"{SHORT} --lr 0 --weight-decay 0"
    assert train(f"{frozen} {DROPOUT}").values("loss", "valid") == train(frozen).values(
        "loss", "valid"
    )


def test_another_seed_is_another_run():
    weights = first_weights("--seed 7"), first_weights()
    name = "language_model.encoder.layers.3.mlp.dense_h_to_4h.weight"
    assert not torch.equal(weights[0][name], weights[1][name])


def forward_step_in_deterministic_mode(data_iterator, model):
    assert torch.are_deterministic_algorithms_enabled()
    return pretrain_gpt.forward_step(data_iterator, model)


def test_the_cpus_kernels_are_deterministic_as_they_are():
    run = train(f"{DROPOUT} --deterministic-mode", forward_step=forward_step_in_deterministic_mode)
    assert run.losses == cached_train(DROPOUT, ONE_PROCESS).losses
