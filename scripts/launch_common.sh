# shellcheck shell=bash
# Sourced by the pretrain_*.sh scripts, whose arguments it reads. It sets JOB to the training script
# and all its flags. The user's come last, so they override the rest.
#
#     DATA_PATH                the prefix of a .bin and .idx pair
#     CHECKPOINT_PATH          the folder to save in and to resume from
#     VOCAB_FILE, MERGE_FILE   GPT-2's tokenizer, or
#     TOKENIZER_MODEL          a SentencePiece model
#     TRAINING_SCRIPT          optional: your own, in place of pretrain_gpt.py
#     PYTHON                   optional: in place of the checkout's .venv, or else of python3
#     MAX_RESTARTS             optional, for torchrun: how often it may restart the ranks (3)
#     SHUTDOWN_SECONDS         optional, for torchrun: the time to step and save after a signal (600)

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
USER_FLAGS=" $* "

require() {
    if [[ -z ${!1:-} ]]; then
        printf 'error: the variable %s is not set.\n       Set it to %s.\n' "$1" "$2" >&2
        exit 1
    fi
}

user_gave() { [[ $USER_FLAGS == *" $1"* ]]; }

require DATA_PATH "the prefix of your .bin and .idx files, such as data/books_text_document"
require CHECKPOINT_PATH "the folder to save in and to resume from"

# GPT-2 124M, in fp32. No flag here is a switch, since a later flag could not turn that off.
FLAGS=(
    --num-layers 12 --hidden-size 768 --num-attention-heads 12
    --seq-length 1024 --max-position-embeddings 1024
    --micro-batch-size 4 --global-batch-size 512
    --lr 6e-4 --lr-decay-style cosine --adam-beta2 0.95 --weight-decay 0.1
    --log-interval 10 --eval-interval 1000 --eval-iters 10
    --data-path "$DATA_PATH"
    --save "$CHECKPOINT_PATH" --load "$CHECKPOINT_PATH" --save-interval 1000
)
# Each of these would clash with its alternatives, and not give way to them.
user_gave --train-samples || FLAGS+=(--train-iters 20000)
user_gave --lr-warmup- || FLAGS+=(--lr-warmup-fraction 0.01)

if [[ -n ${TOKENIZER_MODEL:-} ]]; then
    FLAGS+=(--tokenizer-type SentencePieceTokenizer --tokenizer-model "$TOKENIZER_MODEL")
elif [[ -n ${VOCAB_FILE:-} ]] || ! user_gave --tokenizer-type; then
    require VOCAB_FILE "GPT-2's vocab.json. For others, set TOKENIZER_MODEL or add --tokenizer-type"
    require MERGE_FILE "the merges.txt that goes with $VOCAB_FILE"
    FLAGS+=(--tokenizer-type GPT2BPETokenizer --vocab-file "$VOCAB_FILE" --merge-file "$MERGE_FILE")
fi

# shellcheck disable=SC2034  # for the script that sources this
JOB=("${TRAINING_SCRIPT:-$ROOT/pretrain_gpt.py}" "${FLAGS[@]}" "$@")

if [[ -z ${PYTHON:-} ]]; then
    PYTHON=$ROOT/.venv/bin/python
    [[ -x $PYTHON ]] || PYTHON=python3
fi
export PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH}

# Port 0 lets torchrun pick a free one, so that jobs can share a host.
# shellcheck disable=SC2034
THIS_NODE_ONLY=(--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1)

# Usage: exec_torchrun RANKS_WITHOUT_A_GPU TORCHRUN_OPTIONS... SCRIPT FLAGS...
exec_torchrun() {
    local ranks=${NPROC_PER_NODE:-} source
    if [[ -z $ranks ]]; then
        ranks=$("$PYTHON" -c "from megatron import device; print(device.accelerator_count() or $1)")
    fi
    local options=(--nproc-per-node "$ranks" --max-restarts "${MAX_RESTARTS:-3}")

    # Left alone, torchrun kills its ranks 30 s after a signal, and dies of SIGUSR1. Older ones have
    # no options against that. Its source tells at once, where --help would take seconds.
    source=$("$PYTHON" -c 'import importlib.util as u; print(u.find_spec("torch").origin)')
    source=$(dirname "$source")/distributed/run.py
    if grep -qe --shutdown-timeout "$source"; then
        options+=(--shutdown-timeout "${SHUTDOWN_SECONDS:-600}")
    else
        echo "note: after a signal, this torchrun gives the ranks only 30 s to save." >&2
    fi
    if grep -qe --signals-to-handle "$source"; then
        options+=(--signals-to-handle "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1")
    else
        echo "note: this torchrun dies of SIGUSR1, so send that to a rank." >&2
    fi
    exec "$PYTHON" -m torch.distributed.run "${options[@]}" "${@:2}"
}
