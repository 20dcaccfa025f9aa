"""What one rank's file of a v2.5 save holds: its weights, its optimizer and its arguments.

v2.5's optimizer knows parameters only by their position in its two groups, the first with weight
decay and the second without. Each group keeps the model's order.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron.model import names
from megatron.storage.checkpoint import damaged
from megatron.storage.v25.torch_file import LazyTensor, load_file

EXPORT_RECORD = "megatron_anywhere"
"""The attribute of `args` in which a file that we wrote keeps what v2.5 has no place for."""

MOMENTS = {"adam": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}

_State = dict[str, Tensor]
"""The optimizer's state of one parameter, by kind."""


class RankFile:
    metadata: dict[str, Any]
    chunks: list[dict[str, Tensor]]
    """For each model chunk, this rank's slices by `<kind>/<name with local layer number>`."""

    def __init__(self, path: Path, release: bool) -> None:
        saved = load_file(path)
        try:
            self.metadata = _read_metadata(saved, release)
            self._read_tensors(saved)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise damaged(path, f"is not laid out as a v2.5 checkpoint ({error!r})") from error

    def shapes(self) -> list[dict[str, torch.Size]]:
        """These are the same on all tensor ranks of a stage."""
        return [{name: tensor.shape for name, tensor in chunk.items()} for chunk in self.chunks]

    def _read_tensors(self, saved: Mapping[str, Any]) -> None:
        keys = list(takewhile(saved.__contains__, (f"model{n}" for n in count()))) or ["model"]
        self.chunks, order_is_known = [], True
        for key in keys:
            flat = names.flatten_model_state(saved[key])
            order = [name for name, value in flat.items() if isinstance(value, Tensor)]
            if all(map(names.is_standard, order)):
                order.sort(key=names.parameter_order)
            elif not names.is_flat(saved[key]):
                # A state dict is in the order of the parameters, but a nest is built by hand.
                order_is_known = False
            self.chunks.append({f"model/{name}": flat[name].detach() for name in order})
        if order_is_known and isinstance(saved.get("optimizer"), Mapping):
            self._read_optimizer(saved["optimizer"])

    def _read_optimizer(self, saved: Mapping[str, Any]) -> None:
        """Take the fp32 or 16-bit form of Adam's or SGD's state, and leave out anything else."""
        inner = saved.get("optimizer", saved.get("optimizer_state_dict", saved))
        groups, entries = inner.get("param_groups", ()), inner.get("state", {})
        if len(groups) != 2 or not ("betas" in groups[0] or "momentum" in groups[0]):
            return
        rule = "adam" if "betas" in groups[0] else "sgd"
        if any(set(entry) - {"step", *MOMENTS[rule]} for entry in entries.values()):
            return

        def state_of(number: int) -> _State:
            entry = entries.get(number, {})
            return {kind: entry[kind] for kind in MOMENTS[rule] if entry.get(kind) is not None}

        states = [list(map(state_of, group["params"])) for group in groups]
        masters = saved.get("fp32_from_fp16_params", saved.get("fp32_from_fp16"))
        if masters is not None:
            if list(map(len, masters)) != list(map(len, states)):
                return
            for state, master in zip(
                states[0] + states[1], [*masters[0], *masters[1]], strict=True
            ):
                state["master"] = master

        weights = [(chunk, key.removeprefix("model/")) for chunk in self.chunks for key in chunk]
        shapes = [(name, chunk[f"model/{name}"].shape) for chunk, name in weights]
        if (matches := _match_states(shapes, states)) is None:
            return
        for (chunk, name), match in zip(weights, matches, strict=True):
            if match is not None:
                # A parameter that was never updated has no state yet, which is the same as zeros.
                zero = torch.zeros((), dtype=torch.float32, device="cpu")
                state = dict.fromkeys(MOMENTS[rule], zero.expand_as(chunk[f"model/{name}"])) | match
                chunk |= {f"{kind}/{name}": tensor.detach() for kind, tensor in state.items()}

        # apex counts Adam's steps in the group and PyTorch with each parameter. SGD counts none.
        steps = [int(holder["step"]) for holder in (*groups, *entries.values()) if "step" in holder]
        uncounted = self.metadata["iteration"] if rule == "sgd" and entries else 0
        scaler = saved.get("grad_scaler") or None
        if scaler:
            counters = {key: int(scaler[key]) for key in ("growth_tracker", "hysteresis_tracker")}
            scaler = {"scale": float(scaler["scale"]), **counters}
        step = max(steps, default=uncounted)
        self.metadata["optimizer"] = {"type": rule, "step": step, "grad_scaler": scaler}


def _match_states(
    weights: Sequence[tuple[str, torch.Size]], groups: Sequence[Sequence[_State]]
) -> tuple[_State | None, ...] | None:
    """The state of each named weight, or None unless exactly one assignment fits.

    A standard name tells its group. Any other may be in either, or be a buffer that has no state,
    and only the shapes can decide.
    """
    buffers = len(weights) - sum(map(len, groups))
    # By how many states of each group are taken: the one way there, or None if there are more.
    ways: dict[tuple[int, int], tuple[_State | None, ...] | None] = {(0, 0): ()}
    for seen, (name, shape) in enumerate(weights):
        earlier, ways = ways, {}
        for taken, way in earlier.items():
            steps: list[tuple[tuple[int, int], _State | None]] = []
            if not names.is_standard(name) and seen - sum(taken) < buffers:
                steps.append((taken, None))
            for group in _possible_groups(name):
                for state in groups[group][taken[group] : taken[group] + 1]:
                    if all(tensor.shape == shape for tensor in state.values()):
                        steps.append(((taken[0] + 1 - group, taken[1] + group), state))
            for after, chosen in steps:
                ways[after] = None if way is None or after in ways else (*way, chosen)
    return ways.get((len(groups[0]), len(groups[1])))


