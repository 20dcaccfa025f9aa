"""A user's blocks and `add_loss` give plain PyTorch's results, on every layout."""

import math
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pretrain_gpt
from megatron import get_args, get_timers, mpu, schedules
from megatron.distributed.losses import collecting_losses
from megatron.errors import UsageError
from megatron.model import BertModel, GPTModel, PipelineStage, add_loss
from megatron.pipeline import recording
from megatron.training import setup_model_and_optimizer
from tests.bert import support as bert
from tests.model.support import batch, config
from tests.own_jobs import own_blocks
from tests.own_jobs.own_blocks import LOGGED, model_provider
from tests.recipes.support import EOD, TEXT, VOCAB, gradients_of, leaves
from tests.support import jobs
from tests.support.jobs import ONE_PROCESS, Layout, assert_same_run, assert_tensors_close
from tests.support.ranks import run_ranks
from tests.training.test_compile import trace_only

slow = pytest.mark.slow

JOB = "--num-layers 4 --global-batch-size 8 --train-iters 3 --eod-mask-loss"
TWO_STAGES, SPLIT = Layout(pipeline=2), "--sequence-parallel"


def samples(counts, length=16):
    """The first step reads `TEXT`, some of whose tokens are masked."""
    rows = [{"text": row.roll(step)[: length + 1]} for step in range(3) for row in TEXT]
    return rows, rows, None


def train(flags="", layout=ONE_PROCESS, **options):
    return own_blocks.train(f"{JOB} {flags}", layout, **{"datasets": samples} | options)


one_process = cache(train)


def assert_same(run, expected, tolerance=1e-4):
    assert_same_run(run, expected, tolerance)
    for name, kind in [*((name, "train") for name in LOGGED), ("activity", "valid")]:
        assert run.values(name, kind) == pytest.approx(expected.values(name, kind), rel=tolerance)


def plain_model(weights, tokens):
    """The logits and the sum of the added terms, with no code of the job's."""

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    table = weights["language_model.embedding.word_embeddings.weight"]
    x, added = table[tokens] + weights["language_model.embedding.position_embeddings.weight"], 0
    for number in range(4):
        layer = f"language_model.encoder.layers.{number}"
        mixed = linear(
            norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attention.query_key_value"
        )
        heads = mixed.view(*tokens.shape, 4, 3, -1).permute(3, 0, 2, 1, 4)
        context = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        x = x + linear(context, f"{layer}.self_attention.dense")
        inner = linear(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp.up").tanh()
        x, added = (
            x + linear(inner, f"{layer}.mlp.down"),
            added + (number + 1) * inner.pow(2).mean() / 2,
        )
    return norm(x, "language_model.encoder.final_layernorm") @ table.T, added


@slow
def test_one_process_gives_the_results_of_plain_pytorch():
    run = train("--lr 0 --train-iters 1")
    weights = leaves(run.weights)
    logits, added = plain_model(weights, TEXT[:, :-1])
    losses = F.cross_entropy(logits.transpose(1, 2), TEXT[:, 1:], reduction="none")
    loss = losses[TEXT[:, :-1] != EOD].mean()
    assert_tensors_close(run.gradients, gradients_of(loss + added, weights))
    for kind in ("train", "valid"):
        logged = run.values("loss", kind) + run.values("activity", kind)
        assert logged == pytest.approx([loss.item(), added.item()], rel=1e-5)
    assert run.values("mine") == [1]
    assert f"number of parameters: {sum(w.numel() for w in weights.values()):,}" in run.output
    assert "tokens/s" in run.output and "TFLOP" not in run.output and "estimated" not in run.output


@slow
@pytest.mark.parametrize(
    ("layout", "flags"),
    [
        (TWO_STAGES, "--micro-batch-size 1"),
        (Layout(pipeline=2, layers_per_chunk=1), "--checkpoint-activations"),
        (Layout(tensor=2, pipeline=2), f"{SPLIT} --pipeline-schedule zero-bubble"),
        (Layout(tensor=2), "--micro-batch-size 8"),
        (Layout(tensor=2, data=2), f"{SPLIT} --use-torch-fsdp2 --checkpoint-activations"),
    ],
    ids=str,
)
def test_every_layout_gives_one_processs_results(layout, flags):
    assert_same(train(flags, layout), one_process())


@slow
def test_so_does_a_compiled_model():
    flags = "--checkpoint-activations --compile --train-iters 1 --eval-iters 0"
    run, expected = train(flags, prepare=trace_only), one_process()
    assert_tensors_close(run.gradients, expected.gradients)
    assert run.values("activity") == pytest.approx(expected.values("activity")[:1], rel=1e-4)
    assert "a new graph" in run.output and "recompile_limit" not in run.output


@slow
def test_the_terms_are_scaled_with_the_loss():
    run = train("--fp16 --loss-scale 256 --train-iters 1", TWO_STAGES)
    assert_tensors_close(run.gradients, one_process().gradients, 2e-2)


@slow
def test_a_resume_on_another_layout(tmp_path):
    saving = f"--save {tmp_path} --load {tmp_path} --save-interval 1"
    train(f"{saving} --exit-interval 2", TWO_STAGES)
    resumed, expected = train(f"{saving} {SPLIT}", Layout(tensor=2)), one_process()
    for name in ("loss", "grad_norm", *LOGGED):
        assert resumed.values(name) == pytest.approx(expected.values(name)[2:], rel=1e-4)


def unannounced_step(data_iterator, model):
    """It tells nothing of its weights ahead, and it empties its batch."""
    text = None if data_iterator is None else {"text": next(data_iterator).pop("text")}
    tokens, labels, loss_mask, mask, positions = pretrain_gpt.get_batch(text and iter([text]))
    output = model(tokens, positions, mask, labels=labels)
    return output, partial(pretrain_gpt.loss_func, loss_mask)


@slow
def test_weights_that_are_not_announced_are_measured():
    run = train("", Layout(pipeline=2, data=2), forward_step=unannounced_step, gpu="sim")
    assert_same(run, one_process())


class LateMLP(own_blocks.MyMLP):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) if self.calls > 4 else x


