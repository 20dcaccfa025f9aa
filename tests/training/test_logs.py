"""What a run prints and writes, and the flags that end it early."""

import math
import re
import time
from functools import cache, partial

import pytest
import torch

from megatron import get_args, get_tensorboard_writer, get_timers
from megatron.arguments import parse_args
from megatron.run.sinks import speed_fields
from megatron.runtime import signals
from megatron.training import training_log
from tests.support.jobs import Layout, initialize, train
from tests.support.ranks import run_ranks
from tests.training import toy_job

pytestmark = pytest.mark.slow

# What v2.5 printed in a run of its own.
V25_PROGRESS = (
    " iteration       10/      30 | consumed samples:           80 |"
    " elapsed time per iteration (ms): 107.7 | learning rate: 4.434E-03 |"
    " global batch size:     8 | lm loss: 5.726569E+00 | loss scale: 1.0 | grad norm: 0.585 |"
    " number of skipped iterations:   0 | number of nan iterations:   0 |"
)
V25_VALIDATION = (
    " validation loss at iteration 10 | lm loss value: 5.666512E+00 | lm loss PPL: 2.890245E+02 | "
)
V25_TIMERS = [
    "forward-compute",
    "backward-compute",
    "backward-params-all-reduce",
    "backward-embedding-all-reduce",
    "optimizer",
    "batch-generator",
]


def lines(output, start):
    return [line for line in output.splitlines() if line.startswith(start)]


def fields(line):
    return dict(re.findall(r"\| ([^:|]+): +([^ |]+)", line))


def shape(line):
    return re.sub(r"\d", "0", line)


def log_steps(steps):
    """Each step is (loss, skipped), and the timer says that it took 107.7 ms."""
    initialize("--train-iters 30 --global-batch-size 8 --log-interval 5")
    get_timers()("interval-time").elapsed = lambda: 5 * 0.1077
    totals = {}
    for iteration, (loss, skipped) in enumerate(steps, start=1):
        get_args().consumed_train_samples += 8
        logged, norm = {"lm loss": torch.tensor(loss)}, None if skipped else 0.585
        training_log(logged, totals, 4.434e-3, iteration, 1.0, False, skipped, norm, None, None)


def test_the_progress_line_is_that_of_v25_with_three_more_fields():
    mixed = [(1.0, 0), (math.nan, 1), (2.0, 0), (9.0, 1), (6.0, 0)]
    output = run_ranks(1, log_steps, mixed + [(5.726569, 0)] * 5 + [(math.inf, 1)] * 5).output
    some_skipped, clean, all_skipped = lines(output, " iteration")

    assert clean.startswith(V25_PROGRESS)
    added = fields(clean[len(V25_PROGRESS) - 1 :])
    assert list(added) == ["tokens/s", "TFLOP/s per rank", "time left"]
    assert float(added["tokens/s"]) == pytest.approx(8 * 16 / 0.1077, abs=0.05)
    assert added["time left"] == "0:00:02"

    counts = ["lm loss", "number of skipped iterations", "number of nan iterations"]
    assert [fields(some_skipped)[name] for name in counts] == ["3.000000E+00", "2", "1"]
    assert [fields(all_skipped).get(name) for name in counts] == [None, "5", "5"]
    assert "grad norm" not in all_skipped


def test_speed_fields_for_gpt2_small():
    sizes = "--num-layers 12 --hidden-size 768 --num-attention-heads 12 --micro-batch-size 1"
    args = parse_args(argv=f"{sizes} --seq-length 1024 --max-position-embeddings 1024".split())
    vars(args).update(trained_vocab_size=50257, padded_vocab_size=50304, world_size=4)
    args.train_iters, args.train_samples, args.consumed_train_samples = 99, 372_600, 100
    matrices = 12 * 12 * 768**2 + 50257 * 768
    scores_and_contexts = 12 * 2 * 768 * 1024 / 2  # the causal half
    teraflops = 3 * 2 * (matrices + scores_and_contexts) * 102_400 / 4 / 1e12
    assert speed_fields(args, 100.0, 1) == [
        "tokens/s: 102400.0",
        f"TFLOP/s per rank: {teraflops:.2f}",
        "time left: 1:02:05",
    ]
    args.trained_vocab_size = args.padded_vocab_size = None
    assert speed_fields(args, 100.0, 99) == ["tokens/s: 102400.0", "time left: 0:00:00"]


