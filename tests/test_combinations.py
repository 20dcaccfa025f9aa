"""Features break in pairs. This draws combinations of them, and compares each with one process.

A new feature joins by one entry in `JOBS` or `EXECUTIONS`. `MEGATRON_COMBINATIONS=N` draws N,
and `MEGATRON_COMBINATIONS_SEED` draws others.
"""

import os
import random
from functools import cache, partial
from itertools import chain, combinations

import pytest

from megatron.diagnostics.near_ties import NearTies
from megatron.training import loop
from tests.bert import support as bert
from tests.chat import support as chat
from tests.conversion.support import quoted
from tests.own_jobs import own_blocks
from tests.support import jobs
from tests.support.jobs import Layout, assert_tensors_close
from tests.training.test_compile import as_written

COUNT = int(os.environ.get("MEGATRON_COMBINATIONS", 12))
SEED = int(os.environ.get("MEGATRON_COMBINATIONS_SEED", 0))
STEPS = "--num-layers 4 --train-iters 4 --lr 0.003"
MODELS = ["gpt", "bert", "own blocks", "conversations"]
DOCUMENTS = "--reset-position-ids --reset-attention-mask --eod-mask-loss"
ROPE = "--position-embedding-type rope"
LATENT = f"""{ROPE} --multi-latent-attention --q-lora-rank 6 --kv-lora-rank 6 --qk-head-dim 4
    --qk-pos-emb-head-dim 4 --v-head-dim 6"""
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 16"

JOBS = {
    "mlp": ["", "--swiglu", "--squared-relu", "--geglu"],
    "experts": [
        "",
        f"{EXPERTS} --moe-z-loss-coeff 0.01 --moe-layer-freq 2",
        f"{EXPERTS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias "
        "--moe-shared-expert-intermediate-size 8",
    ],
    "norm": [
        "",
        "--normalization RMSNorm --qk-layernorm --qk-layernorm-across-heads",
        "--qk-layernorm",
        "--embedding-layernorm --parallel-residual",
        "--normalization RMSNorm --apply-layernorm-1p --branch-norms both --scale-embeddings",
    ],
    "attention": ["", "--group-query-attention --num-query-groups 2", LATENT],
    "positions": ["", ROPE, f"{ROPE} --rotary-percent 0.5 --no-rope-freq 3"],
    "window": ["", "--window-size 4,0 --window-attn-skip-freq 2", "--attn-logit-softcapping 0.1"],
    "head": ["", "--untie-embeddings-and-output-weights", "--disable-bias-linear"],
    "logits": ["", "--final-logit-softcapping 2"],
    "rates": ["", "--embedding-lr-multiplier 3", "--use-mup --mup-base-hidden-size 8"],
    "dropout": ["", "--hidden-dropout 0.1", jobs.DROPOUT],
    "documents": ["", DOCUMENTS],
    "optimizer": ["", "--optimizer sgd --lr 0.1", "--optimizer lamb", "--optimizer muon"],
    "weights": ["", "--ema-decay 0.9", "--lora-rank 2"],
    "order": ["", "--dataloader-type cyclic"],
}
"""Choices that change the result, so the run in one process gets them too."""

EXECUTIONS = {
    "tensor": [1, 2],
    "sequence": ["", "--sequence-parallel"],
    "pipeline": [
        (1, ""),
        (2, ""),
        (2, "--num-layers-per-virtual-pipeline-stage 1"),
        (2, "--pipeline-schedule zero-bubble"),
        (2, "--pipeline-layers 3,1"),
    ],
    "data": [
        (1, ""),
        (2, ""),
        (2, "--use-distributed-optimizer"),
        (2, "--use-torch-fsdp2"),
    ],
    "context": [(1, ""), (2, "--cp-comm-type all_gather"), (2, "--cp-comm-type a2a"), (4, "")],
    "expert": [1, 2, 4],
    "compile": ["", "", "--compile"],
    "watch": ["", "--log-layers-interval 1 --log-straggler", "--check-for-spiky-loss"],
    "offload": ["", "", "--optimizer-cpu-offload"],
    "recompute": ["", "--recompute-granularity selective", "--recompute-granularity full"],
    "microbatch": ["--micro-batch-size 1", "--micro-batch-size 2", "--micro-batch-size 4"],
    "saving": ["", "--async-save"],
    "device": [None, None, "sim"],
}
"""Choices that change only speed and memory."""

EXCLUDED = [
    ("--use-torch-fsdp2", "zero-bubble"),
    ("--use-torch-fsdp2", "--optimizer-cpu-offload"),
    ("bert", DOCUMENTS),
    ("conversations", DOCUMENTS),
    ("--lora-rank", "--embedding-lr-multiplier"),
    ("bert", "--window-size"),
    ("own blocks", "--num-experts"),
    ("--multi-latent-attention", "--rotary-percent"),
    ("--multi-latent-attention", "--qk-layernorm-across-heads"),
    ("--use-mup", "--optimizer sgd"),
    ("--use-mup", "--optimizer lamb"),
    ("--compile", "'sim'"),  # The simulator has no compiler.
    ("--attention-dropout", "'sim'"),  # A GPU's attention draws masks of its own.
]
"""Pairs that are refused."""
MOST_RANKS = 4
COMPARED = {"loss", "grad_norm", "sop loss", "balance loss", "router z loss", *own_blocks.LOGGED}


def draw(generator, table, others=()):
    """One choice from each row of the table, such that none excludes another."""
    while True:
        drawn = {name: generator.choice(choices) for name, choices in table.items()}
        words = str([*drawn.values(), *others])
        if not any(one in words and other in words for one, other in EXCLUDED):
            return drawn


