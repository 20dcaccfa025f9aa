"""A language model of PyTorch's own layers, with tied embeddings, on the characters of a text.

    python examples/external_model.py --text book.txt --train-epochs 3
    torchrun --nproc-per-node 4 examples/external_model.py --text book.txt --train-epochs 3 \\
        --pipeline-model-parallel-size 4 --pipeline-layers 0,4,4,4 --checkpoint-activations \\
        --save checkpoints --save-interval 20

Add `--load checkpoints --ckpt-step 20` to go on from that save. Without --text it reads the README.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron import get_args
from megatron.corpus import read_text_file
from megatron.data.batches import next_batch
from megatron.errors import UsageError
from megatron.model import PipelineStage
from megatron.reductions import BitsPerCharacter
from megatron.training import pretrain


class Embedding(nn.Module):
    def __init__(self, characters: int, width: int, positions: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(characters, width)
        self.positions = nn.Embedding(positions, width)
        for table in self.parameters():
            nn.init.normal_(table, std=0.1)

    def forward(self, ids: Tensor) -> Tensor:
        return self.characters(ids) + self.positions.weight[: ids.shape[1]]


class CharacterModel(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        args = get_args()
        sizes = args.hidden_size, args.num_attention_heads, args.ffn_hidden_size
        layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
        self.embedding = Embedding(characters, args.hidden_size, args.seq_length)
        self.layers = nn.ModuleList(
            layer(*sizes, args.hidden_dropout) for _ in range(args.num_layers)
        )
        self.norm = nn.LayerNorm(args.hidden_size)
        self.head = nn.Linear(args.hidden_size, characters, bias=False)
        self.head.weight = self.embedding.characters.weight


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    readme = Path(__file__).resolve().parents[1] / "README.md"
    parser.add_argument("--text", default=str(readme), help="The text file to train on.")
    parser.set_defaults(num_layers=12, hidden_size=64, num_attention_heads=4, seq_length=64)
    parser.set_defaults(micro_batch_size=2, global_batch_size=8, lr=2e-3, log_interval=10)
    parser.set_defaults(train_epochs=2, shuffle_each_epoch=True, full_validation=True)
    return parser


@cache
def character_ids() -> Tensor:
    codes = torch.tensor(list(map(ord, read_text_file(get_args().text))))
    if len(codes) <= 10 * get_args().seq_length:
        raise UsageError(f"{get_args().text} is too short.\nGive over ten times --seq-length.")
    return codes.unique(return_inverse=True)[1]


def datasets_provider(sample_counts: Sequence[int]) -> Sequence[Any]:
    length = get_args().seq_length
    windows = character_ids().unfold(0, length + 1, length)
    held_out = len(windows) // 10
    return windows[:-held_out], windows[-held_out:], None


def model_provider() -> PipelineStage:
    model = CharacterModel(int(character_ids().max()) + 1)
    return PipelineStage(model, model.layers, [model.embedding], [model.norm, model.head])


def loss_func(labels: Tensor, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    bits = BitsPerCharacter(losses, labels.numel())
    return losses.mean(), {"lm loss": losses.mean(), "bits per character": bits}


def forward_step(data_iterator: Iterator[Tensor] | None, model: nn.Module) -> tuple[Any, Any]:
    windows = next_batch(data_iterator)
    inputs, labels = windows[:, :-1], windows[:, 1:]
    future = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], inputs.device)
    return model(inputs, src_mask=future, is_causal=True), partial(loss_func, labels)


if __name__ == "__main__":
    pretrain(datasets_provider, model_provider, forward_step, add_flags)