@cache
def gpt_run():
    flags = "--num-layers 2 --global-batch-size 4 --train-iters 10 --log-interval 5"
    return train(f"{flags} --eval-interval 10 --lr-warmup-iters 2 --split 8,1,1", Layout(data=2))


def test_one_rank_prints_the_means_since_the_last_line():
    run = gpt_run()
    first, second = map(fields, lines(run.output, " iteration"))
    assert float(first["lm loss"]) == pytest.approx(sum(run.losses[:5]) / 5)
    assert float(second["lm loss"]) == pytest.approx(sum(run.losses[5:]) / 5)
    assert first["grad norm"] == f"{run.values('grad_norm')[4]:.3f}"
    assert first["learning rate"] == f"{run.values('learning_rate')[5]:.3E}"  # the next step's
    assert (second["consumed samples"], second["time left"]) == ("40", "0:00:00")
    assert not {"num zeros", "params norm"} & first.keys()
    assert run.output.count("memory (MB)") == 1


def test_a_line_of_timers_follows_each_progress_line():
    following = re.findall(r"^ iteration .*\n(.*)", gpt_run().output, re.MULTILINE)
    pattern = r"time \(ms\)" + "".join(rf" \| {name}: \d+\.\d\d" for name in V25_TIMERS)
    assert [bool(re.fullmatch(pattern, line)) for line in following] == [True, True]


def test_evaluation_lines_are_those_of_v25():
    run = gpt_run()
    found = re.findall(r"^(-+)\n( validation loss at (.*?) \|.*)\n(-+)$", run.output, re.MULTILINE)
    ends = [f"the end of training for {split} data" for split in ("val", "test")]
    assert [when for _, _, when, _ in found] == ["iteration 10", *ends]
    assert shape(found[0][1]).startswith(shape(V25_VALIDATION))
    more = "bits per character value", "bits per byte value"
    assert list(fields(found[0][1]))[2:5] == [*more, "samples"]
    losses = run.values("loss", "valid") + run.values("loss", "test")
    for (above, line, _, below), loss in zip(found, losses, strict=True):
        assert len(above) == len(below) == len(line) + 1
        assert float(fields(line)["lm loss value"]) == pytest.approx(loss)
        assert float(fields(line)["lm loss PPL"]) == pytest.approx(math.exp(loss))


def test_the_metrics_file_has_a_record_for_each_step_and_evaluation():
    run = gpt_run()
    assert [r["kind"] for r in run.records] == ["train"] * 10 + ["valid", "valid", "test"]
    assert run.values("iteration") == list(range(1, 11))
    assert run.values("consumed_samples") == list(range(4, 44, 4))
    assert run.values("learning_rate")[:4] == pytest.approx([0, 0.005, 0.01, 0.00875])
    assert run.losses == run.values("lm loss")
    assert min(run.values("step_seconds")) > 0
    peaks = run.values("peak_memory_bytes")
    assert peaks == sorted(peaks) and peaks[0] > 2**24
    for record in run.records[10:]:
        assert (record["iteration"], record["perplexity"]) == (10, math.exp(record["loss"]))


def first_half_only(indices, output):
    return toy_job.loss_func(indices, output[:, :3])


def test_the_norm_of_the_weights_and_the_zeros_in_the_gradient():
    flags = "--train-iters 1 --log-params-norm --log-num-zeros-in-grad"
    step = partial(toy_job.forward_step, loss_func=first_half_only)
    run = toy_job.train(flags, Layout(pipeline=2), forward_step=step)
    [line] = lines(run.output, " iteration")
    norm = torch.cat([weight.flatten() for weight in run.weights.values()]).norm().item()
    assert f" | num zeros: {3 * 6 + 3}.0 | params norm: {norm:.3f} | number of skipped" in line
    assert run.values("params_norm") == pytest.approx([norm])
    assert run.values("num_zeros_in_grad") == [21]
    assert run.losses == run.values("error")  # the first logged value, as there is no `lm loss`


