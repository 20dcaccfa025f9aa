#!/usr/bin/env bash
# Pretrain GPT on several nodes with torchrun. Run this on each of them, with its own NODE_RANK.
#
#     NNODES=2 NODE_RANK=0 MASTER_ADDR=... DATA_PATH=... CHECKPOINT_PATH=... TOKENIZER_MODEL=... \
#         scripts/pretrain_multi_node.sh [FLAGS]
#
# CHECKPOINT_PATH must be on storage that all nodes share. MASTER_PORT is 6000 if unset.
# NPROC_PER_NODE is the number of ranks on each node. If unset, one for each GPU, or 1 on the CPU.
# launch_common.sh lists the other variables and the flags that yours override.
set -euo pipefail
source "$(dirname "$0")/launch_common.sh"
require NNODES "the number of nodes"
require NODE_RANK "this node's number, counted from 0"
require MASTER_ADDR "the address at which the other nodes reach node 0"
exec_torchrun 1 --nnodes "$NNODES" --node-rank "$NODE_RANK" \
    --master-addr "$MASTER_ADDR" --master-port "${MASTER_PORT:-6000}" "${JOB[@]}"
