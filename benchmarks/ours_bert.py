"""Our BERT: the providers of `pretrain_bert.py`, in the form of the published model."""

from collections.abc import Callable

import pretrain_bert
from benchmarks.bert import batches
from benchmarks.ours import build_step
from benchmarks.workload import Workload, serve


def build(work: Workload) -> Callable[[], float]:
    return build_step(work, pretrain_bert, batches(work), "--post-norm --no-bias-gelu-fusion")


if __name__ == "__main__":
    serve(build)
