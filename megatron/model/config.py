"""Everything that defines a transformer, apart from how it is spread over ranks."""

from argparse import Namespace
from dataclasses import dataclass

import torch

from megatron.errors import UsageError
from megatron.fallback import global_args


@dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """Fields that are named as flags mean what those do."""

    num_layers: int
    hidden_size: int
    num_attention_heads: int
    ffn_hidden_size: int
    kv_channels: int
    max_position_embeddings: int
    vocab_size: int
    """The embedding rows that are trained and that take part in the softmax."""
    padded_vocab_size: int
    """The rows that exist: a multiple of the tensor size."""
    activation: str = "gelu_tanh"
    """A key of `megatron.model.activations.ACTIVATIONS`."""
    layernorm_epsilon: float = 1e-5
    apply_residual_connection_post_layernorm: bool = False
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_method_std: float = 0.02
    seed: int = 1234
    params_dtype: torch.dtype = torch.float32
    fp32_residual_connection: bool = False
    checkpoint_num_layers: int | None = None
    """How many layers are recomputed together. None keeps all activations."""
    distribute_checkpointed_activations: bool = False

    @classmethod
    def from_args(cls, args: Namespace | None = None) -> "TransformerConfig":
        """The configuration that the flags describe; by default, those of this run."""
        args = args or global_args()
        assert args is not None, "call initialize_megatron() first, or pass a TransformerConfig"
        if args.padded_vocab_size is None:
            raise UsageError(
                "the model needs a vocabulary, and no tokenizer was given.\n"
                "Give --vocab-file and --merge-file for GPT2BPETokenizer, or another "
                "--tokenizer-type: NullTokenizer with --vocab-size N suits data that is ids."
            )
        return cls(
            num_layers=args.num_layers,
            hidden_size=args.hidden_size,
            num_attention_heads=args.num_attention_heads,
            ffn_hidden_size=args.ffn_hidden_size,
            kv_channels=args.kv_channels,
            max_position_embeddings=args.max_position_embeddings,
            vocab_size=min(
                args.trained_vocab_size or args.padded_vocab_size, args.padded_vocab_size
            ),
            padded_vocab_size=args.padded_vocab_size,
            activation=activation_name(args),
            layernorm_epsilon=args.layernorm_epsilon,
            apply_residual_connection_post_layernorm=args.apply_residual_connection_post_layernorm,
            hidden_dropout=args.hidden_dropout,
            attention_dropout=args.attention_dropout,
            init_method_std=args.init_method_std,
            seed=args.seed,
            params_dtype=args.params_dtype,
            fp32_residual_connection=args.fp32_residual_connection,
            checkpoint_num_layers=args.checkpoint_num_layers
            if args.checkpoint_activations
            else None,
            distribute_checkpointed_activations=args.distribute_checkpointed_activations,
        )


def activation_name(args: Namespace) -> str:
    """v2.5's fused GELU was the tanh form, so turning that fusion off changes the function."""
    if args.bias_gelu_fusion or args.openai_gelu:
        return "gelu_tanh"
    return "gelu_onnx" if args.onnx_safe else "gelu"
