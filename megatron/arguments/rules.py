"""Which flags need or exclude each other, and which model each is for.

In the tables, a flag's name stands for any value but its default, and a name followed by a value
for just that value.
"""

from itertools import combinations, product

from megatron.arguments import experts, long_context
from megatron.arguments.flag import spell
from megatron.arguments.groups import BERT, FLAG_OF, FLAGS, RIVALS, TWO_TOWERS
from megatron.model.config import LATENT_SIZES


def _name(dest: str) -> str:
    return FLAG_OF[dest].name


def _family(prefix: str, *needed: str) -> dict[str, tuple[str, ...]]:
    return {flag.name: needed for flag in FLAGS if flag.dest.startswith(prefix)}


_SETTINGS_OF_A_CHOICE = {
    **_family("adagrad_", "--optimizer adagrad"),
    **_family("muon_", "--optimizer muon"),
    **_family("spike_", "--check-for-spiky-loss"),
    **_family("lr_wsd_", "--lr-decay-style WSD"),
    **_family("lr_cycles", "--lr-decay-style cyclic-cosine"),
    **_family("lr_plateau_", "--lr-decay-style plateau"),
}
# Each of these needs at least one of the others.
NEEDS = {
    "--rotary-base": ("--position-embedding-type rope",),
    **long_context.NEEDS,
    **experts.NEEDS,
    "--num-query-groups": ("--group-query-attention",),
    "--qk-layernorm-across-heads": ("--qk-layernorm",),
    "--multi-latent-attention": ("--position-embedding-type rope",),
    **dict.fromkeys(map(spell, LATENT_SIZES), ("--multi-latent-attention",)),
    "--zero-init-output-layer": ("--untie-embeddings-and-output-weights",),
    "--use-mup": ("--mup-base-hidden-size",),
    "--mup-base-hidden-size": ("--use-mup",),
    "--decoupled-min-lr": ("--decoupled-lr",),
    "--output-lr-multiplier": ("--untie-embeddings-and-output-weights",),
    "--recipe-without": ("--recipe",),
    **_family("lora_", "--lora-rank"),
    "--save": ("--save-interval",),
    "--async-save": ("--save",),
    "--keep-last-n-checkpoints": ("--save",),
    "--save-best": ("--save",),
    "--check-for-spiky-loss": ("--save",),
    **dict.fromkeys(
        ("--wandb-exp-name", "--wandb-entity", "--wandb-save-dir"), ("--wandb-project",)
    ),
    "--mlflow-run-name": ("--mlflow-experiment",),
    **_family("eval_tasks_", "--eval-tasks"),
    "--finetune": ("--load", "--pretrained-checkpoint"),
    "--ckpt-step": ("--load",),
    "--data-parallel-shard-size": ("--use-torch-fsdp2", "--use-distributed-optimizer"),
    "--distribute-checkpointed-activations": (
        "--checkpoint-activations",
        "--recompute-granularity full",
    ),
    "--shuffle-buffer-size": ("--shuffle-each-epoch",),
    "--sft-overlong": ("--sft",),
    "--loss-scale": ("--fp16", "--bf16"),
    "--fp32-residual-connection": ("--fp16", "--bf16"),
    "--fp16-lm-cross-entropy": ("--fp16",),
    **_family("lamb_", "--optimizer lamb"),
    **_SETTINGS_OF_A_CHOICE,
}
# These do whenever the user gives them, even with the default for their value.
NEEDS_IF_GIVEN = {
    "--fp8-recipe": ("--fp8-format",),
    **_family("profile_", "--profile"),
    **_SETTINGS_OF_A_CHOICE,
}

