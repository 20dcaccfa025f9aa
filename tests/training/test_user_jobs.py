"""Jobs that users write: scripts for v2.5, plain modules, and loops of their own."""

import re
import runpy
import shlex
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from megatron import get_args, get_current_global_batch_size, mpu, training
from megatron.errors import UsageError
from tests.support import jobs
from tests.support.jobs import DROPOUT, ONE_PROCESS, TINY, Layout, assert_tensors_close
from tests.support.ranks import run_ranks
from tests.training import toy_job
from tests.training.test_weighted_loss import v25_forward_step
from tests.training.toy_job import Toy, loss_of, rows

pytestmark = pytest.mark.slow


def run_script(flags):
    script = str(Path(__file__).with_name("v25_style_script.py"))
    sys.argv = [script, *shlex.split(f"{TINY} {flags}")]
    runpy.run_path(script, run_name="__main__")


def printed(output, label):
    return [float(number) for number in re.findall(rf" {label}: (\S+) \|", output)]


@pytest.mark.parametrize(
    ("layout", "precision", "tolerance"),
    [
        (ONE_PROCESS, "", 1e-5),
        (Layout(tensor=2, pipeline=2), "", 1e-5),
        (Layout(data=2), "--bf16", 2e-3),
    ],
    ids=str,
)
def test_a_script_for_v25_gives_our_losses(layout, precision, tolerance, tmp_path):
    flags = f"--num-layers 2 --global-batch-size 4 --eod-mask-loss {DROPOUT} {precision}"
    flags += " --split 8,1,1"
    notes = tmp_path / "notes.txt"
    own_flags = f"--experiment trial --metrics-file {notes} --save {tmp_path} --save-interval 4"
    output = run_ranks(layout.ranks, run_script, f"{flags} {layout.flags} {own_flags}").output

    ours = jobs.train(flags, forward_step=v25_forward_step)
    assert printed(output, "lm loss") == pytest.approx(ours.losses, rel=tolerance)
    evaluations = ours.values("loss", "valid") + ours.values("loss", "test")
    assert printed(output, "lm loss value") == pytest.approx(evaluations, rel=tolerance)
    # Its --metrics-file is its own: none of our records are in there.
    assert [line.split()[0] for line in notes.read_text().splitlines()] == ["trial"] * (
        8 // layout.data
    )
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip() == "4"


def plain_losses(steps=4):
    model, losses = Toy(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model(rows(range(8 * step, 8 * step + 8))))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


SGD = "--optimizer sgd --lr 0.1 --lr-decay-style constant --weight-decay 0 --clip-grad 0"


@pytest.mark.parametrize("layout", [Layout(pipeline=2), Layout(tensor=2)], ids=str)
def test_a_plain_module_trains_as_in_plain_pytorch(layout):
    run = toy_job.train(SGD, layout)
    assert_tensors_close(run.gradients, toy_job.plain_gradients())
    assert run.losses == pytest.approx(plain_losses(), rel=1e-5)
    assert "number of parameters: 84" in run.output


@pytest.mark.parametrize("stages", [1, 2])
def test_torch_dropout_does_not_depend_on_the_replicas(stages):
    model = partial(Toy, dropout=0.5)
    one, two = (
        toy_job.train("--lr 0", Layout(pipeline=stages, data=data), model=model) for data in (1, 2)
    )
    assert two.losses == pytest.approx(one.losses, rel=1e-5)
    assert_tensors_close(two.gradients, one.gradients)
    assert one.losses[0] != pytest.approx(plain_losses()[0], rel=1e-3)
    without_dropout = loss_of(Toy()(rows(range(1000, 1008)))).item()
    assert two.values("loss", "valid") == pytest.approx([without_dropout], rel=1e-5)


class Branching(Toy):
    """One parameter serves sample 2 alone, which the second replica reads. One serves none."""

    def __init__(self, pre_process=True, post_process=True):
        super().__init__(pre_process, post_process)
        if post_process:
            self.rare, self.idle = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        is_rare = self.second is not None and torch.equal(x[:1], rows([2]))
        return super().forward(x) * self.rare if is_rare else super().forward(x)


