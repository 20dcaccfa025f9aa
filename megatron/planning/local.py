"""This machine, priced from timings of its kernels and collectives that are taken on the spot.

`measure` runs this module once for each rank, and fits prices to what those processes report.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import chain, combinations
from mmap import ACCESS_COPY, PAGESIZE, mmap
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron import kernels
from megatron.distributed.gradient_buffer import gather_in_place
from megatron.errors import UsageError
from megatron.kernels.blocked_attention import blocked_scores
from megatron.model.cpu_kernels import load_cpu_kernels
from megatron.model.mlp import ACTIVATIONS
from megatron.model.norms import make_norm
from megatron.model.rotary import Rope
from megatron.planning.job import Job
from megatron.planning.machines import HIDDEN_SHARE, USABLE_MEMORY_SHARE, Kernel, Machine, Passes
from megatron.runtime import cpu, device

# In a model, a call finds neither its code nor its objects in the caches, as it does in a loop.
_COLD_CALL = 1.5
# Each includes one to warm up. A slow or busy machine stops early, once it has taken so long.
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 6, 6.0

Size = tuple[int, ...]
Timings = dict[str, dict[Size, Sequence[float]]]
"""By operation and size, the seconds of each of its passes."""
_Trial = tuple[str, Size, Callable[[], Sequence[float]]]


def measure(job: Job, devices: int) -> "Local":
    """All ranks measure at once, as they would train: each with its share of the cores."""
    ranks = min(devices, _processors())
    if device.is_accelerator() and ranks < devices:
        raise UsageError(
            f"--devices {devices} is more than this machine's {ranks} GPU(s).\n"
            "Plan for a cluster with a hardware file."
        )
    results = _run_probes(job, ranks)
    return Local(job, [timings for _, timings in results], devices, runtime=results[0][0])


def _processors() -> int:
    if device.is_accelerator():
        return device.accelerator_count()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(allowed or 1, cpu.core_quota() or allowed or 1)


def _run_probes(job: Job, ranks: int) -> list[tuple[int, Timings]]:
    paths = str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w+") as log:
        Path(name, "job").write_bytes(pickle.dumps(job))
        commands = (
            [sys.executable, "-m", __name__, name, str(rank), str(ranks)] for rank in range(ranks)
        )
        probes = [subprocess.Popen(c, cwd=name, env=env, stdout=log, stderr=log) for c in commands]
        try:
            while set(statuses := [probe.poll() for probe in probes]) == {None}:
                time.sleep(0.05)
        finally:
            for probe in probes:
                probe.kill()
                probe.wait()
        if 0 not in statuses:  # one leaves well only once all have written their timings
            log.seek(0)
            cause = (log.read().strip() or "a process was killed").splitlines()[-1]
            raise UsageError(
                f"measuring this machine with {ranks} process(es) failed: {cause}.\n"
                "Try fewer --devices, or give a hardware file."
            )
        return [pickle.loads(Path(name, f"rank{rank}").read_bytes()) for rank in range(ranks)]


def _memory_bytes(devices: int) -> int:
    if device.is_accelerator():
        return torch.accelerator.get_memory_info()[1]
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total // devices


def _fit(terms: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The price of each term: none negative, and with the least relative error."""
    scale = terms.max(0)
    relative = terms / scale / np.maximum(seconds, 1e-9)[:, None]
    fits = []
    for count in range(1, len(scale) + 1):
        for used in map(list, combinations(range(len(scale)), count)):
            prices = np.zeros(len(scale))
            prices[used] = np.linalg.lstsq(relative[:, used], np.ones(len(terms)), rcond=None)[0]
            fits.append(prices.clip(0))
    return min(fits, key=lambda prices: np.square(relative @ prices - 1).sum()) / scale


