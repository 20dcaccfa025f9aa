"""What the training loop knows of a diagnostic."""


class Watcher:
    """Called on every rank, around each step and outside its timing."""

    def begin_step(self, iteration: int) -> None:
        pass

    def end_step(self, iteration: int, loss: float) -> None:
        """`loss` is NaN except on the last stage."""
