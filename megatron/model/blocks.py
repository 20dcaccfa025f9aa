"""The tables of blocks, and the figures of a whole model that follow from their entries.

The planner, the log, the converter and the pipeline's balance all ask here.
"""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from math import prod

from torch import nn

from megatron.model.attention import GroupedQueryAttention
from megatron.model.block import Block, Matrix
from megatron.model.config import TransformerConfig, missing_sizes
from megatron.model.latent_attention import MultiLatentAttention
from megatron.model.mlp import DenseMLP
from megatron.model.moe import MixtureOfExperts
from megatron.model.names import EMBEDDING, ENCODER, POSITIONS, TOKEN_TYPES, WORD_EMBEDDINGS
from megatron.model.norms import NORMS as NORMS
from megatron.model.norms import norm_shapes
from megatron.mpu.topology import Costs, Topology

_Shapes = dict[str, tuple[int, ...]]

ATTENTIONS: dict[str, type[Block]] = {
    "grouped_query": GroupedQueryAttention,
    "multi_latent": MultiLatentAttention,
}
MLPS: dict[str, type[Block]] = {"dense": DenseMLP, "experts": MixtureOfExperts}

# About the share of its positions at which a masked language model predicts a token.
_MASKED_SHARE = 0.15


def attention_of(config: TransformerConfig, layer: int = 0) -> Block:
    return ATTENTIONS[config.attention_type](config, layer)


def mlp_of(config: TransformerConfig, layer: int = 0) -> Block:
    if config.num_experts:
        return MLPS["experts" if config.is_sparse(layer) else "dense"](config, layer)
    return MLPS[config.mlp_type](config, layer)


def blocks_of(config: TransformerConfig, layer: int) -> dict[str, Block]:
    """By their names within the layer of this global number."""
    return {"self_attention": attention_of(config, layer), "mlp": mlp_of(config, layer)}


def has_own_blocks(chunks: Sequence[nn.Module]) -> bool:
    """Whether a model was given `mlp=` or `attention=`, of which no table knows the figures."""
    configs = (getattr(module, "config", None) for chunk in chunks for module in chunk.modules())
    return any(isinstance(c, TransformerConfig) and (c.mlp or c.attention) for c in configs)


def _flattened(modules: Mapping[str, _Shapes]) -> _Shapes:
    return {f"{path}.{name}": own[name] for path, own in modules.items() for name in own}


def layer_shapes(config: TransformerConfig, layer: int = 0) -> _Shapes:
    """Of a layer's parameters and buffers in the whole model, by their names within the layer."""
    norms = dict.fromkeys(config.layer_norms, norm_shapes(config, config.hidden_size))
    blocks = blocks_of(config, layer).items()
    return _flattened(norms | {name: block.shapes() | block.buffers() for name, block in blocks})


def end_shapes(
    config: TransformerConfig, token_types: int = 0, binary_head: bool | None = None
) -> tuple[_Shapes, _Shapes]:
    """Of the parameters before the layers and of those after them, by their global names.

    `binary_head` is None for GPT. A tied table is among the first only.
    """
    hidden, vocabulary = config.hidden_size, config.padded_vocab_size
    is_learned = config.position_embedding_type == "learned_absolute"
    tables = {
        WORD_EMBEDDINGS: vocabulary,
        POSITIONS: config.max_position_embeddings * is_learned,
        TOKEN_TYPES: token_types,
    }
    first: _Shapes = {name: (rows, hidden) for name, rows in tables.items() if rows}
    norm = norm_shapes(config, hidden)
    if config.norms_embeddings:
        first |= _flattened({f"{EMBEDDING}layernorm": norm})

    last = {} if config.post_norm else {f"{ENCODER}final_layernorm": norm}
    dense: _Shapes = {"weight": (hidden, hidden), "bias": (hidden,)}
    if config.untie_embeddings_and_output_weights:
        last["output_layer"] = {"weight": (vocabulary, hidden)}
    if binary_head is not None:
        last["lm_head"] = {"bias": (vocabulary,)}
        last |= {"lm_head.dense": dense, "lm_head.layernorm": norm}
    if binary_head:
        last["language_model.pooler.dense"] = dense
        last["binary_head"] = {"weight": (2, hidden), "bias": (2,)}
    return first, _flattened(last)


