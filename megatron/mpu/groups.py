"""This process's groups, and its place in each.

A process without `torch.distributed` is rank 0 of 1 in every group, so that a model can be built
and run on its own.

Each rank makes only the groups that it is in, and every rank is in one group of each kind. So the
work does not grow with the world, and NCCL splits the world's communicator once for each kind.
Besides the kinds of `topology.GROUPS`, there are these:

- "embedding" has the first and the last rank of a pipeline, which both hold the word embedding.
- "gradient" repeats "data x context", so that our reductions need keep no order with a script's
  own. "expert data" is its counterpart for experts.
- "pipeline control" and "tensor control" repeat those groups over gloo, for small messages that the
  host reads without waiting for a GPU.

"context" and "expert" have a group only where they have more than one rank. Without that, a kind
that would have the members of another is that other's group.
"""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from megatron.mpu.topology import Topology
from megatron.runtime import cpu, device, faults

_NEIGHBOURS = 8
"""gloo opens a socket to every member, so no group over it may grow with the world."""


@dataclass
class _State:
    groups: dict[str, ProcessGroup] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    chunk: int | None = None
    chunks: int | None = None
    timeout: timedelta | None = None


_state = _State()


class Sharing(NamedTuple):
    """The kinds of group over which ranks average and shard one class of weights."""

    holders: str = "data x context"
    """All that have the same part of the model."""
    gradient: str = "gradient"
    shard: str = "shard"
    replica: str = "replica"
    stage_replica: str = "stage replica"

    @property
    def shard_size(self) -> int:
        """1 unless the optimizer's state, or more, is sharded."""
        return _state.sizes.get(self.shard, 1)

    @property
    def shard_rank(self) -> int:
        return _state.ranks.get(self.shard, 0)

    @property
    def replicas(self) -> int:
        """How many copies of the sharded state there are."""
        return _state.sizes.get(self.holders, 1) // self.shard_size

    def stage_replica_group(self) -> ProcessGroup:
        """The ranks that together update one copy of this pipeline rank's weights."""
        kinds = self.stage_replica, self.shard, "tensor"
        return get_group(next(kind for kind in kinds if kind in _state.groups))


_DENSE = Sharing()
_EXPERTS = Sharing("expert data", "expert data", *(f"expert {kind}" for kind in _DENSE[2:]))


def sharing_of(is_expert: bool) -> Sharing:
    """Where every rank holds all experts, they are weights like any other."""
    return _EXPERTS if is_expert and _state.sizes.get("expert", 1) > 1 else _DENSE


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    timeout: timedelta | None = None,
    context_parallel_size: int = 1,
    expert_model_parallel_size: int = 1,
) -> None:
    """Make the groups. All ranks call this together, once `torch.distributed` is initialized."""
    assert dist.is_initialized(), "initialize torch.distributed before the model-parallel groups"
    assert is_unitialized(), "the model-parallel groups exist already"
    grid = Topology.of_world(
        dist.get_world_size(),
        tensor_model_parallel_size_,
        pipeline_model_parallel_size_,
        context_parallel_size,
        expert_model_parallel_size,
    )
    _state.timeout, members = timeout, partial(grid.members, rank=dist.get_rank())
    _open(dist.group.WORLD)
    for kind in ("tensor", "pipeline", "data", "model"):
        _make_group(kind, members(kind))
    _make_group_of_stages("embedding", (0, grid.pipeline - 1))
    _make_group("pipeline control", members("pipeline"), on_host=True)
    if grid.tensor > 1:
        _make_group("tensor control", members("tensor"), on_host=True)
    for kind in ("context", "expert"):
        _state.ranks[kind], _state.sizes[kind] = 0, 1
        if len(members(kind)) > 1:
            _make_group(kind, members(kind))
    _make_or_reuse("data x context", members("data x context"), like="data")
    if grid.replica > 1:
        _make_group("gradient", members("data x context"))
    _make_or_reuse(
        "expert data", members("expert data"), like="gradient" if grid.replica > 1 else "data"
    )
    if virtual_pipeline_model_parallel_size_ is not None:
        _state.chunk, _state.chunks = 0, virtual_pipeline_model_parallel_size_


