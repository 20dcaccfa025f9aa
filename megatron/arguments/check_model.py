"""Refusing the flags of one model in the script of another, where they would do nothing.

A script says what it trains with the default `model_kind`. One that does not may read any flag.
"""

from argparse import Namespace
from collections.abc import Container

from megatron.arguments.groups.bert import BERT, TWO_TOWERS
from megatron.errors import UsageError
from megatron.model.kinds import TITLES

_OWNERS = {
    **dict.fromkeys(("--reset-position-ids", "--reset-attention-mask", "--eod-mask-loss"), "gpt"),
    **{flag.name: "bert" for flag in BERT.flags},
    **{flag.name: "biencoder" for flag in TWO_TOWERS.flags},
}
_ALSO_READS = {"biencoder": ("--num-token-types", "--short-seq-prob")}


def check_model_flags(args: Namespace, given: Container[str]) -> None:
    kind = getattr(args, "model_kind", None)
    if kind not in TITLES:
        return
    for name, owner in _OWNERS.items():
        if name in given and owner != kind and name not in _ALSO_READS.get(kind, ()):
            raise UsageError(
                f"{name} is for {TITLES[owner]}, and this script trains {TITLES[kind]}.\n"
                "Remove the flag."
            )
