"""Checks of the flags of optimizers, schedules, distillation and quantization."""

from argparse import Namespace
from collections.abc import Container


def check_recipe_flags(args: Namespace, given: Container[str]) -> None:
    """Check `args` before anything is derived. `given` has the names on the command line."""
