import json
import shlex

from megatron.planning.command import Command
from megatron.tools import plan


def sizes(layers, hidden, heads, length=2048):
    return (
        f"--num-layers {layers} --hidden-size {hidden} --num-attention-heads {heads} "
        f"--seq-length {length} --max-position-embeddings {length}"
    )


LLAMA = """
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
"""


def command(flags, kind="gpt", vocab_size=1000, ranks=None):
    return Command(shlex.split(flags), kind, vocab_size, ranks)


def rows(capsys, flags):
    plan.main([*shlex.split(flags), "--json"])
    return json.loads(capsys.readouterr().out)
