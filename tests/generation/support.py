"""A tiny imported Llama, and `transformers`' greedy tokens for it."""

import io
import shlex
import sys
from contextlib import redirect_stdout
from functools import cache

import torch

from megatron.tools import convert_checkpoint
from tests.support.ranks import run_ranks

POSITIONS, VOCABULARY = 24, 40
EOD = VOCABULARY - 1


@cache
def peer():
    import transformers  # not at the top, where every rank would wait for it

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=POSITIONS,
        initializer_range=0.3,
        bos_token_id=None,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval()


def import_peer(folder):
    """The flags that load it."""
    peer().save_pretrained(folder / "theirs")
    paths = ["--load", str(folder / "theirs"), "--save", str(folder / "ours")]
    convert_checkpoint.main([*paths, "--to", "megatron"])
    tokenizer = f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARY}"
    return f"--load {shlex.quote(str(folder / 'ours'))} {tokenizer}"


def greedy(prompt, count):
    """The new tokens, without the end-of-document token."""
    ids = torch.tensor([prompt])
    output = peer().generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=EOD)
    return [token for token in output[0, len(prompt) :].tolist() if token != EOD]


def spell(tokens):
    return " ".join(map(str, tokens))


def run_tool(main, flags, ranks=1, stdin=""):
    """Standard output, which only the first rank may write to, and standard error."""
    outcome = run_ranks(ranks, _run_tool, main, shlex.split(flags), stdin)
    assert not any(outcome.values[1:])
    return outcome.values[0], outcome.output


def _run_tool(main, argv, stdin):
    sys.stdin = io.StringIO(stdin) if isinstance(stdin, str) else stdin
    with redirect_stdout(io.StringIO()) as output:
        main(argv)
    return output.getvalue()
