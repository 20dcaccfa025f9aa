"""Which layers each stage holds."""

from megatron.errors import UsageError


def stage_layers(num_layers: int, stage: int, stages: int) -> range:
    """The global numbers of a stage's layers. With interleaving, each chunk is a stage."""
    if num_layers % stages:
        raise UsageError(f"{num_layers} layers cannot be shared evenly by {stages} stages.")
    count = num_layers // stages
    return range(stage * count, (stage + 1) * count)
