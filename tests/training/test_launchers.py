"""`pretrain_gpt.py` as users start it: fresh processes under each launcher, on loopback."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.jobs import TINY, Layout, train
from tests.support.paths import QUICK_START, ROOT
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

SHORT = "--num-layers 2 --global-batch-size 4 --train-iters 3"
PIPELINE = Layout(pipeline=2).flags
FAILING_SCRIPT = """
import pretrain_gpt as job
from megatron import get_args

def forward_step(data_iterator, model):
    if get_args().rank == 1 and get_args().consumed_train_samples:
        raise ValueError("the disk " + "caught fire")
    return job.forward_step(data_iterator, model)

job.pretrain(job.train_valid_test_datasets_provider, job.model_provider, forward_step)
"""


def launch(launcher, flags, script="pretrain_gpt.py"):
    """Two ranks, or with `python` one. Returns the exit statuses and all that was printed."""
    port, prefix, environments = str(free_port()), [], [{}]
    if launcher == "srun":
        job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_NTASKS": "2"}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environments = [job | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in "01"]
    elif launcher != "python":
        module = {"torchrun": "torch.distributed.run"}.get(launcher, launcher)
        prefix = ["-m", module, "--nproc-per-node", "2"]
        prefix += ["--master-addr", "127.0.0.1", "--master-port", port]
    command = [sys.executable, *prefix, script, *shlex.split(f"{TINY} {SHORT} {flags}")]
    common = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{ROOT}:{QUICK_START}"}
    common |= {"OMP_NUM_THREADS": "1"}

    with tempfile.TemporaryFile("a+") as log, ExitStack() as running:
        processes = []
        for env in environments:
            process = subprocess.Popen(command, cwd=ROOT, env=common | env, stdout=log, stderr=log)
            processes.append(running.enter_context(process))
            running.callback(process.terminate)  # which a launcher passes on to its ranks
        statuses = [process.wait(timeout=120) for process in processes]
        log.seek(0)
        output = log.read()
    print(output)
    return statuses, output


@cache
def expected_losses():
    return train(SHORT).losses


@pytest.mark.parametrize(
    ("launcher", "flags", "layout"),
    [
        ("python", "", "tensor 1 x pipeline 1 x data 1"),
        ("torchrun", PIPELINE, "tensor 1 x pipeline 2 x data 1"),
        ("torch.distributed.launch", Layout(tensor=2).flags, "tensor 2 x pipeline 1 x data 1"),
        ("srun", "", "tensor 1 x pipeline 1 x data 2"),
    ],
    ids=["python", "torchrun", "launch", "srun"],
)
def test_it_trains(launcher, flags, layout, tmp_path):
    statuses, output = launch(launcher, f"{flags} --metrics-file {tmp_path / 'metrics'}")
    assert not any(statuses) and "Traceback" not in output
    assert output.count(layout) == 1 and output.count(" consumed samples: ") == 3
    records = map(json.loads, (tmp_path / "metrics").read_text().splitlines())
    losses = [record["loss"] for record in records if record["kind"] == "train"]
    assert losses == pytest.approx(expected_losses(), rel=1e-5)


@pytest.mark.parametrize(
    ("launcher", "flags", "cause"),
    [
        ("python", "--tensor-model-parallel-size 3", "--num-attention-heads 4 is not divisible"),
        ("python", "--finetune --load no/such/run", "--finetune needs weights"),
        ("torchrun", "--train-itres 3", "there is no flag --train-itres"),
        ("srun", f"{PIPELINE} --data-path no/such/data", "no/such/data"),
        # Only the first tensor rank reads data, so the other is left waiting for it.
        (
            "torchrun",
            f"{Layout(tensor=2).flags} --tokenizer-type NullTokenizer --vocab-size 100",
            "gpt_text_document.bin holds the token id 522",
        ),
    ],
    ids=["sizes", "finetune", "flag", "file", "ids"],
)
def test_a_mistake_is_told_once_and_briefly(launcher, flags, cause):
    statuses, output = launch(launcher, flags)
    assert all(statuses) and " consumed samples: " not in output
    [error] = re.findall(r"^error: .*(?:\n {7}.*)*", output, re.MULTILINE)
    assert cause in error and len(error.splitlines()) <= 3
    assert not re.search(r'File ".*(megatron/\S+|pretrain_gpt)\.py", line', output)
    assert launcher == "torchrun" or "Traceback" not in output


def test_when_one_rank_raises_all_end_and_the_cause_is_printed_once(tmp_path):
    script = tmp_path / "failing.py"
    script.write_text(FAILING_SCRIPT)
    statuses, output = launch("srun", PIPELINE, script)  # no launcher is there to end the other
    assert statuses == [1, 1]
    assert output.count("ValueError: the disk caught fire") == output.count("Traceback") == 1
    assert "rank 1 failed" in output
