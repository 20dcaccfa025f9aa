"""Signals, gradients that are not finite, and batches that are passed over."""

import multiprocessing
import os
import signal
import time
from functools import partial

import pytest
import torch

import pretrain_gpt
from megatron import get_adlr_autoresume, get_args
from megatron.errors import UsageError
from megatron.training import setup_model_and_optimizer
from megatron.utils import check_adlr_autoresume_termination
from tests.support.jobs import DROPOUT, Layout, initialize, train
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.slow

FLAGS = f"--num-layers 2 --global-batch-size 4 --train-iters 8 {DROPOUT}"


def in_folder(folder, interval=100):
    return f"--save {folder} --load {folder} --save-interval {interval}"


def tracked(folder):
    return int((folder / "latest_checkpointed_iteration.txt").read_text())


def step_number():
    return get_args().consumed_train_samples // 4 + 1


def signal_in_step_3(number, rank, data_iterator, model):
    if step_number() == 3 and get_args().rank == rank and not hasattr(get_args(), "signalled"):
        get_args().signalled = True
        os.kill(os.getpid(), number)
    return pretrain_gpt.forward_step(data_iterator, model)


@pytest.mark.parametrize(
    ("number", "rank", "layout"),
    [
        (signal.SIGTERM, 1, Layout(pipeline=2)),
        (signal.SIGUSR1, 0, Layout(data=2)),
        (signal.SIGINT, 1, Layout(tensor=2)),
    ],
    ids=str,
)
def test_a_signal_to_one_rank_makes_all_finish_the_step_and_save(tmp_path, number, rank, layout):
    flags = f"{FLAGS} {in_folder(tmp_path)} --async-save"
    stopped = train(flags, layout, forward_step=partial(signal_in_step_3, number, rank))
    assert tracked(tmp_path) == 3
    assert stopped.losses + train(flags, layout).losses == train(FLAGS, layout).losses


def interrupt_twice(data_iterator, model):
    signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    raise LookupError("interrupted at once")


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(LookupError):
        train(FLAGS, forward_step=interrupt_twice)


def own_samples(counts):
    return [{"text": torch.full((17,), index)} for index in range(100)], None, None


def signal_the_workers_too(data_iterator, model):
    if step_number() == 5 and not hasattr(get_args(), "signalled"):
        get_args().signalled = True
        processes = [worker.pid for worker in multiprocessing.active_children()] + [os.getpid()]
        assert len(processes) == 3
        if (scheduler := os.fork()) == 0:
            for process in processes:
                os.kill(process, signal.SIGTERM)
            os._exit(0)
        os.waitpid(scheduler, 0)
        time.sleep(0.3)
    return pretrain_gpt.forward_step(data_iterator, model)


@pytest.mark.skipif(
    not hasattr(signal, "sigwaitinfo"), reason="this system cannot tell who signals"
)
def test_loader_workers_outlive_a_signal_to_the_whole_job(tmp_path):
    flags = f"{FLAGS} {in_folder(tmp_path)} --num-workers 2"
    train(flags, datasets=own_samples, forward_step=signal_the_workers_too)
    assert tracked(tmp_path) == 5


def pretend_slurm(folder):
    """A stand-in for `scontrol` that notes its arguments, and what the tracker said by then."""
    script = folder / "scontrol"
    script.write_text(f'#!/bin/sh\necho "$@" $(cat {folder}/latest*.txt) >> {folder}/requests\n')
    script.chmod(0o755)
    os.environ.update(SLURM_JOB_ID="77", PATH=f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("number", "requests"), [(signal.SIGUSR1, "requeue 77 3\n"), (signal.SIGTERM, "")]
)
def test_autoresume_requeues_after_a_warning_but_not_after_a_cancellation(
    tmp_path, number, requests
):
    (tmp_path / "requests").touch()
    train(
        f"{FLAGS} {in_folder(tmp_path)} --adlr-autoresume",
        forward_step=partial(signal_in_step_3, number, 0),
        prepare=partial(pretend_slurm, tmp_path),
    )
    assert (tmp_path / "requests").read_text() == requests