@slow
def test_a_term_that_comes_too_late_to_be_weighed_is_refused():
    model = partial(model_provider, mlp=late_mlp)
    with pytest.raises(UsageError, match="from the first step on"):
        train(model=model, forward_step=unannounced_step)


def counting_step(data_iterator, model):
    """Fails if batches are kept after the first, or are read ahead after the first step."""
    if model.training and get_args().consumed_train_samples == 0:
        counting_step.recording = getattr(counting_step, "recording", data_iterator)
        assert not counting_step.recording._batches
    elif model.training:
        assert type(data_iterator).__module__ not in ("itertools", recording.__name__)
    return pretrain_gpt.forward_step(data_iterator, model)


@slow
def test_a_job_without_terms_keeps_no_batches_and_reads_none_ahead():
    assert len(jobs.train(JOB, forward_step=counting_step).losses) == 3


def late_mlp(config, layer):
    return LateMLP(config.hidden_size, layer)


class MyAttention(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.projection = nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x, mask, position_ids):
        x = (self.projection(x) + position_ids.t()[..., None] / 16).transpose(0, 1)[:, None]
        add_loss("activity", x.square().mean())
        return F.scaled_dot_product_attention(x, x, x, ~mask)[:, 0].transpose(0, 1)


class SplitMLP(nn.Module):
    def __init__(self, config, layer, of_a_part=False):
        super().__init__()
        self.up = mpu.ColumnParallelLinear(config.hidden_size, 24, gather_output=False)
        self.down = mpu.RowParallelLinear(24, config.hidden_size, input_is_parallel=True)
        self.of_a_part = of_a_part

    def forward(self, x):
        inner = self.up(x)[0].tanh()
        output = self.down(inner)[0]
        add_loss("activity", (inner if self.of_a_part else output).square().mean())
        return output


def mixed_mlps(config, layer):
    return SplitMLP(config, layer) if layer else own_blocks.my_mlp(config, layer)


@slow
def test_attention_and_split_mlps_on_a_length_that_the_ranks_do_not_divide():
    flags = "--num-layers 2 --seq-length 15 --micro-batch-size 1 --reset-attention-mask"
    model = partial(model_provider, mlp=mixed_mlps, attention=MyAttention)
    job = partial(train, model=model, datasets=partial(samples, length=15))
    assert_same(job(f"{flags} {SPLIT}", Layout(tensor=2)), job(flags))


@slow
def test_a_term_of_one_tensor_ranks_features_is_refused():
    model = partial(model_provider, mlp=partial(SplitMLP, of_a_part=True))
    with pytest.raises(UsageError, match="another value on each tensor rank"):
        train("", Layout(tensor=2), model=model)


def sequence_parallel_mlp(config, layer):
    mlp = SplitMLP(config, layer)
    mlp.up.sequence_parallel = mlp.down.sequence_parallel = True
    return mlp


@slow
def test_a_term_that_would_count_spare_rows_is_refused():
    model = partial(model_provider, mlp=sequence_parallel_mlp)
    flags = f"--seq-length 15 --micro-batch-size 1 {SPLIT}"
    with pytest.raises(UsageError, match="padded for the tensor ranks"):
        train(flags, Layout(tensor=2), model=model, datasets=partial(samples, length=15))


def bert_provider(pre_process, post_process):
    return BertModel(pre_process=pre_process, post_process=post_process, mlp=own_blocks.my_mlp)


@slow
def test_bert_takes_an_mlp_too():
    """Its term is a mean over a microbatch's real tokens, so the microbatches stay the same."""
    job = partial(bert.train, "--num-layers 2 --train-iters 2 " + SPLIT, model=bert_provider)
    run, expected = job(Layout(tensor=2, pipeline=2)), job()
    bert.assert_same_run(run, expected)
    assert run.values("activity") == pytest.approx(expected.values("activity"), rel=1e-4)


