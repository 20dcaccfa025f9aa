"""Flags with which v2.5 traded speed against memory or safety, and which have nothing left to do.

They are accepted so that its launch scripts run unchanged.
"""

from megatron.arguments.flag import Group, choice, integer, off_switch, switch

HINTS = Group(
    "Hints with nothing left to do",
    (
        off_switch(
            "--no-masked-softmax-fusion",
            "masked_softmax_fusion",
            "No effect: there is no custom softmax kernel to turn off.",
        ),
        off_switch(
            "--no-bias-dropout-fusion",
            "bias_dropout_fusion",
            "No effect: there is no fused bias and dropout kernel to turn off.",
        ),
        off_switch(
            "--no-query-key-layer-scaling",
            "apply_query_key_layer_scaling",
            "No effect: attention never forms fp16 scores, so none can overflow.",
        ),
        switch(
            "--attention-softmax-in-fp32", "No effect: attention's softmax always sums in fp32."
        ),
        switch(
            "--accumulate-allreduce-grads-in-fp32",
            "No effect: gradients are always accumulated and reduced in fp32.",
        ),
        switch(
            "--use-contiguous-buffers-in-ddp",
            "No effect: gradients always lie in one contiguous buffer.",
        ),
        switch(
            "--fp16-lm-cross-entropy",
            "No effect: the logits are never widened to fp32 as a whole. Needs --fp16.",
        ),
        switch(
            "--use-cpu-initialization",
            "No effect: the initial weights never depend on the layout.",
            default=None,
        ),
        integer(
            "--adlr-autoresume-interval",
            1000,
            "No effect: a request to stop is seen at the end of every step.",
        ),
        choice(
            "--DDP-impl",
            ("local", "torch"),
            "local",
            "No effect: both name the built-in gradient reducer, which works with --bf16 and "
            "with pipelines.",
        ),
    ),
)
