"""Asking the job for data sets such that a resumed run goes on in the order that it began.

v2.5's order depends on how many samples are requested. So `args.data_requests`, which checkpoints
keep, lists every request of the run. The first is always made again as it was. A run that outgrows
its train data finishes that index, and goes on in a further one that has a derived seed.
"""

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

from torch.utils.data import ConcatDataset

from megatron.checkpointing.position import samples_requested, warn_of_another_order
from megatron.console import print_rank_0
from megatron.data.blendable_dataset import BlendableDataset
from megatron.data.gpt_dataset import GPTDataset
from megatron.errors import UsageError
from megatron.global_vars import get_own_args
from megatron.mpu.random import derive_seed

DatasetProvider = Callable[[list[int]], Sequence[Any]]


def train_samples_needed(args: Namespace) -> int:
    """The position in the train data that the run reaches, at the least."""
    steps_left = args.train_iters - getattr(args, "iteration", 0)
    if steps_left <= 0:
        return 0
    if args.rampup_batch_size is None:
        return args.consumed_train_samples + steps_left * args.global_batch_size
    return args.train_samples - args.global_batch_size + 1  # only whole steps are taken


def datasets_for_run(provider: DatasetProvider) -> tuple[Any, Any, Any]:
    args = get_own_args()
    wanted = samples_requested(args)
    wanted[1] = max(wanted[1], args.full_validation)
    earlier = getattr(args, "data_requests", None) if args.consumed_train_samples else None
    requests = args.data_requests = earlier or [wanted]
    # The test data has no position, and nor has validation data that was never asked for.
    requests[0] = [requests[0][0], requests[0][1] or wanted[1], wanted[2]]
    counts = "train {:,}, valid {:,}, test {:,}".format(*requests[0])
    print_rank_0(f"> samples {'first ' if earlier else ''}requested: {counts}")
    train, valid, test = _provide(provider, requests[0], args.seed)
    before = (getattr(args, "data_fingerprints", None) or {}).get("train")
    args.data_fingerprints = {"train": _fingerprint(train), "valid": _fingerprint(valid)}
    if earlier and before not in (None, args.data_fingerprints["train"]):
        warn_of_another_order("the train data, its split or its weights")
    if train is None or args.dataloader_type == "cyclic":
        return train, valid, test

    parts, total = [train], max(wanted[0], train_samples_needed(args))
    # A provider that gives less than it was asked for has no more to give.
    while (length := sum(map(len, parts))) < total and len(parts[-1]) >= requests[len(parts) - 1][
        0
    ]:
        if len(parts) == len(requests):
            requests.append([total - length, *requests[0][1:]])
        seed = derive_seed(args.seed, "index", len(parts)) % 2**31
        parts.append(_provide(provider, requests[len(parts)], seed)[0])
        print_rank_0(f"> from sample {length:,} on, the train data comes in a new order")
    return (train if len(parts) == 1 else ConcatDataset(parts)), valid, test


def _fingerprint(dataset: Any) -> Any:
    """What identifies one of our data sets, as JSON values. None for others."""
    if isinstance(dataset, BlendableDataset):
        return [list(map(_fingerprint, dataset.datasets)), [float(w) for w in dataset.weights]]
    return dataset.fingerprint if isinstance(dataset, GPTDataset) else None


def _provide(provider: DatasetProvider, request: list[int], seed: int) -> Sequence[Any]:
    args = get_own_args()
    run_seed, args.seed = args.seed, seed  # which is where providers look for it
    try:
        datasets = provider(list(request))
    finally:
        args.seed = run_seed
    if not isinstance(datasets, Sequence) or len(datasets) != 3:
        raise UsageError(
            "the data set provider must return three data sets: train, valid and test.\n"
            "Give None for one that there is not."
        )
    return datasets
