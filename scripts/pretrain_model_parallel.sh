#!/usr/bin/env bash
# Pretrain GPT on one node, split over 2 tensor ranks x 2 pipeline stages. Further ranks are replicas.
#
#     DATA_PATH=... CHECKPOINT_PATH=... TOKENIZER_MODEL=... scripts/pretrain_model_parallel.sh [FLAGS]
#
# NPROC_PER_NODE is the number of ranks. If unset, there is one for each GPU, or 4 on the CPU.
# launch_common.sh lists the other variables and the flags that yours override.
set -euo pipefail
set -- --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 "$@"
source "$(dirname "$0")/launch_common.sh"
exec_torchrun 4 "${THIS_NODE_ONLY[@]}" "${JOB[@]}"
