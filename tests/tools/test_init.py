"""`megatron init` and its recipes: their commands run, and their figures are the planner's."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from megatron.planning.memory import CPU_RUNTIME_BYTES, peak_memory
from megatron.tools import init
from megatron.tools.init import FOLDER, READY_RECIPES, configs_of, instructions
from tests.docs.shell import run_script
from tests.planning.support import LLAMA, command, rows
from tests.support.paths import REFERENCE, ROOT

FOR_GPUS = [config for name in READY_RECIPES if name != "laptop" for config in configs_of(name)]
PUBLISHED_SIZES = {
    "gpt2-124m": 124_439_808,
    "llama3-8b": 8_030_261_248,
    "long-context": 8_030_261_248,
    "qwen3-30b-a3b": 30_532_122_624,
    "chat": 134_515_008,
}
# What the chat recipe takes from its checkpoint.
SMOLLM2 = LLAMA.replace("--untie-embeddings-and-output-weights", "") + (
    "--num-layers 30 --hidden-size 576 --ffn-hidden-size 1536 --num-attention-heads 9 "
    "--group-query-attention --num-query-groups 3 --max-position-embeddings 8192 --vocab-size 49152"
)
DAYS_IN = {"minutes": 1 / 1440, "hours": 1 / 24, "days": 1}


def commands_of(config):
    """The commands in a config's instructions: those for the data, and those for the planner."""
    lines = re.findall(r"^    (megatron .*)", instructions(config).replace("\\\n", ""), re.M)
    plans = [line.removeprefix("megatron plan ") for line in lines if " plan " in line]
    return [line for line in lines if " plan " not in line], plans


def planned(capsys, config):
    (flags,) = commands_of(config)[1]
    (row,) = rows(capsys, f"{flags} {SMOLLM2 if config.stem == 'chat' else ''}")
    return row


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_every_config_belongs_to_a_recipe_and_all_are_listed(folder, capsys):
    configs = {config for name in READY_RECIPES for config in configs_of(name)}
    assert configs == set(FOLDER.glob("*.yaml"))
    init.main([])
    assert re.findall(r"^  (\w\S+) ", capsys.readouterr().out, re.M)[1:] == list(READY_RECIPES)
    assert not os.listdir()


def test_it_writes_the_files_and_says_what_to_do(folder, capsys):
    init.main(["bert-large"])
    assert sorted(os.listdir()) == ["bert-large.phase2.yaml", "bert-large.sh", "bert-large.yaml"]
    assert (folder / "bert-large.yaml").read_bytes() == (FOLDER / "bert-large.yaml").read_bytes()
    assert not re.search(r"@[A-Z]+@", (folder / "bert-large.sh").read_text())
    said = capsys.readouterr().out
    assert "megatron preprocess-data" in said and "--config bert-large.phase2.yaml" in said


@pytest.mark.parametrize("name", ["laptop.yaml", "laptop.sh"])
def test_nothing_is_written_if_a_file_or_a_link_is_in_the_way(folder, capsys, name):
    def refused():
        with pytest.raises(SystemExit, match="1"):
            init.main(["laptop"])
        return f"already has {name}" in capsys.readouterr().err and os.listdir() == [name]

    (folder / name).write_text("mine")
    assert refused() and (folder / name).read_text() == "mine"
    (folder / name).unlink()
    (folder / name).symlink_to("nowhere")
    assert refused()


def test_a_file_that_appears_meanwhile_is_kept_and_ours_are_removed(folder, monkeypatch):
    (folder / "laptop.sh").write_text("mine")
    monkeypatch.setattr(os.path, "lexists", lambda path: False)
    with pytest.raises(SystemExit, match="1"):
        init.main(["laptop"])
    assert os.listdir() == ["laptop.sh"] and (folder / "laptop.sh").read_text() == "mine"