def initialize_sharding(size: int, timeout: timedelta | None = None) -> None:
    """Let each `size` neighbours in "data x context" share one copy of the sharded state."""
    grid = replace(topology(), shard=size, replica=get_size("data x context") // size)
    _state.timeout, members = timeout, partial(grid.members, rank=dist.get_rank())
    for kind in ("shard", "replica", "stage replica") if grid.tensor > 1 else ("shard", "replica"):
        _make_group(kind, members(kind))
        _make_or_reuse(f"expert {kind}", members(f"expert {kind}"), like=kind)
    shard = members("shard")
    for shift in (0, 1) if size > _NEIGHBOURS else (0,):
        first = (get_rank("shard") + shift) // _NEIGHBOURS * _NEIGHBOURS - shift
        _make_group(f"neighbours {shift}", shard[max(first, 0) : first + _NEIGHBOURS], on_host=True)


def get_shard_neighbour_groups() -> list[ProcessGroup]:
    """Small groups over gloo that overlap. If each agrees in itself, so does the shard group."""
    return [group for kind, group in _state.groups.items() if kind.startswith("neighbours")]


def get_group_of_stages(ranks: tuple[int, ...]) -> ProcessGroup | None:
    """These ranks of this pipeline, or None if they are one, or this rank is not among them.

    The first call for a choice of ranks makes the groups, so all ranks of the job must make it.
    """
    if len(ranks) == 1:
        return None
    kind = "embedding" if ranks == (0, get_size("pipeline") - 1) else f"stages {ranks}"
    if kind not in _state.groups and f"not {kind}" not in _state.groups:
        _make_group_of_stages(kind, ranks)
    return _state.groups.get(kind)


def _make_group_of_stages(kind: str, stages: tuple[int, ...]) -> None:
    """The other stages form a group too, which is never used: NCCL splits only with all ranks."""
    pipeline = dist.get_process_group_ranks(get_group("pipeline"))
    is_inside = get_rank("pipeline") in stages
    members = [rank for stage, rank in enumerate(pipeline) if (stage in stages) == is_inside]
    _make_group(kind if is_inside else f"not {kind}", members)


def _make_or_reuse(kind: str, members: list[int], like: str) -> None:
    """With the members of the kind `like`, which then holds on all ranks, it is that group."""
    if members != dist.get_process_group_ranks(get_group(like)):
        return _make_group(kind, members)
    _state.groups[kind] = get_group(like)
    _state.ranks[kind], _state.sizes[kind] = members.index(dist.get_rank()), len(members)


def _make_group(kind: str, members: list[int], on_host: bool = False) -> None:
    """All ranks call this together, each with its own group's members."""
    backend = "gloo" if on_host and has_peers() else None
    _even_out_group_counts()
    group = dist.new_group(members, _state.timeout, backend, use_local_synchronization=True)
    _state.groups[kind] = group
    _state.ranks[kind], _state.sizes[kind] = members.index(dist.get_rank()), len(members)
    cpu.stop_gloo_from_preempting()
    if not on_host:
        _open(group)


def _even_out_group_counts() -> None:
    """Members wait for each other forever unless they give a new group the same name.

    PyTorch derives it from the members and a count, on which a script's own groups may have left
    some ranks behind. Release 2.13 counts the groups that a rank is in, and 2.16 those it named.
    """

    def most(count: int) -> int:
        shared = torch.tensor(count, device=device.current())
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    world = dist.distributed_c10d._world
    for _ in range(most(len(world.pg_names)) - len(world.pg_names)):
        dist.new_group([dist.get_rank()], backend="gloo", use_local_synchronization=True)
    world.group_count = most(world.group_count)


def _open(group: ProcessGroup | None) -> None:
    """Use the group once, as training and saving will.

    NCCL connects at the first use of each algorithm, and takes its buffers from outside PyTorch's
    cache, which later in the run may hold all the memory. It also wants all of a group's ranks in
    the first operation, and a pipeline's transfers involve only two.
    """
    probe = torch.zeros(1, device=device.current())
    dist.all_reduce(probe, group=group)
    dist.broadcast(probe, group=group, group_src=0)
    if not probe.is_cpu and dist.get_backend(group) != "gloo":  # which raises its own errors
        faults.watch_for_abort(group)


def assume_place(grid: Topology, rank: int) -> None:
    """Before there are groups: take the place of `rank`, so that its part of a model is built."""
    for kind in ("tensor", "pipeline", "context", "expert"):
        members = grid.members(kind, rank)
        _state.ranks[kind], _state.sizes[kind] = members.index(rank), len(members)


def destroy_model_parallel() -> None:
    """Forget the layout, so that another can be made.

    As in v2.5, the groups stay open until `torch.distributed` ends. A new one would otherwise get
    the name of one that was closed, and find that one's addresses in the store.
    """
    global _state
    _state = _State()


def has_peers() -> bool:
    """False under `--fake-process-group`, where collectives end at once and nothing arrives."""
    return not dist.is_initialized() or dist.get_backend() != "fake"


def reads_data() -> bool:
    """Whether this rank reads batches, rather than getting them from the first tensor rank."""
    return get_rank("tensor") == 0 or not has_peers()


def model_parallel_is_initialized() -> bool:
    return bool(_state.groups)


def is_unitialized() -> bool:
    """The opposite of `model_parallel_is_initialized`, in v2.5's spelling."""
    return not model_parallel_is_initialized()


def get_group(kind: str) -> ProcessGroup:
    assert model_parallel_is_initialized(), (
        "the model-parallel groups are not initialized: call initialize_megatron() first"
    )
    assert kind in _state.groups, f"rank {dist.get_rank()} is in no {kind} group"
    return _state.groups[kind]


def get_rank(kind: str) -> int:
    if kind in _state.ranks:
        return _state.ranks[kind]
    return get_group(kind).rank() if dist.is_initialized() else 0


def get_size(kind: str) -> int:
    if kind in _state.sizes:
        return _state.sizes[kind]
    return get_group(kind).size() if dist.is_initialized() else 1


def get_shard_rank() -> int:
    return _DENSE.shard_rank


def get_shard_size() -> int:
    return _DENSE.shard_size


def topology() -> Topology:
    """Of the running job."""
    return Topology(
        pipeline=get_size("pipeline"),
        replica=_state.sizes.get("data x context", 1) // get_shard_size(),
        shard=get_shard_size(),
        tensor=get_size("tensor"),
        context=get_size("context"),
        expert=get_size("expert"),
        chunks=_state.chunks or 1,
    )


def select_chunk(chunk: int) -> None:
    """Make `chunk` the current one. Without interleaving there is nothing to select."""
    if _state.chunks is not None:
        _state.chunk = chunk


def get_stage() -> int:
    """The current chunk's place among all the chunks that a microbatch passes through."""
    return topology().stage(get_rank("pipeline"), _state.chunk or 0)


def get_num_stages() -> int:
    return topology().stages


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    if ignore_virtual or _state.chunks is None:
        return get_rank("pipeline") == 0
    return get_stage() == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    if ignore_virtual or _state.chunks is None:
        return get_rank("pipeline") == get_size("pipeline") - 1
    return get_stage() == get_num_stages() - 1


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The chunk that this rank is working on, or None without interleaving."""
    return _state.chunk


def set_virtual_pipeline_model_parallel_rank(rank: int | None) -> None:
    _state.chunk = rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of chunks on each rank, or None without interleaving."""
    return _state.chunks


def _set_rank(kind: str, rank: int | None) -> None:
    """None goes back to what the group says."""
    _state.ranks.pop(kind, None)
    if rank is not None:
        _state.ranks[kind] = rank


def _set_size(kind: str, world_size: int | None) -> None:
    _state.sizes.pop(kind, None)
    if world_size is not None:
        _state.sizes[kind] = world_size


def _member(kind: str, place: int) -> int:
    """The global rank at a place in the group, whose last member is followed by its first."""
    group = get_group(kind)
    return dist.get_global_rank(group, place % group.size())


def _pipeline_neighbour(distance: int) -> int:
    return _member("pipeline", get_rank("pipeline") + distance)


get_gradient_group = partial(get_group, "gradient")
get_shard_group = partial(get_group, "shard")
get_shard_copies_group = partial(get_group, "replica")
get_tensor_control_group = partial(get_group, "tensor control")

# Megatron-Core's names.
get_context_parallel_group = partial(get_group, "context")
get_context_parallel_rank = partial(get_rank, "context")
get_context_parallel_world_size = partial(get_size, "context")
get_expert_model_parallel_group = partial(get_group, "expert")
get_expert_model_parallel_rank = partial(get_rank, "expert")
get_expert_model_parallel_world_size = partial(get_size, "expert")

# v2.5's names.
get_data_parallel_group = partial(get_group, "data")
get_data_parallel_rank = partial(get_rank, "data")
get_data_parallel_world_size = partial(get_size, "data")
get_embedding_group = partial(get_group, "embedding")
get_model_parallel_group = partial(get_group, "model")
get_pipeline_model_parallel_first_rank = partial(_member, "pipeline", 0)
get_pipeline_model_parallel_group = partial(get_group, "pipeline")
get_pipeline_model_parallel_last_rank = partial(_member, "pipeline", -1)
get_pipeline_model_parallel_next_rank = partial(_pipeline_neighbour, 1)
get_pipeline_model_parallel_prev_rank = partial(_pipeline_neighbour, -1)
get_pipeline_model_parallel_rank = partial(get_rank, "pipeline")
get_pipeline_model_parallel_world_size = partial(get_size, "pipeline")
get_tensor_model_parallel_group = partial(get_group, "tensor")
get_tensor_model_parallel_rank = partial(get_rank, "tensor")
get_tensor_model_parallel_src_rank = partial(_member, "tensor", 0)
get_tensor_model_parallel_world_size = partial(get_size, "tensor")
set_pipeline_model_parallel_rank = partial(_set_rank, "pipeline")
set_pipeline_model_parallel_world_size = partial(_set_size, "pipeline")
set_tensor_model_parallel_rank = partial(_set_rank, "tensor")
set_tensor_model_parallel_world_size = partial(_set_size, "tensor")
