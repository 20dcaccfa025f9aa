import re
import shlex

import pytest

from megatron.arguments import parse_args
from megatron.tools import plan
from tests.docs.shell import run_script
from tests.planning.support import LLAMA, rows, sizes
from tests.support.paths import REFERENCE

SMALL = f"{sizes(4, 512, 4, 512)} --bf16 --global-batch-size 4"
ONE = "--micro-batch-size 1 --devices 1 --hardware h100 --no-search"
SEVEN = f"{sizes(32, 4096, 32, 4096)} {LLAMA} --ffn-hidden-size 11008 --vocab-size 32000 --bf16"


def printed(capsys, flags):
    plan.main(shlex.split(flags))
    return capsys.readouterr()


def refusal(capsys, flags):
    with pytest.raises(SystemExit) as stop:
        plan.main(shlex.split(flags))
    output = capsys.readouterr()
    assert (stop.value.code, output.out) == (1, "")
    return output.err


def test_training_takes_each_proposal_which_scores_alike_as_it_stands(capsys, monkeypatch):
    flags = f"{SMALL} --train-iters 86400 --save /absent --save-interval 1 --data-path /absent/x"
    found = rows(capsys, f"{flags} --devices 4 --hardware h100 --top 3")
    assert len(found) == 3 and sorted(found, key=lambda row: row["step_seconds"]) == found
    for row in found:
        assert row["days"] == pytest.approx(row["step_seconds"])
        assert row["tokens_per_second"] == pytest.approx(4 * 512 / row["step_seconds"])
        assert row["peak_memory_bytes"] == sum(row["memory_bytes"].values())
        again = f"{flags} {row['flags']} --devices 4 --hardware h100 --no-search"
        assert rows(capsys, again) == [row]
    monkeypatch.setenv("WORLD_SIZE", "4")
    args = parse_args(argv=shlex.split(f"{flags} {found[0]['flags']}"))
    assert args.data_parallel_size == found[0]["data"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--tensor-model-parallel-size 2 --micro-batch-size=2", {"tensor": 2, "micro_batch": 2}),
        ("--checkpoint-activations --use-torch-fsdp2", {"recompute": "full", "sharding": "fsdp"}),
        ("--num-layers-per-virtual-pipeline-stage 1", {"schedule": "interleaved"}),
        ("--pipeline-layers -1,1", {"stage_layers": [3, 1]}),
        ("--rampup-batch-size 1 1 100", {"data": 1, "micro_batch": 1}),
    ],
)
def test_flags_that_are_given_hold(capsys, flags, expected):
    for row in rows(capsys, f"{SMALL} {flags} --devices 2 --hardware h100 --top 2"):
        assert row | expected == row


def test_the_table_ends_in_flags_to_paste(capsys):
    flags = f"{SMALL} --devices 2 --hardware h100 --top 2"
    first = rows(capsys, flags)[0]
    output = printed(capsys, flags).out
    assert f"{first['parameters']:,} parameters on 2 x h100" in output
    assert f"{first['tokens_per_second']:,.0f}" in output
    assert output.splitlines()[-1] == first["flags"]


def test_the_vocabulary_is_read_or_given_or_said_to_be_assumed(capsys):
    def vocabulary(flags):
        output = printed(capsys, f"{SMALL} {ONE} {flags}")
        count = int(re.search(r"for ([\d,]+)", output.out)[1].replace(",", ""))
        return (count - 4 * (12 * 512 + 13) * 512) // 512 - 512 - 2, output.err

    files = f"--vocab-file {REFERENCE}/tokenizer/vocab.json --merge-file {REFERENCE}/tokenizer/"
    assert vocabulary(f"{files}merges.txt") == (256 + 266 + 1, "")
    assert vocabulary(f"{files}absent --vocab-size 777") == (777, "")
    assert vocabulary("--tokenizer-type NullTokenizer --vocab-size 777") == (777, "")
    size, note = vocabulary(f"{files}absent")
    assert size == 50257 and re.search("absent is not here.*50,257.*--vocab-size", note)


