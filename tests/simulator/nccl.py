"""NCCL's rules, over gloo. It stands in for `ProcessGroupNCCL`, so PyTorch's own set-up runs.

| Rule | Where PyTorch has it |
|---|---|
| tensors are on the device, and contiguous | `check_gpu_single_tensor` in `ProcessGroupNCCL.cpp` |
| they are of NCCL's types | `ncclDataType` in `NCCLUtils.hpp` |
| tags are ignored | `send` and `recv` leave that parameter unused |
| a communicator works in the order of issue | each has one stream, in `ncclStreams_` |
| a batch's transfers go on together, and a send ends only against its receive | `ncclGroupStart` |
| all ranks take part in a group's first batch | the documentation of `batch_isend_irecv` |
| with `device_id`, a new group is split off the world by all ranks | `_new_process_group_helper` |

Where NCCL would hang or mix up bytes, because ranks disagree on an operation, this raises.
A result holds garbage until its work is waited for.
"""

import os
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial, wraps
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.simulator import operators
from tests.simulator.memory import NAME, bits, garbage, host_twin, on_device
from tests.simulator.streams import current_stream

TYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
}
timeout = timedelta(seconds=60)

communicators = []
"""All of this rank's, each with the `operations` that it has been given."""

_batch = threading.local()
_libraries = []


def install():
    distributed_c10d._NCCL_AVAILABLE, distributed_c10d.ProcessGroupNCCL = True, Communicator
    # This has PyTorch 2.16 make its groups from `ProcessGroupNCCL`, as 2.13 does.
    os.environ["TORCH_DIST_USE_NCCL2"], distributed_c10d._NCCL_LEGACY_AVAILABLE = "0", True
    distributed_c10d._DistributedBackendOptions = SimpleNamespace  # to hold a Python group
    distributed_c10d.default_pg_nccl_timeout = timeout
    torch.cuda.nccl.version = lambda: (0, 0, 0)  # which PyTorch logs with each error
    dist.Backend.default_device_backend_map[NAME] = "nccl"
    dist.Backend.backend_capability["nccl"] = [NAME]
    dist.batch_isend_irecv = _as_one_batch(dist.batch_isend_irecv)

    # gloo reduces, broadcasts and gathers CUDA tensors through the host, and cannot send them.
    dist.Backend.backend_capability["gloo"] = ["cpu", NAME]
    library = torch.library.Library("c10d", "IMPL")
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel.*c10d")
    for name in ("allreduce_", "broadcast_", "allgather_", "_allgather_base_"):
        through_host = partial(operators.run_on_host, getattr(torch.ops.c10d, name).default)
        library.impl(name, through_host, "PrivateUse1", allow_override=True)
    for name in ("send", "recv_"):
        library.impl(name, _refuse_gloo_transfer, "PrivateUse1", allow_override=True)
    _libraries.append(library)


def _refuse_gloo_transfer(*unused):
    raise RuntimeError("gloo sends and receives host memory only")


def _as_one_batch(batch_isend_irecv):
    """PyTorch groups the transfers only for a backend that is written in C++."""

    @wraps(batch_isend_irecv)
    def batched(operations):
        group = operations[0].group
        if not isinstance(group, Communicator):
            return batch_isend_irecv(operations)
        _batch.transfers = transfers = []
        try:
            batch_isend_irecv(operations)
        finally:
            del _batch.transfers
        return [group.transfer(transfers, is_batch=True)]

    return batched


def _checked(tensor):
    if not on_device(tensor):
        raise ValueError(f"Tensors must be CUDA and dense, and this one is on {tensor.device}")
    if not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in TYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
    return host_twin(tensor)


def _code(*description):
    return torch.tensor([zlib.crc32(repr(description).encode())], device="cpu")


def _as_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


class Work(dist.Work):
    """Waiting orders the stream after the operation, so it is no wait of the host's."""

    def __init__(self, future, inputs, outputs):
        super().__init__()
        self._future, self._outputs = future, outputs
        self._left_alone = [(tensor, bits(tensor)) for tensor in (*inputs, *outputs)]

    def wait(self, timeout=None):
        results = self._future.result()
        if any(not torch.equal(bits(tensor), before) for tensor, before in self._left_alone):
            raise RuntimeError("a tensor was changed while NCCL was working on it")
        for output, result in zip(self._outputs, results, strict=False):
            _as_bytes(output).copy_(_as_bytes(result))
        self._outputs = self._left_alone = ()
        return True


