"""Small BERT jobs on the reference data."""

import shlex
from argparse import Namespace
from functools import partial

import pytest

import pretrain_bert
from megatron.tokenizer import build_tokenizer
from tests.support import jobs
from tests.support.paths import REFERENCE

SENTENCES, VOCAB = REFERENCE / "data/bert_text_sentence", REFERENCE / "tokenizer/vocab.txt"
WORDPIECE = f"--tokenizer-type BertWordPieceLowerCase --vocab-file {shlex.quote(str(VOCAB))}"
JOB = f"""
    --seq-length 24 --micro-batch-size 2 --global-batch-size 8 --train-iters 3 --lr 0.01
    --eval-iters 1 --eval-interval 1000 --log-interval 1 --num-workers 0 --split 8,2,0
    --data-path {shlex.quote(str(SENTENCES))}
"""
"""All but the model and its tokenizer."""
TINY = f"""
    {JOB} {WORDPIECE} --num-layers 4 --hidden-size 16 --num-attention-heads 4
    --max-position-embeddings 32 --init-method-std 0.1 --hidden-dropout 0 --attention-dropout 0
"""

train = partial(
    jobs.train,
    base=TINY,
    datasets=pretrain_bert.train_valid_test_datasets_provider,
    model=pretrain_bert.model_provider,
    forward_step=pretrain_bert.forward_step,
)


def wordpiece():
    return build_tokenizer(Namespace(tokenizer_type="BertWordPieceLowerCase", vocab_file=VOCAB))


def assert_same_run(run, expected, tolerance=1e-4, except_for=None):
    for name in ("loss", "sop loss", "grad_norm"):
        if name in expected.records[0]:
            assert run.values(name) == pytest.approx(expected.values(name), rel=tolerance), name
    assert run.values("loss", "valid") == pytest.approx(
        expected.values("loss", "valid"), rel=tolerance
    )
    gradients = ({k: x for k, x in r.gradients.items() if k != except_for} for r in (run, expected))
    jobs.assert_tensors_close(*gradients, tolerance)