def layout_of(execution):
    sizes = {axis: execution[axis][0] for axis in ("pipeline", "data", "context")}
    return Layout(execution["tensor"], **sizes, expert=execution["expert"])


def suits(job, layout):
    has_expert_ranks = job["experts"] and layout.data * layout.context % layout.expert == 0
    return 1 < layout.ranks <= MOST_RANKS and (layout.expert == 1 or has_expert_ranks)


def flags_of(choices):
    words = (choice[1] if isinstance(choice, tuple) else choice for choice in choices.values())
    return " ".join(word for word in words if str(word).startswith("--"))


def draw_combination(generator):
    """A job, an execution that begins it, and one that resumes it."""
    job, executions = draw(generator, {"model": MODELS, **JOBS}), []
    while len(executions) < 2:
        execution = draw(generator, EXECUTIONS, job.values())
        executions += [execution] if suits(job, layout_of(execution)) else []
    return job, *executions


def tuples_in(combination, size):
    """Those of the first execution, since its gradients are compared."""
    job, execution, _ = combination
    return set(combinations((job | execution).items(), size))


@cache
def most_varied():
    """From many draws, each next one has the most new choices, and then the most new pairs."""
    generator, chosen = random.Random(SEED), []
    draws = [draw_combination(generator) for _ in range(20 * COUNT)]
    unseen = [(tuples_in(each, 1), tuples_in(each, 2)) for each in draws]
    for _ in range(COUNT):
        best = max(range(len(draws)), key=lambda n: tuple(map(len, unseen[n])))
        chosen.append(draws[best])
        unseen = [(ones - unseen[best][0], pairs - unseen[best][1]) for ones, pairs in unseen]
    return chosen


def gets_inductor(number):
    """It takes half a minute, so the other draws run the regions' passes as they are written."""
    firsts = enumerate(first for _, first, _ in most_varied())
    compiled = sorted((layout_of(first).ranks, n) for n, first in firsts if first["compile"])
    return number in [n for _, n in compiled[: COUNT // 12]]


def trainer(model, folder):
    if model != "conversations":
        return {"gpt": jobs.train, "bert": bert.train, "own blocks": own_blocks.train}[model]
    tokenizer = chat.write_tokenizer(folder / "tokenizer", "chatml")
    data = chat.preprocess_conversations(
        folder / "chats.jsonl", chat.random_conversations(200), tokenizer
    )
    base = f"""{jobs.TINY.partition("--tokenizer-type")[0]} --sft --sft-overlong cut
        --seq-length 64 --max-position-embeddings 64 --data-path {quoted(data)}
        --tokenizer-type HuggingFaceTokenizer --tokenizer-model {quoted(tokenizer)}"""
    return partial(jobs.train, base=base)


def test_the_draws_hold_every_choice():
    drawn = set(chain.from_iterable((job | first).items() for job, first, _ in most_varied()))
    table = {"model": MODELS, **JOBS, **EXECUTIONS}
    assert drawn == {(name, choice) for name, choices in table.items() for choice in choices}


def without_keys_bias(gradients):
    """Softmax ignores a shift of all keys, so that gradient is nothing but rounding."""
    return {name: each for name, each in gradients.items() if "k_layernorm.bias" not in name}


def share_near_ties(path, prepare=None):
    """Rounding can turn a router's near tie the other way, so later runs follow the first one."""
    take_step, is_first, ties = loop.take_step, not path.exists(), []

    def step(run, *arguments):
        if not ties:
            ties.append(NearTies(run.model))
            if not is_first:
                ties[0].follow(path)
        take_step(run, *arguments)
        if is_first and run.iteration == run.train_iters:
            ties[0].save(path)

    loop.take_step = step
    if prepare is not None:
        prepare()


@pytest.mark.slow
@pytest.mark.parametrize("number", range(COUNT))
def test_a_random_combination_equals_one_process(number, tmp_path):
    job, *executions = most_varied()[number]
    print(job, *executions, sep="\n")
    train, flags = trainer(job["model"], tmp_path), f"{STEPS} {flags_of(job)}"
    are_single = all(each["microbatch"].endswith(" 1") for each in executions)
    flags += f" --global-batch-size {4 if are_single else 8}"
    if "--lora-rank" in flags:
        base = quoted(tmp_path / "base")
        train(
            f"{flags.replace(job['weights'], '')} --train-iters 1 --save {base} --save-interval 1"
        )
        flags += f" --pretrained-checkpoint {base}"
    saving = (
        f"--save {quoted(tmp_path / 'run')} --load {quoted(tmp_path / 'run')} --save-interval 100"
    )
    with_ties = partial(share_near_ties, tmp_path / "ties")
    expected = train(flags, prepare=with_ties)

    def execute(execution, stop="", with_inductor=False):
        is_as_written = execution["compile"] and not with_inductor
        prepare = partial(with_ties, as_written if is_as_written else None)
        own = f"{flags} {flags_of(execution)} {saving} {stop}"
        return train(own, layout_of(execution), gpu=execution["device"], prepare=prepare)

    first = execute(executions[0], "--exit-interval 2", gets_inductor(number))
    second = execute(executions[1])

    assert_tensors_close(*(without_keys_bias(run.gradients) for run in (first, expected)))
    assert first.weights and second.weights  # which checks that a weight's copies are equal
    assert second.values("iteration") == [3, 4]
    resumed = jobs.Run(first.records + second.records, "", [])
    for record in expected.records:
        for name in COMPARED & record.keys():
            wanted = expected.values(name, record["kind"])
            assert resumed.values(name, record["kind"]) == pytest.approx(wanted, rel=1e-4), name