@slow
def test_the_terms_count_once_beside_a_teacher_and_in_both_passes_of_mixed_qat(tmp_path):
    saving = f"--train-iters 1 --save-interval 1 --save {tmp_path}"
    jobs.train(f"{JOB} {saving}/teacher")
    flags = f"--distill-teacher {tmp_path}/teacher --distill-alpha 1 --mixed-qat"
    run, expected = train(f"{flags} {saving}/student"), one_process()
    assert_tensors_close(run.gradients, expected.gradients, 3e-2)  # a fifth is rounded to int8
    assert run.values("activity") == pytest.approx(expected.values("activity")[:1], rel=1e-3)
    with pytest.raises(UsageError, match="a block that its script built"):
        train(f"--distill-teacher {tmp_path}/student")


def assigning_provider(pre_process, post_process):
    model = GPTModel()
    for number, layer in enumerate(model.language_model.encoder.layers):
        torch.manual_seed(number)
        layer.mlp = own_blocks.MyMLP(16, number)
    return model


@slow
def test_an_mlp_may_also_be_assigned_to_a_finished_layer():
    job = partial(train, model=assigning_provider)
    run = job(f"--train-iters 1 {SPLIT}", Layout(tensor=2))
    assert_same(run, job("--train-iters 1"))
    assert "TFLOP" not in run.output


class Step(nn.Linear):
    def forward(self, x):
        output = super().forward(x).tanh()
        add_loss("activity", super().forward(output).square().mean())  # after the output was made
        return output


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCAB, 6), nn.Linear(6, VOCAB)
        self.steps = nn.ModuleList(Step(6, 6) for _ in range(4))


def chain_provider(pre_process, post_process):
    chain = Chain()
    return PipelineStage(chain, chain.steps, [chain.table], [chain.head])


def chain_step(data_iterator, model):
    text = next(data_iterator)["text"]

    def loss_func(logits):
        return F.cross_entropy(logits.transpose(1, 2), text[:, 1:]), {}

    return model(text[:, :-1]), loss_func


@slow
def test_the_blocks_of_a_pipeline_stage_add_terms_too():
    flags = "--micro-batch-size 2 --global-batch-size 8 --train-iters 2 --lr 0.01 --eval-iters 1"
    job = partial(own_blocks.train, base=f"{flags} --num-workers 0", datasets=samples)
    job = partial(job, model=chain_provider, forward_step=chain_step)
    expected = job()
    assert expected.losses[0] == pytest.approx(math.log(VOCAB), rel=0.1), "the job's loss alone"
    assert_same(job("--use-torch-fsdp2", Layout(pipeline=2, data=2)), expected)


def own_schedules():
    jobs.initialize("--num-layers 2 --global-batch-size 2")
    (chunk,), optimizer, _ = setup_model_and_optimizer(model_provider)
    step, batches = pretrain_gpt.forward_step, [{"text": TEXT[:2]}]
    forward_backward = schedules.get_forward_backward_func()
    logged = forward_backward(step, iter(batches), [chunk], optimizer, get_timers(), False)
    expected = chunk.gradients.data.clone()
    chunk.zero_grad_buffer()
    loss = schedules.forward_step(step, iter(batches), chunk, None, logged)
    schedules.backward_step(optimizer, None, loss, None)
    torch.testing.assert_close(chunk.gradients.data, expected)
    assert loss.item() == pytest.approx((logged[1]["lm loss"] + logged[0]["activity"].total).item())

    def returning(weight, logged):
        return lambda *inputs: (step(*inputs)[0], lambda losses: (losses.mean(), weight, logged))

    with pytest.raises(UsageError, match="a schedule of your own"):
        schedules.forward_step(returning(2.0, {}), iter(batches), chunk, None, [])
    with pytest.raises(UsageError, match="a name of its own"):
        schedules.forward_step(returning(1.0, {"activity": 0}), iter(batches), chunk, None, [])


@slow
def test_the_public_schedule_functions():
    run_ranks(1, own_schedules)


def test_calls_that_cannot_reach_the_objective():
    mlp, x = own_blocks.MyMLP(4, 0), torch.ones(2, 4, requires_grad=True)
    with pytest.warns(UserWarning, match="outside a step"):
        mlp(x)
    with collecting_losses() as terms:
        with torch.no_grad():  # as a frozen teacher is run
            mlp(x)
        assert not terms
        with pytest.raises(UsageError, match="use_reentrant=False"):
            checkpoint(mlp, x, use_reentrant=True)
        with pytest.raises(UsageError, match="one element"):
            add_loss("activity", x)


@torch.no_grad()
def test_blocks_that_break_the_contract_are_refused():
    with pytest.raises(UsageError, match="cache=False"):
        GPTModel(config=config(), attention=MyAttention)(*batch(), get_key_value=True)
    with pytest.raises(UsageError, match="leaves the positions to Identity"):
        GPTModel(config=config(position_embedding_type="rope"), attention=nn.Identity)
    with pytest.raises(UsageError, match="its input's shape"):
        GPTModel(config=config(), mlp=lambda config, layer: nn.Linear(16, 3))(*batch())
