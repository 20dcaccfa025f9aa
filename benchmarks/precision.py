"""Train a small GPT on a text in bf16 and in fp32, and compare where the losses end.

Both start from one seed. The fp32 run is checked against plain PyTorch by the tests.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.jobs import run_job, run_tool

_JOB = """
    --num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 256
    --max-position-embeddings 256 --micro-batch-size 8 --hidden-dropout 0 --attention-dropout 0
    --train-iters 200 --lr 1e-3 --lr-warmup-iters 20 --eval-iters 20 --split 95,5,0
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a few megabytes, with a document on each line")
    text = parser.parse_args().text.resolve()
    with tempfile.TemporaryDirectory() as name:
        source = f"--input {text} --output-prefix {name}/data"
        run_tool("train_tokenizer", f"{source} --vocab-size 4096")
        tokenizer = f"--tokenizer-type SentencePieceTokenizer --tokenizer-model {name}/data.model"
        run_tool("preprocess_data", f"{source} {tokenizer} --append-eod")
        job = f"{_JOB} {tokenizer} --data-path {name}/data_text_document"
        runs = [run_job(f"{job} {flag}", Path(name)) for flag in ("", "--bf16")]
    for title, kind, count in (("the last 10 steps", "train", 10), ("validation", "valid", 1)):
        losses = ([record["loss"] for record in run if record["kind"] == kind] for run in runs)
        wide, narrow = (statistics.mean(each[-count:]) for each in losses)
        print(f"{title}: fp32 {wide:.4f}, bf16 {narrow:.4f}, {narrow / wide - 1:+.2%}")


if __name__ == "__main__":
    main()
