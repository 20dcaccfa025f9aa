#!/usr/bin/env bash
# Pretrain GPT with data parallelism on one node.
#
#     DATA_PATH=... CHECKPOINT_PATH=... TOKENIZER_MODEL=... scripts/pretrain_one_node.sh [FLAGS]
#
# NPROC_PER_NODE is the number of ranks. If unset, there is one for each GPU, or 2 on the CPU.
# launch_common.sh lists the other variables and the flags that yours override.
set -euo pipefail
source "$(dirname "$0")/launch_common.sh"
exec_torchrun 2 "${THIS_NODE_ONLY[@]}" "${JOB[@]}"
