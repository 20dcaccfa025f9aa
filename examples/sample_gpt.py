"""Load a GPT checkpoint of any layout into one process, and continue a prompt.

python examples/sample_gpt.py MODEL_AND_TOKENIZER_FLAGS --load DIR --prompt TEXT
"""

from argparse import ArgumentParser

import torch
from torch import nn

from megatron import get_args, get_tokenizer, initialize_megatron, print_rank_0
from megatron.checkpointing import load_checkpoint
from megatron.errors import UsageError
from megatron.model import GPTModel
from megatron.training import get_model


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max-new-tokens", type=int, default=80)
    parser.add_argument("--temperature", type=float, default=0.7)
    return parser


@torch.no_grad()
def continuation(model: nn.Module, prompt: list[int], length: int, temperature: float) -> list[int]:
    """Sample until there are `length` tokens. Keys and values of earlier ones are kept."""
    where = next(model.parameters()).device
    tokens, done, cache = list(prompt), 0, None
    while len(tokens) < length:
        new = torch.tensor([tokens[done:]], device=where)
        positions = torch.arange(done, len(tokens), device=where)[None]
        logits, cache = model(new, positions, None, layer_past=cache, get_key_value=True)
        done = len(tokens)
        tokens.append(int(torch.softmax(logits[0, -1] / temperature, -1).multinomial(1)))
    return tokens


def main() -> None:
    initialize_megatron(add_flags, {"tokenizer_type": "GPT2BPETokenizer"})
    args, tokenizer = get_args(), get_tokenizer()
    args.finetune = True  # take only the weights, and fail if there are none
    if args.world_size > 1 or not args.load or not args.prompt or args.temperature <= 0:
        raise UsageError("this needs one process, --load, a --prompt and a --temperature above 0.")
    [model] = get_model(GPTModel)
    load_checkpoint([model], None, None)

    prompt = tokenizer.tokenize(args.prompt)
    length = min(len(prompt) + args.max_new_tokens, args.max_position_embeddings)
    tokens = continuation(model.eval(), prompt, length, args.temperature)
    print_rank_0(f"sample: {tokenizer.detokenize(tokens)}")


if __name__ == "__main__":
    main()
