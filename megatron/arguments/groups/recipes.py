"""Flags that change what a model is trained towards."""

from megatron.arguments.flag import POSITIVE, Group, Range, new, path, real, switch

RECIPES = Group(
    "Distillation and quantization",
    (
        new(
            path(
                "--distill-teacher",
                "CHECKPOINT",
                "Train towards the predictions of this frozen model as well as towards the data. "
                "It may have any size, and must have the run's tokenizer.",
            )
        ),
        new(
            real(
                "--distill-alpha",
                0.5,
                "The weight of the data's cross-entropy. The teacher's term has the rest.",
                Range("from 0 to 1", lambda value: 0 <= value <= 1),
            )
        ),
        new(
            real(
                "--distill-temperature",
                1.0,
                "Divide both models' logits by X in the teacher's term, and multiply that by X².",
                POSITIVE,
            )
        ),
        new(
            switch(
                "--qat",
                "Round the weights and inputs of linear layers to int8, with a straight-through "
                "gradient. A tool that runs a checkpoint rounds in the same way.",
            )
        ),
        new(
            switch(
                "--mixed-qat",
                "Train on 0.8 of the float model's loss plus 0.2 of the loss under --qat. "
                "It takes no pipeline.",
            )
        ),
    ),
)
