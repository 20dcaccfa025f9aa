"""This process's groups, and its place in each.

A process without `torch.distributed` is rank 0 of 1 in every group, so that a model can be built
and run on its own.
"""

from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import ProcessGroup

from megatron import cpu
from megatron.mpu.layout import Layout


@dataclass
class _State:
    groups: dict[str, ProcessGroup] = field(default_factory=dict)
    members: dict[str, list[int]] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    chunk: int | None = None
    chunks: int | None = None
    timeout: timedelta | None = None


_state = _State()


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    timeout: timedelta | None = None,
) -> None:
    """Make the groups. All ranks call this together, once `torch.distributed` is initialized."""
    assert dist.is_initialized(), "initialize torch.distributed before the model-parallel groups"
    assert is_unitialized(), "the model-parallel groups exist already"
    layout = Layout.of_world(
        dist.get_world_size(), tensor_model_parallel_size_, pipeline_model_parallel_size_
    )
    groups, _state.timeout = layout.groups(), timeout
    for kind, member_lists in groups.items():
        _make_groups(kind, member_lists, timeout)
    _make_groups("pipeline control", groups["pipeline"], timeout, backend="gloo")
    if layout.tensor > 1:
        _make_groups("tensor control", groups["tensor"], timeout, backend="gloo")
    if layout.data > 1:
        _make_groups("gradient", groups["data"], timeout)
    if virtual_pipeline_model_parallel_size_ is not None:
        _state.chunk, _state.chunks = 0, virtual_pipeline_model_parallel_size_


def initialize_sharding(size: int, timeout: timedelta | None = None) -> None:
    """Let each `size` neighbouring data-parallel ranks share one copy of the sharded state."""
    layout = Layout(_size("tensor"), _size("pipeline"), _size("data"))
    for kind, member_lists in layout.shard_groups(size).items():
        _make_groups(kind, member_lists, timeout)
    _make_groups("data control", layout.groups()["data"], timeout, backend="gloo")


def get_group_of_stages(ranks: tuple[int, ...]) -> ProcessGroup | None:
    """These ranks of this pipeline, or None if they are one, or this rank is not among them.

    The first call for a choice of ranks makes the groups, so all ranks of the job must make it.
    """
    if len(ranks) == 1:
        return None
    kind = "embedding" if ranks == (0, _size("pipeline") - 1) else f"stages {ranks}"
    if kind != "embedding" and kind not in _state.members:
        pipelines = Layout(_size("tensor"), _size("pipeline"), _size("data")).groups()["pipeline"]
        _state.members[kind] = []
        _make_groups(kind, [[each[rank] for rank in ranks] for each in pipelines], _state.timeout)
    return _state.groups.get(kind)


def _make_groups(
    kind: str, member_lists: list[list[int]], timeout: timedelta | None, backend: str | None = None
) -> None:
    for members in member_lists:
        group = dist.new_group(members, timeout, backend=backend)  # non-members must call it too
        if dist.get_rank() in members:
            _state.groups[kind], _state.members[kind] = group, members
            _state.ranks[kind], _state.sizes[kind] = members.index(dist.get_rank()), len(members)
    cpu.stop_gloo_from_preempting()


def destroy_model_parallel() -> None:
    """Close the groups and forget the layout, so that another can be made."""
    global _state
    if dist.is_initialized():
        for group in _state.groups.values():
            dist.destroy_process_group(group)
    _state = _State()


def model_parallel_is_initialized() -> bool:
    return bool(_state.groups)


def is_unitialized() -> bool:
    """The opposite of `model_parallel_is_initialized`, in v2.5's spelling."""
    return not model_parallel_is_initialized()


def _require(kind: str) -> None:
    assert model_parallel_is_initialized(), (
        "the model-parallel groups are not initialized: call initialize_megatron() first"
    )
    assert kind in _state.groups, f"rank {dist.get_rank()} is in no {kind} group"


def _group(kind: str) -> ProcessGroup:
    _require(kind)
    return _state.groups[kind]


def _member(kind: str, index: int) -> int:
    _require(kind)
    return _state.members[kind][index % len(_state.members[kind])]


def _rank(kind: str) -> int:
    if kind not in _state.ranks and dist.is_initialized():
        _require(kind)
    return _state.ranks.get(kind, 0)


def _size(kind: str) -> int:
    if kind not in _state.sizes and dist.is_initialized():
        _require(kind)
    return _state.sizes.get(kind, 1)


