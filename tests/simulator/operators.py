"""The device's kernels: PyTorch's own for the CPU, on the same memory, under CUDA's rules."""

from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace

import torch
from torch import Tensor

from tests.simulator import memory, module, products
from tests.simulator.memory import NAME, as_device_tensor, host_twin, on_device
from tests.simulator.streams import Copy, current_stream

aten = torch.ops.aten

_FRESH = (aten.empty.memory_format, aten.empty_strided.default)
_ONLY_METADATA = ("aten::set_", "aten::is_set_to")
_INDEXING = ("aten::index", "aten::index_put_", "aten::_index_put_impl_")
_OPERANDS = ("self", "other", "value", "exponent", "min", "max")
_READS_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_SEQUENCES = list, tuple
_libraries = []  # registrations end with their library


def install():
    everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(run_on_host, "PrivateUse1")
    library.impl("copy_", _copy, "PrivateUse1")
    library.impl("_to_copy", _to_copy, "PrivateUse1")
    # As between the CPU and CUDA, `module.to()` keeps each parameter's identity, and so its ties.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _are_both_real, key)
    library.impl("record_stream", lambda tensor, stream: None, "PrivateUse1")
    library.impl("native_layer_norm", _layer_norm, "PrivateUse1")
    library.impl("native_layer_norm_backward", _layer_norm_backward, "PrivateUse1")
    # For these PyTorch would ask for kernels of the device's own.
    for name in ("convolution", "convolution_backward"):
        library.impl(name, partial(run_on_host, getattr(aten, name).default), "PrivateUse1")
    for name, kernel in products.KERNELS.items():
        library.impl(name, partial(kernel, run_on_host), "PrivateUse1")
    _libraries.extend([everything, library])


@cache
def _facts(op):
    """Read once, since a schema is slow to ask."""
    schema = op._schema
    return SimpleNamespace(
        computes=not op.is_view and schema.name not in _ONLY_METADATA,
        names=[a.name for a in schema.arguments],
        tensor_names={a.name for a in schema.arguments if str(a.type) == "Tensor"},
        indexes=schema.name in _INDEXING,
        reads_values=bool(_READS_VALUES.intersection(op.tags)),
        draws=torch.Tag.nondeterministic_seeded in op.tags,
        is_mutable=schema.is_mutable,
    )


def run_on_host(op, *args, **kwargs):
    facts = _facts(op)
    if not facts.computes:
        return op.redispatch(memory.CPU_KEY, *args, **kwargs)
    current_stream().advance(by_host=False)
    _wait_if_cuda_would(op, args, kwargs)
    originals = {}

    def to_host(name, value):
        if not isinstance(value, Tensor):
            if isinstance(value, _SEQUENCES):
                return [to_host(None, each) for each in value]
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return _as_tensor(value) if name in facts.tensor_names else value
        if on_device(value):
            twin = host_twin(value)
            address = facts.is_mutable and twin.untyped_storage().data_ptr()
            originals[id(twin)] = value, twin, address
            return twin
        # A kernel takes a host scalar as a constant, and an index is sent over first.
        is_constant = value.dim() == 0 and name in _OPERANDS and not _is_written(op, name)
        if is_constant or (facts.indexes and name != "self"):
            return value
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {op} got {NAME} and {value.device}"
        )

    def to_device(value):
        if isinstance(value, _SEQUENCES):
            return type(value)(map(to_device, value))
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)][0] if id(value) in originals else as_device_tensor(value)

    host_args = [to_host(name, value) for name, value in zip(facts.names, args, strict=False)]
    host_kwargs = {name: to_host(name, value) for name, value in kwargs.items()}
    with _drawing() if facts.draws else nullcontext():
        result = op(*host_args, **host_kwargs)
    if op in _FRESH:
        memory.garbage(result.new_empty(0).set_(result.untyped_storage()))
    for tensor, twin, address in originals.values() if facts.is_mutable else ():
        if twin.untyped_storage().data_ptr() != address:
            memory.move_storage(tensor.untyped_storage(), twin.untyped_storage())
        if (twin.shape, twin.stride()) != (tensor.shape, tensor.stride()):
            memory.look_like(tensor, twin, tensor.untyped_storage())
    return to_device(result)


def _is_written(op, name):
    return any(
        a.name == name and a.alias_info and a.alias_info.is_write for a in op._schema.arguments
    )


def _as_tensor(number):
    """PyTorch hands a Python kernel the numbers that it had wrapped as tensors unwrapped."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return None if number is None else torch.tensor(number, dtype=dtype, device="cpu")


def _wait_if_cuda_would(op, args, kwargs):
    """The host needs values for a number or a shape, or first has to send indices over."""
    if (facts := _facts(op)).indexes:
        indices = [index for index in args[1] if index is not None]
        waits = any(index.dtype == torch.bool or index.is_cpu for index in indices)
    else:
        waits = facts.reads_values and not kwargs.get("output_size")
    if waits:
        current_stream().synchronize(str(op))


@contextmanager
def _drawing():
    """The device has a generator of its own, and leaves the host's alone."""
    own, hosts = module.default_generators[0], torch.get_rng_state()
    torch.set_rng_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _are_both_real(tensor, other):
    return not (tensor.is_meta or other.is_meta)


def _widened(values):
    return [x.float() if isinstance(x, Tensor) and x.element_size() == 2 else x for x in values]


def _layer_norm(x, *others):
    """CUDA's kernel sums in fp32, and the CPU's in the type of its operands."""
    output, *statistics = run_on_host(aten.native_layer_norm.default, *_widened([x, *others]))
    return output.to(x.dtype), *statistics


def _layer_norm_backward(grad, *others):
    grads = run_on_host(aten.native_layer_norm_backward.default, *_widened([grad, *others]))
    return tuple(None if each is None else each.to(grad.dtype) for each in grads)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):
        return target.fill_(source)
    stream, ends = current_stream(), (target, source)
    stream.advance(by_host=False)
    host_ends = [end for end in ends if not on_device(end)]
    twins = [host_twin(end) if on_device(end) else end for end in ends]
    if host_ends and non_blocking and memory.is_pinned(host_ends[0]):
        stream.enqueue(Copy(*twins, to_host=not on_device(target)))
        return target
    if host_ends and target.numel():  # also `non_blocking`: CUDA may wait to stage pageable memory
        stream.synchronize(f"a copy to {target.device.type}")
    twins[0].copy_(twins[1])
    return target


def _to_copy(source, *, non_blocking=False, memory_format=None, **options):
    options = {name: value for name, value in options.items() if name in ("dtype", "device")}
    target = torch.empty_like(
        source, memory_format=memory_format or torch.preserve_format, **options
    )
    if non_blocking and target.is_cpu:
        memory.pin(target)
    return target if target.is_meta else target.copy_(source, non_blocking)
