"""From the job's data sets to this rank's iterators, positioned where the run is."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron import device, mpu
from megatron.console import print_rank_0
from megatron.data.blendable_dataset import BlendableDataset
from megatron.data.data_samplers import build_pretraining_data_loader
from megatron.data.gpt_dataset import GPTDataset
from megatron.errors import UsageError
from megatron.global_vars import get_args

DatasetProvider = Callable[[list[int]], Sequence[Any]]

_SPLITS = ("train", "valid", "test")


def cyclic_iter(iter: Iterable[Any]) -> Iterator[Any]:
    """The items of `iter`, again and again."""
    while True:
        empty = True
        for item in iter:
            empty = False
            yield item
        if empty:
            raise UsageError("there is no data to cycle through.")


def requested_samples(args: Namespace) -> list[int]:
    """How many train, validation and test samples the whole run needs. The order depends on it."""
    evaluation = args.eval_iters * args.global_batch_size
    train = args.train_samples or args.train_iters * args.global_batch_size
    return [train, (args.train_iters // args.eval_interval + 1) * evaluation, evaluation]


def build_train_valid_test_data_iterators(
    build_train_valid_test_datasets_provider: DatasetProvider,
) -> tuple[Any, Any, Any]:
    """Three iterators, each None if its split is missing and on all tensor ranks but the first.

    It also sets `args.do_train`, `args.do_valid` and `args.do_test`, on every rank.
    """
    args = get_args()
    iterators: list[Iterator[Any] | None] = [None, None, None]
    if mpu.get_tensor_model_parallel_rank() == 0:
        requests = requested_samples(args)
        print_rank_0("> samples requested: " + ", ".join(map("{} {:,}".format, _SPLITS, requests)))
        datasets = build_train_valid_test_datasets_provider(list(requests))
        consumed = [args.consumed_train_samples, args.consumed_valid_samples, 0]
        iterators = [
            _iterator(split, dataset, start) if request else None
            for split, dataset, start, request in zip(
                _SPLITS, datasets, consumed, requests, strict=True
            )
        ]

    present = torch.tensor([int(it is not None) for it in iterators], device=device.current())
    source = mpu.get_tensor_model_parallel_src_rank()
    dist.broadcast(present, source, group=mpu.get_tensor_model_parallel_group())
    args.do_train, args.do_valid, args.do_test = present.tolist()
    return iterators[0], iterators[1], iterators[2]


def _iterator(split: str, dataset: Any, consumed: int) -> Iterator[Any] | None:
    if dataset is None:
        return None
    args = get_args()
    workers = _workers(dataset)
    if args.dataloader_type == "cyclic":
        return cyclic_iter(_loader(dataset, consumed, workers))
    if split != "train":
        return _lazily(_loader(_Repeated(dataset), consumed, workers))
    if getattr(args, "iteration", 0) < args.train_iters:
        _check_length(args, len(dataset), consumed)
    return _single_pass(dataset, consumed, workers)


def _workers(dataset: Any) -> int:
    """On CPU, our own data sets are read in the training process.

    A sample takes microseconds, and a forked worker would pin the pages of the model as they were
    at the fork, which soon doubles the memory in use.
    """
    is_ours = type(dataset) in (GPTDataset, BlendableDataset)
    return 0 if is_ours and not device.is_accelerator() else get_args().num_workers


def _loader(dataset: Any, consumed: int, workers: int) -> Iterable[Any]:
    return build_pretraining_data_loader(dataset, consumed, num_workers=workers) or ()


def _lazily(loader: Iterable[Any]) -> Iterator[Any]:
    """Starts no workers for a split that is never read."""
    yield from loader


def _check_length(args: Namespace, length: int, consumed: int) -> None:
    """Say now what would otherwise stop the run near its end."""
    if args.train_samples is None:
        needed = (
            consumed + (args.train_iters - getattr(args, "iteration", 0)) * args.global_batch_size
        )
    else:
        needed = args.train_samples - args.global_batch_size + 1  # the last step may not fit
    if length < needed and args.exit_interval is None and args.exit_duration_in_mins is None:
        raise UsageError(
            f"the train data has {length:,} samples, and the run needs {needed:,}.\n"
            "Shorten the run, or use --dataloader-type cyclic to go through the data again."
        )


def _single_pass(dataset: Any, consumed: int, workers: int) -> Iterator[Any]:
    yield from _loader(dataset, consumed, workers)
    raise UsageError(
        f"the train data is used up after {len(dataset):,} samples.\n"
        "Shorten the run, or use --dataloader-type cyclic to go through the data again."
    )


class _Repeated(torch.utils.data.Dataset[Any]):
    """Validation data that starts over at its end, which a run that is often resumed can reach."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return 2**62 if len(self.dataset) else 0

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index % len(self.dataset)]