def test_the_script_hands_the_job_to_each_launcher(folder, monkeypatch):
    python = folder / "my env" / "python"
    python.parent.mkdir()
    for program in (python, folder / "srun"):
        program.write_text('#!/bin/sh\nprintf "%s\\n" "$PET_SHUTDOWN_TIMEOUT" "$@"\n')
        program.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    init.main(["llama3-8b"])
    job = ["-m", "megatron", "pretrain-gpt", "--config", "llama3-8b.yaml", "--save", "my  run/*"]

    def started(script="./llama3-8b.sh", **variables):
        env = {"PATH": f"{folder}:{os.defpath}", **variables}
        words = [script, *job[-2:]]
        return subprocess.check_output(words, env=env, stdin=subprocess.DEVNULL, text=True)

    assert started(NPROC_PER_NODE="1").splitlines() == ["", *job]
    words = started(NPROC_PER_NODE="8", NNODES="8", NODE_RANK="3", MASTER_ADDR="127.0.0.1")
    assert words.splitlines()[0] == "600" and words.splitlines()[-len(job) :] == job
    assert re.search(r"-per-node\n8\n.*--nnodes\n8\n--node-rank\n3\n", words, re.S)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "6"}
    submitted = shutil.copy("llama3-8b.sh", folder / "slurm_script")
    for words in (started(submitted, **slurm), started(**slurm, SLURM_NTASKS="8")):
        assert words.splitlines()[-len(job) - 2 :] == [str(python), *job, "--adlr-autoresume"]
        assert "--cpus-per-task=6" in words
    assert started(**slurm, SLURM_NTASKS="8", SLURM_STEP_NUM_TASKS="8").splitlines() == ["", *job]
    for tasks in ({"SLURM_NTASKS": "1"}, {"SLURM_NTASKS": "8", "NPROC_PER_NODE": "8"}):
        assert "torch.distributed.run" in started(**slurm, **tasks)
    with pytest.raises(subprocess.CalledProcessError):
        started(NPROC_PER_NODE="8", NNODES="8")


@pytest.mark.parametrize("config", FOR_GPUS, ids=lambda config: config.stem)
def test_the_figures_are_the_planners(config, folder, capsys):
    name = config.name.partition(".")[0]
    init.main([name])
    capsys.readouterr()
    row, recipe = planned(capsys, config), READY_RECIPES[name]
    assert row["fits"] and row["devices"] == recipe.nodes * recipe.ranks_per_node
    assert row["parameters"] == PUBLISHED_SIZES.get(name, row["parameters"])

    pattern = r"predicts (\S+) GiB on each GPU, (?:and )?(\S+) s a step(?: and (\S+) (\w+) in all)?"
    gib, seconds, length, unit = re.search(pattern, instructions(config)).groups()
    said = [float(gib) * 2**30, float(seconds), float(length or 0) * DAYS_IN.get(unit, 0)]
    true = [row["peak_memory_bytes"], row["step_seconds"], row["days"] or 0]
    assert said == pytest.approx(true, rel=0.05)
    time = f"{length} {unit}" if length else f"{seconds} s a step"
    page = (ROOT / "docs/ready-recipes.md").read_text(encoding="utf-8")
    assert re.search(rf"^\| `{name}`.*\| {row['devices']} \| {gib} \| {time} \|$", page, re.M)


def test_the_laptops_memory_is_the_planners(folder):
    job = command(f"--config {shlex.quote(str(FOLDER / 'laptop.yaml'))}", vocab_size=4096, ranks=1)
    memory = peak_memory(job.job, job.layout, True, CPU_RUNTIME_BYTES).total
    said = re.search(r"predicts (\S+) GiB", instructions(FOLDER / "laptop.yaml"))[1]
    assert float(said) * 2**30 == pytest.approx(memory, rel=0.05)


# A later config file can take back what an earlier one sets, which the command line cannot.
ONE_STEP = {"exit-interval": 1, "seq-length": 16, "eval-iters": 1, "no-compile": True}
ONE_STEP |= {"micro-batch-size": 1, "global-batch-size": 2, "num-workers": 0}
NO_SAVES = dict.fromkeys(["save", "keep-last-n-checkpoints", "pretrained-checkpoint"])
AS_ONE_RANK = NO_SAVES | {"fake-process-group": True, "num-layers": 1}
NARROW = {"num-layers": 1, "hidden-size": 64, "ffn-hidden-size": 64, "train-iters": 2}
NARROW |= {"tensor-model-parallel-size": 1, "sequence-parallel": False, "exit-interval": None}
# These keep the recipe's widths and its layout, and play the last rank of the job.
CUTS = {
    "modern-1b": {"muon-num-ns-steps": 1},
    "llama3-8b": {},
    "qwen3-30b-a3b": {"num-layers": 2},
    "long-context": {"seq-length": 64, "global-batch-size": 2},
    "bert-large": {},
}


