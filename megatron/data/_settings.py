"""Filling in what a caller left out from the run's flags, if there is a run."""

from typing import Any

from megatron.fallback import global_args


def setting(name: str, given: Any, default: Any = None) -> Any:
    """`given`, or else the global argument `name`, or else `default`. None counts as absent."""
    if given is None:
        given = getattr(global_args(), name, None)
    return default if given is None else given
