"""The two-tower model: its start from BERT, its layouts and its checkpoints."""

from functools import partial

import pytest
import torch

from examples import train_retriever
from megatron.checkpointing import load_biencoder_checkpoint
from megatron.errors import UsageError
from megatron.inference import load_model
from megatron.model.biencoder_model import biencoder_model_provider, retrieval_scores
from tests.bert import support
from tests.bert.support import JOB, TINY, WORDPIECE, assert_same_run
from tests.bert.test_huggingface import BATCH, saved
from tests.conversion.support import convert, stored
from tests.support.jobs import Layout, initialize
from tests.support.ranks import run_ranks

SHARED = "--biencoder-shared-query-context-model"
train = partial(
    support.train,
    base=f"{JOB} --use-checkpoint-args",
    datasets=train_retriever.datasets_provider,
    model=biencoder_model_provider,
    forward_step=train_retriever.forward_step,
)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    theirs = saved("bert", folder / "theirs")
    return convert(folder / "theirs", folder / "ours", "megatron", WORDPIECE), theirs


@pytest.fixture(scope="module")
def trained(bert, tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    flags = f"--bert-load {bert[0]} --biencoder-projection-dim 6 --save-interval 2"
    return root, flags, train(f"{flags} --save {root} --load {root}")


def embed(folder):
    [model] = load_model(argv=["--load", str(folder)], kinds=["biencoder"])
    tokens, mask, types = BATCH["text"], BATCH["padding_mask"], BATCH["types"]
    return model(tokens[:2], mask[:2], types[:2], tokens, mask, types)


@pytest.mark.slow
def test_the_towers_start_as_berts_body(bert, tmp_path):
    train(f"--bert-load {bert[0]} --lr 0 --train-iters 1 --save {tmp_path} --save-interval 1")
    [(queries, contexts)] = run_ranks(1, embed, tmp_path).values
    expected = bert[1].bert(BATCH["text"], BATCH["padding_mask"], BATCH["types"])[0][:, 0]
    torch.testing.assert_close(contexts, expected)
    torch.testing.assert_close(queries, expected[:2])


@pytest.mark.slow
def test_a_saved_run_resumes_and_does_not_start_from_bert_again(trained):
    root, flags, run = trained
    resumed = train(f"{flags} --load {root} --ckpt-step 2")
    assert resumed.losses == run.losses[2:] and "start from the BERT" not in resumed.output


@pytest.mark.slow
@pytest.mark.parametrize("shared", ["", SHARED])
def test_layouts_agree(bert, shared):
    flags = f"--bert-load {bert[0]} {shared}"
    run = train(f"{flags} --sequence-parallel", Layout(tensor=2, pipeline=2))
    # A vector that is added to every context changes no choice, so its gradient is rounding noise.
    noise = "context_model.language_model.encoder.layers.1.post_mlp_layernorm.bias"
    assert_same_run(run, train(flags), except_for=noise)
    assert all(name.startswith("shared_model.") for name in run.weights) == bool(shared)


def load_towers(root, built, asked):
    initialize(f"{JOB} --load {root} --use-checkpoint-args --retriever-score-scaling", base="")
    assert retrieval_scores(torch.ones(1, 6), torch.ones(1, 6)) == 6 / 16**0.5
    [model] = load_biencoder_checkpoint([biencoder_model_provider(**built)], **asked)
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("built", "asked", "loaded"),
    [
        ({}, {}, {"query_model", "context_model"}),
        ({}, {"only_query_model": True}, {"query_model"}),
        ({"only_context_model": True}, {"only_context_model": True}, {"context_model"}),
    ],
)
def test_both_towers_or_either_are_loaded(trained, built, asked, loaded):
    [weights], tensors = (
        run_ranks(1, load_towers, trained[0], built, asked).values,
        stored(trained[0])[0],
    )
    assert {name.partition(".")[0] for name in weights} >= loaded
    for name, weight in weights.items():
        if name.endswith("weight"):
            expected = tensors[f"model/{name}"]
            is_loaded = torch.equal(weight[: len(expected)], expected)
            assert is_loaded == (name.partition(".")[0] in loaded), name


@pytest.mark.slow
def test_mistakes(bert, trained, tmp_path):
    with pytest.raises(UsageError, match=r"--bert-load .* holds no checkpoint"):
        train(f"--bert-load {tmp_path}", base=TINY)
    with pytest.raises(UsageError, match="holds a two-tower model, and not BERT"):
        train(f"--bert-load {trained[0]}")
    with pytest.raises(UsageError, match="holds BERT, and not a two-tower model"):
        run_ranks(1, load_towers, trained[0], {}, {"custom_load_path": bert[0]})
    with pytest.raises(UsageError, match="the model has no tower"):
        run_ranks(
            1, load_towers, trained[0], {"only_query_model": True}, {"only_context_model": True}
        )