class Communicator(dist.ProcessGroup):
    supports_splitting = supports_abort_hooks = True

    class Options(SimpleNamespace):
        split_from = None

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self.ranks = options.global_ranks_in_group or list(range(size))
        self.operations, self.abort_hooks = [], {}
        self.is_open = False
        self._options, self._store, self._limit = options, store, timeout
        self._queue = ThreadPoolExecutor(1)
        communicators.append(self)

    # What PyTorch asks of a group, and would otherwise look up in its table of backends.

    _device_types = property(lambda self: [torch.device(NAME)])
    group_name = property(lambda self: self._options.group_name)

    def _get_backend(self, device):
        return self

    def register_abort_hook(self, number, hook):
        self.abort_hooks.setdefault(number, hook)

    def getBackendName(self):
        return "nccl"

    def _set_sequence_number_for_group(self, *unused):
        pass

    _set_group_name = _set_group_desc = shutdown = _set_sequence_number_for_group

    def eager_connect_single_device(self, device):
        self.bound_device_id = device
        if self._options.split_from is not None:
            self._options.split_from.perform_nocolor_split(device)
        self.open()

    def perform_nocolor_split(self, device):
        self._collective("split", list, [], []).wait()

    def open(self):
        if not self.is_open:
            self._gloo = dist.ProcessGroupGloo(self._store, self.rank(), self.size(), timeout)
            self.is_open = True

    def set_timeout(self, limit):
        self._limit = limit
        self._gloo.set_timeout(limit)

    def _issue(self, name, run, inputs, outputs, spared=()):
        """`run` gets copies of the inputs as they are now, and returns the outputs' values."""
        current_stream().advance(by_host=False)
        inputs, outputs = list(map(_checked, inputs)), list(map(_checked, outputs))
        self.open()
        self.operations.append(name)
        values, kept = [x.clone() for x in inputs], [host_twin(x).clone() for x in spared]
        for output in outputs:
            garbage(output)
        for tensor, value in zip(spared, kept, strict=True):
            host_twin(tensor).copy_(value)
        return Work(self._queue.submit(self._reported, run, *values), inputs, outputs)

    @staticmethod
    def _reported(run, *values):
        try:
            return run(*values)
        except RuntimeError as error:
            raise dist.DistBackendError(f"NCCL error: {error}") from error

    def _agree(self, *description):
        extremes = torch.cat([_code(*description), -_code(*description)])
        self._gloo.allreduce(extremes, dist.ReduceOp.MAX).wait()
        if extremes.sum():
            raise RuntimeError(f"the ranks {self.ranks} do not all issue {description}")

    def _collective(self, name, run, inputs, outputs, *details, spared=()):
        sizes = [(tensor.dtype, tensor.numel()) for tensor in inputs or outputs]

        def checked(*values):
            self._agree(name, sizes, *details)
            return run(*values)

        return self._issue(name, checked, inputs, outputs, spared)

    def _reduced(self, op, values):
        self._gloo.allreduce(values, dist.ReduceOp.SUM if op == dist.ReduceOp.AVG else op).wait()
        return values.div_(self.size()) if op == dist.ReduceOp.AVG else values

    def _gathered(self, values):
        parts = [torch.empty_like(_as_bytes(values)) for _ in range(self.size())]
        self._gloo.allgather([parts], [_as_bytes(values)]).wait()
        return parts

    def allreduce(self, tensors, opts):
        op = opts.reduceOp.op
        return self._collective(
            "all_reduce", lambda values: [self._reduced(op, values)], tensors, tensors, op
        )

    def reduce(self, tensors, opts):
        op, outputs = opts.reduceOp.op, tensors if opts.rootRank == self.rank() else []
        return self._collective(
            "reduce", lambda values: [self._reduced(op, values)], tensors, outputs, opts.rootRank
        )

    def broadcast(self, tensors, opts):
        root = opts.rootRank

        def run(values):
            self._gloo.broadcast(_as_bytes(values), root).wait()
            return [values]

        outputs = [] if root == self.rank() else tensors
        return self._collective("broadcast", run, tensors, outputs, root)

    def allgather(self, lists, tensors, opts):
        return self._collective("all_gather of a list", self._gathered, tensors, lists[0])

    def gather(self, lists, tensors, opts):
        outputs = lists[0] if lists else []
        return self._collective("gather", self._gathered, tensors, outputs, opts.rootRank)

    def all_gather_single(self, output, own, opts):
        if (output.dtype, output.numel()) != (own.dtype, own.numel() * self.size()):
            raise ValueError("the output must be of the input's type, and the ranks times its size")
        return self._collective(
            "all_gather", lambda x: [torch.cat(self._gathered(x))], [own], [output], spared=[own]
        )

    def reduce_scatter(self, outputs, lists, opts):
        op = opts.reduceOp.op

        def run(*parts):
            return [self._reduced(op, torch.stack(parts))[self.rank()]]

        return self._collective("reduce_scatter of a list", run, lists[0], outputs, op)

    def reduce_scatter_single(self, output, whole, opts):
        if (whole.dtype, whole.numel()) != (output.dtype, output.numel() * self.size()):
            raise ValueError("the input must be of the output's type, and the ranks times its size")
        op = opts.reduceOp.op

        def run(values):
            return [self._reduced(op, values).view(self.size(), -1)[self.rank()]]

        return self._collective("reduce_scatter", run, [whole], [output], op)

    def alltoall_base(self, output, own, output_sizes, own_sizes, opts):
        own_sizes = own_sizes or [len(own) // self.size()] * self.size()
        output_sizes = output_sizes or [len(output) // self.size()] * self.size()
        if own.dtype != output.dtype or [sum(own_sizes), sum(output_sizes)] != [
            len(own),
            len(output),
        ]:
            raise ValueError("the tensors must be of one type, and the sizes must add up to theirs")

        def run(values):
            self._agree("all_to_all", values.dtype)
            told = torch.empty(self.size(), dtype=torch.int64)
            self._gloo.alltoall_base(told, torch.tensor(own_sizes), [], []).wait()
            if told.tolist() != list(output_sizes):
                raise RuntimeError(f"{told.tolist()} elements arrive for {output_sizes}")
            result = values.new_empty(output.shape)
            self._gloo.alltoall_base(result, values, output_sizes, own_sizes).wait()
            return [result]

        return self._issue("all_to_all", run, [own], [output])

    all_to_all_single = alltoall_base

    def barrier(self, opts):
        work = self._collective("barrier", list, [], [])
        current_stream().synchronize("barrier()")
        return work

    def send(self, tensors, peer, tag):
        return self._point_to_point(("send", tensors[0], peer))

    def recv(self, tensors, peer, tag):
        return self._point_to_point(("recv", tensors[0], peer))

    def _point_to_point(self, transfer):
        if hasattr(_batch, "transfers"):
            return _batch.transfers.append(transfer)
        return self.transfer([transfer], is_batch=False)

    def transfer(self, transfers, is_batch):
        sends, receives = ([t[1:] for t in transfers if t[0] == kind] for kind in ("send", "recv"))
        needs_all = is_batch and not self.operations

        def run(*values):
            if needs_all:
                self._agree("the group's first batch of transfers")
            codes = [_code(x.dtype, x.numel()) for x, _ in (*sends, *receives)]
            announced = [torch.empty_like(code) for code in codes[len(sends) :]]
            self._exchange(codes[: len(sends)], announced, sends, receives)
            if not all(map(torch.equal, announced, codes[len(sends) :])):
                raise RuntimeError("a send has met a receive of another type or size")
            results = [torch.empty(x.nbytes, dtype=torch.uint8, device="cpu") for x, _ in receives]
            self._exchange(list(map(_as_bytes, values)), results, sends, receives)
            return results

        return self._issue("transfer", run, [x for x, _ in sends], [x for x, _ in receives])

    def _exchange(self, outgoing, incoming, sends, receives):
        """gloo too completes a send only once its receiver has asked for it."""
        works = [self._gloo.send([x], t[1], 0) for x, t in zip(outgoing, sends, strict=True)]
        works += [self._gloo.recv([x], t[1], 0) for x, t in zip(incoming, receives, strict=True)]
        for work in works:
            work.wait(self._limit)