class Local(Machine):
    """An operation costs a call, plus a price for each unit of each kind of work in it."""

    name = "local"

    def __init__(self, job: Job, timings: Sequence[Timings], devices: int, runtime: int) -> None:
        self._job, self._ranks = job, len(timings)
        self.is_cpu, self.runtime_bytes = not device.is_accelerator(), runtime
        self.usable_bytes = int(_memory_bytes(devices) * USABLE_MEMORY_SHARE)
        # On a CPU, the cores that compute also copy and add what travels.
        self.hidden_share = 0.0 if self.is_cpu else HIDDEN_SHARE
        self.ranks_per_core = devices / self._ranks
        self._prices: dict[str, np.ndarray] = {}
        for name, sizes in timings[0].items():
            terms = np.array([self._terms(name)(*size) for size in sizes], dtype=float)
            # Ranks keep in step, so the slowest sets the pace.
            seconds = np.max([[rank[name][size] for size in sizes] for rank in timings], axis=0)
            self._prices[name] = np.array([_fit(terms, column) for column in seconds.T])
            if not name.startswith("all_"):
                self._prices[name][:, 0] *= _COLD_CALL
        self.call = float(self._prices["linear"][0, 0]) / 2
        best = max(2 * np.prod(size) / times[0] for size, times in timings[0]["linear"].items())
        self.peak_flops = float(best) / self.ranks_per_core

    def _terms(self, name: str) -> Callable[..., Sequence[float]]:
        if name == "linear":  # the arithmetic, the weight, and the activations
            return lambda rows, k, n: (1, rows * k * n, k * n, rows * (k + n))
        if name.startswith("attention"):  # a call for each block of queries
            causal = not self._job.bert
            return lambda heads, length: (
                1 + length // 256 * self.is_cpu,
                heads * blocked_scores(length, causal),
            )
        return lambda size: (1, size)

    def _passes(self, name: str, *size: float) -> Passes:
        return Passes(*(self._prices[name] @ self._terms(name)(*size)).tolist())

    def linear(self, rows: float, inputs: int, outputs: int) -> Passes:
        return self._passes("linear", rows, inputs, outputs)

    def kernel(self, name: Kernel, elements: float) -> Passes:
        return self._passes(name, elements)

    def attention(self, heads: int, keeps_scores: bool) -> Passes:
        name = "attention" if keeps_scores else "attention again"
        return self._passes(name, heads, self._job.args.seq_length)

    def stream(self, size: float) -> float:
        return self._passes("stream", size).total

    def update(self, elements: float, on_host: bool) -> float:
        copies = self.stream(16 * elements) if on_host else 0
        return float(self._prices["update"][0, 1]) * elements + copies

    def fresh_pages(self, size: float) -> float:
        return float(self._prices["pages"][0, 1]) * size if self.is_cpu else 0.0

    def _ring(self, name: str, size: float, ranks: int) -> float:
        """From the ring that was measured to one of another length."""
        if ranks == 1 or name not in self._prices:  # one core, and so nothing measured
            return self.stream(8 * size) * (ranks > 1)
        latency, per_byte = self._prices[name][0].tolist()
        hops = (ranks - 1) / (self._ranks - 1)
        return hops * (latency + per_byte * size * self._ranks / ranks)

    def all_reduce(self, size: float, ranks: int, stride: int) -> float:
        return self._ring("all_reduce", size, ranks)

    def all_gather(self, size: float, ranks: int, stride: int) -> float:
        return self._ring("all_gather", size, ranks)

    def reduce_scatter(self, size: float, ranks: int, stride: int) -> float:
        """Over gloo, we all-reduce instead."""
        return self._ring("all_reduce" if self.is_cpu else "all_gather", size, ranks)

    def send(self, size: float, span: int) -> float:
        return self._ring("all_gather", 2 * size, 2)


def _seconds(*works: Callable[[], Any], count: int = 1) -> list[float]:
    times = []
    for work in works:
        start = device.Moment()
        for _ in range(count):
            work()
        times.append(device.Moment().seconds_since(start) / count)
    return times


