"""The textbook form of each kernel: slow, short, and the definition of the right result."""

import torch
import torch.nn.functional as F
from torch import Tensor

HIDDEN_SCORE = -10000.0
"""v2.5's score for a hidden key. It is finite, so a query that sees nothing averages all values."""


def attention(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, dropout: Tensor | None = None
) -> Tensor:
    """`dropout` is the scaled mask by which the probabilities are multiplied."""
    scores = query @ key.mT / query.shape[-1] ** 0.5
    if hidden is not None:
        scores = scores.masked_fill(hidden, HIDDEN_SCORE)
    probabilities = scores.softmax(-1)
    return (probabilities if dropout is None else probabilities * dropout) @ value


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor, vocab_size: int) -> Tensor:
    log_probabilities = torch.log_softmax(F.linear(x, weight[:vocab_size]), dim=-1)
    return -log_probabilities.gather(-1, target[..., None]).squeeze(-1)
