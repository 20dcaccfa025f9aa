"""Every mistake is refused in two lines: its cause, then the remedy."""

from itertools import product

import pytest

from megatron.arguments.groups import FLAGS
from megatron.arguments.run_checks import check_training_args
from megatron.errors import UsageError
from megatron.model import TransformerConfig

TENSOR = "--tensor-model-parallel-size"
PIPELINE = "--pipeline-model-parallel-size"
CHUNK = "--num-layers-per-virtual-pipeline-stage"
RAMP = "--train-samples 999 --global-batch-size 16 --rampup-batch-size"

# The flags, what the first line must say, and what the second must.
MISTAKES = [
    ("--num-layer 2", "no flag --num-layer.", "--num-layers"),
    ("--hiden-size=2", "no flag --hiden-size.", "Did you mean --hidden-size?"),
    ("--train_iters 2", "no flag --train_iters.", "Did you mean --train-iters?"),
    ("-seed 2", "no flag -seed.", "Did you mean --seed?"),
    ("--tensor-model 2", "no flag --tensor-model.", TENSOR),
    ("--no-log-learning-rate-to-tensorboard", "no flag", "--no-log-learnig-rate-to-tensorboard"),
    ("--zzzz", "no flag --zzzz.", "--help"),
    ("--fp4-format e2m1 --hiden-size 2", "no flags --fp4-format, --hiden-size.", "--hidden-size"),
    ("--lr-warmup-init 0.5", "no flag --lr-warmup-init.", "only as 0."),
    ("--onnx-safe maybe", "'maybe' is neither", "true or false"),
    ("--optimizer adagrad --adam-beta2 0.9", "--adam-beta2 can change nothing", "Remove"),
    ("--optimizer sgd --adam-eps 1e-3", "--optimizer is sgd", "Remove"),
    ("--sgd-momentum 0.5", "--optimizer is adam", "Remove"),
    ("--bf16 --initial-loss-scale 8", "dynamic loss scale", "Remove"),
    ("--fp16 --loss-scale 8 --hysteresis 1", "--hysteresis can change nothing", "Remove"),
    ("--lr-decay-style plateau --lr-decay-iters 5", "has no end", "Remove"),
    ("--lr-decay-style constant --min-lr 1e-5", "is constant", "Remove"),
    ("--fp16 True", "'True' belongs to no flag", "takes no value"),
    ("--seed 1 -2", "'-2' belongs to no flag", "Remove it"),
    ("--fp16=True", "--fp16", "takes no value"),
    ("--train-iters 1e5", "'1e5'", "a whole number"),
    ("--lr fast", "'fast'", "a number"),
    ("--lr", "--lr", "a number"),
    ("--optimizer adamw", "'adamw'", "adam, muon, lamb, sgd"),
    ("--hidden-dropout 1", "--hidden-dropout 1.0", "below 1"),
    ("--adam-beta2 1", "--adam-beta2 1.0", "below 1"),
    ("--lr-warmup-fraction 10", "--lr-warmup-fraction 10.0", "below 1"),
    ("--seed 4294967296", "--seed 4294967296", "4294967295"),
    ("--fp16 --bf16", "--fp16 cannot be combined with --bf16", "Keep one"),
    ("--encoder-seq-length 16", "--seq-length cannot", "Keep one"),
    ("--override-lr-scheduler --use-checkpoint-lr-scheduler", "cannot be combined", "Keep one"),
    ("--train-iters 5 --train-samples 5", "--train-samples", "Keep one"),
    ("--train-iters 5 --lr-decay-samples 5", "--lr-decay-samples", "--lr-decay-iters"),
    ("--train-iters 5 --lr-warmup-samples 1", "--lr-warmup-samples", "--lr-warmup-iters"),
    ("--train-iters 5 --rampup-batch-size 2 2 9", "--rampup-batch-size", "--train-samples"),
    ("--train-samples 5 --lr-decay-iters 5", "--lr-decay-iters", "--lr-decay-samples"),
    ("--train-samples 5 --lr-warmup-iters 1", "--lr-warmup-iters", "--lr-warmup-samples"),
    ("--lr-warmup-fraction 0 --lr-warmup-iters 1", "--lr-warmup-iters", "Keep one"),
    ("--lr-warmup-fraction .1 --lr-warmup-samples 1", "--lr-warmup-samples", "Keep one"),
    ("--train-epochs 1 --train-iters 5", "--train-epochs cannot", "Keep one"),
    ("--train-epochs 0", "--train-epochs 0.0", "above 0"),
    ("--valid-data-path a --data-path b", "--valid-data-path cannot", "its own data"),
    ("--train-data-path a --split 9,1", "combined with --split", "its own data"),
    ("--save out", "--save needs --save-interval", "Add"),
    ("--save '' --save-interval 5", "--save names no folder", "Name one"),
    ("--finetune", "--finetune needs --load", "Add"),
    ("--loss-scale 8", "--loss-scale needs --fp16 or --bf16", "Add"),
    ("--fp32-residual-connection", "needs --fp16 or --bf16", "Add"),
    ("--bf16 --fp16-lm-cross-entropy", "needs --fp16.", "Add"),
    ("--distribute-checkpointed-activations", "needs --checkpoint-activations", "Add"),
    ("--lr 0.1 --min-lr 0.2", "--min-lr 0.2 is above --lr 0.1", "Lower --min-lr"),
    ("--seq-length 17", "17 is above --max-position-embeddings 16", "Lower --seq-length"),
    ("--fp16 --initial-loss-scale 0.5", "--min-loss-scale 1.0 is above", "--initial-loss-scale"),
    ("--tokenizer-type GPT2BPETokenizer --vocab-size 9", "--vocab-size", "NullTokenizer"),
    ("--tokenizer-type NullTokenizer --tokenizer-model m", "--tokenizer-model", "SentencePiece"),
    ("--split 9:1", "--split 9:1", "969,30,1"),
    ("--split 0,0,0,1", "--split", "969,30,1"),
    ("--split 9,-1", "'-1'", "969,30,1"),
    ("--split 9,nan", "'nan'", "969,30,1"),
    ("--num-attention-heads 5", "--hidden-size 48", "fit: 1, 2, 3, 4, 6, 8, 12, 16, 24, 48."),
    (f"{TENSOR} 8", f"heads 12 is not divisible by {TENSOR} 8.", "fit: 1, 2, 3, 4, 6, 12."),
    (f"{TENSOR} 4 --ffn-hidden-size 30", "--ffn-hidden-size 30", "fit: 1, 2, 3, 6."),
    (f"{PIPELINE} 2 --pipeline-layers 4,4,4", "3 count(s)", "one for each stage"),
    (f"{PIPELINE} 2 --pipeline-layers 4,4", "gives out 8 layers", "add up"),
    (f"{PIPELINE} 2 {CHUNK} 3 --pipeline-layers 6,6", "2 chunks a rank", "each chunk"),
    ("--pipeline-layers 6,6", "only one stage", PIPELINE),
    ("--pipeline-layers even", "'even'", "--help"),
    ("--pipeline-layers 14,-2", "'14,-2'", "--help"),
    (f"{PIPELINE} 2 {CHUNK} 3 --pipeline-schedule zero-bubble", "cannot interleave", "Keep one"),
    ("--use-torch-fsdp2 --pipeline-schedule zero-bubble", "cannot be combined", "Keep one"),
    ("--use-torch-fsdp2 --use-distributed-optimizer", "cannot be combined", "Keep one"),
    ("--use-torch-fsdp2 --optimizer-cpu-offload", "cannot be combined", "Keep one"),
    ("--data-parallel-shard-size 1", "needs --use-torch-fsdp2 or", "Add"),
    ("--use-torch-fsdp2 --data-parallel-shard-size 2", "does not divide", "Choose"),
    ("--checkpoint-activations --recompute-granularity selective", "only a part", "Keep one"),
    ("--no-lamb-bias-correction", "needs --optimizer lamb", "Add"),
    ("--post-norm --bf16 --fp32-residual-connection", "cannot be combined", "Keep one"),
    (f"{CHUNK} 2", "only one stage", PIPELINE),
    (f"{TENSOR} 2", "multiple of 2 ranks, but this job has 1", "torchrun --nproc-per-node 2"),
    (f"{TENSOR} 2 {PIPELINE} 3", f"{TENSOR} 2 x {PIPELINE} 3", "torchrun --nproc-per-node 6"),
    ("--global-batch-size 7", "--global-batch-size 7", "fit: 6, 8."),
    ("--global-batch-size 1", "--global-batch-size 1", "fit: 2."),
    (RAMP, "three whole numbers", "16 16 100000"),
    (f"{RAMP} 2 2", "three whole numbers, not '2 2'", "16 16 100000"),
    (f"{RAMP} 2 2 1e3", "three whole numbers", "16 16 100000"),
    (f"{RAMP} 2 0 100", "2 0 100", "above 0"),
    (f"{RAMP} 32 2 100", "starts above", "--global-batch-size"),
    (f"{RAMP} 2 4 100", "steps past --global-batch-size 16", "14 or 18"),
    (f"{RAMP} 2 7 100", "a batch of 9", "multiples of 2"),
]


