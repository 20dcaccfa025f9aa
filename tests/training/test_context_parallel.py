"""Whole runs with context ranks, and a run that goes on with a longer context."""

import json
import re
import shlex
from functools import cache

import pytest
import torch

from megatron.arguments import parse_args
from megatron.errors import UsageError
from megatron.reductions import Sum
from megatron.runtime.launch import as_first_of
from megatron.tools import evaluate
from pretrain_gpt import forward_step
from tests.bert import support as bert
from tests.checkpointing.test_resume import in_folder, joined, print_samples, samples_of
from tests.datasets.support import counting_documents, write_data
from tests.diagnostics.test_verify_layout import verify
from tests.own_jobs import own_blocks
from tests.support.jobs import DROPOUT, TINY, Layout, assert_same_run, train
from tests.support.paths import ROOT
from tests.support.ranks import run_ranks
from tests.training import v25_style_script
from tests.training.test_compile import as_written
from tests.training.test_mixes import BASE

slow = pytest.mark.slow
SHORT = "--num-layers 2 --global-batch-size 4 --train-iters 3"
JOB = f"""
    {SHORT} {DROPOUT} --reset-attention-mask --reset-position-ids --eod-mask-loss --optimizer muon
    --position-embedding-type rope --group-query-attention --num-query-groups 2
    --window-size 5,0 --window-attn-skip-freq 2
"""
A2A = "--cp-comm-type a2a"
one_process = cache(train)


def flops_per_token(run, ranks):
    """As the log's last line has them."""
    tokens, flops = re.findall(r"tokens/s: (\S+) \| TFLOP/s per rank: (\S+)", run.output)[-1]
    return ranks * float(flops) * 1e12 / float(tokens)


@slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (Layout(context=2, tensor=2), f"{A2A} --sequence-parallel --use-distributed-optimizer"),
        (Layout(context=2, pipeline=2), "--pipeline-schedule zero-bubble"),
        (Layout(context=2, data=2), "--use-torch-fsdp2 --recompute-granularity full"),
    ],
    ids=str,
)
def test_context_ranks_beside_the_other_axes_equal_one_process(layout, options):
    run = train(f"{JOB} {options} --check-replicas-interval 1", layout)
    assert_same_run(run, one_process(JOB))
    assert run.values("consumed_tokens") == [64, 128, 192]
    alone = flops_per_token(one_process(JOB), 1)
    assert flops_per_token(run, layout.ranks) == pytest.approx(alone, rel=0.05)


@slow
def test_a_run_resumes_with_any_other_size_and_is_scored_with_one(tmp_path):
    flags = f"{JOB} {in_folder(tmp_path)} --use-distributed-optimizer --exit-interval 1"
    runs = [train(flags, Layout(context=size)) for size in (4, 1, 2)]
    assert joined(runs, "loss") == pytest.approx(one_process(JOB).losses, rel=1e-4)

    (tmp_path / "text").write_text("The old harbour was rebuilt after the storm. " * 3)
    for size in (1, 2):
        flags = f"--load {tmp_path} --input {tmp_path}/text --metrics-file {tmp_path}/scores"
        run_ranks(size, evaluate.main, shlex.split(f"{flags} --context-parallel-size {size}"))
    alone, split = map(json.loads, (tmp_path / "scores").read_text().splitlines())
    assert split["tokens"] == alone["tokens"] and split["loss"] == pytest.approx(alone["loss"])


@slow
def test_experts_are_recomputed_alike_where_a_rank_has_no_token():
    """BERT's last layer has only the masked tokens, and without rows no region is compiled."""
    flags = "--num-layers 1 --train-iters 1 --micro-batch-size 1 --mask-prob 0.05 --eval-iters 0"
    flags += " --num-experts 2 --hidden-dropout 0.1 --recompute-granularity full"
    run = bert.train(f"{flags} --compile", Layout(context=2, expert=2), prepare=as_written)
    assert_same_run(run, bert.train(flags))


