import os
import subprocess
import sys

import pytest
import torch

from megatron.arguments.run_checks import lr_schedule_lengths
from tests.support.paths import REFERENCE, ROOT


def test_derived_values(parse, capsys):
    args = parse(
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 3", ranks=24, rank=5
    )
    assert (args.rank, args.world_size, args.data_parallel_size) == (5, 24, 4)
    assert (args.global_batch_size, args.ffn_hidden_size, args.kv_channels) == (8, 192, 4)
    assert (args.encoder_seq_length, args.dataloader_type) == (16, "single")
    assert args.virtual_pipeline_model_parallel_size is None
    assert args.padded_vocab_size is args.trained_vocab_size is args.local_rank is None
    assert capsys.readouterr() == ("", "")


def test_given_sizes_are_not_derived(parse):
    args = parse(
        "--num-layers 1 --hidden-size 50 --num-attention-heads 4 --max-position-embeddings 9 "
        "--micro-batch-size 1 --kv-channels 8 --ffn-hidden-size 7 --encoder-seq-length 9",
        base="",
    )
    assert (args.kv_channels, args.ffn_hidden_size, args.seq_length) == (8, 7, 9)


@pytest.mark.parametrize(
    ("flags", "dtype", "fp32_buffer"),
    [
        ("", torch.float32, False),
        ("--fp16", torch.float16, False),
        ("--fp16 --accumulate-allreduce-grads-in-fp32", torch.float16, True),
        ("--bf16", torch.bfloat16, True),
    ],
)
def test_precision(parse, flags, dtype, fp32_buffer):
    args = parse(flags)
    assert args.params_dtype is dtype
    assert args.accumulate_allreduce_grads_in_fp32 is fp32_buffer
    assert args.use_contiguous_buffers_in_ddp is fp32_buffer


def test_two_stages_interleave_in_bf16_with_torchs_ddp(parse):
    args = parse(
        "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 "
        "--global-batch-size 4 --bf16 --DDP-impl torch",
        ranks=2,
    )
    assert args.virtual_pipeline_model_parallel_size == 3


@pytest.mark.parametrize("flag", ["--local_rank 3", "--local-rank=3"])
def test_local_rank_in_both_spellings(parse, flag):
    assert parse(flag, ranks=4, rank=3).local_rank == 3


@pytest.mark.slow
def test_an_existing_process_group_wins_over_the_environment():
    script = (
        "import torch.distributed as dist\n"
        "from megatron.arguments import parse_args\n"
        "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "args = parse_args()\n"
        "print('place', args.rank, args.world_size)"
    )
    flags = (REFERENCE / "gpt_run_blend" / "flags.txt").read_text().split()
    env = {**os.environ, "RANK": "3", "WORLD_SIZE": "4"}
    command = [sys.executable, "-c", script, *flags]
    assert "place 0 1" in subprocess.check_output(
        command, env=env, cwd=ROOT, text=True, timeout=120
    )


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ("--train-iters 100", (0, 200)),
        ("--train-iters 100 --lr-warmup-iters 5 --lr-decay-iters 50", (10, 100)),
        ("--train-iters 101 --lr-warmup-fraction 0.25", (50.5, 202)),
        ("--train-samples 99 --lr-warmup-samples 7", (7, 99)),
        ("--train-samples 99 --lr-decay-samples 50 --lr-warmup-fraction 0.5", (25, 50)),
    ],
)
def test_schedule_lengths(parse, flags, lengths):
    args = parse(flags)
    assert lr_schedule_lengths(args) == lengths
    args.train_iters = args.train_iters or 49  # as training derives it
    assert lr_schedule_lengths(args) == lengths