class Folder:
    """A user's folder, with the text that the recipes expect. It collects a shell script."""

    def __init__(self, path):
        self.path, self.lines = path, []
        for name in ("corpus", "long_documents"):
            (path / name).mkdir()
            (path / name / "all.jsonl").write_bytes((REFERENCE / "corpus.jsonl").read_bytes())
        (path / "conversations.jsonl").symlink_to(ROOT / "examples/conversations.jsonl")

    def prepare(self, name):
        self.lines += [f"megatron init {name}", *commands_of(configs_of(name)[0])[0]]

    def start(self, name, run, changes, variables="", flags=""):
        split = {} if name == "chat" else {"split": "8,1,1"}
        cut = ONE_STEP | split | changes | {"metrics-file": f"{run}.jsonl"}
        (self.path / f"{run}.json").write_text(json.dumps(cut))
        self.lines.append(f"{variables} ./{name}.sh {flags} --config {run}.json")

    def steps(self, run):
        records = map(json.loads, (self.path / f"{run}.jsonl").read_text().splitlines())
        return [record for record in records if record["kind"] == "train"]


@pytest.mark.slow
def test_the_small_recipes_prepare_their_data_and_take_a_step(tmp_path):
    user = Folder(tmp_path)
    user.prepare("laptop")
    user.start("laptop", "laptop", {"seq-length": 256})
    user.start("laptop", "resumed", {"seq-length": 256}, "NPROC_PER_NODE=2")
    # A folder wins over the hub's model of the same name, so the export stands in for both.
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    user.lines += [
        "megatron generate --load runs/laptop --prompt The --max-new-tokens 2",
        f"megatron convert-checkpoint --load runs/laptop --to huggingface --save {smol}",
        f"mkdir openai-community; cp -r {smol} openai-community/gpt2",
        f"cp examples/chat_template.jinja {smol}",
    ]
    user.prepare("chat")
    user.start("chat", "chat", {"seq-length": 128})
    user.prepare("gpt2-124m")
    user.start("gpt2-124m", "gpt2", NO_SAVES | {"global-batch-size": 1})
    run_script("\n".join(user.lines), tmp_path)
    for run in ("laptop", "resumed", "chat", "gpt2"):
        (step,) = user.steps(run)
        assert step["iteration"] == 1 + (run == "resumed")
        assert 5 < step["loss"] < 10 and 0 < step["grad_norm"] < math.inf


@pytest.mark.slow
def test_the_large_recipes_take_a_step_as_one_rank_and_their_phases_follow_each_other(tmp_path):
    user = Folder(tmp_path)
    for name, cut in CUTS.items():
        ranks = READY_RECIPES[name].nodes * READY_RECIPES[name].ranks_per_node
        cut = AS_ONE_RANK | {"global-batch-size": min(ranks, 32)} | cut
        user.prepare(name)
        user.start(name, name, cut, f"NPROC_PER_NODE=1 RANK={ranks - 1} WORLD_SIZE={ranks}")
    user.start("llama3-8b", "short", NARROW, "NPROC_PER_NODE=1")
    longer = NARROW | {"seq-length": 32, "context-parallel-size": 1}
    user.start("long-context", "long", longer, "NPROC_PER_NODE=1")
    user.start("bert-large", "first", NARROW, "NPROC_PER_NODE=1")
    user.start(
        "bert-large", "second", longer, "NPROC_PER_NODE=1", "--config bert-large.phase2.yaml"
    )
    run_script("\n".join(user.lines), tmp_path)
    for name in CUTS:
        assert [(step["iteration"], step["skipped"]) for step in user.steps(name)] == [(1, False)]
    for run in ("short", "long", "first", "second"):
        assert [step["iteration"] for step in user.steps(run)] == [1, 2]
    assert (tmp_path / "runs/bert-large/phase_2/iter_0000002").is_dir()
