"""The CUDA path against the CPU or the plain result. It needs one GPU and no downloads."""

from argparse import Namespace
from functools import cache

import pytest
import torch
import torch.nn.functional as F

from megatron import device, kernels, mpu, schedules
from megatron.distributed import GradientBuffer
from megatron.kernels import AttentionMask, VocabShard, loss, plain
from megatron.kernels.document_attention import document_attention
from megatron.model import Float16Module
from tests.kernels.support import DTYPES, MASKS, assert_near, assert_twins, make_mask, randn
from tests.model.support import batch, gpt, pieces
from tests.own_jobs import awkward
from tests.support.jobs import DROPOUT, Layout, assemble, assert_tensors_close, train
from tests.support.plain_gpt import plain_logits

pytestmark = pytest.mark.gpu
precisions = pytest.mark.parametrize("dtype", DTYPES, ids=str)
# Heads wide enough for PyTorch's fused attention kernels.
JOB = "--num-layers 4 --kv-channels 16"
cached_train = cache(train)


@precisions
@pytest.mark.parametrize("kind", MASKS)
def test_attention(kind, dtype):
    mask = make_mask(kind, 139, device.current())
    assert_twins(
        lambda *qkv: kernels.attention(*qkv, AttentionMask.of(mask, 139), 0.0, 0),
        lambda *qkv: plain.attention(*qkv, mask.cpu()),
        randn(139, 2, 2, 3, 32, dtype=dtype).permute(3, 1, 2, 0, 4).unbind(),
        device.current(),
    )


@precisions
def test_attention_dropout_follows_its_seed_in_both_passes(dtype):
    def attend(*qkv, seed=5):
        return kernels.attention(*qkv, AttentionMask(causal=True), 0.25, seed)

    # Equal scores and one-hot values show the mask.
    one_hot = torch.eye(64, dtype=dtype, device=device.current()).repeat(2, 2, 1, 1)
    probe = [x.requires_grad_() for x in (one_hot * 0, one_hot * 0, one_hot)]
    keep, other = (attend(*probe, seed=seed).cpu() > 0 for seed in (5, 6))
    hidden = make_mask("causal", 64)
    assert keep.masked_select(~hidden).float().mean() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(keep, other)
    inputs = [randn(2, 2, 64, 64, dtype=dtype, seed=seed) for seed in range(3)]
    assert_twins(
        attend, lambda *qkv: plain.attention(*qkv, hidden, keep / 0.75), inputs, device.current()
    )


@precisions
@pytest.mark.parametrize("limit", [2**30, 10_000], ids=["kept", "recomputed"])
def test_tied_embedding_and_fused_loss(limit, dtype, monkeypatch):
    monkeypatch.setattr(loss, "MAX_KEPT_LOGIT_BYTES", limit)
    ids = torch.arange(3 * 37).view(3, 37) * 7 % 50
    here, table = ids.to(device.current()), randn(64, 24, dtype=dtype) / 4

    def tuned(weight):
        x = kernels.embedding(here, weight)
        return kernels.linear_cross_entropy(x, weight, here.flip(1), VocabShard(0, 50))[0]

    def twin(weight):
        return plain.linear_cross_entropy(weight[ids], weight, ids.flip(1), 50)

    assert_twins(tuned, twin, [table], device.current())
    wide, weight = table.double().requires_grad_(), table.to(device.current()).requires_grad_()
    GradientBuffer([weight])
    tuned(weight).sum().backward()
    twin(wide).sum().backward()
    assert_near(weight.main_grad, wide.grad, dtype)


@precisions
def test_linear_norms_and_dropout(dtype):
    where = device.current()
    x, weight, bias = (randn(*s, dtype=dtype, seed=len(s)) for s in [(5, 99, 32), (32, 32), (32,)])
    assert_twins(kernels.linear, F.linear, [x, weight, bias], where)
    assert_twins(
        lambda *tensors: kernels.layer_norm(*tensors, 1e-5),
        lambda x, *affine: F.layer_norm(x, [32], *affine),
        [x, weight[0], bias],
        where,
    )
    keep = kernels.dropout_add(torch.ones_like(x, device=where), None, 0.25, seed=1).cpu() > 0
    assert keep.float().mean() == pytest.approx(0.75, abs=0.02)
    assert_twins(
        lambda x: kernels.dropout_add(x, x, 0.25, seed=1), lambda x: x + x * keep / 0.75, [x], where
    )
    assert_near(kernels.squared_norms([x.to(where)])[0], x.double().square().sum(), torch.float32)


def test_generation_from_a_cache():
    model = gpt(kv_channels=16, init_method_std=0.1)
    tokens, positions, mask = batch(batch()[0].to(device.current()))
    weights = assemble([pieces(model, lambda weight: weight.detach().cpu())])
    expected = plain_logits(weights, tokens.cpu(), heads=4)
    model = Float16Module(model, Namespace(fp16=True, bf16=False))
    _, past = model(tokens[:, :-1], positions[:, :-1], mask, get_key_value=True)
    logits = model(tokens[:, -1:], positions[:, -1:], mask, layer_past=past)
    assert_near(logits[..., :50], expected[:, -1:], torch.float16)