DOCUMENT_FLAGS = ("--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss")
KEEP_ONE = "Keep one of them."
_SPLIT_PATHS = ("--train-data-path", "--valid-data-path", "--test-data-path")
# Pairs that exclude each other, with the remedy.
EXCLUDES = {
    **{pair: KEEP_ONE for rivals in RIVALS for pair in combinations(map(_name, rivals), 2)},
    ("--use-torch-fsdp2", "--optimizer-cpu-offload"): KEEP_ONE,
    ("--use-torch-fsdp2", "--pipeline-schedule zero-bubble"): (
        "Keep one of them, or shard with --use-distributed-optimizer."
    ),
    ("--post-norm", "--apply-residual-connection-post-layernorm"): KEEP_ONE,
    ("--post-norm", "--embedding-layernorm"): "--post-norm has that norm already.",
    ("--post-norm", "--fp32-residual-connection"): KEEP_ONE,
    ("--check-for-spiky-loss", "--no-save-optim"): "Going back needs the optimizer's state.",
    ("--fake-process-group", "--log-straggler"): "A lone rank has no peers to be compared with.",
    **dict.fromkeys(
        product(["--lora-rank"], ["--qat", "--mixed-qat"]),
        "Merging the adapters would undo the rounding. Merge first, and quantize in another run.",
    ),
    **dict.fromkeys(
        product(
            ("--branch-norms", "--parallel-residual"),
            ("--post-norm", "--apply-residual-connection-post-layernorm"),
        ),
        KEEP_ONE,
    ),
    ("--branch-norms output", "--fp32-residual-connection"): "Use --branch-norms both.",
    ("--branch-norms", "--zero-init-projections"): "A norm after a branch cannot start from zeros.",
    ("--apply-layernorm-1p", "--no-norm-weights"): KEEP_ONE,
    **{
        ("--qk-layernorm-across-heads", other): "That norm is an RMSNorm with a plain gain."
        for other in ("--normalization LayerNorm", "--no-norm-weights", "--apply-layernorm-1p")
    },
    **{
        ("--multi-latent-attention", other): KEEP_ONE
        for other in ("--group-query-attention", "--qk-layernorm-across-heads", "--rotary-percent")
    },
    ("--yarn-attention-factor", "--mscale"): KEEP_ONE,
    ("--ema-decay", "--lora-rank"): "The mean of an adapter's factors is not that of its product.",
    ("--ema-decay", "--no-save-optim"): "The average is saved with the optimizer's state.",
    ("--swiglu", "--openai-gelu"): KEEP_ONE,
    ("--geglu", "--openai-gelu"): KEEP_ONE,
    ("--geglu", "--no-bias-gelu-fusion"): "--geglu always has the tanh form.",
    ("--squared-relu", "--openai-gelu"): KEEP_ONE,
    ("--seq-length", "--encoder-seq-length"): KEEP_ONE,
    ("--shuffle-each-epoch", "--dataloader-type cyclic"): KEEP_ONE,
    ("--override-lr-scheduler", "--use-checkpoint-lr-scheduler"): KEEP_ONE,
    ("--use-checkpoint-lr-scheduler", "--no-load-lr-scheduler"): KEEP_ONE,
    ("--train-iters", "--lr-decay-samples"): "Use --lr-decay-iters.",
    ("--train-iters", "--lr-warmup-samples"): "Use --lr-warmup-iters.",
    ("--train-iters", "--rampup-batch-size"): "With a ramp, give the length as --train-samples.",
    ("--train-samples", "--lr-decay-iters"): "Use --lr-decay-samples.",
    ("--train-samples", "--lr-warmup-iters"): "Use --lr-warmup-samples.",
    ("--lr-warmup-iters", "--rampup-batch-size"): "Use --lr-warmup-samples.",
    ("--lr-decay-iters", "--rampup-batch-size"): "Use --lr-decay-samples.",
    ("--lr-wsd-decay-iters", "--rampup-batch-size"): "Use --lr-wsd-decay-samples.",
    **{
        ("--fake-process-group", other): "A rank without peers has only a part of the model."
        for other in ("--save", "--load", "--pretrained-checkpoint", "--check-replicas-interval")
    },
    **{("--mock-data", other): KEEP_ONE for other in ("--data-path", *_SPLIT_PATHS)},
    ("--mock-data", "--sft"): "Random data has no conversations, so keep one of them.",
    ("--roll-data", "--sft"): "Conversations are packed whole, so remove --roll-data.",
    ("--mock-data", "--train-epochs"): "Random data has no end, so give counts of steps.",
    ("--mock-data", "--full-validation"): "Random data has no end, so give counts of steps.",
    **dict.fromkeys(
        product(_SPLIT_PATHS, ("--data-path", "--split")),
        "Give each split its own data, or let --split divide it.",
    ),
}

OWNERS = {
    **dict.fromkeys((*DOCUMENT_FLAGS, "--sft"), "gpt"),
    **{flag.name: "bert" for flag in BERT.flags},
    **{flag.name: "biencoder" for flag in TWO_TOWERS.flags},
}
ALSO_READS = {"biencoder": ("--num-token-types", "--short-seq-prob")}
OF_OUTPUT_LAYER = (
    "--label-smoothing",
    "--z-loss-coeff",
    "--untie-embeddings-and-output-weights",
    "--final-logit-softcapping",
    "--zero-init-output-layer",
    "--use-mup",
)
