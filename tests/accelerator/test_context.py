"""Context ranks on the accelerator's path, against one process on the CPU."""

import pytest

from tests.accelerator.test_training import assert_like_the_cpu, run, seen
from tests.support.jobs import Layout

pytestmark = pytest.mark.slow
JOB = """
    --position-embedding-type rope --group-query-attention --num-query-groups 2
    --hidden-dropout 0.1 --reset-attention-mask --window-size 5,0 --window-attn-skip-freq 2
    --global-batch-size 2 --micro-batch-size 2
"""


def on_two_ranks(flags, kind, gpu, **tolerances):
    flags = f"{JOB} {flags} --use-distributed-optimizer"
    result = run("gpt", f"{flags} --cp-comm-type {kind}", Layout(context=2), gpu)
    assert_like_the_cpu(result, expected := run("gpt", flags), gpu, **tolerances)
    for rank in seen(result) if gpu == "sim" else ():
        assert len(rank.waits[1]) == 1 and not rank.unused
    return seen(result), seen(expected)[0]


def test_ranks_that_exchange_heads_train_and_generate_as_the_cpu(gpu):
    ranks, alone = on_two_ranks("", "a2a", gpu)
    assert gpu != "sim" or all(rank.tokens == alone.tokens for rank in ranks)


def test_the_flash_kernel_finds_its_keys_again_after_they_were_freed(gpu):
    """With one sample, what it saves are views of the gathered keys."""
    flags = "--fp16 --loss-scale 64 --kv-channels 16 --micro-batch-size 1 --eval-iters 0"
    on_two_ranks(flags, "all_gather", gpu, losses=3e-3, gradients=1e-2)
