"""A flag of the model is refused if the job does not read it."""

import pickle
from argparse import Namespace

import pytest

from megatron import get_args
from megatron.arguments.parser import read_flags
from megatron.arguments.unread import check_flags_were_read
from megatron.arguments.views import ReadsRecorder
from megatron.errors import UsageError
from tests.own_jobs import awkward
from tests.support.jobs import Layout

SIZES = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 8"


def step_that_reads_in_its_loss(data_iterator, model):
    output, loss_func = awkward.forward_step(data_iterator, model)

    def smoothed(output):
        loss, logged = loss_func(output)
        return loss * (1 - get_args().label_smoothing), logged

    return output, smoothed


@pytest.mark.slow
def test_only_what_no_stage_has_read_is_refused_and_nothing_is_saved(tmp_path):
    flags = "--swiglu --hidden-size 64 --hidden-dropout 0.2 --label-smoothing 0.1"
    flags += f" --save {tmp_path}/run --save-interval 1 --tensorboard-dir {tmp_path}/board"
    with pytest.raises(UsageError, match=r"without reading --hidden-size, --swiglu\.\n"):
        awkward.train(flags, Layout(pipeline=2), forward_step=step_that_reads_in_its_loss)
    assert not list(tmp_path.glob("run/iter_*"))


def check(flags, job):
    line = read_flags(flags.split())
    read = set()
    job(ReadsRecorder(line.args, read))
    check_flags_were_read(line.args, line.given, read)


def test_a_job_that_takes_all_values_at_once_has_read_them():
    def pickled(args):
        assert type(pickle.loads(pickle.dumps(args))) is Namespace

    for job in (vars, pickled):
        check("--swiglu", job)
    with pytest.raises(UsageError, match="--swiglu"):
        check("--swiglu", lambda args: args.seed)


def test_the_sizes_that_v25_demands_of_every_script_are_still_taken(capsys):
    check(SIZES, lambda args: args.hidden_size)
    assert "does not depend on --num-layers, --num-attention-heads" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"reading --hidden-dropout, --eod-mask-loss\."):
        check(f"{SIZES} --eod-mask-loss --hidden-dropout 0.3", lambda args: None)