def _time_passes(
    function: Callable[..., Tensor], inputs: Sequence[Sequence[Tensor]]
) -> list[float]:
    """All forward and then all backward, as in a model, so that little stays in the caches."""
    outputs: list[Tensor] = []
    (forward,) = _seconds(lambda: outputs.extend(function(*given) for given in inputs))
    gradients = [torch.ones_like(outputs[0])] * len(outputs)
    with kernels.deferred_weight_gradients() as work:
        (backward,) = _seconds(partial(torch.autograd.backward, outputs, gradients))
    (weights,) = _seconds(lambda: [add() for _, add in work])
    for tensor in chain.from_iterable(inputs):
        tensor.grad = getattr(tensor, "main_grad", None) if tensor.dtype == torch.float32 else None
    return [seconds / len(inputs) for seconds in (forward, backward, weights)]


class _Probe:
    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.config
        self._noise = torch.randn(2**16, device=device.current())

    def _tensor(self, *shape: int) -> Tensor:
        count = torch.Size(shape).numel()
        values = self._noise.repeat(-(-count // len(self._noise)))[:count]
        return values.view(shape).to(self._config.params_dtype, copy=True).requires_grad_()

    def _trial(
        self, name: str, size: Size, function: Callable[..., Tensor], count: int, *shapes: Size
    ) -> _Trial:
        inputs = [[self._tensor(*shape) for shape in shapes] for _ in range(count)]
        for weight in (given[1] for given in inputs) if name == "linear" else ():
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)  # type: ignore[attr-defined]
            weight.grad = weight.main_grad if weight.dtype == torch.float32 else None  # type: ignore[attr-defined]
        return name, size, partial(_time_passes, function, inputs)

    def products(self, *sizes: tuple[int, int, int, int]) -> Iterator[_Trial]:
        for rows, inputs, outputs, count in sizes:
            shapes = (rows, inputs), (outputs, inputs)
            yield self._trial("linear", (rows, inputs, outputs), kernels.linear, count, *shapes)

    def pointwise(self, rows: int, width: int, count: int) -> Iterator[_Trial]:
        config, where = self._config, device.current()
        size, shape = (rows * width,), (rows, width)
        norm = make_norm(config, width, split_input=False)
        yield self._trial("norm", size, norm, count, shape)
        function, blocks, _ = ACTIVATIONS[config.activation]
        yield self._trial("activation", size, function, count, (rows, blocks * width))
        residual = partial(kernels.dropout_add, rate=config.hidden_dropout, seed=0)
        yield self._trial("residual", size, residual, count, shape, shape)
        targets = torch.zeros(rows // 8, dtype=torch.long, device=where)
        loss = partial(
            kernels.cross_entropy, target=targets, shard=kernels.VocabShard(0, 8 * width)
        )
        yield self._trial("loss", size, loss, count, (rows // 8, 8 * width))
        if config.position_embedding_type == "rope":
            ids = torch.arange(rows, device=where)[None]
            rotation = Rope(config.rotary_base, is_scaled=True).rotation(ids, config)
            grid = rows, 1, max(1, width // config.kv_channels), config.kv_channels
            yield self._trial("rotation", (torch.Size(grid).numel(),), rotation, count, grid)

    def attention(self, heads: int, length: int, count: int) -> Iterator[_Trial]:
        mask, rate = kernels.AttentionMask(not self._job.bert), self._config.attention_dropout

        def attend(keeps: bool, projected: Tensor) -> Tensor:
            q, k, v = (part.flatten(2, 3).permute(1, 2, 0, 3) for part in projected.split(1, 3))
            return kernels.attention(q, k, v, mask, rate, 0, keeps)

        shape = length, 1, heads, 3, self._config.kv_channels
        for name, keeps in (("attention", True), ("attention again", False)):
            yield self._trial(name, (heads, length), partial(attend, keeps), count, shape)

    def state(self, elements: int) -> Iterator[_Trial]:
        weight = torch.ones(elements, device=device.current())
        weight.grad = torch.ones_like(weight)
        update = torch.optim.AdamW([weight], fused=True).step
        yield "update", (elements,), partial(_seconds, update)
        yield "stream", (12 * elements,), partial(_seconds, partial(weight.add_, weight.grad))
        if weight.is_cpu:
            yield "pages", (elements,), partial(_seconds, partial(_touch_fresh_pages, elements))

    def collectives(self, size: int, count: int) -> Iterator[_Trial]:
        """Each follows some computation, as in a model, and so pays for ranks out of step."""
        data = torch.zeros(size // 4, device=device.current())
        square = self._noise.view(256, 256)

        def after_work(collective: Callable[[], Any]) -> list[float]:
            dist.barrier()
            times = [
                _seconds(lambda: square @ square @ square, collective)[1] for _ in range(count)
            ]
            return [sum(times) / count]

        def gather() -> None:
            for work in gather_in_place(data, dist.group.WORLD):  # type: ignore[arg-type]
                work.wait()

        if dist.get_world_size() > 1:
            yield "all_reduce", (size,), partial(after_work, partial(dist.all_reduce, data))
            yield "all_gather", (size,), partial(after_work, gather)


def _touch_fresh_pages(size: int) -> None:
    with mmap(-1, size, access=ACCESS_COPY) as pages:  # private, as the heap is
        torch.frombuffer(pages, dtype=torch.uint8)[::PAGESIZE].fill_(1)


def _time(trials: Sequence[_Trial]) -> Timings:
    """In rounds, so that a slow moment of the machine spoils no operation's median."""
    samples = defaultdict(list)
    start = time.monotonic()
    for done in range(_MOST_ROUNDS):
        elapsed = torch.tensor(time.monotonic() - start, device=device.current())
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        if done >= _FEWEST_ROUNDS and elapsed > _ENOUGH_SECONDS:
            break
        for name, size, run in trials:
            samples[name, size].append(run())
    timings: Timings = defaultdict(dict)
    for (name, size), (_, *rounds) in samples.items():
        timings[name][size] = [median(times) for times in zip(*rounds, strict=True)]
    return dict(timings)


def _resident_bytes() -> int:
    """Linux's own peak includes that of the process that started this one."""
    statistics = Path("/proc/self/statm")
    if not statistics.exists():
        return device.peak_memory_bytes()
    return int(statistics.read_text().split()[1]) * PAGESIZE


def main(folder: Path, rank: int, ranks: int) -> None:
    job = pickle.loads((folder / "job").read_bytes())
    on_gpu = device.is_accelerator()
    device.select(rank)
    if not on_gpu:
        cpu.keep_freed_pages()
        cpu.share_cores(ranks)
        cpu.pin_to_own_cores(rank, ranks)
    backend, store = "nccl" if on_gpu else "gloo", dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(backend, None, timedelta(minutes=2), ranks, rank, store)
    cpu.stop_gloo_from_preempting()

    if not on_gpu:
        load_cpu_kernels(job.config)
    probe = _Probe(job)
    trials = [*probe.products((8, 16, 16, 16)), *probe.pointwise(8, 16, 16)]
    trials += [*probe.attention(1, 8, 8), *probe.state(2**10), *probe.collectives(2**10, 16)]
    for _, _, run in trials:
        run()
    runtime = 0 if on_gpu else _resident_bytes()

    # Large enough to keep all of a rank's threads, or its GPU, busy.
    n = 8 if on_gpu else min(4, 1 + torch.get_num_threads() // 8)
    shapes = (1024, 768, 768, 1), (64, 1024, 2048, 2), (2048, 128, 128, 4), (256, 256, 1024, 4)
    trials += probe.products(*((n * m, n * i, n * o, count) for m, i, o, count in shapes))
    trials += probe.pointwise(n * 1024, n * 512, 6)
    length = min(job.args.seq_length, 4096 if on_gpu else 1024)
    trials += probe.attention(min(256, max(4, n * n * 2**20 // length**2)), length, 2)
    trials += [*probe.state(n * n * 2**23), *probe.collectives(2**19, 8)]
    trials += probe.collectives(n * 2**23, 2)
    (folder / f"rank{rank}").write_bytes(pickle.dumps((runtime, _time(trials))))
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
