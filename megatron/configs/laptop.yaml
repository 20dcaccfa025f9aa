# A GPT of 7 million parameters, trained on your own text within an hour on a laptop's CPU.
#
# Put a megabyte of text or more into the folder corpus/. In a .txt file each line is a document;
# for text with hard line breaks, add `--text-unit paragraph` to both of these commands:
#
#     megatron train-tokenizer --input corpus --output-prefix data/laptop/tokenizer \
#         --vocab-size 4096
#     megatron preprocess-data --input corpus --output-prefix data/laptop/corpus \
#         --tokenizer-type SentencePieceTokenizer --tokenizer-model data/laptop/tokenizer.model
#
# Then train. Ctrl-C saves and stops, and the same command resumes:
#
#     ./laptop.sh
#
# The planner predicts 0.78 GiB of memory. A step takes about 3.3 s of one Zen 3 core, and the run
# has 600. This predicts the time on your machine:
#
#     megatron plan --config laptop.yaml --devices 1 --hardware local --no-search

recipe: modern
num-layers: 6
hidden-size: 256
seq-length: 256

# The run reads 2.5 million tokens, so a small text comes round several times. These keep the
# model from learning it by heart. With 10 MB of text or more, remove them.
hidden-dropout: 0.2
weight-decay: 1.0
roll-data: true

micro-batch-size: 8
global-batch-size: 16
train-iters: 600

tokenizer-type: SentencePieceTokenizer
tokenizer-model: data/laptop/tokenizer.model
data-path: data/laptop/corpus_text_document
split: 95,5,0

log-interval: 10
eval-interval: 50
eval-iters: 4
metrics-file: runs/laptop/metrics.jsonl
save: runs/laptop
save-interval: 50
save-best: true
keep-last-n-checkpoints: 2