def counting_samples(data_iterator, model):
    output, loss_func = forward_step(data_iterator, model)
    loss, weight, logged = loss_func(output)
    return output, lambda _: (loss, weight, logged | {"samples": Sum(len(output))})


@slow
def test_added_losses_and_sums_are_logged_as_in_one_process():
    # Adam would make a whole step of the rounding in one gradient, which is all but 0 here.
    flags = f"{SHORT} --eod-mask-loss --seq-length 13 --optimizer sgd --lr 0.1"
    layouts = Layout(), Layout(context=2)
    alone, run = (own_blocks.train(flags, each, forward_step=counting_samples) for each in layouts)
    assert_same_run(run, alone)
    for kind in ("train", "valid"):
        assert run.values("activity", kind) == pytest.approx(alone.values("activity", kind))
        assert run.values("samples", kind) == alone.values("samples", kind) != []


@slow
def test_a_v25_script_with_a_head_of_its_own_passes_verify_layout():
    flags = f"{TINY} {SHORT} {DROPOUT} --experiment a --metrics-file lines --reset-attention-mask"
    status, output = verify(ROOT / v25_style_script.__file__, f"{flags} --context-parallel-size 2")
    assert status == 0 and "data 1 x context 2" in output, output


def foreign_model(pre_process, post_process):
    return torch.nn.Linear(2, 2)


@slow
def test_a_model_that_cannot_split_its_sequences_is_refused():
    with pytest.raises(UsageError, match="--context-parallel-size acts on this package's"):
        train(SHORT, Layout(context=2), model=foreign_model)


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--context-parallel-size 2", 3, "needs a multiple of 2 ranks"),
        (f"--context-parallel-size 8 {A2A}", 8, r"4 heads(.|\n)*size that fits: 1, 2, 4"),
        ("--context-parallel-size 16", 16, "Any length from 32 on fits"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(flags, ranks, message):
    with as_first_of(ranks), pytest.raises(UsageError, match=message):
        parse_args(argv=shlex.split(f"{TINY} {flags}"))


@slow
@pytest.mark.parametrize("order", ["single", "cyclic"])
def test_a_longer_context_goes_on_with_the_unread_text(tmp_path, order):
    data = write_data(tmp_path / "text", counting_documents([256, 1, 256]))
    flags = f"{in_folder(tmp_path / 'run')} --train-data-path {data} --dataloader-type {order}"
    flags += " --position-embedding-type rope --exit-interval 2 --train-iters 4"
    flags += " --lr 0.03 --lr-decay-style linear --lr-warmup-fraction 0.25"
    first = train(flags, base=BASE, forward_step=print_samples)
    flags += " --seq-length 64 --max-position-embeddings 64 --rotary-base 500000"
    second = train(f"{flags} --global-batch-size 2", base=BASE, forward_step=print_samples)
    assert joined([first, second], "learning_rate") == pytest.approx([0, 0.03, 0.02, 0.01])
    assert sorted(t for sample in samples_of(first, second) for t in sample[:-1]) == [*range(512)]
    assert joined([first, second], "consumed_tokens") == [128, 256, 384, 512]
    assert f"1.00  {data}" in second.output


@slow
def test_learned_positions_grow_on_a_resume(tmp_path):
    flags = f"{SHORT} {in_folder(tmp_path)} --weight-decay 0 --exit-interval 1"
    table = "language_model.embedding.position_embeddings.weight"
    whole, _ = train(f"{SHORT} --weight-decay 0 --exit-interval 2"), train(flags)
    flags += " --max-position-embeddings 32 --use-distributed-optimizer"
    grown = train(flags, Layout(context=2)).weights[table]
    assert len(grown) == 32 and grown[16:].std() > 0.05
    torch.testing.assert_close(grown[:16], whole.weights[table], atol=1e-5, rtol=0)
