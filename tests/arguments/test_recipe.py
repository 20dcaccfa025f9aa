import re
import shlex

import pytest
import torch

from megatron.arguments import complete_args, recipe
from megatron.arguments.config import resolved_config
from megatron.arguments.derive import wsd_decay_samples
from megatron.arguments.differences import plain
from megatron.arguments.groups import DEFAULTS
from megatron.arguments.parser import read_flags
from megatron.arguments.unread import check_flags_were_read
from megatron.data.gpt_dataset import build_train_valid_test_datasets
from megatron.errors import UsageError
from tests.arguments.test_from_checkpoint import save
from tests.conversion.huggingface import load_model, loss_of
from tests.conversion.support import convert
from tests.support.jobs import TINY, Layout, train
from tests.support.paths import REFERENCE

SIZE = "--num-layers 2 --hidden-size 128 --seq-length 16 --micro-batch-size 2 --train-iters 100"
BASE = f"--recipe modern {SIZE}"
GPT = {"model_kind": "gpt"}


def flags_of(args):
    return {dest: getattr(args, dest) for dest in DEFAULTS if dest not in ("recipe", "config")}


def store(root, args):
    save(root, files={}, **{name: plain(value) for name, value in vars(args).items()})


def test_the_printed_flags_and_the_resolved_config_each_do_the_same(parse, capsys, tmp_path):
    expected = flags_of(parse(base=BASE, defaults=GPT))
    printed = capsys.readouterr().out.partition(" sets ")[2].replace(">", "")
    assert expected["optimizer"] == "muon" and expected["max_position_embeddings"] == 16
    assert flags_of(parse(printed, base=SIZE)) == expected

    complete_args(line := read_flags(shlex.split(BASE)), {})
    (config := tmp_path / "run.yaml").write_text(resolved_config(line))
    assert not re.search(r"^(# )?recipe", config.read_text(), re.MULTILINE)
    assert flags_of(parse(base=f"--config {config}")) == expected


@pytest.mark.parametrize(
    ("flags", "withdrawn"),
    [
        ("--swiglu", "squared_relu"),
        ("--openai-gelu", "squared_relu"),
        ("--post-norm", "embedding_layernorm"),
        ("--lr-warmup-iters 0", "lr_warmup_fraction"),
        ("--lr-wsd-decay-iters 7", "lr_wsd_decay_fraction"),
        ("--lr-decay-style cosine", "lr_wsd_decay_fraction lr_wsd_decay_style"),
        ("--optimizer adam", "muon_nesterov adam_beta1"),
        ("--optimizer sgd", "lr use_mup mup_base_hidden_size adam_beta2 output_lr_multiplier"),
        ("--decoupled-lr 0.1", "output_lr_multiplier"),
        ("--recipe-without qk-layernorm no-norm-weights", "qk_layernorm norm_weights"),
        (
            "--recipe-without untie-embeddings-and-output-weights",
            "output_lr_multiplier norm_weights",
        ),
    ],
)
def test_a_flag_displaces_what_it_rules_out(parse, flags, withdrawn):
    assert set(withdrawn.split()) <= recipe.MODERN.keys()
    args = parse(flags, base=BASE)
    assert [dest for dest in withdrawn.split() if getattr(args, dest) != DEFAULTS[dest]] == []
    assert args.normalization == "RMSNorm" and args.hidden_dropout == 0


def test_files_win_over_it_and_it_wins_over_a_scripts_defaults(parse, tmp_path):
    (config := tmp_path / "own.yaml").write_text("qk-layernorm: false\nlr: 0.25\nswiglu: false")
    defaults = {"lr_warmup_iters": 9, "optimizer": "lamb"}
    args = parse(f"--config {config} --hidden-dropout 0.1", base=BASE, defaults=defaults)
    assert (args.qk_layernorm, args.lr, args.hidden_dropout) == (False, 0.25, 0.1)
    assert (args.squared_relu, args.lr_warmup_iters, args.optimizer) == (True, 0, "muon")


@pytest.mark.parametrize(
    ("flags", "heads"),
    [
        ("--hidden-size 768", 12),
        ("--hidden-size 200", 4),
        ("--hidden-size 6", 3),
        ("--kv-channels 16", 8),
        ("--group-query-attention --num-query-groups 8", 8),
    ],
)
def test_heads_follow_from_the_width(parse, flags, heads):
    assert parse(flags, base=BASE).num_attention_heads == heads


