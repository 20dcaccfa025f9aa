"""Distillation equals a plain implementation, on every layout."""

import json
from argparse import Namespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pretrain_gpt
from megatron import kernels, storage
from megatron.errors import UsageError
from megatron.kernels.distillation import TeacherOutput, linear_distillation
from tests.bert import support as bert
from tests.checkpointing.test_resume import assert_bit_for_bit, in_folder
from tests.kernels.support import randn
from tests.recipes.support import TEXT, gradients_of, leaves, masked_mean, one_step
from tests.support.jobs import DROPOUT, ONE_PROCESS, Layout, assert_tensors_close, train
from tests.support.paths import REFERENCE
from tests.support.plain_gpt import plain_logits, plain_losses

ALPHA, TEMPERATURE = 0.3, 2.5
OPTIONS = f"--distill-alpha {ALPHA} --distill-temperature {TEMPERATURE}"
SAVE = "--train-iters 1 --save-interval 1 --save"
slow = pytest.mark.slow


def plain_divergence(student, teacher):
    ours, theirs = (F.log_softmax(logits / TEMPERATURE, -1) for logits in (student, teacher))
    return F.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1)


def plain_mix(cross_entropy, divergence):
    return ALPHA * cross_entropy + (1 - ALPHA) * TEMPERATURE**2 * divergence


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-2)])
@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_kernel_with_padding_smoothing_and_a_bias(
    monkeypatch, dtype, tolerance, in_pieces, cap
):
    monkeypatch.setattr("megatron.kernels.loss.WIDENED_LOGITS_CPU", 24)
    if in_pieces:
        monkeypatch.setattr("megatron.kernels.loss.MAX_KEPT_LOGIT_BYTES", 400)
    shapes = {"x": (19, 5), "weight": (12, 5), "bias": (12,)}
    ours = leaves({k: randn(*shapes[k], seed=i) for i, k in enumerate(shapes)}, dtype)
    plain, target, shard = (
        leaves(ours, torch.float64),
        torch.arange(19) % 9,
        kernels.VocabShard(0, 9),
    )
    teacher, counts = shard.mask_padding_(4 * randn(19, 12, seed=5).to(dtype)), randn(19, seed=6)

    lesson, smoothing = TeacherOutput(teacher, ALPHA, TEMPERATURE), kernels.Regularizers(0.1)
    result = linear_distillation(
        ours["x"], ours["weight"], target, lesson, shard, smoothing, ours["bias"], soft_cap=cap
    )
    logits = F.linear(*plain.values())[:, :9]
    logits = cap * (logits / cap).tanh() if cap else logits
    cross_entropy = F.cross_entropy(logits, target, reduction="none", label_smoothing=0.1)
    divergence = plain_divergence(logits, teacher[:, :9].double())
    loss = plain_mix(cross_entropy, divergence)
    expected = {"loss": loss, "cross_entropy": cross_entropy, "divergence": divergence}
    assert_tensors_close({name: getattr(result, name) for name in expected}, expected, tolerance)
    assert torch.equal(result.hits, logits.argmax(1) == target)
    assert_tensors_close(
        gradients_of((result.loss * counts).sum(), ours),
        gradients_of((loss * counts).sum(), plain),
        tolerance,
    )


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, with fewer layers than some layouts have stages, and with dropout."""
    folder = tmp_path_factory.mktemp("teacher")
    sizes = "--num-layers 3 --hidden-size 24 --max-position-embeddings 20 --init-method-std 0.3"
    weights = train(f"{sizes} {DROPOUT} --seed 7 {SAVE} {folder}").weights
    return Namespace(folder=folder, weights=weights, flags=f"--distill-teacher {folder} {OPTIONS}")


@slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (ONE_PROCESS, ""),
        (Layout(tensor=4), ""),  # whose last rank holds only padding
        (Layout(tensor=2, pipeline=2), "--sequence-parallel --checkpoint-activations"),
        (Layout(pipeline=2, data=2, layers_per_chunk=1), "--use-distributed-optimizer"),
        (Layout(pipeline=2), "--pipeline-schedule zero-bubble --pipeline-layers 4,0"),
        (Layout(pipeline=2, data=2), "--use-torch-fsdp2"),
    ],
    ids=str,
)
def test_loss_and_gradients_are_those_of_plain_pytorch(teacher, layout, options):
    run = one_step(f"{teacher.flags} {options}", layout)
    weights = leaves(run.weights, torch.float64)
    ours, theirs = (plain_logits(w, TEXT[:, :-1], 4) for w in (weights, teacher.weights))
    cross_entropy = masked_mean(plain_losses(weights, TEXT, 4))
    divergence = masked_mean(plain_divergence(ours, theirs.double()))
    loss = plain_mix(cross_entropy, divergence)

    assert_tensors_close(run.gradients, gradients_of(loss, weights))
    logged = [run.values(name)[0] for name in ("loss", "cross entropy", "kl divergence")]
    assert logged == pytest.approx([x.item() for x in (loss, cross_entropy, divergence)], rel=1e-5)
    assert run.values("loss", "valid") == pytest.approx([cross_entropy.item()], rel=1e-5)


@slow
def test_a_run_resumes_and_its_checkpoints_hold_only_the_student(teacher, tmp_path):
    flags = f"--num-layers 1 --global-batch-size 4 --bf16 {DROPOUT} {teacher.flags} --mixed-qat"
    runs = [train(f"{flags} {in_folder(tmp_path)} {stop}") for stop in ("--exit-interval 2", "")]
    assert_bit_for_bit(runs, train(flags))
    assert "from here on" not in runs[1].output
    parts = zip(runs[1].values("cross entropy"), runs[1].values("kl divergence"), strict=True)
    assert runs[1].losses == pytest.approx([plain_mix(*each) for each in parts], rel=1e-5)
    alone = train(f"--num-layers 1 --load {tmp_path} --use-checkpoint-lr-scheduler")
    assert "--mixed-qat was on, and is off" in alone.output
    assert "--distill-teacher was " in alone.output
    with storage.open_checkpoint(tmp_path) as saved:
        assert {name.partition("/")[2] for name in saved.shapes} == set(alone.weights)


@slow
def test_a_teacher_of_another_architecture_has_nothing_to_teach_its_copy(tmp_path):
    llama = "--num-layers 2 --swiglu --normalization RMSNorm --position-embedding-type rope"
    llama += " --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2"
    llama += " --final-logit-softcapping 0.5"
    train(f"{llama} {SAVE} {tmp_path}")
    flags = f"--distill-teacher {tmp_path}/iter_0000001"
    copy = one_step(f"{flags} {llama} --load {tmp_path} --finetune")
    assert copy.values("kl divergence") == pytest.approx([0], abs=1e-6)
    assert one_step(flags).values("kl divergence")[0] > 0.05


@slow
def test_bert_learns_at_the_masked_positions(tmp_path):
    bert.train(f"--num-layers 2 --post-norm --hidden-size 8 --seed 3 {SAVE} {tmp_path}")
    flags = f"--num-layers 2 --train-iters 1 --distill-teacher {tmp_path} {OPTIONS}"
    run, alone = bert.train(flags), bert.train("--num-layers 2 --train-iters 1")
    assert run.values("cross entropy") == pytest.approx(alone.losses, rel=1e-5)
    assert run.values("lm accuracy") == alone.values("lm accuracy")
    [divergence] = run.values("kl divergence")
    assert divergence > 0.01
    assert run.losses == pytest.approx([plain_mix(alone.losses[0], divergence)], rel=1e-5)
    bert.assert_same_run(bert.train(flags, Layout(tensor=2, pipeline=2)), run)
    with pytest.raises(UsageError, match="is BERT, and the student is GPT"):
        one_step(f"--distill-teacher {tmp_path}")


def other_model(pre_process, post_process):
    return nn.Linear(2, 2)


def step_with_logits(data_iterator, model):
    tokens, _, _, mask, positions = pretrain_gpt.get_batch(data_iterator)
    return model(tokens, positions, mask).mean(), {}


@slow
@pytest.mark.parametrize(
    ("flags", "keywords", "message"),
    [
        ("--seq-length 32 --max-position-embeddings 32", {}, "has 20 positions"),
        ("--tokenizer-type NullTokenizer --vocab-size 600", {}, "523 tokens, not 600"),
        ("--vocab-file {scratch}/vocab.json", {}, "its ids mean other tokens"),
        ("--no-mask-padded-vocab", {}, "640 rows, and the teacher's 523"),
        ("--distill-teacher {scratch}", {}, "holds no checkpoint"),
        ("--save {teacher} --save-interval 1", {}, "holds another run"),
        ("--hidden-size 24 --num-attention-heads 3", {"layout": Layout(tensor=3)}, "4 key heads"),
        ("", {"model": other_model}, "this script trains Linear"),
        ("", {"forward_step": step_with_logits}, "Call the model with the labels"),
    ],
)
def test_what_cannot_be_taught_is_refused(teacher, tmp_path, flags, keywords, message):
    vocab = json.loads((REFERENCE / "tokenizer/vocab.json").read_text())
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (tmp_path / "vocab.json").write_text(json.dumps(vocab))
    flags = flags.format(scratch=tmp_path, teacher=teacher.folder)
    with pytest.raises(UsageError, match=message):
        one_step(f"{teacher.flags} {flags}", **keywords)
