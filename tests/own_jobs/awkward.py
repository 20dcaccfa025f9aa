"""A plain model with all that makes one hard to cut."""

from functools import partial

import torch
from torch import nn

from megatron import get_args
from megatron.data.batches import next_batch, pad_and_stack
from megatron.model import PipelineStage
from tests.support import jobs

FLAGS = """
    --micro-batch-size 2 --global-batch-size 8 --train-iters 2 --lr 0.01 --eval-iters 1
    --num-workers 0 --hidden-dropout 0
"""
WIDTH, VOCABULARY = 6, 11


class Layer(nn.Module):
    """Passes on three tensors, of which one takes no gradient."""

    def __init__(self, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x, penalty, depth, *, mask):
        x = self.dropout(self.linear(x.tanh())) * mask[..., None] / depth
        return x + 1, penalty + x.square().mean(), depth + 1


class Head(nn.Linear):
    def forward(self, x, penalty, depth):
        return super().forward(x), penalty


class Awkward(nn.Module):
    """Layers 0, 2 and 3 share a weight, as do the two ends. Functions use parts of the model."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(dropout) for _ in range(4))
        self.head = Head(WIDTH, VOCABULARY)
        self.head.weight = self.embedding.weight
        for number in (2, 3):
            self.layers[number].linear.weight = self.layers[0].linear.weight
        self.register_buffer("version", torch.tensor([3]))
        self.shift, self.dropout = nn.Parameter(torch.randn(WIDTH)), nn.Dropout(dropout)

    def blocks(self):
        def start(x):
            return self.dropout(x + self.shift), x.new_zeros(()), torch.tensor(1)

        after = [lambda x, *rest: (x.tanh_() * self.version * self.shift, *rest), self.head]
        return {"before": [self.embedding, start], "layers": self.layers, "after": after}

    def forward(self, ids, mask):
        values = self.blocks()["before"][1](self.embedding(ids))
        for layer in self.layers:
            values = layer(*values, mask=mask)
        return self.head(values[0].tanh() * 3 * self.shift, *values[1:])


class Sentences:
    def __len__(self):
        return 100

    def __getitem__(self, number):
        return [(number * place + 1) % VOCABULARY for place in range(1 + number % 5)]

    def collate(self, sentences):
        return pad_and_stack(sentences), pad_and_stack([[1.0] * len(each) for each in sentences])


def datasets(sample_counts):
    return Sentences(), Sentences(), None


def stage(pre_process=True, post_process=True):
    model = Awkward(get_args().hidden_dropout)
    return PipelineStage(model, **model.blocks())


def loss_func(ids, output):
    logits, penalty = output
    loss = nn.functional.cross_entropy(logits.mT, ids) + penalty
    return loss, {"loss": loss}


def forward_step(data_iterator, model):
    ids, mask = next_batch(data_iterator)
    return model(ids, mask=mask), partial(loss_func, ids)


def train(flags="", layout=jobs.ONE_PROCESS, **providers):
    providers = {"datasets": datasets, "model": stage, "forward_step": forward_step} | providers
    return jobs.train(flags, layout, FLAGS, **providers)
