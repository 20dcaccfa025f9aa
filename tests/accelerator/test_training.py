"""Whole runs on the accelerator's path, against one process on the CPU."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

from megatron import generation, mpu, storage
from megatron.checkpointing.weights import of_kind
from megatron.mpu import groups
from megatron.pipeline import passes
from megatron.runtime import device
from megatron.runtime.placement import Placement
from megatron.training import loop
from tests import simulator
from tests.bert import support as bert
from tests.own_jobs import awkward
from tests.support import jobs
from tests.support.jobs import DROPOUT, ONE_PROCESS, Layout, assert_tensors_close

pytestmark = pytest.mark.slow

JOB = "--num-layers 2 --global-batch-size 8 --train-iters 3 --log-interval 100 --split 9,1,0"
TRAIN = {"gpt": jobs.train, "bert": bert.train}
LLAMA = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention
    --num-query-groups 2 --kv-channels 16 --eod-mask-loss --log-num-zeros-in-grad --optimizer lamb
"""
DEEP = "--num-layers 4"
MUON = "--optimizer muon --embedding-lr-multiplier 3"
GLOO = "--distributed-backend gloo"
HYBRID = "--use-torch-fsdp2 --data-parallel-shard-size 2"
OFFLOAD = "--optimizer-cpu-offload"
ZERO_BUBBLE = "--pipeline-schedule zero-bubble"


@dataclass
class Seen:
    """What one rank has seen of its run."""

    device: str
    tokens: list | None
    waits: list
    """The host's, in each step."""
    operations: list
    """In each step, for each communicator's ranks, the names of its operations."""
    unused: list
    """The ranks of the communicators that were first used after the first step had begun."""


_marks = []


def mark():
    counts = [len(each.operations) for each in simulator.nccl.communicators]
    _marks.append((len(simulator.host_waits), counts))


def mark_each_step():
    take_step = loop.take_step
    loop.take_step = lambda *arguments: (mark(), take_step(*arguments))


def look_back(chunks):
    tokens = None
    if hasattr(chunks[0], "regularizers") and not hasattr(chunks[0], "add_binary_head"):
        prompts = [generation.Prompt((5, 6, 7)), generation.Prompt((9,))]
        limits = generation.Limits(max_new_tokens=3, max_length=16, vocab_size=500)
        completions = generation.generate(chunks, prompts, limits, generation.Sampling(top_k=9))
        tokens = [completion.tokens for completion in completions]
    waits, operations, communicators = [], [], simulator.nccl.communicators
    for (first, starts), (last, ends) in pairwise(_marks):
        waits.append(simulator.host_waits[first:last])
        spans = zip(communicators, starts, ends, strict=True)
        operations.append([(each.ranks, each.operations[a:b]) for each, a, b in spans if b > a])
    before = [*_marks[0][1], *[0] * len(communicators)]
    unused = [each.ranks for each, count in zip(communicators, before, strict=False) if not count]
    return Seen(device.current().type, tokens, waits, operations, unused)


def run(model, flags="", layout=ONE_PROCESS, gpu=None):
    if gpu == "cuda" and GLOO not in flags and torch.cuda.device_count() < layout.ranks:
        flags += f" {GLOO}"  # with which ranks can share a GPU
    if layout.pipeline == layout.data == 1:
        flags = f"--micro-batch-size 4 {flags}"  # The simulator's cost is by the operation.
    return TRAIN[model](
        f"{JOB} {flags}", layout, gpu=gpu, prepare=mark_each_step, afterwards=look_back
    )


reference = cache(run)


def seen(result):
    return [rank["afterwards"] for rank in result.ranks]


def assert_like_the_cpu(result, expected, gpu, losses=1e-5, gradients=1e-4):
    looser = 1 if gpu == "sim" else 10  # a real GPU has other kernels
    assert {rank.device for rank in seen(result)} == {gpu}
    assert_tensors_close(result.gradients, expected.gradients, looser * gradients)
    for kind in ("train", "valid"):
        wanted = pytest.approx(expected.values("loss", kind), abs=looser * losses, rel=0)
        assert result.values("loss", kind) == wanted
    norms = pytest.approx(expected.values("grad_norm"), rel=looser * gradients)
    assert result.values("grad_norm") == norms
    assert result.weights  # which checks that all copies of a weight are equal


def assert_saved(folder, weights):
    with storage.open_checkpoint(folder) as checkpoint:
        for name, weight in weights.items():
            stored = torch.empty_like(weight)
            checkpoint.read_into(of_kind("model", Placement.whole(name, weight.shape)), stored)
            assert torch.equal(stored, weight), name


CASES = [
    ("gpt", "", "", ONE_PROCESS),
    ("gpt", "--hidden-dropout 0.1", "--sequence-parallel", Layout(tensor=2, pipeline=2)),
    ("gpt", DEEP, f"--use-distributed-optimizer {OFFLOAD}", Layout(1, 2, 2, layers_per_chunk=1)),
    ("gpt", DEEP, f"{ZERO_BUBBLE} --checkpoint-activations", Layout(pipeline=3)),
    ("gpt", "", HYBRID, Layout(data=4)),
    ("gpt", "", f"{GLOO} --sequence-parallel", Layout(tensor=2, pipeline=2)),
    ("gpt", "", f"{GLOO} --use-torch-fsdp2", Layout(data=2)),
    ("gpt", LLAMA, "--use-distributed-optimizer", Layout(tensor=2, data=2)),
    ("gpt", MUON, "--use-torch-fsdp2", Layout(tensor=2, data=2)),
    ("gpt", MUON, "", Layout(data=2)),
    ("bert", "", OFFLOAD, ONE_PROCESS),
    ("bert", "", f"--sequence-parallel {ZERO_BUBBLE}", Layout(tensor=2, pipeline=2)),
    ("bert", DEEP, "--use-distributed-optimizer", Layout(1, 2, 2, layers_per_chunk=1)),
    ("bert", "", "--use-torch-fsdp2", Layout(pipeline=2, data=2)),
]


