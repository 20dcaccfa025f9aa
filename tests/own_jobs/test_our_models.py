"""Prediction, evaluation without training and the export to a state dict, on GPT."""

import math

import pytest
import torch

import pretrain_gpt
from megatron import get_args, get_tokenizer
from megatron.conversion import export_state_dict
from megatron.data.batches import next_batch
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.training import predict, pretrain
from tests.own_jobs import awkward
from tests.support import jobs
from tests.support.plain_gpt import plain_logits, plain_losses
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

SMALL = "--num-layers 2 --global-batch-size 4 --train-iters 1"
TEXT = torch.arange(5 * 17).view(5, 17) * 3 % 200


def logits_step(data_iterator, model):
    tokens = next_batch(data_iterator)["text"][:, :-1]
    return model(tokens, torch.arange(16).expand_as(tokens), None), None


def _evaluate_and_predict(argv):
    jobs.set_argv(argv)
    samples = [{"text": row} for row in TEXT]
    providers = pretrain_gpt.model_provider, pretrain_gpt.forward_step
    model = pretrain(lambda counts: (None, samples, None), *providers)
    texts = [get_tokenizer().detokenize(row[row != get_tokenizer().eod]) for row in TEXT[:, 1:]]
    return predict(logits_step, iter(samples), model), sum(map(len, texts)), get_args().iteration


def _load_whole(folder):
    jobs.initialize(SMALL)
    GPTModel().load_state_dict(export_state_dict(folder))


def test_a_saved_model_evaluates_and_predicts_on_another_layout(tmp_path):
    weights = jobs.train(f"{SMALL} --save {tmp_path} --save-interval 1").weights
    flags = f"{SMALL} --load {tmp_path} --skip-train --full-validation"
    outcome = run_ranks(4, _evaluate_and_predict, f"{flags} {jobs.Layout(2, 2).flags}")
    expected = plain_logits(weights, TEXT[:, :-1], heads=4)
    for outputs, _, iteration in outcome.values:
        assert ([len(output) for output in outputs], iteration) == ([2, 2, 1], 1)
        torch.testing.assert_close(torch.cat(outputs)[..., : expected.shape[-1]], expected)
    bits = plain_losses(weights, TEXT, heads=4).sum().item() / math.log(2) / outcome.values[0][1]
    printed = outcome.output.partition("bits per character value:")[2].split()[0]
    assert float(printed) == pytest.approx(bits, rel=1e-5)
    run_ranks(1, _load_whole, tmp_path)


def test_what_would_do_nothing_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no checkpoint"):
        jobs.train(f"{SMALL} --skip-train --load {tmp_path}")
    with pytest.raises(UsageError, match="shuffled already"):
        jobs.train(f"{SMALL} --shuffle-each-epoch")
    with pytest.raises(UsageError, match="--roll-data is for GPT's"):
        awkward.train("--roll-data")
