"""Train a two-tower model to find the text around a sentence, on BERT's sentence-split data.

    python examples/train_retriever.py --bert-load checkpoints/bert --use-checkpoint-args \\
        --data-path corpus_text_sentence --seq-length 128 --micro-batch-size 32 \\
        --train-iters 1000 --lr 1e-4 --retriever-score-scaling \\
        --save checkpoints/retriever --load checkpoints/retriever --save-interval 100

A query's wrong answers are the other contexts of its microbatch.
"""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron import get_args, mpu
from megatron.data.bert_dataset import BertDataset
from megatron.data.dataset_utils import build_train_valid_test_datasets
from megatron.errors import UsageError
from megatron.model.biencoder_model import biencoder_model_provider, retrieval_scores
from megatron.training import pretrain

KEYS = ["query", "query_mask", "context", "context_mask"]


class SentenceAndContext(Dataset[dict[str, np.ndarray]]):
    """One sentence of each of BERT's spans, and the rest of that span."""

    def __init__(self, spans: Any) -> None:
        if not isinstance(spans, BertDataset):
            raise UsageError("this example takes one --data-path, of sentence-split token files.")
        self.spans = spans

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, idx: int) -> dict[str, np.ndarray]:
        sentences, _ = self.spans.span(idx)
        query = sentences.pop(
            np.random.default_rng([self.spans.seed, idx]).integers(len(sentences))
        )
        arrays = *self._framed(query), *self._framed(np.concatenate(sentences))
        return dict(zip(KEYS, arrays, strict=True))

    def _framed(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        length, special = self.spans.max_seq_length, self.spans.masker.special
        ids = np.array([special.cls, *tokens[: length - 2].tolist(), special.sep])
        padding = (0, length - len(ids))
        return np.pad(ids, padding, constant_values=special.pad), np.pad(np.ones_like(ids), padding)


def datasets_provider(counts: Sequence[int]) -> list[SentenceAndContext | None]:
    args = get_args()
    splits = build_train_valid_test_datasets(
        args.data_path,
        args.data_impl,
        args.split,
        counts,
        args.seq_length,
        masked_lm_prob=0,
        short_seq_prob=args.short_seq_prob,
        seed=args.seed,
        skip_warmup=not args.mmap_warmup,
        binary_head=True,  # for spans of two sentences or more
    )
    return [None if spans is None else SentenceAndContext(spans) for spans in splits]


def loss_func(vectors: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    scores = retrieval_scores(*vectors)
    own = torch.arange(len(scores), device=scores.device)
    loss = F.cross_entropy(scores, own)
    return loss, {"loss": loss, "top-1 accuracy": (scores.argmax(1) == own).float().mean()}


def forward_step(data_iterator: Iterator[Any] | None, model: nn.Module) -> tuple[Any, Any]:
    data = None if data_iterator is None else next(data_iterator)
    query, query_mask, context, context_mask = mpu.broadcast_data(KEYS, data, torch.int64).values()
    return model(query, query_mask, None, context, context_mask, None), loss_func


if __name__ == "__main__":
    pretrain(
        datasets_provider,
        biencoder_model_provider,
        forward_step,
        args_defaults={"tokenizer_type": "BertWordPieceLowerCase", "model_kind": "biencoder"},
    )