@pytest.mark.parametrize(("flags", "cause", "remedy"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_mistake(refusal, flags, cause, remedy):
    first, second = refusal(flags).splitlines()
    assert cause in first
    assert remedy in second


def test_all_missing_flags_are_named_at_once(refusal):
    assert refusal(base="--hidden-size 8", defaults={"model_kind": "gpt"}).splitlines()[0] == (
        "missing --num-layers, --num-attention-heads, --max-position-embeddings, "
        "--micro-batch-size, --seq-length."
    )


def test_another_model_needs_no_sizes_until_it_builds_our_transformer(parse):
    args = parse(
        base="--micro-batch-size 1 --hidden-size 8 --pipeline-layers 3,1",
        ranks=2,
        flags="--pipeline-model-parallel-size 2",
    )
    with pytest.raises(UsageError, match="missing --num-layers, --num-attention-heads, --max-pos"):
        TransformerConfig.from_args(args)


@pytest.mark.slow
def test_no_number_may_be_negative_or_infinite(refusal):
    bad_values = {int: ["-1"], float: ["-1.0", "nan", "inf"]}
    for flag in FLAGS:
        for value in bad_values.get(flag.options.get("type"), []):
            assert f" {value} is out of range" in refusal(f"{flag.name}={value}"), flag.name


def test_only_these_whole_numbers_may_be_zero(parse):
    def accepts_zero(flag):
        try:
            parse(f"{flag.name} 0")
        except UsageError:
            return False
        return True

    assert {f.dest for f in FLAGS if f.options.get("type") is int and accepts_zero(f)} == {
        "biencoder_projection_dim",
        "eval_iters",
        "local_rank",
        "lr_warmup_iters",
        "lr_warmup_samples",
        "num_token_types",
        "num_workers",
    }


@pytest.mark.parametrize("split", ["1", "90/5/5", "969, 30, 1", "0,1", "0.9,0.1", "5,3,1,1"])
def test_splits_that_v25_takes(parse, split):
    assert parse(f"--split '{split}'").split == split


@pytest.mark.slow
def test_a_layout_is_accepted_exactly_when_everything_divides(parse):
    sizes = product((1, 4, 6), (1, 2, 5), (1, 2, 3), (0, 2, 4), (12, 16))
    outcomes = set()
    for ranks, tensor, stages, chunk, batch in sizes:
        replicas, spare = divmod(ranks, tensor * stages)
        fits = spare == 0 and 12 % tensor == 0 and batch % (2 * replicas) == 0
        fits = fits and (stages > 1 or not chunk)
        flags = f"{TENSOR} {tensor} {PIPELINE} {stages} --global-batch-size {batch}"
        flags += f" {CHUNK} {chunk}" if chunk else ""
        outcomes.add((fits, bool(chunk)))
        if fits:
            assert parse(flags, ranks).data_parallel_size == replicas
        else:
            with pytest.raises(UsageError):
                parse(flags, ranks)
    assert len(outcomes) == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--train-iters 5", "needs a learning rate"),
        ("--lr 1", "needs a length"),
        ("--lr 1 --train-iters 5 --lr-decay-style plateau", "none before the run ends at step 5"),
        ("--lr 1 --train-iters 5000 --lr-decay-style plateau --eval-iters 0", "--eval-iters is 0"),
        ("--lr 1 --train-samples 10 --skip-train-iteration-range 6-9", "ends at step 5"),
        ("--lr 1 --train-samples 1", "--train-samples 1 is less than the first step's 2"),
        (
            "--lr 1 --train-iters 5 --lr-warmup-iters 5",
            "-iters 5 does not end before --train-iters 5",
        ),
        ("--lr 1 --train-iters 9 --lr-warmup-iters 5 --lr-decay-iters 4", "--lr-decay-iters 4"),
        ("--lr 1 --train-samples 9 --lr-warmup-samples 10", "before --train-samples 9"),
    ],
)
def test_mistakes_that_matter_only_to_training(parse, flags, cause):
    args = parse(flags)
    with pytest.raises(UsageError, match=cause):
        check_training_args(args)


@pytest.mark.parametrize(
    "flags",
    [
        "--train-iters 5 --lr-warmup-iters 4",
        "--train-iters 5 --lr-warmup-iters 50 --lr-decay-iters 100",
        "--train-samples 2 --global-batch-size 16 --rampup-batch-size 2 2 100",
    ],
)
def test_checking_a_sound_run_changes_nothing(parse, flags):
    args = parse(f"--lr 0.1 {flags}")
    before = dict(vars(args))
    check_training_args(args)
    assert vars(args) == before
