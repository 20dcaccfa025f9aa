#!/usr/bin/env bash
# Pretrain GPT in one process, on the CPU or on one GPU.
#
#     DATA_PATH=... CHECKPOINT_PATH=... TOKENIZER_MODEL=... scripts/pretrain_one_process.sh [FLAGS]
#
# launch_common.sh lists the variables and the flags that yours override.
set -euo pipefail
source "$(dirname "$0")/launch_common.sh"
exec "$PYTHON" "${JOB[@]}"
