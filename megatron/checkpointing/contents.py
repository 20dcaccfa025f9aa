"""The tensors of a run, under names that are the same on every layout."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor, nn

from megatron import mpu
from megatron.distributed import tied_weight, wait_for_weights
from megatron.distributed.collectives import from_all_ranks
from megatron.mpu.placements import held, placements
from megatron.optimizer import MegatronOptimizer
from megatron.placement import Placement
from megatron.utils import ALL_WRAPPERS, unwrap_model

Piece = tuple[Placement, Tensor]


def model_pieces(model: Sequence[nn.Module] | nn.Module) -> list[Piece]:
    """This rank's parameters and buffers, by global name. A pipeline's ranks call this together.

    The stages of a user's own model may each have a `layers.0.weight`. Such names get the prefix
    `stage<number>.`, which ties the checkpoint to the number of stages.
    """
    chunks = unwrap_model([model] if isinstance(model, nn.Module) else list(model), ALL_WRAPPERS)
    wait_for_weights(chunks)
    ranks, rank = (
        mpu.get_pipeline_model_parallel_world_size(),
        mpu.get_pipeline_model_parallel_rank(),
    )
    staged = []
    for number, chunk in enumerate(chunks):
        tensors = dict(chunk.named_parameters()) | dict(chunk.named_buffers())
        stage = number * ranks + rank
        staged += [(stage, place, held(tensors[name])) for name, place in placements(chunk).items()]
    if ranks == 1:
        return [(place, tensor) for _, place, tensor in staged]

    tied = tied_weight(chunks)
    names = [place.name for _, place, tensor in staged if tensor is not tied or rank == 0]
    tied_name = next((place.name for _, place, tensor in staged if tensor is tied), "")
    gathered = from_all_ranks((names, tied_name), mpu.get_pipeline_model_parallel_group())
    uses = Counter(name for their_names, _ in gathered for name in their_names)

    pieces = []
    for stage, place, tensor in staged:
        owner, name = (0, gathered[0][1]) if tensor is tied else (stage, place.name)
        name = f"stage{owner}.{name}" if uses[name] > 1 else name
        is_copy = place.is_copy or owner != stage
        pieces.append((replace(place, name=name, is_copy=is_copy), tensor))
    return pieces


def of_kind(kind: str, placement: Placement) -> Placement:
    """The placement under the name by which a checkpoint knows it."""
    return replace(placement, name=f"{kind}/{placement.name}")


def optimizer_state(
    weights: Sequence[Piece], optimizer: MegatronOptimizer
) -> Iterator[tuple[str, Placement, Tensor]]:
    """Master weights and moments, each with its kind and its placement."""
    places = {id(tensor): placement for placement, tensor in weights}
    for share, kind, tensor in optimizer.state_tensors():
        yield kind, share.narrowed(places[id(share.parameter)]), tensor