@pytest.mark.parametrize(("flags", "steps"), [("", 50), ("--lr-warmup-iters 80", 20)])
def test_the_decay_takes_the_last_half_or_what_the_warm_up_leaves(parse, flags, steps):
    assert wsd_decay_samples(parse(flags, base=BASE)) == 2 * steps


@pytest.mark.parametrize(
    "folders", ["--save {0}", "--save {0} --load {0}", "--load {0}", "--load {0} --finetune"]
)
def test_retuning_changes_no_stored_run(parse, monkeypatch, tmp_path, folders):
    command = f"{folders.format(tmp_path)} --save-interval 5"
    first = parse(command if "--save " in folders else "", base=BASE, defaults=GPT)
    store(tmp_path, first)
    retuned = recipe.MODERN | {"lr": 0.5, "z_loss_coeff": 0.1, "final_logit_softcapping": 7.0}
    del retuned["qk_layernorm"], retuned["adam_beta2"]
    monkeypatch.setattr(recipe, "MODERN", retuned)
    assert parse(base=BASE).lr == 0.5
    again = parse(command, base=BASE, defaults=GPT)
    for dest in {*retuned, *first.recipe_values}:
        assert getattr(again, dest) == getattr(first, dest), dest


@pytest.mark.parametrize("flag", ["--finetune", "--use-checkpoint-args"])
def test_the_checkpoints_architecture_wins(parse, tmp_path, flag):
    store(tmp_path, parse("--swiglu --recipe-without final-logit-softcapping", base=BASE))
    args = parse(f"--load {tmp_path} {flag}", base=BASE, defaults=GPT)
    assert (args.swiglu, args.squared_relu, args.final_logit_softcapping) == (True, False, None)
    assert args.qk_layernorm and args.optimizer == "muon"


def test_mistakes(refusal, tmp_path):
    save(tmp_path)
    assert "trained without --recipe" in refusal(f"--load {tmp_path} --finetune", base=BASE)
    assert "tuned for GPT" in refusal(base=BASE, defaults={"model_kind": "bert"})
    assert "among: position-embedding-type" in refusal("--recipe-without swiglu", base=BASE)
    assert "needs --recipe" in refusal("--recipe-without qk-layernorm")
    assert "needs --optimizer muon" in refusal("--optimizer adam --muon-nesterov", base=BASE)
    assert "missing --hidden-size" in refusal(base="--recipe modern --num-layers 2", defaults=GPT)


def test_a_model_that_ignores_it_is_refused(parse):
    args = parse(base=BASE)
    with pytest.raises(UsageError, match=r"without reading --qk-layernorm\.\n.*--recipe-without"):
        check_flags_were_read(args, set(), vars(args).keys() - {"qk_layernorm"})


def retune():
    recipe.MODERN.update(lr=0.5, adam_beta1=0.1, squared_relu=False, z_loss_coeff=0.1)


@pytest.mark.slow
def test_a_run_restarts_as_it_began_and_has_the_same_loss_in_transformers(tmp_path):
    job = f"""
        --recipe modern --num-layers 2 --hidden-size 32 --seq-length 16 --micro-batch-size 4
        --train-iters 8 --eval-iters 0 --split 8,1,1 {TINY[TINY.index("--tokenizer-type") :]}
    """
    whole = train(base=job)
    assert whole.values("learning_rate")[1:] == pytest.approx(
        [recipe.MODERN["lr"] * share for share in (1, 1, 1, 1, 0.75, 0.5, 0.25)]
    )
    saves = f"--save {shlex.quote(str(tmp_path))} --save-interval 7"
    train(f"{saves} --exit-interval 3", base=job)
    rest = train(saves, Layout(pipeline=2), base=job, prepare=retune)
    assert rest.losses == pytest.approx(whole.losses[3:], abs=1e-3)

    model = load_model(convert(tmp_path, tmp_path / "out", "huggingface", "--ckpt-step 7"))
    data = [REFERENCE / "data/gpt_text_document"]
    samples = build_train_valid_test_datasets(data, "mmap", "8,1,1", [32, 0, 0], 16, 1234, True)[0]
    text = torch.stack([torch.from_numpy(samples[index]["text"]) for index in range(28, 32)])
    assert type(model).__name__ == "NanoChatForCausalLM"
    assert loss_of(model, text).item() == pytest.approx(rest.losses[-1], abs=1e-4)
