"""Cutting a stream of tokens into windows in which each token but the first is scored once."""

from dataclasses import dataclass
from typing import NamedTuple


class Window(NamedTuple):
    """The model reads the tokens from `start` to before `stop`, and predicts the next of each."""

    start: int
    stop: int
    context: int
    """How many of its first predictions an earlier window has scored already."""


@dataclass(frozen=True)
class Windows:
    """One starts every `stride` tokens, until the stream's last token has been predicted."""

    tokens: int
    length: int
    stride: int

    def __len__(self) -> int:
        beyond_first = max(0, self.tokens - 1 - self.length)
        return 1 + -(-beyond_first // self.stride)

    def __getitem__(self, number: int) -> Window:
        if not 0 <= number < len(self):
            raise IndexError(number)
        start = number * self.stride
        stop = min(start + self.length, self.tokens - 1)
        return Window(start, stop, context=self.length - self.stride if number else 0)
