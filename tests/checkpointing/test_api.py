"""The checkpointing functions, called as a script of one's own would."""

from argparse import Namespace
from pathlib import Path

import pytest
import torch
from torch import nn

import pretrain_gpt
from megatron import checkpointing, get_args, mpu
from megatron.errors import UsageError
from megatron.training import get_model
from tests.support.jobs import Layout, initialize
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks


def names_and_versions(root):
    initialize(f"--save {root} --save-interval 1 --num-layers 2 {Layout(pipeline=2).flags}")
    model = get_model(pretrain_gpt.model_provider)
    checkpointing.save_checkpoint(7, model, None, None)
    name = Path(checkpointing.get_checkpoint_name(root, 7))
    assert name.is_file()
    assert (
        name.parent
        == root / "iter_0000007" / f"mp_rank_00_00{mpu.get_pipeline_model_parallel_rank()}"
    )
    assert (
        Path(checkpointing.get_checkpoint_name(root, 7, release=True)).parents[1]
        == root / "release"
    )
    theirs = checkpointing.get_checkpoint_name(REFERENCE / "gpt_run_tp2_pp2/initial", 0, True)
    assert Path(theirs).is_file()
    assert Path(checkpointing.get_checkpoint_tracker_filename(root)).read_text() == "7"
    checkpointing.ensure_directory_exists(root / "a" / "b" / "file")
    assert (root / "a" / "b").is_dir()

    assert checkpointing.get_checkpoint_version() is None
    get_args().teacher = str(root)
    assert checkpointing.load_checkpoint(model, None, None, load_arg="teacher") == 7
    assert checkpointing.get_checkpoint_version() == 3.0

    other_layout = vars(get_args()) | {"pipeline_model_parallel_size": 8}
    checkpointing.check_checkpoint_args(Namespace(**other_layout))
    with pytest.raises(UsageError, match="--num-layers is 2 but the checkpoint has 3"):
        checkpointing.check_checkpoint_args(Namespace(**other_layout | {"num_layers": 3}))


def test_names_and_versions(tmp_path):
    run_ranks(2, names_and_versions, tmp_path)


def strictness_and_old_order(root):
    initialize(f"--save {root} --load {root} --save-interval 1 --num-layers 1")
    [gpt] = get_model(pretrain_gpt.model_provider)
    checkpointing.save_checkpoint(1, [gpt], None, None)

    larger = pretrain_gpt.model_provider()
    larger.head = nn.Linear(2, 2)
    nn.init.zeros_(larger.word_embeddings_weight())
    with pytest.raises(UsageError, match=r"lacks head\.bias and 1 more"):
        checkpointing.load_checkpoint([larger], None, None)
    checkpointing.load_checkpoint([larger], None, None, strict=False)
    assert torch.equal(larger.word_embeddings_weight(), gpt.word_embeddings_weight())

    bias = gpt.module.language_model.encoder.layers[0].self_attention.query_key_value.bias
    current = torch.arange(48.0).view(4, 3, 4)  # [head][q, k, v][width]
    for version, stored in [
        (0, current.transpose(0, 1)),
        (1.0, current.transpose(1, 2)),
        (2.0, current),
    ]:
        bias.data.copy_(stored.flatten())
        checkpointing.fix_query_key_value_ordering([gpt], version)
        assert torch.equal(bias, current.flatten())


def test_strictness_and_old_order(tmp_path):
    run_ranks(1, strictness_and_old_order, tmp_path)


class Stage(nn.Module):
    """A user's stage: both have a `body`, and their tied weights have different names."""

    share_word_embeddings = True

    def __init__(self, pre_process, post_process):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        self.end = "table" if pre_process else "head"
        self.add_module(self.end, nn.Embedding(5, 3))

    def word_embeddings_weight(self):
        return self.get_submodule(self.end).weight

    def set_input_tensor(self, tensor):
        self.input = tensor


def own_stages(root):
    initialize(f"--save {root} --load {root} --save-interval 1 {Layout(pipeline=2).flags}")
    saved, loaded = get_model(Stage), get_model(Stage)
    saved[0].module.body(torch.randn(4, 3))  # moves the running statistics
    checkpointing.save_checkpoint(1, saved, None, None)
    checkpointing.load_checkpoint(loaded, None, None)
    torch.testing.assert_close(loaded[0].state_dict(), saved[0].state_dict(), rtol=0, atol=0)
    return saved[0].module.body[0].weight.detach()


def test_a_users_stages_with_the_same_names_keep_their_own_tensors(tmp_path):
    first, second = run_ranks(2, own_stages, tmp_path).values
    assert not torch.equal(first, second)
