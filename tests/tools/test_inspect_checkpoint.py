import re
import shutil

import pytest
import torch

from megatron.tools.inspect_checkpoint import main
from tests.conversion.support import flip_a_byte
from tests.storage.helpers import save, unzipped, whole
from tests.support.paths import REFERENCE

METADATA = {
    "args": {"num_layers": 3},
    "consumed_train_samples": 1200,
    "consumed_valid_samples": 8,
    "optimizer": {"type": "adam", "step": 9},
    "lr_scheduler": None,
}


@pytest.fixture
def ours(tmp_path):
    ranks = [
        whole({"model/w": torch.ones(32, 48, dtype=torch.bfloat16)}),
        whole({"model/b": torch.ones(100)}),
        whole({"exp_avg/w": torch.ones(32, 48)}),
    ]
    for iteration in (5, 10):
        save(tmp_path, ranks, iteration, METADATA | {"iteration": iteration})
    return tmp_path


@pytest.fixture
def theirs(tmp_path):
    return shutil.copytree(REFERENCE / "gpt_run_tp2_pp2/initial", tmp_path / "run")


def lines(capsys, *arguments):
    main(list(map(str, arguments)))
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def named_as_damaged(capsys, root):
    with pytest.raises(SystemExit) as stop:
        main([str(root)])
    assert stop.value.code == 1
    return re.findall(r"damaged: (\S+)", capsys.readouterr().err)


def test_our_format(ours, capsys):
    assert set(lines(capsys, ours)) >= {
        "format megatron, version 2",
        "iteration 10",
        "training samples 1,200",
        "validation samples 8",
        "optimizer type=adam, step=9",
        "saves in the folder iter_0000005, iter_0000010",
        "num_layers 3",
        "model/w [32, 48] bfloat16 3.0 KiB",
        "model/b [100] float32 400 B",
        "model 2 tensors 1,636 elements 3.4 KiB",
        "all 3 tensors 3,172 elements 9.4 KiB",
        "Verified: every byte matches its checksum.",
    }


def test_another_save(ours, capsys):
    assert "iteration 5" in lines(capsys, ours, "--ckpt-step", 5)
    assert "iteration 5" in lines(capsys, ours / "iter_0000005")


def test_every_damaged_shard_is_named(ours, capsys):
    first, _, last = sorted(ours.glob("iter_0000010/*/*.safetensors"))
    flip_a_byte(first)
    last.unlink()
    assert named_as_damaged(capsys, ours) == [str(first), str(last)]


def test_a_damaged_manifest_is_named(ours, capsys):
    flip_a_byte(manifest := ours / "iter_0000010/manifest.json")
    assert named_as_damaged(capsys, ours) == [str(manifest)]


def test_v25s_format(theirs, capsys):
    output = lines(capsys, theirs)
    assert "format v2.5, version 3.0" in output and "tensor_model_parallel_size 2" in output
    table = "model/language_model.embedding.word_embeddings.weight [768, 32] float32 96.0 KiB"
    assert table in output
    assert output[-1].startswith("Verified: every rank's file opens and matches its zip checksums")


@pytest.mark.parametrize("cut", [0, 2], ids=["cannot be opened", "can be opened"])
def test_every_damaged_rank_file_is_named(theirs, capsys, cut):
    files = sorted(theirs.rglob("*.pt"))
    files[cut].write_bytes(files[cut].read_bytes()[:5000])
    flip_a_byte(files[3])
    assert named_as_damaged(capsys, theirs) == [str(files[cut]), str(files[3])]


def test_the_last_tensor_rank_is_missed(theirs, capsys):
    files = sorted(theirs.glob("*/mp_rank_01_*/*.pt"))
    for path in files:
        shutil.rmtree(path.parent)
    assert named_as_damaged(capsys, theirs) == list(map(str, files))


@unzipped
def test_files_without_checksums_are_not_called_verified(theirs, capsys):
    path = min(theirs.rglob("*.pt"))
    torch.save(torch.load(path, weights_only=False), path, _use_new_zipfile_serialization=False)
    output = lines(capsys, theirs)
    assert f"{path} opens; no checksums" in output and output[-1].startswith("Partly verified")
