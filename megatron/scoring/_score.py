"""Running windows through the model, by the schedules that training uses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from megatron import device, mpu
from megatron.console import is_last_rank
from megatron.global_vars import get_args, get_current_global_batch_size
from megatron.schedules import get_forward_backward_func
from megatron.scoring._windows import Window, Windows

_FILLER = Window(start=0, stop=1, context=1)
"""Scores nothing and costs next to nothing. The last step's spare microbatches are this."""


class Score(NamedTuple):
    nats: float
    """The sum of the scored tokens' losses."""
    tokens: int


class _Microbatch(NamedTuple):
    text: Tensor  # [b, s + 1]
    scored: Tensor  # [b, s]


def score(model: Sequence[nn.Module], tokens: np.ndarray, windows: Windows) -> Score:
    """The total over all windows. All ranks call this together, and all get the result."""
    forward_backward = get_forward_backward_func()
    iterators = [_microbatches(tokens, windows) for _ in model]
    steps = -(-len(windows) // get_current_global_batch_size())
    total = torch.zeros(2, dtype=torch.float64, device=device.current())
    hidden = None if is_last_rank() else True  # None shows the bar on a terminal only
    for _ in tqdm(range(steps), unit="batch", leave=False, disable=hidden):
        for sums in forward_backward(_forward_step, iterators, model, None, None, True):
            total += torch.stack([sums["nats"], sums["tokens"]])
    if mpu.get_tensor_model_parallel_rank() > 0:
        total.zero_()  # a copy of the first tensor rank's
    dist.all_reduce(total)
    return Score(total[0].item(), int(total[1]))


def _microbatches(tokens: np.ndarray, windows: Windows) -> Iterator[_Microbatch]:
    """This replica's share of the windows, and then filler without end."""
    size = get_args().micro_batch_size
    for turn in count(mpu.get_data_parallel_rank(), mpu.get_data_parallel_world_size()):
        numbers = range(len(windows))[turn * size : (turn + 1) * size]
        yield _stack(tokens, [windows[number] for number in numbers] or [_FILLER])


def _stack(tokens: np.ndarray, windows: Sequence[Window]) -> _Microbatch:
    """A short window is padded at its end, which a causal model's earlier positions do not see."""
    length = max(window.stop - window.start for window in windows)
    text = np.zeros((len(windows), length + 1), np.int64)
    scored = np.zeros((len(windows), length), np.bool_)
    for row, (start, stop, context) in enumerate(windows):
        text[row, : stop - start + 1] = tokens[start : stop + 1]
        scored[row, context : stop - start] = True
    return _Microbatch(*(torch.from_numpy(array).to(device.current()) for array in (text, scored)))


def _forward_step(
    microbatches: Iterator[_Microbatch], chunk: nn.Module
) -> tuple[Tensor, Callable[[Tensor], Any]]:
    text, scored = next(microbatches)
    inputs, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(inputs.shape[1], device=text.device).expand_as(inputs)
    return chunk(inputs, positions, None, labels=labels), partial(_sums, scored)


def _sums(scored: Tensor, losses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    nats = torch.where(scored, losses, 0).sum(dtype=torch.float64)
    return nats, {"nats": nats, "tokens": scored.sum(dtype=torch.float64)}
