"""The peer: `transformers`' GPT-2 as shipped, with SDPA, fused AdamW, and autocast for bf16."""

from collections.abc import Callable

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.workload import Workload, serve
from megatron import device


def build(work: Workload) -> Callable[[], float]:
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=work.vocab,
        n_positions=work.seq_length,
        n_embd=work.hidden,
        n_layer=work.layers,
        n_head=work.heads,
        resid_pdrop=work.dropout,
        embd_pdrop=work.dropout,
        attn_pdrop=work.dropout,
        use_cache=False,
        attn_implementation="sdpa",
    )
    batches = [ids[:, :-1].contiguous() for ids in work.batches()]  # it shifts the labels itself
    inputs = [{"input_ids": ids, "labels": ids} for ids in batches]
    return build_step(work, GPT2LMHeadModel(config), inputs)


def build_step(
    work: Workload, model: torch.nn.Module, batches: list[dict[str, torch.Tensor]]
) -> Callable[[], float]:
    where = device.current()
    model.to(where).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        total = torch.zeros((), device=where)
        for batch in batches:
            inputs = {name: tensor.to(where) for name, tensor in batch.items()}
            with torch.autocast(where.type, torch.bfloat16, enabled=work.precision == "bf16"):
                loss = model(**inputs).loss / len(batches)
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()

    return step


if __name__ == "__main__":
    serve(build)