@pytest.mark.parametrize("layout", [Layout(data=2), Layout(pipeline=2, data=2)], ids=str)
def test_a_parameter_may_get_no_gradient(layout):
    run, model = toy_job.train(SGD, layout, model=Branching), Branching()
    loss = sum(loss_of(model(rows([first, first + 1]))) for first in range(0, 8, 2)) / 4
    assert_tensors_close(run.gradients, toy_job.gradients_of(model, loss))
    assert run.weights["rare"] != 1 and run.weights["idle"] == 1


def frozen_first_layer(pre_process, post_process):
    model = Toy(pre_process, post_process)
    return model if post_process else model.requires_grad_(False)


def test_a_whole_stage_may_be_frozen():
    run = toy_job.train("", Layout(pipeline=2), model=frozen_first_layer)
    expected = {name: g for name, g in toy_job.plain_gradients().items() if "second" in name}
    assert_tensors_close(run.gradients, expected)
    assert torch.equal(run.weights["first.weight"], toy_job.layer(0).weight)


def loss_with_occasional_values(indices, output):
    loss = loss_of(output)
    extras = {0: {"only first": 3.0}, 2: {"only second": 5.0}, 10: {"late": 7.0}}
    return loss, {"error": loss, **extras.get(indices[0], {})}


def test_replicas_may_log_different_names():
    forward_step = partial(toy_job.forward_step, loss_func=loss_with_occasional_values)
    run = toy_job.train(SGD, Layout(data=2), forward_step=forward_step)
    first, second, *_ = run.records
    assert (first["only first"], first["only second"], second["late"]) == (3, 5, 7)
    assert run.losses == pytest.approx(plain_losses(), rel=1e-5)


def whole_model():
    return nn.Sequential(toy_job.layer(0), nn.Tanh(), toy_job.layer(1))


def step_that_returns_its_loss(data_iterator, model):
    loss = loss_of(model(rows(next(data_iterator))))
    return loss, {"error": loss}


def pretrain_in_the_shortest_form():
    sys.argv = ["test", *shlex.split(f"{TINY} {toy_job.FLAGS} {SGD}")]
    training.pretrain(toy_job.datasets, whole_model, step_that_returns_its_loss)


def test_without_a_pipeline_the_providers_may_be_simpler():
    output = run_ranks(1, pretrain_in_the_shortest_form).output
    assert printed(output, "error") == pytest.approx(plain_losses(), rel=1e-5)


def pretrain_with_an_optimizer_of_its_own():
    jobs.set_argv(f"{toy_job.FLAGS} {SGD.removeprefix('--optimizer sgd')}")
    provider = partial(torch.optim.SGD, momentum=0.9)
    training.pretrain(toy_job.datasets, Toy, toy_job.forward_step, optimizer_provider=provider)


def test_a_script_may_pass_its_optimizer():
    output = run_ranks(1, pretrain_with_an_optimizer_of_its_own).output
    assert printed(output, "error") == pytest.approx(plain_losses(), rel=1e-5)


def own_loop(flags):
    jobs.initialize(f"{toy_job.FLAGS} {SGD} --log-interval 2 {flags}")
    args, step = get_args(), toy_job.forward_step
    model, optimizer, scheduler = training.setup_model_and_optimizer(Toy)
    data, valid, test = training.build_train_valid_test_data_iterators(toy_job.datasets)
    assert (args.iteration, args.do_train, args.do_valid, args.do_test) == (0, 1, 1, 1)
    results, totals, report_memory = [], {}, True
    for iteration in range(1, 5):
        logged, skipped, norm, zeros = training.train_step(step, data, model, optimizer, scheduler)
        args.consumed_train_samples += get_current_global_batch_size()
        report_memory = training.training_log(
            logged, totals, 0.1, iteration, 1.0, report_memory, skipped, norm, None, zeros
        )
        assert (skipped, norm, zeros, report_memory) == (0, None, None, iteration < 2)
        results.append(logged)
    assert scheduler.num_steps == 32
    results.append(training.evaluate(step, valid, model))
    training.evaluate_and_print_results("the last", step, test, model, 4)
    training.print_datetime("done")
    assert all(chunk.training for chunk in model)
    return results