def _possible_groups(name: str) -> tuple[int, ...]:
    """Biases and the parameters of LayerNorms are in group 1, and all others in group 0."""
    own_name = name.rpartition(".")[2]
    if own_name == "bias":
        return (1,)
    if names.is_standard(name):
        return (1,) if "layernorm." in name else (0,)
    return (0, 1) if own_name == "weight" else (0,)


def _read_metadata(saved: Mapping[str, Any], release: bool) -> dict[str, Any]:
    """The settings and counters, as the plain values that our manifest holds."""
    args = _plain(vars(saved["args"])) if saved.get("args") is not None else {}
    iteration = saved.get("iteration", saved.get("total_iters"))
    if not isinstance(iteration, int):
        if not release:
            raise ValueError("it has no iteration")
        iteration = 0
    # Where a sample count is 0 and the batch size was constant, the iteration gives it.
    is_constant = args.get("train_samples") is None and not release
    batch = (args.get("global_batch_size") or 0) if is_constant else 0
    evaluations = iteration // args["eval_interval"] if args.get("eval_interval") else 0
    valid_samples = evaluations * (args.get("eval_iters") or 0) * batch
    has_rng = "torch_rng_state" in saved and args.get("seed") is not None
    return {
        "iteration": iteration,
        "args": args,
        "consumed_train_samples": args.get("consumed_train_samples") or iteration * batch,
        "consumed_valid_samples": args.get("consumed_valid_samples") or valid_samples,
        "checkpoint_version": float(saved.get("checkpoint_version", 0)),
        "optimizer": None,
        "lr_scheduler": _plain(saved.get("lr_scheduler")),
        "rng": {"seed": args["seed"]} if has_rng else None,
        **args.get(EXPORT_RECORD, {}).get("metadata", {}),
    }


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, set):
        return _plain(sorted(value, key=str))
    if isinstance(value, Tensor | np.ndarray):
        return _plain(value.tolist())
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value)


def build_rank_state(
    metadata: Mapping[str, Any],
    chunks: Sequence[Mapping[str, str]],
    slice_of: Callable[[str, str], LazyTensor],
    lr: float | None,
) -> dict[str, Any]:
    """What a rank saves. With `lr`, the current learning rate, that includes the optimizer.

    Each chunk maps its own parameter names, in order, to those of the whole model. `slice_of`
    takes a kind and such a global name, and gives this rank's slice.
    """
    args, optimizer = metadata["args"], metadata["optimizer"]
    saved = {key: metadata[key] for key in ("checkpoint_version", "iteration")}
    saved = {"args": Namespace(**args), **saved}
    for number, chunk in enumerate(chunks):
        weights = {own_name: slice_of("model", name) for own_name, name in chunk.items()}
        saved[f"model{number}" if len(chunks) > 1 else "model"] = names.nest_model_state(weights)
    if lr is None:
        return saved

    parameters = [name for chunk in chunks for name in chunk.values()]
    groups = [[name for name in parameters if _possible_groups(name) == (n,)] for n in (0, 1)]
    settings, numbers = {"lr": lr, **_group_settings(optimizer, args)}, count()
    entry: dict[str, Any] = {
        "state": {
            number: {kind: slice_of(kind, name) for kind in MOMENTS[optimizer["type"]]}
            for number, name in enumerate(groups[0] + groups[1])
        },
        "param_groups": [
            {**settings, "weight_decay": decay, "params": [next(numbers) for _ in group]}
            for group, decay in zip(groups, (args.get("weight_decay", 0.01), 0.0), strict=True)
        ],
    }
    if args["params_dtype"] != torch.float32:  # the 16-bit form wraps the fp32 form
        entry = {"optimizer": entry}
        if scaler := optimizer["grad_scaler"]:
            scale = torch.tensor([scaler["scale"]], dtype=torch.float32, device="cpu")
            entry["grad_scaler"] = scaler | {"scale": LazyTensor((1,), scale.dtype, lambda: scale)}
        elif args.get("loss_scale"):
            entry["grad_scaler"] = {}
        entry["fp32_from_fp16_params"] = [[slice_of("master", n) for n in g] for g in groups]
    return saved | {"optimizer": entry, "lr_scheduler": metadata["lr_scheduler"]}


def _group_settings(optimizer: Mapping[str, Any], args: Mapping[str, Any]) -> dict[str, Any]:
    """v2.5 resumes with these rather than its flags. Older files may lack some arguments."""
    if optimizer["type"] == "sgd":
        return {"momentum": args.get("sgd_momentum", 0.9), "dampening": 0, "nesterov": False}
    return {
        "bias_correction": True,
        "betas": (args.get("adam_beta1", 0.9), args.get("adam_beta2", 0.999)),
        "eps": args.get("adam_eps", 1e-8),
        **({"step": optimizer["step"]} if optimizer["step"] else {}),
    }