def test_bert_is_known_by_its_tokenizer(capsys):
    flags = f"{sizes(12, 768, 12, 512)} --post-norm --fp16 --vocab-file absent.txt {ONE}"
    output = printed(capsys, flags)
    assert "110,106,428 parameters" in output.out  # those of bert-base-uncased, with both heads
    assert "taken for BERT" in output.err
    assert "110,106,428" not in printed(capsys, f"{flags} --model gpt").out


def test_unfused_attention_is_said_and_can_be_turned_off(capsys):
    flags = f"{SMALL} {ONE} --hardware a100-80gb --micro-batch-size 4"
    assert "--attention fused" in printed(capsys, flags).err
    (unfused,), (fused,) = (rows(capsys, f"{flags} {more}") for more in ("", "--attention fused"))
    assert fused["step_seconds"] < unfused["step_seconds"]


def test_when_nothing_fits_each_remedy_works(capsys):
    flags = f"{SEVEN} --global-batch-size 2 --micro-batch-size 1 --hardware h100 --top 1"
    message = refusal(capsys, f"{flags} --devices 1")
    assert "To make it fit: add --optimizer-cpu-offload; or use --devices 2." in message
    for remedy in ("--devices 1 --optimizer-cpu-offload", "--devices 2"):
        (row,) = rows(capsys, f"{flags} {remedy}")
        assert row["fits"] and row["parameters"] == 6_738_415_616  # Llama 2 7B's

    fixed = "--tensor-model-parallel-size 1 --pipeline-model-parallel-size 1 --devices 2"
    message = refusal(capsys, f"{flags} {fixed} --use-distributed-optimizer")
    assert "leave out --pipeline-model-parallel-size" in message
    assert not rows(capsys, f"{flags} --devices 2 --no-search")[0]["fits"]
    assert "does not fit. This would" in printed(capsys, f"{flags} --devices 2 --no-search").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 0", "--devices: 0 is not a whole number"),
        ("--hardware a100", "a100-80gb, b200, h100, h200, local"),
        ("--tensor-model-parallel-size 3", "Tensor sizes that fit: 1, 2, 4"),
        ("--num-layer 3", "Did you mean --num-layers"),
        ("--devices 7", "no layout of 7"),
        ("--no-search", "--micro-batch-size"),
        ("--hardware local --attention fused", "Remove --attention"),
    ],
)
def test_mistakes(capsys, flags, message):
    assert message in refusal(capsys, f"{SMALL} --devices 2 --hardware h100 {flags}")