def layer_parameters(config: TransformerConfig, tensor: int = 1, layer: int = 0) -> int:
    """How many of a layer's parameters each of so many tensor ranks holds, with all experts."""
    norm = sum(map(prod, norm_shapes(config, config.hidden_size).values()))
    blocks = blocks_of(config, layer).values()
    return len(config.layer_norms) * norm + sum(block.parameters(tensor) for block in blocks)


def expert_parameters(config: TransformerConfig, tensor: int = 1, layer: int = 0) -> int:
    """Of those, the ones that the expert ranks share out."""
    return sum(m.experts * m.parameters(tensor) for m in _matrices(config, layer))


def _matrices(config: TransformerConfig, layer: int) -> list[Matrix]:
    return [m for block in blocks_of(config, layer).values() for m in block.matrices().values()]


def inactive_parameters(config: TransformerConfig) -> int:
    """Those of the experts that a token does not pass through."""
    matrices = (m for layer in range(config.num_layers) for m in _matrices(config, layer))
    return sum((m.experts - m.uses) * m.parameters() for m in matrices if m.experts)


def _layer_flops(config: TransformerConfig, causal: bool) -> list[float]:
    length = config.seq_length or config.max_position_embeddings
    return [
        sum(block.flops(length, causal) for block in blocks_of(config, layer).values())
        for layer in range(config.num_layers)
    ]


def _head_flops(config: TransformerConfig, masked_share: float | None) -> float:
    output = 2 * config.hidden_size * config.vocab_size
    return output if masked_share is None else masked_share * (output + 2 * config.hidden_size**2)


def flops_per_token(config: TransformerConfig, masked_share: float | None = None) -> float:
    """The matrix products of a forward and a backward pass through GPT, or with a share, BERT.

    GPT's attention counts with its causal half, and BERT's head at the masked positions. Padding
    counts, and recomputation does not. Of the experts, only those that a token uses count.
    """
    layers = sum(_layer_flops(config, masked_share is None))
    return 3.0 * (layers + _head_flops(config, masked_share))


def flops_of_run(args: Namespace, chunks: Sequence[nn.Module] = ()) -> float | None:
    """`flops_per_token` of the model of these flags, or None if they do not describe it."""
    kind = getattr(args, "model_kind", "gpt")
    # The towers of a biencoder have lengths of the script's choosing.
    if args.padded_vocab_size is None or missing_sizes(args) or kind == "biencoder":
        return None
    masked_share = args.mask_prob if kind == "bert" else None
    config = TransformerConfig.from_args(args)
    flops = flops_per_token(config, masked_share)
    if args.lora_rank:  # Of a frozen matrix's three products, that for its gradient is not made.
        layers = (blocks_of(config, layer).values() for layer in range(config.num_layers))
        flops -= sum(block.flops(0, causal=False) for own in layers for block in own)
        flops -= 0 if args.lora_train_embeddings else _head_flops(config, masked_share)
    return None if has_own_blocks(chunks) else flops


def layer_counts(config: TransformerConfig, causal: bool, topology: Topology) -> tuple[int, ...]:
    """The number of layers on each stage. A user's block weighs as much as the one it replaces."""
    hidden, table = config.hidden_size, config.padded_vocab_size * config.hidden_size
    if config.pipeline_layers == "parameters":
        # Of the matrices. A tied embedding counts at both ends, since both hold it.
        layers: list[float] = [
            sum(m.inputs * m.outputs * m.held(topology.expert) for m in _matrices(config, layer))
            for layer in range(config.num_layers)
        ]
        is_learned = config.position_embedding_type == "learned_absolute"
        ends = table + is_learned * config.max_position_embeddings * hidden, float(table)
    else:
        # A token's multiply-adds, forward and backward. The embedding only looks up and adds a row.
        passes = 3 if config.checkpoint_num_layers is None else 4
        layers = [passes * flops / 2 for flops in _layer_flops(config, causal)]
        ends = 3 * hidden, 3 * table * (1 if causal else _MASKED_SHARE)
    costs = Costs(layers[0] if len(set(layers)) == 1 else tuple(layers), *ends)
    return topology.layer_counts(config.num_layers, config.pipeline_layers, costs)
