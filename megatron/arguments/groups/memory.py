"""Flags for models that do not fit: each saves memory, and none changes a result."""

from megatron.arguments.flag import Group, choice, integer, new, switch

MEMORY = Group(
    "Memory",
    (
        new(
            switch(
                "--use-distributed-optimizer",
                "Shard the master weights and the optimizer's state over the data-parallel ranks.",
            )
        ),
        new(
            switch(
                "--use-torch-fsdp2",
                "Shard the parameters and gradients as well, with PyTorch's FSDP2.",
            )
        ),
        new(
            integer(
                "--data-parallel-shard-size",
                None,
                "Shard within groups of N data-parallel ranks, and replicate across the groups. "
                "If unset, all of them form one group.",
            )
        ),
        new(
            switch(
                "--optimizer-cpu-offload",
                "Keep the optimizer's state, and make its update, on the host.",
            )
        ),
        new(
            switch(
                "--sequence-parallel",
                "Split the sequence over the tensor ranks wherever a layer is not split otherwise: "
                "in the norms, the dropout and the residual stream.",
            )
        ),
        new(
            choice(
                "--recompute-granularity",
                ("full", "selective"),
                None,
                "What the backward pass computes again instead of keeping it: whole layers, as "
                "--checkpoint-activations does, or only the attention scores.",
            )
        ),
        switch(
            "--checkpoint-activations",
            "Keep only the layers' inputs, and run their forward pass again in the backward pass.",
        ),
        integer(
            "--checkpoint-num-layers",
            1,
            "When whole layers are recomputed, keep one input for every N layers.",
        ),
        switch(
            "--distribute-checkpointed-activations",
            "When whole layers are recomputed, let each tensor rank keep a slice of those inputs.",
        ),
    ),
)