def read_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert len(list(folder.iterdir())) == 1, "one rank writes"
    events = EventAccumulator(str(folder)).Reload()
    scalars = {
        tag: {e.step: e.value for e in events.Scalars(tag)} for tag in events.Tags()["scalars"]
    }
    return scalars, events


def twice(*tags):
    return {*tags, *(f"{tag} vs samples" for tag in tags)}


LOSS_TAGS = twice(
    *(name + kind for name in ("error", "sample") for kind in ("", " validation", " test"))
)


def test_tensorboard_by_default(tmp_path):
    run = toy_job.train(f"--tensorboard-dir {tmp_path} --log-interval 100", Layout(pipeline=2))
    scalars, events = read_events(tmp_path)
    assert scalars.keys() == LOSS_TAGS | twice("learning-rate", "loss-scale", "grad-norm")
    for tag, values in [
        ("error", run.losses),
        ("grad-norm", run.values("grad_norm")),
        ("learning-rate", [0.0075, 0.005, 0.0025, 0]),
        ("loss-scale", [1] * 4),
    ]:
        assert scalars[tag] == pytest.approx(dict(zip([1, 2, 3, 4], values, strict=True)))
        assert scalars[f"{tag} vs samples"] == {8 * i: value for i, value in scalars[tag].items()}
    assert (scalars["sample validation"], scalars["sample test"]) == ({4: 1003.5}, {4: 2003.5})
    assert events.Tensors("hidden_size/text_summary")[0].tensor_proto.string_val == [b"16"]


def test_tensorboard_with_every_flag(tmp_path):
    run = toy_job.train(f"""
        --tensorboard-dir {tmp_path} --tensorboard-log-interval 2 --exit-interval 4
        --eval-interval 4 --log-timers-to-tensorboard --log-batch-size-to-tensorboard
        --log-validation-ppl-to-tensorboard --log-memory-to-tensorboard --log-params-norm
        --log-num-zeros-in-grad --no-log-learnig-rate-to-tensorboard
        --no-log-loss-scale-to-tensorboard
    """)
    scalars, _ = read_events(tmp_path)
    assert not twice("learning-rate", "loss-scale") & scalars.keys()
    assert scalars["batch-size"] == {2: 8, 4: 8} and scalars["num-zeros"] == {2: 0, 4: 0}
    assert scalars["params-norm"][4] == pytest.approx(run.values("params_norm")[3])
    assert [scalars["error validation ppl"][4]] == pytest.approx(run.values("perplexity", "valid"))
    assert scalars["mem-max-resident-bytes"][4] > 2**24
    printed = fields(lines(run.output, "time (ms) | forward-compute")[3])
    assert 1000 * scalars["optimizer-time"][4] == pytest.approx(
        float(printed["optimizer"]), abs=0.01
    )
    assert scalars["iteration-time"].keys() == {1, 2, 3, 4}  # with each progress line


def queue_size(flags):
    initialize(flags)
    return get_tensorboard_writer().max_queue


def test_tensorboard_queue_size(tmp_path):
    flags = f"--tensorboard-dir {tmp_path} --tensorboard-queue-size 7"
    assert run_ranks(1, queue_size, flags).values == [7]


@pytest.mark.parametrize(
    ("flag", "last"), [("--exit-interval 3", 3), ("--exit-duration-in-mins 1", 2)]
)
def test_an_exit_flag_saves_and_stops_all_ranks(flag, last, tmp_path):
    flags = f"{flag} --save {tmp_path} --save-interval 100"
    run = toy_job.train(flags, Layout(data=2), forward_step=step_that_takes_two_minutes)
    assert [record["iteration"] for record in run.records] == list(range(1, last + 1))
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text().strip() == str(last)
    assert run.output.count("exiting program") == 1


def step_that_takes_two_minutes(data_iterator, model):
    """By the clock of one rank, the second step does. The other's clock stays at the start."""

    is_late = torch.distributed.get_rank() == 1 and get_args().consumed_train_samples > 0
    signals._START = time.monotonic() - 120 * is_late
    return toy_job.forward_step(data_iterator, model)


def test_eval_iters_0_turns_evaluation_off():
    run = train("--num-layers 1 --train-iters 2 --eval-interval 1 --eval-iters 0 --split 1,0,0")
    assert [record["kind"] for record in run.records] == ["train", "train"]
    assert "validation loss" not in run.output
