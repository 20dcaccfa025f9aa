"""The settings and counters of a v2.5 file, as the plain values that our manifest holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

EXPORT_RECORD = "megatron_anywhere"
"""The attribute of `args` in which a file that we wrote keeps what v2.5 has no place for."""


def read_metadata(state: Mapping[str, Any], release: bool) -> dict[str, Any]:
    """All of a checkpoint's metadata but the optimizer's."""
    args = _plain(vars(state["args"])) if state.get("args") is not None else {}
    iteration = state.get("iteration", state.get("total_iters"))
    if not isinstance(iteration, int):
        if not release:
            raise ValueError("it has no iteration")
        iteration = 0
    train, valid = _consumed_samples(args, 0 if release else iteration)
    has_rng = "torch_rng_state" in state and args.get("seed") is not None
    return {
        "iteration": iteration,
        "args": args,
        "consumed_train_samples": train,
        "consumed_valid_samples": valid,
        "checkpoint_version": float(state.get("checkpoint_version", 0)),
        "optimizer": None,
        "lr_scheduler": _plain(state.get("lr_scheduler")),
        "rng": {"seed": args["seed"]} if has_rng else None,
        **args.get(EXPORT_RECORD, {}).get("metadata", {}),
    }


def _consumed_samples(args: Mapping[str, Any], iteration: int) -> tuple[int, int]:
    """The saved counts. Where one is 0 and the batch size was constant, the iteration gives it."""
    train = args.get("consumed_train_samples") or 0
    valid = args.get("consumed_valid_samples") or 0
    if args.get("train_samples") is None:
        batch = args.get("global_batch_size") or 0
        evaluations = iteration // args["eval_interval"] if args.get("eval_interval") else 0
        train = train or iteration * batch
        valid = valid or evaluations * (args.get("eval_iters") or 0) * batch
    return train, valid


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set):
        return [_plain(item) for item in sorted(value, key=str)]
    if isinstance(value, torch.Tensor | np.ndarray):
        return _plain(value.tolist())
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    return str(value)
