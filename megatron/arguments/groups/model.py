"""Flags that shape the model."""

from megatron.arguments.flag import (
    FRACTION,
    POSITIVE,
    Group,
    integer,
    new,
    off_switch,
    real,
    switch,
    value,
)

MODEL = Group(
    "Model",
    (
        integer("--num-layers", None, "Transformer layers, over all pipeline stages. Required."),
        integer("--hidden-size", None, "Features per token between the layers. Required."),
        integer("--num-attention-heads", None, "Attention heads per layer. Required."),
        integer(
            "--max-position-embeddings",
            None,
            "The longest sequence that the model has positions for. Required.",
        ),
        integer("--ffn-hidden-size", None, "Features inside the MLP. If unset, 4 x --hidden-size."),
        integer(
            "--kv-channels",
            None,
            "Features per head. If unset, --hidden-size / --num-attention-heads.",
        ),
        integer(
            "--make-vocab-size-divisible-by",
            128,
            "Pad the vocabulary until each tensor rank's share is a multiple of N.",
        ),
        new(
            off_switch(
                "--no-mask-padded-vocab",
                "mask_padded_vocab",
                "Train the vocabulary's padding rows like real tokens, as v2.5 does. The loss then "
                "depends on the amount of padding, and so on the tensor size.",
            )
        ),
        real("--layernorm-epsilon", 1e-5, "LayerNorm's epsilon.", POSITIVE),
        switch(
            "--apply-residual-connection-post-layernorm",
            "Add each branch to its normalized input instead of its raw input.",
        ),
        off_switch(
            "--no-bias-gelu-fusion",
            "bias_gelu_fusion",
            "Use the exact (erf) GELU in the MLP instead of its tanh approximation.",
        ),
        switch("--openai-gelu", "Use the tanh GELU even with --no-bias-gelu-fusion."),
        value(
            "--onnx-safe",
            None,
            "Where the erf GELU is used, compute it from erf with 1.41421 for the root of 2. "
            "Every value but an empty one turns this on, even False.",
            type=bool,
            metavar="ANY",
        ),
        real("--attention-dropout", 0.1, "Dropout probability of attention weights.", FRACTION),
        real(
            "--hidden-dropout",
            0.1,
            "Dropout probability after the embeddings, the attention and the MLP.",
            FRACTION,
        ),
        real("--init-method-std", 0.02, "Standard deviation of the initial weights."),
    ),
)
