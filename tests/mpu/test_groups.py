import json

import pytest
import torch.distributed as dist

from megatron import mpu
from megatron.errors import UsageError
from megatron.mpu.topology import Topology
from tests.mpu.support import connect
from tests.support.paths import REFERENCE
from tests.support.ranks import run_ranks

CASES = json.loads((REFERENCE / "tables.json").read_text())["rank_groups"]
PREFIXES = {
    "tensor": "tensor_model_parallel",
    "pipeline": "pipeline_model_parallel",
    "data": "data_parallel",
    "model": "model_parallel",
    "embedding": "embedding",
}


def sizes(case):
    return case["tensor_model_parallel_size"], case["pipeline_model_parallel_size"]


def groups_of(rank, *sizes):
    topology = Topology.of_world(*sizes)
    return {kind: topology.members(kind, rank) for kind in ("tensor", "pipeline", "data", "model")}


def test_shard_groups_are_neighbours_among_the_replicas():
    topology = Topology(pipeline=2, replica=2, shard=3, tensor=2)
    assert topology.members("data", 21) == [13, 15, 17, 19, 21, 23]
    assert topology.members("shard", 21) == [19, 21, 23]
    assert topology.members("replica", 21) == [15, 21]


def test_context_and_expert_ranks_divide_the_replicas_in_ways_of_their_own():
    topology = Topology(pipeline=2, replica=2, shard=4, tensor=2, context=4, expert=2)
    expected = {
        "data x context": [17, 19, 21, 23, 25, 27, 29, 31],
        "context": [17, 19, 21, 23],
        "data": [21, 29],
        "expert": [21, 23],
        "expert data": [17, 21, 25, 29],
        "expert shard": [17, 21],
        "expert replica": [21, 29],
    }
    assert {kind: topology.members(kind, 21) for kind in expected} == expected


@pytest.mark.parametrize("case", CASES)
def test_the_groups_are_v25s(case):
    for rank in range(case["world_size"]):
        for kind, members in groups_of(rank, case["world_size"], *sizes(case)).items():
            assert [members] == [group for group in case[f"{kind}_groups"] if rank in group]


@pytest.mark.parametrize("layout", [(4, 3, 1), (2, 2, 2), (2, 0, 1)])
def test_a_layout_that_does_not_fit_is_refused(layout):
    with pytest.raises(UsageError, match="does not divide"):
        Topology.of_world(*layout)


def check_getters(tensor, pipeline):
    connect(tensor, pipeline)
    assert mpu.model_parallel_is_initialized() and not mpu.is_unitialized()
    me = dist.get_rank()
    members = groups_of(me, dist.get_world_size(), tensor, pipeline)
    ends = sorted({members["pipeline"][0], members["pipeline"][-1]})
    members["embedding"] = ends if me in ends else None
    for kind in members:
        get_group = getattr(mpu, f"get_{PREFIXES[kind]}_group")
        if members[kind] is None:
            with pytest.raises(AssertionError, match="is in no embedding group"):
                get_group()
        else:
            assert dist.get_process_group_ranks(get_group()) == members[kind]
    for kind in ("tensor", "pipeline", "data"):
        assert getattr(mpu, f"get_{PREFIXES[kind]}_rank")() == members[kind].index(me)
        assert getattr(mpu, f"get_{PREFIXES[kind]}_world_size")() == len(members[kind])
    line, place = members["pipeline"], members["pipeline"].index(me)
    assert mpu.get_tensor_model_parallel_src_rank() == members["tensor"][0]
    assert mpu.get_pipeline_model_parallel_first_rank() == line[0]
    assert mpu.get_pipeline_model_parallel_last_rank() == line[-1]
    assert mpu.get_pipeline_model_parallel_next_rank() == line[(place + 1) % pipeline]
    assert mpu.get_pipeline_model_parallel_prev_rank() == line[place - 1]
    assert mpu.is_pipeline_first_stage() == (me == line[0])
    assert mpu.is_pipeline_last_stage() == (me == line[-1])
    assert mpu.get_virtual_pipeline_model_parallel_rank() is None


def check_chunks_and_overrides():
    connect(1, 2, chunks=3)
    rank = mpu.get_pipeline_model_parallel_rank()
    assert mpu.get_virtual_pipeline_model_parallel_rank() == 0
    for chunk in range(3):
        mpu.set_virtual_pipeline_model_parallel_rank(chunk)
        assert mpu.get_virtual_pipeline_model_parallel_rank() == chunk
        assert mpu.is_pipeline_first_stage() == ((rank, chunk) == (0, 0))
        assert mpu.is_pipeline_last_stage() == ((rank, chunk) == (1, 2))
        assert mpu.is_pipeline_first_stage(ignore_virtual=True) == (rank == 0)
        assert mpu.is_pipeline_last_stage(ignore_virtual=True) == (rank == 1)
    for kind in ("tensor", "pipeline"):
        for value in ("rank", "world_size"):
            get, set_ = (
                getattr(mpu, f"{verb}_{PREFIXES[kind]}_{value}") for verb in ("get", "set")
            )
            real = get()
            set_(7)
            assert get() == 7
            set_(None)
            assert get() == real
    with pytest.raises(AssertionError, match="exist already"):
        mpu.initialize_model_parallel()
    dist.barrier()
    mpu.destroy_model_parallel()
    assert mpu.is_unitialized()
    with pytest.raises(AssertionError, match="not initialized"):
        mpu.get_data_parallel_rank()


def check_all(layouts):
    connect()
    dist.new_group([0])  # a script's own, which leaves the ranks with unequal numbers of groups
    for layout in layouts:
        check_getters(*layout)
        if dist.get_rank() == 1:  # and one of which the others never hear
            dist.new_group([1], use_local_synchronization=True)
    check_chunks_and_overrides()


def test_getters_on_two_ranks():
    run_ranks(2, check_all, [(1, 1), (2, 1), (1, 2)])


@pytest.mark.slow
def test_getters_on_eight_ranks():
    run_ranks(8, check_all, [(2, 2), (2, 4)])