def test_recomputation_replays_the_devices_generators():
    def noisy(x):
        with mpu.get_cuda_rng_tracker().fork():
            x = F.dropout(x, 0.5)
        return F.dropout(x, 0.5)

    mpu.model_parallel_cuda_manual_seed(1)
    x = torch.ones(1000, device=device.current(), requires_grad=True)
    output = mpu.checkpoint(noisy, x)
    output.sum().backward()
    assert torch.equal(x.grad, output)


def assert_like_the_cpu(run, losses=1e-4, gradients=1e-3):
    expected = cached_train(JOB)
    assert device.name() in run.output
    assert_tensors_close(run.gradients, expected.gradients, gradients)
    assert run.losses == pytest.approx(expected.losses, rel=losses)
    assert run.values("loss", "valid") == pytest.approx(
        expected.values("loss", "valid"), rel=losses
    )
    assert run.weights  # which checks that all copies of a weight are equal


@pytest.mark.parametrize(
    ("flags", "losses", "gradients"),
    [("", 1e-4, 1e-3), ("--bf16", 1e-2, 0.1), ("--fp16 --initial-loss-scale 1024", 2e-3, 2e-2)],
)
def test_training_equals_the_cpu(flags, losses, gradients):
    assert_like_the_cpu(train(f"{JOB} {flags}", gpu=True), losses, gradients)


@pytest.mark.parametrize(
    "layout", [Layout(tensor=2), Layout(pipeline=2), Layout(data=2), Layout(2, 2, 1, 1)], ids=str
)
def test_ranks_that_share_the_gpu_equal_the_cpu(layout):
    assert_like_the_cpu(train(f"{JOB} --distributed-backend gloo", layout, gpu=True))


def test_recomputation_draws_the_same_masks():
    run = train(f"{JOB} {DROPOUT} --checkpoint-activations", gpu=True)
    assert_tensors_close(run.gradients, cached_train(f"{JOB} {DROPOUT}", gpu=True).gradients)


def test_a_resumed_run_goes_on_as_the_unbroken_one(tmp_path):
    flags, expected = f"{JOB} {DROPOUT}", cached_train(f"{JOB} {DROPOUT}", gpu=True)
    train(f"{flags} --save {tmp_path} --save-interval 2 --exit-interval 2", gpu=True)
    resumed = train(f"{flags} --load {tmp_path}", gpu=True)
    assert resumed.losses == pytest.approx(expected.losses[2:], rel=1e-4)


def test_a_checkpoint_from_the_gpu_resumes_on_the_cpu(tmp_path):
    train(f"{JOB} --save {tmp_path} --save-interval 2 --exit-interval 2", gpu=True)
    resumed = train(f"{JOB} --load {tmp_path}")
    assert resumed.losses == pytest.approx(cached_train(JOB).losses[2:], rel=1e-4)


def test_document_masks_take_flex_attention():
    mask = AttentionMask.of(make_mask("documents", 139, device.current()), 139)
    heads = randn(2, 2, 139, 32, dtype=torch.bfloat16).to(device.current())
    assert document_attention(heads, heads, heads, mask) is not None


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--optimizer-cpu-offload", Layout()),
        ("--compile", Layout()),
        ("--use-torch-fsdp2", Layout()),
        ("--use-torch-fsdp2 --distributed-backend gloo", Layout(data=2)),
        ("--use-distributed-optimizer --distributed-backend gloo", Layout(data=2)),
        ("--pipeline-schedule zero-bubble --distributed-backend gloo", Layout(pipeline=2)),
        ("--sequence-parallel --distributed-backend gloo", Layout(tensor=2)),
    ],
    ids=str,
)
def test_options_equal_the_cpu(flags, layout):
    assert_like_the_cpu(train(f"{JOB} {flags}", layout, gpu=True))


def forbid_waits_within_a_microbatch():
    def strict(method):
        def call(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    schedules._Stages.forward = strict(schedules._Stages.forward)
    schedules._Stages.backward = strict(schedules._Stages.backward)


def test_the_host_never_waits_within_a_microbatch():
    run = train(f"{JOB} {DROPOUT} --bf16", gpu=True, prepare=forbid_waits_within_a_microbatch)
    assert len(run.losses) == 4


def test_deterministic_mode_repeats_a_run_bit_for_bit():
    first, second = (train(f"{JOB} {DROPOUT} --bf16 --deterministic-mode", gpu=True) for _ in "12")
    assert_tensors_close(first.weights, second.weights, tolerance=0)


@pytest.mark.parametrize("layout", [Layout(), Layout(pipeline=2)], ids=str)
def test_a_plain_module_equals_the_cpu(layout):
    run, expected = awkward.train("--distributed-backend gloo", layout, gpu=True), awkward.train()
    assert run.losses == pytest.approx(expected.losses, rel=1e-3)
    assert_tensors_close(run.gradients, expected.gradients, 1e-2)
