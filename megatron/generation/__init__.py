"""Continuing sequences of token ids with a GPT model, on any layout."""

from megatron.generation._loop import (
    Completion,
    Finish,
    Limits,
    generate,
    generate_in_batches,
    generate_steps,
)
from megatron.generation._sampling import Prompt, Sampling, number_repeats, top_k_logits

__all__ = [
    "Completion",
    "Finish",
    "Limits",
    "Prompt",
    "Sampling",
    "generate",
    "generate_in_batches",
    "generate_steps",
    "number_repeats",
    "top_k_logits",
]