@pytest.mark.parametrize(
    ("model", "job", "flags", "layout"), CASES, ids=[f"{c[0]} {c[3]} {c[2]}" for c in CASES]
)
def test_a_layout_trains_saves_and_generates_as_the_cpu(gpu, model, job, flags, layout, tmp_path):
    saving = f"--async-save --save {tmp_path} --save-interval 100"
    result, expected = run(model, f"{job} {flags} {saving}", layout, gpu), reference(model, job)
    assert_like_the_cpu(result, expected, gpu)
    assert_saved(tmp_path, result.weights)
    if gpu == "cuda":
        return
    for rank in seen(result):
        assert rank.tokens == seen(expected)[0].tokens
        if GLOO in flags:
            continue
        assert len(rank.waits[1]) == 1, "a steady step waits once, for the gradient's norm"
        assert not rank.unused, "NCCL must take its memory before the first step"
        names = {name for _, names in rank.operations[1] for name in names}
        assert not any("list" in name for name in names), "which costs NCCL a copy"


def test_hybrid_sharding_crosses_shard_groups_once_in_a_step():
    def between_copies(batch):
        flags = f"{HYBRID} --num-layers 1 --micro-batch-size 1 --global-batch-size {batch}"
        result = run("gpt", f"{flags} --eval-iters 0", Layout(data=4), "sim")
        return [names for ranks, names in seen(result)[0].operations[1] if ranks == [0, 2]]

    assert between_copies(12) == between_copies(4) != []


@pytest.mark.parametrize("model", TRAIN)
def test_default_dropout_resumes_from_a_background_save(gpu, model, tmp_path):
    flags, layout = f"{DROPOUT} --global-batch-size 4 --deterministic-mode", Layout(pipeline=2)
    saving = f"{flags} --async-save --save {tmp_path} --load {tmp_path} --save-interval 100"
    unbroken = run(model, f"{flags} --checkpoint-activations", layout, gpu)
    run(model, f"{saving} --exit-interval 1", layout, gpu)
    resumed = run(model, saving, layout, gpu)
    assert resumed.losses == unbroken.losses[1:]
    assert_tensors_close(resumed.weights, unbroken.weights, tolerance=0)


@pytest.mark.parametrize(
    ("flags", "losses", "gradients"),
    [("--bf16", 5e-2, 0.1), (f"--fp16 --initial-loss-scale 1024 {OFFLOAD}", 1e-2, 2e-2)],
)
def test_16_bits_stay_near_the_cpu(gpu, flags, losses, gradients):
    result = run("gpt", flags, gpu=gpu)
    assert_like_the_cpu(result, reference("gpt", ""), gpu, losses, gradients)
    assert gpu == "cuda" or len(seen(result)[0].waits[1]) == 1


@pytest.mark.parametrize(("flags", "waits"), [("--bf16", 1), (f"--bf16 {OFFLOAD}", 2)])
def test_muon_in_16_bits_stays_near_the_cpu(gpu, flags, waits):
    """Offloaded, the host also waits for the orthogonalized updates."""
    result = run("gpt", f"{MUON} {flags}", Layout(tensor=2), gpu)
    assert_like_the_cpu(result, reference("gpt", MUON), gpu, losses=5e-2, gradients=0.1)
    assert gpu == "cuda" or len(seen(result)[0].waits[1]) == waits


def test_a_plain_module_equals_the_cpu(gpu):
    flags = GLOO if gpu == "cuda" else ""
    result, expected = awkward.train(flags, Layout(pipeline=2), gpu=gpu), awkward.train()
    assert result.losses == pytest.approx(expected.losses, rel=1e-3)
    assert_tensors_close(result.gradients, expected.gradients, 1e-2)


def check_batches_reach_the_tensor_ranks():
    jobs.initialize("--tensor-model-parallel-size 2")
    here = device.current()
    for batch in (torch.arange(6).view(2, 3), torch.ones(2, 3), torch.arange(3, device=here)):
        data = {"x": batch} if dist.get_rank() == 0 else None
        arrived = mpu.broadcast_data(["x"], data, batch.dtype)["x"]
        assert arrived.device == here and torch.equal(arrived.cpu(), batch.cpu())
    assert groups.get_tensor_model_parallel_group().bound_device_id == here


def test_batches_of_any_type_and_device_reach_the_tensor_ranks():
    jobs.run_ranks(2, check_batches_reach_the_tensor_ranks, gpu="sim")


@pytest.mark.gpu
def test_compiled_layers_equal_the_cpu():
    assert_like_the_cpu(run("gpt", "--compile", gpu="cuda"), reference("gpt", ""), "cuda")


def forbid_waits_within_a_microbatch():
    def strict(method):
        def call(*args):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*args)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    passes._Stages.forward = strict(passes._Stages.forward)
    passes._Stages.backward = strict(passes._Stages.backward)


@pytest.mark.gpu
@pytest.mark.parametrize("model", TRAIN)
def test_cuda_sees_no_wait_within_a_microbatch(model):
    flags = f"{JOB} {DROPOUT} --bf16 --eval-iters 0"
    assert (
        len(TRAIN[model](flags, gpu="cuda", prepare=forbid_waits_within_a_microbatch).losses) == 3
    )
