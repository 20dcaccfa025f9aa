"""One step on known samples, some of whose tokens are masked, for comparing with plain PyTorch."""

import torch

from tests.support.jobs import ONE_PROCESS, train

VOCAB, EOD = 523, 522
_generator = torch.Generator().manual_seed(0)
TEXT = torch.randint(VOCAB, (8, 17), generator=_generator)
TEXT[torch.rand(TEXT.shape, generator=_generator) < 0.2] = EOD
ONE_STEP = """
    --num-layers 4 --global-batch-size 8 --train-iters 1 --lr 0
    --eod-mask-loss --calculate-per-token-loss
"""


def known_samples(counts):
    samples = [{"text": row} for row in TEXT]
    return samples, samples, None


def one_step(flags, layout=ONE_PROCESS, **providers):
    """With a rate of 0, the run's last weights are those that its gradients belong to."""
    return train(f"{ONE_STEP} {flags}", layout, datasets=known_samples, **providers)


def masked_mean(values):
    return values[TEXT[:, :-1] != EOD].mean()


def leaves(weights, dtype=torch.float32):
    return {name: weight.to(dtype, copy=True).requires_grad_() for name, weight in weights.items()}


def gradients_of(loss, weights):
    return dict(zip(weights, torch.autograd.grad(loss, list(weights.values())), strict=True))
