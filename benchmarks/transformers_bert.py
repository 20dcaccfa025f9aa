"""The peer: `BertForPreTraining` as shipped, with SDPA, fused AdamW, and autocast for bf16."""

from collections.abc import Callable

import torch
from transformers import BertConfig, BertForPreTraining

from benchmarks.bert import batches
from benchmarks.peer import build_step
from benchmarks.workload import Workload, serve


def build(work: Workload) -> Callable[[], float]:
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=work.vocab,
        max_position_embeddings=work.seq_length,
        hidden_size=work.hidden,
        intermediate_size=4 * work.hidden,
        num_hidden_layers=work.layers,
        num_attention_heads=work.heads,
        hidden_dropout_prob=work.dropout,
        attention_probs_dropout_prob=work.dropout,
        attn_implementation="sdpa",
    )
    inputs = [
        {
            "input_ids": batch["text"],
            "attention_mask": batch["padding_mask"],
            "token_type_ids": batch["types"],
            "labels": batch["labels"].masked_fill(batch["labels"] < 0, -100),
            "next_sentence_label": batch["is_random"],
        }
        for batch in batches(work)
    ]
    return build_step(work, BertForPreTraining(config), inputs)


if __name__ == "__main__":
    serve(build)
