"""Small GPT jobs on the reference data, for tests to run on any layout."""

import json
import shlex
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import pretrain_gpt
from megatron import initialize_megatron, mpu
from megatron.checkpointing.weights import model_pieces
from megatron.training import pretrain
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks

TINY = f"""
    --num-layers 8 --hidden-size 16 --num-attention-heads 4 --seq-length 16
    --max-position-embeddings 16 --micro-batch-size 2 --global-batch-size 16
    --train-iters 4 --lr 0.01 --init-method-std 0.1 --hidden-dropout 0 --attention-dropout 0
    --eval-iters 1 --eval-interval 1000 --log-interval 1 --num-workers 0 --split 8,2,0
    --tokenizer-type GPT2BPETokenizer
    --data-path {shlex.quote(str(REFERENCE / "data/gpt_text_document"))}
    --vocab-file {shlex.quote(str(REFERENCE / "tokenizer/vocab.json"))}
    --merge-file {shlex.quote(str(REFERENCE / "tokenizer/merges.txt"))}
"""
"""Flags that come later override these."""

DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    layers_per_chunk: int | None = None
    context: int = 1
    expert: int = 1
    """It divides data x context, and so adds no ranks."""

    @property
    def ranks(self):
        return self.tensor * self.pipeline * self.data * self.context

    @property
    def flags(self):
        flags = f"--tensor-model-parallel-size {self.tensor}"
        flags += f" --pipeline-model-parallel-size {self.pipeline}"
        if self.layers_per_chunk:
            flags += f" --num-layers-per-virtual-pipeline-stage {self.layers_per_chunk}"
        if self.context > 1:
            flags += f" --context-parallel-size {self.context}"
        if self.expert > 1:
            flags += f" --expert-model-parallel-size {self.expert}"
        return flags

    def __str__(self):
        chunks = f"-by{self.layers_per_chunk}" if self.layers_per_chunk else ""
        others = f"c{self.context}" * (self.context > 1) + f"e{self.expert}" * (self.expert > 1)
        return f"t{self.tensor}p{self.pipeline}d{self.data}{others}{chunks}"


ONE_PROCESS = Layout()


def set_argv(flags="", base=TINY):
    sys.argv = ["test", *shlex.split(f"{base} {flags}")]


def initialize(flags="", base=TINY, **keywords):
    """In a rank: `initialize_megatron` with the tiny job's flags and these."""
    set_argv(flags, base)
    return initialize_megatron(**keywords)


@dataclass
class Run:
    records: list
    output: str
    ranks: list
    """Each rank's first gradients and last weights, as lists of (placement, tensor)."""

    def values(self, name, kind="train"):
        return [record[name] for record in self.records if record["kind"] == kind]

    @property
    def losses(self):
        return self.values("loss")

    @property
    def gradients(self):
        """Of the first step, before clipping, by global name."""
        return assemble(rank["gradients"] for rank in self.ranks)

    @property
    def weights(self):
        return assemble(rank["weights"] for rank in self.ranks)


def assemble(ranks):
    """Whole tensors from each rank's pieces. Copies of an element must be equal bit for bit."""
    whole, seen = {}, {}
    for pieces in ranks:
        for placement, tensor in pieces:
            total = whole.setdefault(placement.name, tensor.new_zeros(placement.shape))
            filled = seen.setdefault(placement.name, torch.zeros(placement.shape, dtype=torch.bool))
            for box, view in placement.views(tensor):
                at = tuple(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))
                assert torch.equal(total[at][filled[at]], view[filled[at]]), placement.name
                total[at], filled[at] = view, True
    assert all(filled.all() for filled in seen.values())
    return whole


def train(flags="", layout=ONE_PROCESS, base=TINY, gpu=None, **providers):
    """Run `pretrain()`. Providers that are not given are those of `pretrain_gpt.py`."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        argv = shlex.split(f"{base} {layout.flags} {flags} --metrics-file {metrics}")
        outcome = run_ranks(layout.ranks, _pretrain, argv, gpu=gpu, **providers)
        records = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Run(records, outcome.output, outcome.values)


def _pretrain(
    argv,
    datasets=pretrain_gpt.train_valid_test_datasets_provider,
    model=pretrain_gpt.model_provider,
    forward_step=pretrain_gpt.forward_step,
    prepare=None,
    afterwards=lambda chunks: None,
):
    from megatron.optimizer import MegatronOptimizer

    chunks, gradients, step = [], [], MegatronOptimizer.step

    def provide(pre_process, post_process):
        number = mpu.get_virtual_pipeline_model_parallel_rank() or 0
        chunks[number:] = [model(pre_process=pre_process, post_process=post_process)]
        return chunks[-1]

    def record_and_step(optimizer):
        if optimizer.steps == 0:
            scale = optimizer.get_loss_scale().item()
            pieces = optimizer.gradient_pieces(model_pieces(chunks))
            gradients[:] = [(place, gradient.cpu() / scale) for place, gradient in pieces]
        return step(optimizer)

    MegatronOptimizer.step = record_and_step
    if prepare is not None:
        prepare()
    sys.argv = ["pretrain_gpt.py", *argv]
    with suppress(SystemExit):
        pretrain(datasets, provide, forward_step)
    weights = [
        (place, tensor.detach().to("cpu", copy=True)) for place, tensor in model_pieces(chunks)
    ]
    return {"gradients": gradients, "weights": weights, "afterwards": afterwards(chunks)}


def assert_tensors_close(actual, expected, tolerance=1e-4):
    """Each tensor agrees to within `tolerance` of its own largest element."""
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, tensor in expected.items():
        scale = tensor.abs().max().item()
        error = (actual[name].double() - tensor.double()).abs().max().item()
        assert error <= tolerance * scale, f"{name} is off by {error:.2g}, in {scale:.2g}"


def assert_same_run(run, expected, tolerance=1e-4):
    assert_tensors_close(run.gradients, expected.gradients, tolerance)
    for name, kind in [("loss", "train"), ("grad_norm", "train"), ("loss", "valid")]:
        assert run.values(name, kind) == pytest.approx(expected.values(name, kind), rel=tolerance)
    assert run.weights  # which checks that all copies of a weight are still equal bit for bit
