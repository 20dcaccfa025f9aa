"""Scoring token ids as the text that they stand for."""

from contextlib import suppress

import torch
from torch import Tensor

from megatron.errors import UsageError
from megatron.global_vars import get_tokenizer
from megatron.reductions import BitsPerCharacter


def text_metrics(losses: Tensor, labels: Tensor, loss_mask: Tensor) -> dict[str, BitsPerCharacter]:
    """What to log for a microbatch of `[b, s]`: nothing in training, or for ids that are no text.

    The characters are those that the tokenizer restores from each sample's scored tokens. An
    end-of-document token has a loss and no characters.
    """
    tokenizer = get_tokenizer()
    if torch.is_grad_enabled() or not tokenizer.has_text:
        return {}
    spelled = loss_mask != 0
    with suppress(UsageError):  # not every tokenizer has one
        spelled &= labels != tokenizer.eod
    rows = zip(labels.cpu(), spelled.cpu(), strict=True)
    characters = sum(len(tokenizer.detokenize(row[kept].tolist())) for row, kept in rows)
    return {"bits per character": BitsPerCharacter(losses.float() * loss_mask, characters)}
