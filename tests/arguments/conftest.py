import shlex
import sys

import pytest

from megatron.arguments import parse_args
from megatron.errors import UsageError

SMALL_MODEL = (
    "--num-layers 12 --hidden-size 48 --num-attention-heads 12 --max-position-embeddings 16 "
    "--seq-length 16 --micro-batch-size 2"
)


@pytest.fixture
def parse(monkeypatch):
    """Parse `flags`, after those of a small model, as one rank of a job."""

    def parse(flags="", ranks=1, rank=0, base=SMALL_MODEL, **options):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setattr(sys, "argv", ["train.py", *shlex.split(f"{base} {flags}")])
        return parse_args(**options)

    return parse


@pytest.fixture
def refusal(parse, capsys):
    """The message that refuses `flags`, which must be a cause and a remedy and nothing else."""

    def refusal(*args, **options):
        with pytest.raises(UsageError) as caught:
            parse(*args, **options)
        assert capsys.readouterr() == ("", "")
        assert len(str(caught.value).splitlines()) == 2
        return str(caught.value)

    return refusal
