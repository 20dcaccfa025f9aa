#!/usr/bin/env bash
# Continues the pretraining of a Hugging Face model on your text. It imports the model, measures it
# on the end of the text, trains it on the rest, measures again, exports it, and generates.
#
#   examples/continue_pretraining.sh TEXT_FILE [--encoding NAME]
#
# The variables below can be set in the environment. Their defaults suit a laptop's CPU.
set -euo pipefail

MODEL=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct} # a name on the hub, or a folder
OUT=${OUT:-runs/continue_pretraining}
STEPS=${STEPS:-20}
SEQ_LENGTH=${SEQ_LENGTH:-256}
BATCH_SIZE=${BATCH_SIZE:-2}
LR=${LR:-1e-4}
PROMPT=${PROMPT:-The}

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
    [[ -x $ROOT/.venv/bin/python ]] && PYTHON=$ROOT/.venv/bin/python || PYTHON=python3
fi
if [[ $# -eq 0 ]]; then
    echo "usage: $0 TEXT_FILE [--encoding NAME]" >&2
    exit 2
fi
if [[ -e $OUT/imported ]]; then
    echo "error: $OUT holds an earlier run. Delete it, or set OUT to another folder." >&2
    exit 1
fi

step() {
    printf '\n== %s\n' "$1"
    "$PYTHON" "$ROOT/$2" "${@:3}"
}

evaluate() {
    step "$1" tools/evaluate.py --load "$2" --input "$OUT/held_out.txt" \
        --seq-length "$SEQ_LENGTH" --metrics-file "$OUT/metrics.jsonl"
}

step "Set the end of the text aside" examples/hold_out.py "$1" "$OUT" "${@:2}"

step "Tokenize the rest" tools/preprocess_data.py \
    --input "$OUT/train.jsonl" --output-prefix "$OUT/train" \
    --tokenizer-type HuggingFaceTokenizer --tokenizer-model "$MODEL"

step "Import $MODEL" tools/convert_checkpoint.py \
    --load "$MODEL" --save "$OUT/imported" --to megatron

evaluate "Evaluate before" "$OUT/imported"

# No flag describes the model or its tokenizer: both come from the checkpoint.
step "Train" pretrain_gpt.py \
    --load "$OUT/imported" --use-checkpoint-args --finetune \
    --data-path "$OUT/train_text_document" --split 1,0,0 --eval-iters 0 \
    --seq-length "$SEQ_LENGTH" --micro-batch-size "$BATCH_SIZE" --train-iters "$STEPS" \
    --lr "$LR" --lr-decay-style cosine --lr-warmup-fraction 0.1 \
    --save "$OUT/trained" --save-interval "$STEPS" --no-save-optim \
    --log-interval 1 --metrics-file "$OUT/metrics.jsonl"

evaluate "Evaluate after" "$OUT/trained"

step "Export" tools/convert_checkpoint.py \
    --load "$OUT/trained" --save "$OUT/exported" --to huggingface

step "Generate" tools/generate.py --load "$OUT/trained" --prompt "$PROMPT" --max-new-tokens 30

printf '\nThe trained model is in %s, for AutoModelForCausalLM.from_pretrained.\n' "$OUT/exported"