def test_a_loop_made_of_the_public_parts():
    outcome = run_ranks(2, own_loop, Layout(pipeline=2).flags)
    first_stage, (*steps, validation) = outcome.values
    assert first_stage == [{}] * 5
    losses = plain_losses()
    assert [logged["error"].item() for logged in steps] == pytest.approx(losses, rel=1e-5)
    assert validation["sample"] == 1003.5
    means = [sum(losses[:2]) / 2, sum(losses[2:]) / 2]
    assert printed(outcome.output, "error") == pytest.approx(means, rel=1e-5)
    assert re.search(r"validation loss at the last .* sample value: 2.003500E\+03", outcome.output)
    assert len(re.findall(r"\[done\] datetime: \d{4}-\d\d-\d\d \d\d:", outcome.output)) == 1


def train_with_test_data():
    jobs.initialize(f"{toy_job.FLAGS} --eval-interval 2")
    parts = training.setup_model_and_optimizer(Toy)
    iterators = map(toy_job.microbatches, (0, 1000, 2000))
    return training.train(toy_job.forward_step, *parts, *iterators), get_args()


def test_train_evaluates_test_data_whenever_it_validates():
    outcome = run_ranks(1, train_with_test_data)
    [(iteration, args)] = outcome.values
    assert (iteration, args.consumed_train_samples, args.consumed_valid_samples) == (4, 32, 16)
    assert printed(outcome.output, "sample value") == [1003.5, 2003.5, 1011.5, 2011.5]


def build_for_a_run_in_samples():
    base = TINY.replace("--train-iters 4", "--train-samples 100")
    jobs.initialize("--rampup-batch-size 4 4 24 --lr-warmup-samples 20 --bf16", base)
    training.update_train_iters(get_args())
    iterations = get_args().train_iters
    [chunk] = training.get_model(Toy)
    wrappers = [type(module).__name__ for module in (chunk, chunk.module, chunk.module.module)]
    optimizer = torch.optim.SGD(chunk.parameters(), 1.0)
    scheduler, rates = training.get_learning_rate_scheduler(optimizer), []
    for increment in (10, 10, 40):
        scheduler.step(increment)
        rates.append(optimizer.param_groups[0]["lr"])
    return iterations, wrappers, rates


def test_the_parts_of_the_setup():
    [(iterations, wrappers, rates)] = run_ranks(1, build_for_a_run_in_samples).values
    assert iterations == len([4, 4, 8, 12]) + (100 - 28) // 16
    assert wrappers == ["DistributedDataParallel", "Float16Module", "Toy"]
    assert rates == pytest.approx([0.005, 0.01, 0.005])


def test_cyclic_iter_starts_over_and_refuses_to_spin():
    items = training.cyclic_iter([1, 2])
    assert [next(items) for _ in range(5)] == [1, 2, 1, 2, 1]
    with pytest.raises(UsageError, match="no data"):
        next(training.cyclic_iter([]))


class SplitAcrossStages(torch.nn.Module):
    """The first stage hands on each tensor rank's own features, and the last sums over them."""

    def __init__(self, pre_process, post_process):
        super().__init__()
        width = toy_job.rows([0]).shape[1]
        self.pre_process, self.post_process = pre_process, post_process
        if pre_process:
            self.first = mpu.ColumnParallelLinear(width, 8, gather_output=False, init_method=ramp)
        if post_process:
            self.second = mpu.RowParallelLinear(8, width, input_is_parallel=True, init_method=ramp)

    def set_input_tensor(self, input_tensor):
        self.input_tensor = input_tensor

    def forward(self, x):
        x = self.first(x)[0].tanh() if self.pre_process else self.input_tensor
        return self.second(x)[0] if self.post_process else x


def ramp(weight):
    weight.copy_(torch.arange(weight.numel()).view_as(weight).sin())


@pytest.mark.slow
def test_a_stage_may_hand_on_what_differs_between_tensor_ranks():
    run, expected = (
        toy_job.train("", layout, model=SplitAcrossStages) for layout in (Layout(2, 2), Layout())
    )
    assert run.losses == pytest.approx(expected.losses, rel=1e-5)
    assert_tensors_close(run.gradients, expected.gradients)
