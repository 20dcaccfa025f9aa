"""v2.5's flags that are refused by name, because accepting them would do nothing.

Their attributes keep v2.5's defaults, for scripts that read them. To support one, move it to a
group in `groups/` and give it a help text.
"""

from collections.abc import Container
from dataclasses import dataclass

from megatron.arguments.flag import (
    NON_NEGATIVE,
    Flag,
    integer,
    path,
    real,
    switch,
    value,
)
from megatron.errors import UsageError


@dataclass(frozen=True)
class Refusal:
    """Flags that are refused for one reason."""

    reason: str
    """Completes a sentence that begins with the flag's name."""
    flags: tuple[Flag, ...]
    remedy: str = "Remove the flag."
    keeps_attributes: bool = True


def _renamed(old: str, current: str) -> Refusal:
    return Refusal("was retired before v2.5", (integer(old, None),), f"Use {current}.", False)


REFUSALS = (
    _renamed("--batch-size", "--micro-batch-size"),
    _renamed("--warmup", "--lr-warmup-fraction"),
    _renamed("--model-parallel-size", "--tensor-model-parallel-size"),
    Refusal(
        "belongs to T5, which this package does not have",
        (
            integer("--decoder-seq-length", None),
            integer("--vocab-extra-ids", 0, allowed=NON_NEGATIVE),
        ),
    ),
    Refusal(
        "belongs to the vision model, which this package does not have",
        (
            switch("--init-method-xavier-uniform"),
            integer("--num-classes", 1000),
            integer("--img-dim", 224),
            integer("--num-channels", 3),
            integer("--patch-dim", 16),
        ),
    ),
    Refusal(
        "belongs to the retrieval tasks and their index, which this package does not have",
        (
            integer("--retriever-seq-length", 256),
            real("--sample-rate", 1.0),
            integer("--ict-head-size", None),
            path("--ict-load", "DIR"),
            path("--titles-data-path", "PREFIX"),
            real("--query-in-block-prob", 0.1),
            switch("--use-one-sent-docs"),
            path("--evidence-data-path", "PATH"),
            value("--retriever-report-topk-accuracies", [], type=int, nargs="+"),
            path("--block-data-path", "PATH"),
            path("--embedding-path", "PATH"),
            integer("--indexer-batch-size", 128),
            integer("--indexer-log-interval", 1000),
        ),
    ),
)


def check_none_refused(given: Container[str]) -> None:
    """Raise if a refused flag is among the names `given` on the command line."""
    for refusal in REFUSALS:
        for flag in refusal.flags:
            if flag.name in given:
                raise UsageError(f"{flag.name} {refusal.reason}.\n{refusal.remedy}")
