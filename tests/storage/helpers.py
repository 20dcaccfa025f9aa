"""Saving and reading whole tensors, and writing files the way v2.5 does."""

import io
import pickle
from argparse import Namespace

import pytest
import torch

from megatron.runtime.placement import Placement
from megatron.storage import publishing
from megatron.storage.folders import iteration_folder
from megatron.storage.publishing import write_tracker
from megatron.storage.writer import write_manifest, write_shard


def _loads_unzipped_files():
    torch.save({}, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


unzipped = pytest.mark.skipif(
    not _loads_unzipped_files(), reason="this PyTorch refuses the format from before 1.6"
)


def stage(final, ranks, metadata=None):
    """Write one list of (placement, tensor) for each rank, up to the commit."""
    publishing.prepare_staging(final)
    folder = publishing.staging_folder(final)
    records = [
        write_shard(folder, f"mp_rank_00/shard_{rank:05d}.safetensors", pieces)
        for rank, pieces in enumerate(ranks)
    ]
    write_manifest(folder, records, metadata or {})


def save(root, ranks, iteration=1, metadata=None):
    final = iteration_folder(root, iteration)
    stage(final, ranks, metadata)
    publishing.commit(final)
    write_tracker(root, iteration)
    return final


def whole(tensors):
    return [(Placement.whole(name, tensor.shape), tensor) for name, tensor in tensors.items()]


def read(checkpoint, name, dtype=torch.float32):
    tensor = torch.ones(checkpoint.shapes[name], dtype=dtype)
    checkpoint.read_into(Placement.whole(name, tensor.shape), tensor)
    return tensor


def read_all(checkpoint):
    return {name: read(checkpoint, name) for name in checkpoint.shapes}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def save_legacy(root, ranks, args=None, **save_options):
    """Write iteration 10 from {rank folder's suffix: entries}, where None removes an entry."""
    for suffix, entries in ranks.items():
        state = {"iteration": 10, "checkpoint_version": 3.0, "args": args and Namespace(**args)}
        state = {key: value for key, value in (state | entries).items() if value is not None}
        path = root / "iter_0000010" / f"mp_rank_{suffix}" / "model_optim_rng.pt"
        path.parent.mkdir(parents=True)
        torch.save(state, path, **save_options)
    (root / "latest_checkpointed_iteration.txt").write_text("10")
    return path