def own_loop(folder):
    initialize(f"{FLAGS} {in_folder(folder)} --adlr-autoresume")
    state = setup_model_and_optimizer(pretrain_gpt.model_provider)
    check_adlr_autoresume_termination(1, *state)
    assert not get_adlr_autoresume().termination_requested()
    if get_args().rank == 1:
        signal.raise_signal(signal.SIGUSR1)
        assert get_adlr_autoresume().termination_requested()
    with pytest.raises(SystemExit, match="0"):
        check_adlr_autoresume_termination(2, *state)


def test_a_scripts_own_loop_stops_through_autoresume(tmp_path):
    run_ranks(2, own_loop, tmp_path)
    assert tracked(tmp_path) == 2


def nan_in(steps, data_iterator, model):
    output, loss_func = pretrain_gpt.forward_step(data_iterator, model)
    poisoned = model.training and step_number() in steps and get_args().rank == 0
    return output * torch.nan if poisoned else output, loss_func


def test_a_step_that_is_not_finite_is_skipped_everywhere_and_its_save_waits(tmp_path):
    run = train(
        f"{FLAGS} {in_folder(tmp_path, 3)}", Layout(data=2), forward_step=partial(nan_in, [3])
    )
    assert run.values("skipped") == [step == 3 for step in range(1, 9)]
    assert all(tensor.isfinite().all() for tensor in run.weights.values())
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["4", "6", "8"]


def test_several_in_a_row_stop_the_run_and_spare_the_good_save(tmp_path):
    flags = (
        f"{FLAGS} {in_folder(tmp_path, 1)} --keep-last-n-checkpoints 1 --max-consecutive-skips 3"
    )
    with pytest.raises(UsageError, match="not finite in 3 steps in a row, up to iteration 5"):
        train(flags, forward_step=partial(nan_in, range(3, 9)))
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000002"]


def spoil_the_weights(data_iterator, model):
    if step_number() == 3:
        model.word_embeddings_weight().data.fill_(torch.inf)
    return pretrain_gpt.forward_step(data_iterator, model)


def test_weights_that_are_not_finite_are_not_saved_on_exit(tmp_path):
    with pytest.raises(UsageError, match="weights are not finite"):
        train(f"{FLAGS} {in_folder(tmp_path, 2)} --exit-interval 4", forward_step=spoil_the_weights)
    assert tracked(tmp_path) == 2


def test_a_run_that_diverges_in_fp16_keeps_its_good_save(tmp_path):
    flags = f"{FLAGS} {in_folder(tmp_path, 2)} --fp16 --initial-loss-scale 1024"
    train(f"{flags} --exit-interval 2")
    with pytest.raises(UsageError, match="weights are not finite"):
        train(f"{flags} --lr 1e5 --override-lr-scheduler --keep-last-n-checkpoints 1")
    assert [path.name for path in tmp_path.glob("iter_*")] == ["iter_0000002"]


def test_overflows_do_not_count_while_the_loss_scale_can_fall():
    flags = f"{FLAGS} --fp16 --max-consecutive-skips 2"
    assert train(flags).values("skipped") == [True] * 8  # from a scale of 2³²
    with pytest.raises(UsageError, match="up to iteration 4"):
        train(f"{flags} --min-loss-scale {2**31}")


@pytest.mark.parametrize("layout", [Layout(), Layout(2, 2, 1, 1)], ids=str)
def test_a_range_of_iterations_is_passed_over(layout):
    flags = f"{FLAGS} --num-layers 4 --hidden-dropout 0 --attention-dropout 0"
    run = train(f"{flags} --skip-train-iteration-range 3-4 7", layout)
    # The same as reading those batches and making no update.
    expected = train(flags, forward_step=partial(nan_in, [3, 4, 7]))
    assert [step for step, loss in enumerate(run.losses, 1) if loss is None] == [3, 4, 7]
    for name in ("loss", "learning_rate", "consumed_samples"):
        ours, theirs = ([v for v in r.values(name) if v is not None] for r in (run, expected))
        assert ours == pytest.approx(theirs, rel=1e-5)