def _override(values: dict[str, int], kind: str, value: int | None) -> None:
    """None goes back to what the group says."""
    values.pop(kind, None)
    if value is not None:
        values[kind] = value
    elif kind in _state.groups:
        group = _state.groups[kind]
        values[kind] = group.rank() if values is _state.ranks else group.size()


def get_tensor_model_parallel_group() -> ProcessGroup:
    return _group("tensor")


def get_pipeline_model_parallel_group() -> ProcessGroup:
    return _group("pipeline")


def get_pipeline_control_group() -> ProcessGroup:
    """The pipeline's ranks over gloo, for small messages that the host reads without the GPU."""
    return _group("pipeline control")


def get_tensor_control_group() -> ProcessGroup:
    """The tensor ranks over gloo, for the same purpose."""
    return _group("tensor control")


def get_data_parallel_group() -> ProcessGroup:
    return _group("data")


def get_gradient_group() -> ProcessGroup:
    """The data-parallel ranks again, so that reductions need keep no order with a script's own."""
    return _group("gradient")


def get_data_control_group() -> ProcessGroup:
    """With sharding, the data-parallel ranks over gloo, where a message waits for no GPU."""
    return _group("data control")


def get_shard_group() -> ProcessGroup:
    """The data-parallel ranks that together hold one copy of the sharded state."""
    return _group("shard")


def get_shard_copies_group() -> ProcessGroup:
    """The data-parallel ranks that hold the same shard."""
    return _group("shard copies")


def get_shard_size() -> int:
    return _state.sizes.get("shard", 1)


def get_shard_rank() -> int:
    return _state.ranks.get("shard", 0)


def get_model_parallel_group() -> ProcessGroup:
    """The ranks that together hold one replica of the model."""
    return _group("model")


def get_embedding_group() -> ProcessGroup:
    """The first and last rank of this pipeline, which both hold the word embedding."""
    return _group("embedding")


def get_tensor_model_parallel_rank() -> int:
    return _rank("tensor")


def get_pipeline_model_parallel_rank() -> int:
    return _rank("pipeline")


def get_data_parallel_rank() -> int:
    return _rank("data")


def get_tensor_model_parallel_world_size() -> int:
    return _size("tensor")


def get_pipeline_model_parallel_world_size() -> int:
    return _size("pipeline")


def get_data_parallel_world_size() -> int:
    return _size("data")


def set_tensor_model_parallel_rank(rank: int | None) -> None:
    _override(_state.ranks, "tensor", rank)


def set_pipeline_model_parallel_rank(rank: int | None) -> None:
    _override(_state.ranks, "pipeline", rank)


def set_tensor_model_parallel_world_size(world_size: int | None) -> None:
    _override(_state.sizes, "tensor", world_size)


def set_pipeline_model_parallel_world_size(world_size: int | None) -> None:
    _override(_state.sizes, "pipeline", world_size)


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The chunk that this rank is working on, or None without interleaving."""
    return _state.chunk


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.chunk = rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of chunks on each rank, or None without interleaving."""
    return _state.chunks


def select_chunk(chunk: int) -> None:
    """Make `chunk` the current one. Without interleaving there is nothing to select."""
    if _state.chunks is not None:
        _state.chunk = chunk


def get_stage() -> int:
    """The current chunk's place among all the chunks that a microbatch passes through."""
    return (_state.chunk or 0) * _size("pipeline") + _rank("pipeline")


def get_num_stages() -> int:
    return (_state.chunks or 1) * _size("pipeline")


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    if ignore_virtual or _state.chunks is None:
        return _rank("pipeline") == 0
    return get_stage() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    if ignore_virtual or _state.chunks is None:
        return _rank("pipeline") == _size("pipeline") - 1
    return get_stage() == get_num_stages() - 1


def get_tensor_model_parallel_src_rank() -> int:
    """The global rank of this tensor group's first member."""
    return _member("tensor", 0)


def get_pipeline_model_parallel_first_rank() -> int:
    return _member("pipeline", 0)


def get_pipeline_model_parallel_last_rank() -> int:
    return _member("pipeline", -1)


def get_pipeline_model_parallel_next_rank() -> int:
    return _member("pipeline", _rank("pipeline") + 1)


def get_pipeline_model_parallel_prev_rank() -> int:
    return _member("pipeline", _rank("pipeline") - 1)
