"""A Llama of `transformers`, unmodified, on the lines of a text, in batches of varying length.

    python examples/huggingface_model.py --text book.txt
    torchrun --nproc-per-node 2 examples/huggingface_model.py --text book.txt \\
        --pipeline-model-parallel-size 2

Its tokens are bytes. Without --text it reads the README.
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
from megatron.data.batches import next_batch, pad_and_stack
from megatron.errors import short_errors
from megatron.extras import needs_extra
from megatron.model import PipelineStage
from megatron.reductions import Sum
from megatron.training import pretrain

with short_errors(), needs_extra("this example"):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

NO_LABEL = -100


class Lines(list[list[int]]):
    def collate(self, lines: list[list[int]]) -> dict[str, Tensor]:
        return {
            "input_ids": pad_and_stack(lines),
            "attention_mask": pad_and_stack([[True] * len(line) for line in lines], False),
            "labels": pad_and_stack(lines, NO_LABEL),
        }


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    readme = Path(__file__).resolve().parents[1] / "README.md"
    parser.add_argument("--text", default=str(readme), help="The text file to train on.")
    parser.set_defaults(num_layers=4, hidden_size=64, num_attention_heads=4)
    parser.set_defaults(max_position_embeddings=128, micro_batch_size=2, global_batch_size=8)
    parser.set_defaults(train_iters=40, lr=3e-3, log_interval=10)
    parser.set_defaults(shuffle_each_epoch=True, full_validation=True)
    return parser


@cache
def llama_config() -> LlamaConfig:
    args = get_args()
    return LlamaConfig(
        vocab_size=256,
        num_hidden_layers=args.num_layers,
        hidden_size=args.hidden_size,
        intermediate_size=args.ffn_hidden_size,
        num_attention_heads=args.num_attention_heads,
        max_position_embeddings=args.max_position_embeddings,
        tie_word_embeddings=True,
    )


def datasets_provider(sample_counts: Sequence[int]) -> Sequence[Any]:
    texts = read_text_file(get_args().text).splitlines()
    lines = [list(text.encode()[: get_args().max_position_embeddings]) for text in texts]
    lines = [line for line in lines if len(line) > 1]
    held_out = len(lines) // 10 + 1
    return Lines(lines[:-held_out]), Lines(lines[-held_out:]), None


def model_provider() -> PipelineStage:
    llama = LlamaForCausalLM(llama_config())  # or from_pretrained(), with that model's tokenizer
    body = llama.model
    return PipelineStage(llama, body.layers, [body.embed_tokens], [body.norm, llama.lm_head])


def loss_func(labels: Tensor, logits: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    targets = labels[:, 1:].flatten()
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), targets, ignore_index=NO_LABEL)
    tokens = (targets != NO_LABEL).sum()
    return loss, tokens, {"lm loss": loss, "tokens": Sum(tokens)}


def forward_step(data_iterator: Iterator[Any] | None, model: nn.Module) -> tuple[Any, Any]:
    batch = next_batch(data_iterator)
    # What LlamaModel.forward() prepares for its layers, each stage makes for itself.
    is_token = batch["attention_mask"]  # [b, s]
    positions = torch.arange(is_token.shape[1], device=is_token.device)
    visible = (positions[:, None] >= positions) & is_token[:, None, None]  # [b, 1, s, s]
    angles = LlamaRotaryEmbedding(llama_config()).to(is_token.device)(
        is_token.float(), positions[None]
    )
    logits = model(batch["input_ids"], attention_mask=visible, position_embeddings=angles)
    return logits, partial(loss_func, batch["labels"])


if __name__ == "__main__":
    pretrain(datasets_provider, model_provider, forward_step, add_flags)
