"""What a user is told when an optional package is missing."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from megatron.errors import UsageError
from megatron.package_info import EXTRAS


@contextmanager
def needs_extra(who: str) -> Iterator[None]:
    """Around an import: if an extra is missing, say that `who` needs it and how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        for extra, (package, _) in EXTRAS.items():
            if package == missing:
                raise UsageError(
                    f"{who} needs the package {package}, which is in the extra `{extra}`.\n"
                    f"Run: {_install_command(package)}"
                ) from None
        raise


def _install_command(package: str) -> str:
    """It names the package and not our extra, since our name on an index may be anyone's.

    It names this interpreter too: the `pip` on PATH may belong to another environment.
    """
    python = shlex.quote(sys.executable)
    if find_spec("pip") is None:  # as in the environments that uv makes
        return f"{python} -m ensurepip && {python} -m pip install {package}"
    return f"{python} -m pip install {package}"
