"""GPT in plain PyTorch, sharing no code with ours: the oracle for losses and gradients."""

import torch
import torch.nn.functional as F

_LAYER = "language_model.encoder.layers"


def plain_logits(weights, tokens, heads, positions=None, hidden=None, gelu="tanh", post=False):
    """`weights` are whole tensors by global name. `hidden` is True where a key is not seen."""

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"])

    batch, length = tokens.shape
    positions = torch.arange(length) if positions is None else positions
    hidden = torch.ones(length, length).triu(1).bool() if hidden is None else hidden
    table = weights["language_model.embedding.word_embeddings.weight"]
    x = table[tokens] + weights["language_model.embedding.position_embeddings.weight"][positions]
    number = 0
    while f"{(layer := f'{_LAYER}.{number}')}.input_layernorm.weight" in weights:
        y = norm(x, f"{layer}.input_layernorm")
        mixed = linear(y, f"{layer}.self_attention.query_key_value")
        q, k, v = mixed.view(batch, length, heads, 3, -1).permute(3, 0, 2, 1, 4)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -10000.0)
        context = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        x = (y if post else x) + linear(context, f"{layer}.self_attention.dense")
        y = norm(x, f"{layer}.post_attention_layernorm")
        inner = F.gelu(linear(y, f"{layer}.mlp.dense_h_to_4h"), approximate=gelu)
        x = (y if post else x) + linear(inner, f"{layer}.mlp.dense_4h_to_h")
        number += 1
    return norm(x, "language_model.encoder.final_layernorm") @ table.T


def plain_losses(weights, text, heads, **options):
    """Each token's loss, for `text` of shape `[batch, length + 1]`."""
    logits = plain_logits(weights, text[:, :-1], heads, **options)
    return F.cross_entropy(logits.transpose(1, 2), text[:, 1:], reduction="none")
