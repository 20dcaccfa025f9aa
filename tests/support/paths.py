"""Where the checkout and its fixtures are."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests" / "data" / "v2.5"
QUICK_START = ROOT / "tests" / "support" / "site"
"""For the PYTHONPATH of a fresh process that imports PyTorch."""


def reference(name):
    """A file or folder of v2.5's reference data. Skips the test if it is not at hand."""
    for folder in (REFERENCE, os.environ.get("MEGATRON_REFERENCE")):
        if folder and (Path(folder) / name).exists():
            return Path(folder).resolve() / name
    pytest.skip(f"{name} is not in tests/data; set MEGATRON_REFERENCE to a folder that has it")
