"""Checks of the flags that go with `--profile`."""

from argparse import Namespace
from collections.abc import Container

from megatron.arguments.flag import show
from megatron.errors import UsageError


def check_profile_flags(args: Namespace, given: Container[str]) -> None:
    for name in ("--profile-step-start", "--profile-step-end", "--profile-file"):
        if name in given and not args.profile:
            raise UsageError(f"{name} needs --profile.\nAdd --profile, or remove {name}.")
    if args.profile and args.profile_step_end <= args.profile_step_start:
        raise UsageError(
            f"{show(args, 'profile_step_end')} is not after {show(args, 'profile_step_start')}.\n"
            "The profile has the steps after the start, up to and including the end."
        )
