"""What a rank can be told to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Forward:
    microbatch: int
    chunk: int = 0


@dataclass(frozen=True)
class Backward:
    microbatch: int
    chunk: int = 0


@dataclass(frozen=True)
class WeightGradient:
    """In a schedule that has these, `Backward` makes only the gradient of the stage's input."""

    microbatch: int
    chunk: int = 0


Compute = Forward | Backward | WeightGradient


@dataclass(frozen=True)
class Transfer:
    """The result of one rank's action, on its way to be the input of another's."""

    source: int
    producer: Compute
    destination: int
    consumer: Compute


@dataclass(frozen=True)
class Exchange:
    """Sends and receives that a rank starts together."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


Action = Compute | Exchange


def transfer_from(rank: int, action: Compute, ranks: int, chunks: int) -> Transfer | None:
    """Where an action's result goes. None at the end of the pipeline that it travels towards."""
    if isinstance(action, WeightGradient):
        return None
    stage = action.chunk * ranks + rank + (1 if isinstance(action, Forward) else -1)
    if not 0 <= stage < ranks * chunks:
        return None
    chunk, destination = divmod(stage, ranks)
    return Transfer(rank, action, destination, type(action)(action.microbatch, chunk))
