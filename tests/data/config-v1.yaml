# The resolved flags of a run of version 0.1.0.
# It was 'examples/regression.py', in '.', on 1 rank(s).
# To run it again, give this file to --config.
micro-batch-size: 8
global-batch-size: 64
train-iters: 2
seed: 1234
eval-interval: 64
lr: 0.003
lr-decay-style: cosine
num-workers: 0
save: fx
save-interval: 5
log-interval: 32
width: 64
blocks: 4
shuffle-each-epoch: true
full-validation: true

# Left at their defaults:
# num-layers: null
# hidden-size: null
