"""What a step's time is made of: the operations that a kind of hardware puts a price on."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

Kernel = Literal["norm", "activation", "residual", "rotation", "loss"]
"""`residual` is the sum with its dropout, and `loss` the cross-entropy of given logits."""


@dataclass(frozen=True)
class Passes:
    """Seconds."""

    forward: float = 0.0
    backward: float = 0.0
    weights: float = 0.0
    """The part of the backward pass that a schedule may put off."""

    def __add__(self, other: Passes) -> Passes:
        return Passes(
            self.forward + other.forward,
            self.backward + other.backward,
            self.weights + other.weights,
        )

    def __mul__(self, times: float) -> Passes:
        return Passes(self.forward * times, self.backward * times, self.weights * times)

    @property
    def total(self) -> float:
        return self.forward + self.backward + self.weights


class Machine(ABC):
    """The devices, for the types and kernels of one job. All times are in seconds."""

    name: str
    is_cpu: bool
    usable_bytes: int
    runtime_bytes: int = 0
    peak_flops: float
    call: float
    """What the host takes to start one small operation."""
    hidden_share: float
    """Of communication that runs beside computation, the part that costs no time."""
    ranks_per_core: float = 1.0

    @abstractmethod
    def linear(self, rows: float, inputs: int, outputs: int) -> Passes: ...

    @abstractmethod
    def kernel(self, name: Kernel, elements: float) -> Passes:
        """For an output, or logits, of that many elements."""

    @abstractmethod
    def attention(self, heads: int, keeps_scores: bool) -> Passes:
        """For that many heads of one sequence each."""

    @abstractmethod
    def stream(self, size: float) -> float:
        """Reading and writing that many bytes in all."""

    @abstractmethod
    def update(self, elements: float, on_host: bool) -> float:
        """The optimizer's rule, on fp32 weights."""

    @abstractmethod
    def all_reduce(self, size: float, ranks: int, stride: int) -> float:
        """Among every `stride`-th rank."""

    @abstractmethod
    def all_gather(self, size: float, ranks: int, stride: int) -> float:
        """Of a result of that size."""

    @abstractmethod
    def reduce_scatter(self, size: float, ranks: int, stride: int) -> float: ...

    @abstractmethod
    def send(self, size: float, span: int) -> float:
        """Between two of `span` neighbouring ranks."""

    def fresh_pages(self, size: float) -> float:
        """Getting that many bytes from the system, where freed ones are not kept."""
        return 0.0
