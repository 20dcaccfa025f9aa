#!/usr/bin/env bash
# From text to a trained GPT on a 2-stage pipeline, with a stop and a resume on the way.
#
#     scripts/quickstart.sh [TEXT_FILE]
#
# TEXT_FILE has one document a line, as plain text or as JSON Lines with the key "text". Without it,
# the text is the documentation strings of Python's standard library. Everything is written to
# runs/quickstart in the checkout, which each run makes anew.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
OUT=$ROOT/runs/quickstart
TEXT=${1:-}

if [[ $# -gt 1 || $TEXT == -* ]]; then
    echo "usage: scripts/quickstart.sh [TEXT_FILE]" >&2
    exit 2
elif [[ $# -eq 1 && ! -f $TEXT ]]; then
    echo "error: there is no file '$TEXT'." >&2
    exit 1
elif [[ $# -eq 1 && $(wc -c <"$TEXT") -lt 2000 ]]; then
    echo "error: '$TEXT' is too short to train on. Give at least 2,000 bytes, in many lines." >&2
    exit 1
fi
use_environment
step() { printf '\n== %s\n' "$1"; }

mkdir -p "$OUT"
rm -rf "$OUT/checkpoints" "$OUT/metrics.jsonl" "$OUT/train.log"
if [[ -z $TEXT ]]; then
    step "Collect the standard library's documentation strings"
    TEXT=$OUT/docstrings.txt
    python "$ROOT/scripts/stdlib_text.py" >"$TEXT"
fi

step "Train a tokenizer"
python "$ROOT/tools/train_tokenizer.py" --input "$TEXT" --output-prefix "$OUT/tokenizer" \
    --vocab-size 2048
TOKENIZER=(--tokenizer-type SentencePieceTokenizer --tokenizer-model "$OUT/tokenizer.model")

step "Turn the text into token files"
python "$ROOT/tools/preprocess_data.py" --input "$TEXT" --output-prefix "$OUT/data" \
    "${TOKENIZER[@]}" --append-eod --log-interval 100000

MODEL=(
    --num-layers 4 --hidden-size 128 --num-attention-heads 4
    --seq-length 128 --max-position-embeddings 128 --micro-batch-size 4
    "${TOKENIZER[@]}" --load "$OUT/checkpoints"
    --distributed-backend gloo # so that the two stages can also share one GPU
)
TRAINING=(
    --pipeline-model-parallel-size 2 --global-batch-size 16 --train-iters 200
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --lr-warmup-iters 20 --adam-beta2 0.95
    --hidden-dropout 0 --attention-dropout 0
    --data-path "$OUT/data_text_document" --split 90,10,0
    --log-interval 20 --eval-interval 100 --eval-iters 10 --metrics-file "$OUT/metrics.jsonl"
    --save "$OUT/checkpoints" --save-interval 100
)
train() {
    # Port 0 lets torchrun pick a free one. The filter hides the table of arguments and the timers.
    python -m torch.distributed.run --nproc-per-node 2 \
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 \
        "$ROOT/pretrain_gpt.py" "${MODEL[@]}" "${TRAINING[@]}" "$@" |
        tee -a "$OUT/train.log" | grep --line-buffered -E '^(>| iteration| validation|warning)'
}

step "Train on 2 pipeline stages, and stop halfway"
train --exit-interval 100

step "Resume from the tracker file, which says $(cat "$OUT/checkpoints/latest_checkpointed_iteration.txt")"
train

step "Result (the whole log is in $OUT/train.log)"
python "$ROOT/scripts/quickstart_summary.py" "$OUT/metrics.jsonl" "$OUT/data_text_document" 90,10,0
step "A sample"
python "$ROOT/tools/generate.py" --load "$OUT/checkpoints" --prompt "The" --max-new-tokens 80 \
    --temperature 0.7
