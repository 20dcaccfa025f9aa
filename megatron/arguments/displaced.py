"""Keeping a script's own flags apart from newer ones of ours that have the same name.

A script written for v2.5 may define `--metrics-file` for a purpose of its own. Then
`args.metrics_file` is the script's, and our feature of that name must stay off.
"""

from argparse import Namespace
from typing import Any


class _OwnArgs(Namespace):
    def __init__(self, args: Namespace) -> None:
        self.__dict__ = vars(args)  # shared, so that a change to either is a change to both

    def __getattribute__(self, name: str) -> Any:
        defaults = super().__getattribute__("displaced_defaults")
        return defaults[name] if name in defaults else super().__getattribute__(name)


def own_args(args: Namespace) -> Namespace:
    """`args` as Megatron's own code must read it: a flag that the script took has our default.

    The result is a live view, and is `args` itself if the script took none.
    """
    return _OwnArgs(args) if getattr(args, "displaced_defaults", None) else args
