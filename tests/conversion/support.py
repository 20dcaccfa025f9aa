"""Running the converter, and reading what it wrote without going through it."""

import shlex

import pytest
import torch

from megatron import storage
from megatron.checkpointing import load_checkpoint
from megatron.model import GPTModel
from megatron.tools import convert_checkpoint
from tests.storage.helpers import read
from tests.support.jobs import initialize

EMBEDDINGS = "model/language_model.embedding.word_embeddings.weight"


def convert(load, save, to, flags=""):
    convert_checkpoint.main(["--load", str(load), "--save", str(save), "--to", to, *flags.split()])
    return save


def quoted(path):
    return shlex.quote(str(path))


def rank_files(root):
    """By rank folder. The files are the tests' own, so PyTorch's full unpickler is safe."""
    paths = root.glob("*/mp_rank_*/model_optim_rng.pt")
    return {path.parent.name: torch.load(path, weights_only=False) for path in paths}


def stored(root):
    """A checkpoint's tensors, in their own types, and its metadata."""
    with storage.open_checkpoint(root) as checkpoint:
        tensors = {n: read(checkpoint, n, checkpoint.dtype(n)) for n in checkpoint.shapes}
        return tensors, checkpoint.metadata


def snapshot(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def refusal(capsys, load, save, to, flags=""):
    """What the converter says as it fails, leaving nothing behind."""
    before = set(save.parent.rglob("*"))
    with pytest.raises(SystemExit, match="1"):
        convert(load, save, to, flags)
    assert set(save.parent.rglob("*")) == before
    return capsys.readouterr().err


def logits_in_rank(flags, tokens, positions):
    """Of the model that the flags load, on a single stage."""
    initialize(flags, base="")
    model = GPTModel(parallel_output=False).eval()
    load_checkpoint([model], None, None)
    with torch.no_grad():
        return model(tokens, positions, None)[..., : model.vocab_size]
