# The flags of examples/regression.py. Any that you give on the command line win.
width: 64
blocks: 4

micro-batch-size: 8
global-batch-size: 64
train-epochs: 3
shuffle-each-epoch: true
lr: 3e-3
lr-decay-style: cosine

log-interval: 32
eval-interval: 64
full-validation: true
num-workers: 0
