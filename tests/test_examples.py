import json
import os
import subprocess
import sys

import pytest

from tests.support.paths import QUICK_START, REFERENCE, ROOT


@pytest.mark.slow
def test_continued_pretraining_of_a_tiny_model(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(REFERENCE / "tokenizer")
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        hidden_size=32,
        intermediate_size=32,
        num_attention_heads=2,
        max_position_embeddings=64,
    )
    transformers.set_seed(0)
    for part in (tokenizer, transformers.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "tiny model")
    (tmp_path / "my text.txt").write_text("The café opens at nine.\n" * 100, encoding="utf-16")

    settings = {"MODEL": "tiny model", "OUT": "my run", "SEQ_LENGTH": "32", "LR": "0.02"}
    settings["PYTHONPATH"] = str(QUICK_START)
    done = subprocess.run(
        [ROOT / "examples/continue_pretraining.sh", "my text.txt"],
        cwd=tmp_path,
        env=os.environ | settings | {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr

    records = map(json.loads, (tmp_path / "my run/metrics.jsonl").read_text().splitlines())
    before, after = (record["loss"] for record in records if record["kind"] == "test")
    assert after < before / 2
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "my run/exported")
    held_out = (tmp_path / "my run/held_out.txt").read_text(encoding="utf-8")
    ids = tokenizer(held_out, return_tensors="pt").input_ids[:, :33]
    assert exported(ids, labels=ids).loss < before / 2
    assert "The" in done.stdout.partition("== Generate")[2].splitlines()[1]
