"""Which flags differ between a stored run and this one."""

from pathlib import Path

import pytest

from megatron.arguments import complete_args
from megatron.arguments.differences import changed_training_flags, check_read_alike, plain
from megatron.arguments.parser import read_flags
from megatron.errors import UsageError
from tests.arguments.conftest import SMALL_MODEL

RUN = "--lr 0.1 --global-batch-size 8"


def stored(args):
    return {name: plain(value) for name, value in vars(args).items()}


def own_flags(parser):
    parser.add_argument("--margin", type=float, default=0.5)
    parser.add_argument("--notes", type=Path, default=Path("a"))
    parser.add_argument("--hook", default=object())
    parser.add_argument("--qat", type=int, default=3)
    return parser


@pytest.mark.parametrize(
    "flags, clause",
    [
        ("--weight-decay 0.1", "--weight-decay was 0.01, and is 0.1"),
        ("--norm-epsilon 0.5", "--layernorm-epsilon was 1e-05, and is 0.5"),
        ("--no-bias-gelu-fusion", "--no-bias-gelu-fusion was off, and is on"),
        ("--seq-length 8", "--seq-length was 16, and is 8"),
        ("--data-path 1 a 2 b", "--data-path was unset, and is 1 a 2 b"),
        ("--margin 2", "--margin was 0.5, and is 2.0"),
        ("--notes b", "--notes was a, and is b"),
        ("--qat 4", "--qat was 3, and is 4"),
    ],
)
@pytest.mark.parametrize("is_older", [False, True])
def test_a_changed_flag_is_named_with_both_values(parse, flags, clause, is_older):
    saved = stored(parse(RUN, extra_args_provider=own_flags))
    if is_older:
        del saved["script_flags"]
    args = parse(f"{RUN} {flags}", extra_args_provider=own_flags)
    assert list(changed_training_flags(saved, args).values()) == [clause]


def test_layout_logs_saving_and_speed_do_not_change_training(parse):
    others = (
        "--micro-batch-size 1 --tensor-model-parallel-size 2 --sequence-parallel --log-interval 3 "
        "--save a --save-interval 5 --exit-interval 9 --compile --eval-iters 3 --split 969,30,1"
    )
    assert changed_training_flags(stored(parse(RUN)), parse(f"{RUN} {others}", ranks=4)) == {}


@pytest.mark.parametrize(
    "length, derived",
    [
        ("--train-iters 10", {"lr_decay_iters": 10}),
        ("--train-samples 80", {"train_iters": 10, "lr_decay_samples": 80}),
        (
            "--train-epochs 2 --lr-warmup-iters 1",
            {
                "train_samples": 80,
                "train_iters": 10,
                "lr_decay_samples": 80,
                "lr_warmup_samples": 8,
            },
        ),
    ],
)
def test_what_a_run_has_derived_is_no_change(parse, length, derived):
    args = parse(f"{RUN} {length}")
    assert changed_training_flags(stored(args) | derived, args) == {}


@pytest.mark.parametrize(
    "flags, defaults, earlier, remedy",
    [
        ("", {"seed": 7}, {"seed": 1234}, "--seed 1234"),
        ("--onnx-safe False", {}, {"onnx_safe": True}, "--onnx-safe True"),
        ("--tied False", {}, {"tied": True}, "--tied True"),
    ],
)
def test_a_run_that_had_misread_a_setting_does_not_resume_with_another(
    flags, defaults, earlier, remedy
):
    def resume(flags, changes):
        argv = f"{SMALL_MODEL} {flags}".split()
        line = read_flags(argv, lambda p: p.add_argument("--tied", type=bool), False, (), defaults)
        saved = stored(complete_args(line, defaults)) | changes
        del saved["script_flags"]
        check_read_alike(saved, line.args, line.once_misread)

    with pytest.raises(UsageError, match=f"stored run: {remedy.replace(' ', ' was ')}"):
        resume(flags, earlier)
    resume(flags, {})
    resume(remedy, earlier)


def test_a_script_may_change_its_own_attribute(parse):
    first = parse(RUN, extra_args_provider=own_flags)
    first.margin *= 2
    assert changed_training_flags(stored(first), parse(RUN, extra_args_provider=own_flags)) == {}
