"""Tensors between pipeline ranks: the one batched exchange that everything else is a form of.

Each tensor is announced by a small header with its type and shape, so a receiver needs to know
nothing about the model. Headers travel over gloo, where reading one does not wait for a GPU.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from math import prod
from queue import SimpleQueue
from threading import Thread

import torch
import torch.distributed as dist
from torch import Tensor

from megatron import device, mpu
from megatron.errors import UsageError
from megatron.mpu.groups import get_pipeline_control_group

MAX_AXES = 8
# The types that both gloo and NCCL carry, which int16 is not.
_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)


@dataclass(frozen=True)
class _Header:
    dtype: torch.dtype | None
    """None announces that there is no tensor: an input that got no gradient."""
    shape: tuple[int, ...] = ()
    scattered: bool = False
    """Each tensor rank sends only its share, and the receiving ones put the shares together."""

    @classmethod
    def of(cls, tensor: Tensor | None, scatter: bool) -> "_Header":
        if tensor is None:
            return cls(None)
        if not isinstance(tensor, Tensor) or tensor.dim() > MAX_AXES or tensor.dtype not in _DTYPES:
            found = (
                f"{tensor.dtype} {list(tensor.shape)}" if torch.is_tensor(tensor) else type(tensor)
            )
            raise UsageError(
                f"a pipeline stage returned {found}, which cannot be sent to the next.\n"
                f"A stage must return one real tensor of at most {MAX_AXES} axes."
            )
        size = mpu.get_tensor_model_parallel_world_size()
        scattered = scatter and size > 1 and tensor.numel() > 0 and tensor.numel() % size == 0
        return cls(tensor.dtype, tuple(tensor.shape), scattered)

    def encode(self) -> Tensor:
        code = -1 if self.dtype is None else _DTYPES.index(self.dtype)
        padding = [-1] * (MAX_AXES - len(self.shape))
        return torch.tensor([code, self.scattered, *self.shape, *padding], device="cpu")

    @classmethod
    def decode(cls, encoded: Tensor) -> "_Header":
        code, scattered, *shape = encoded.tolist()
        dtype = None if code < 0 else _DTYPES[code]
        return cls(dtype, tuple(n for n in shape if n >= 0), bool(scattered))

    def empty_payload(self) -> Tensor | None:
        if self.dtype is None:
            return None
        shares = mpu.get_tensor_model_parallel_world_size() if self.scattered else 1
        shape = (prod(self.shape) // shares,) if self.scattered else self.shape
        return torch.empty(shape, dtype=self.dtype, device=_wire_device())

    def payload(self, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        part = mpu.split_tensor_into_1d_equal_chunks(tensor) if self.scattered else tensor
        return part.detach().to(_wire_device()).contiguous()

    def restore(self, payload: Tensor | None) -> Tensor | None:
        if payload is None:
            return None
        payload = payload.to(device.current())
        return mpu.gather_split_1d_tensor(payload).view(self.shape) if self.scattered else payload


def _is_over_gloo() -> bool:
    return dist.get_backend(mpu.get_pipeline_model_parallel_group()) == "gloo"


def _wire_device() -> torch.device:
    """gloo sends host memory only, so ranks that use it on GPUs go through the host."""
    return torch.device("cpu") if _is_over_gloo() else device.current()


_Arrival = tuple[_Header, Tensor | None]


def _receive_header(peer: int) -> _Arrival:
    """The next header from `peer`, and room for its tensor."""
    encoded = _Header(None).encode()
    dist.recv(encoded, peer, get_pipeline_control_group())
    header = _Header.decode(encoded)
    return header, header.empty_payload()


@cache
def _mailbox(peer: int) -> SimpleQueue[Future[_Arrival]]:
    """A thread that receives from `peer` over gloo, into each future that is put in this queue.

    gloo sends nothing until the receiver has asked for it, which it can do only once it knows the
    shape. So a thread asks, while the rank computes.
    """
    requests: SimpleQueue[Future[_Arrival]] = SimpleQueue()

    def receive(request: Future[_Arrival]) -> None:
        try:
            header, payload = _receive_header(peer)
            if payload is not None:
                dist.recv(payload, peer, mpu.get_pipeline_model_parallel_group())
            request.set_result((header, payload))
        except Exception as error:
            request.set_exception(error)

    def serve() -> None:
        while True:
            receive(requests.get())

    # A daemon, so that a rank that fails is not kept alive by a wait for its peer.
    Thread(target=serve, name=f"megatron-receive-{peer}", daemon=True).start()
    return requests


class PendingExchange:
    """Starts sends of (global rank, tensor) and receives from global ranks, all at once.

    Starting does not block over gloo, and over NCCL only until the senders' hosts, which run ahead
    of their GPUs, have started theirs. Between two ranks, tensors arrive in the order of sending.
    One that sends must be waited for: dropping it would cancel its sends.
    """

    def __init__(
        self, sends: Sequence[tuple[int, Tensor | None]], sources: Sequence[int], scatter: bool
    ) -> None:
        control, group = get_pipeline_control_group(), mpu.get_pipeline_model_parallel_group()
        self._works: list[dist.Work | None] = []
        operations = []
        for peer, tensor in sends:
            header = _Header.of(tensor, scatter)
            self._works.append(dist.isend(header.encode(), peer, control))
            if (payload := header.payload(tensor)) is not None:
                operations.append(dist.P2POp(dist.isend, payload, peer, group))

        self._incoming: dict[int, Future[_Arrival]] = {}
        for index, peer in enumerate(sources):
            arrival = self._incoming[index] = Future()
            if _is_over_gloo():
                _mailbox(peer).put(arrival)
                continue
            header, payload = _receive_header(peer)
            arrival.set_result((header, payload))
            if payload is not None:
                operations.append(dist.P2POp(dist.irecv, payload, peer, group))

        self._operations = operations  # their tensors must outlive the transfers
        if operations:
            self._works += dist.batch_isend_irecv(operations)

    def wait(self) -> None:
        """Until everything has gone out and come in. Calling it again does nothing."""
        for arrival in self._incoming.values():
            arrival.result()
        while self._works:
            if (work := self._works.pop()) is not None:
                work.wait()
        self._operations = []

    def take(self, index: int) -> Tensor | None:
        """Wait for the tensor from `sources[index]`, and hand it over."""
        header, payload = self._incoming.pop(index).result()
        if not _is_over_gloo():
            self.wait()
        return header.restore(payload)