@pytest.mark.slow
def test_this_machine_is_measured(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = f"{sizes(4, 256, 4, 64)} {LLAMA} --global-batch-size 4 --devices 2 --hardware local"
    found = rows(capsys, f"{flags} --top 100")
    assert {(row["tensor"], row["pipeline"]) for row in found} == {(1, 1), (2, 1), (1, 2)}
    for row in found:
        assert row["step_seconds"] > 0 and row["memory_bytes"]["runtime"] > 2**26


def test_days_follow_a_ramp_of_the_batch(capsys):
    job = f"pretrain_gpt.py {SMALL} {ONE} --train-samples 1000"

    def days(flags):
        return rows(capsys, f"{job} {flags}")[0]["days"]

    each = [days(f"--global-batch-size {size}") for size in (1, 2, 3, 4)]
    assert days("--rampup-batch-size 1 1 750") == pytest.approx(sum(each) / 4, rel=1e-3)
    assert each[0] > 1.1 * each[3]


def test_devices_that_the_given_sizes_do_not_divide(capsys):
    flags = f"{SMALL} --tensor-model-parallel-size 4 --devices 6 --hardware h100"
    assert "need a multiple of 4 devices" in refusal(capsys, flags)


def test_newer_hardware_is_faster_and_holds_more(capsys):
    flags = f"{SEVEN} --global-batch-size 8 --micro-batch-size 1 --devices 8 --no-search"
    found = [rows(capsys, f"{flags} --hardware {name}")[0] for name in ("h100", "h200", "b200")]
    assert found[0]["step_seconds"] > found[1]["step_seconds"] > found[2]["step_seconds"]
    assert [row["fits"] for row in found] == [False, False, True]


def test_both_gated_mlps_cost_the_same_and_fp8_is_said_to_be_left_out(capsys):
    swiglu, geglu = (rows(capsys, f"{SMALL} {ONE} --{name}") for name in ("swiglu", "geglu"))
    assert geglu[0]["step_seconds"] == swiglu[0]["step_seconds"]
    assert "without --fp8-format" in printed(capsys, f"{SMALL} {ONE} --fp8-format e4m3").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "devices", "more", "launcher", "expected"),
    [
        (350e6, 1, "--fp16 --geglu", "megatron", {"bf16": False, "swiglu": False}),
        (1e9, 6, "--recipe modern", "torchrun --nproc-per-node 6 -m", {"optimizer": "muon"}),
        (7e9, 12, "--micro-batch-size 2", "srun --nodes 2 --ntasks 12", {"num_layers": 32}),
        (2e9, 2, "--num-experts 8 --train-samples 9999", "torchrun", {"train_samples": 9999}),
    ],
)
def test_a_size_becomes_a_command_that_training_takes(
    capsys, monkeypatch, size, devices, more, launcher, expected
):
    where = f"--devices {devices} --hardware b200"
    (row,) = rows(capsys, f"--model-size {size / 1e9}B {where} --top 1 {more}")
    assert row["fits"] and row["parameters"] == pytest.approx(size, rel=0.08)
    start, _, flags = row.pop("command").partition(" pretrain-gpt ")
    assert start.startswith(launcher)
    assert rows(capsys, f"{flags} {where} --no-search") == [row]
    monkeypatch.setenv("WORLD_SIZE", str(devices))
    args = parse_args(argv=shlex.split(flags))
    assert vars(args) | expected == vars(args)
    if args.train_iters:
        tokens = args.train_iters * args.global_batch_size * args.seq_length
        assert tokens == pytest.approx(20 * size, rel=0.05)


@pytest.mark.slow
def test_the_command_for_a_size_runs_as_it_is_printed(capsys, tmp_path):
    data = f"--data-path {REFERENCE}/data/gpt_text_document --split 8,1,1 --eval-iters 0"
    data += f" --vocab-file {REFERENCE}/tokenizer/vocab.json"
    data += f" --merge-file {REFERENCE}/tokenizer/merges.txt --metrics-file 'my --own log'"
    job = "--model-size 200k --hardware h100 --top 1 --seq-length 16 --global-batch-size 4"
    commands = [
        printed(capsys, f"{job} --train-iters 2 {more}").out.partition("For the first, run:")[2]
        for more in ("--devices 1 --vocab-size 500 --metrics-file mock", f"--devices 2 {data}")
    ]
    run_script("".join(commands), tmp_path)
    for name in ("mock", "my --own log"):
        assert '"iteration": 2' in (tmp_path / name).read_text()
    assert (tmp_path / "runs/planned/iter_0000002").is_dir()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("7GB", "not a size from 100K to 1T"),
        ("7", "not a size from 100K to 1T"),
        ("nan", "not a size from 100K to 1T"),
        ("1B --rampup-batch-size 4 4 99 --train-samples 999", "Add both --global-batch-size"),
        ("1B --rampup-batch-size 4 4 99 --global-batch-size 8", "Add both --global-batch-size"),
        ("1B --num-layers 3", "--model-size and --num-layers both"),
        ("1B --model bert", "For BERT"),
        ("1B --data-path books", "Add the tokenizer's flags"),
        ("1M", "the nearest model has 4,"),
    ],
)
def test_mistakes_with_a_size(capsys, flags, message):
    assert message in refusal(capsys, f"--devices 1 --hardware h100 --model-size {flags}")
