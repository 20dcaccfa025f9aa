"""Flags for saving and resuming."""

from megatron.arguments.flag import Group, integer, path, switch

CHECKPOINTS = Group(
    "Checkpoints",
    (
        path("--save", "DIR", "Write checkpoints to DIR. Needs --save-interval."),
        integer("--save-interval", None, "With --save, save after every N steps and at the end."),
        switch(
            "--no-save-optim",
            "Do not store the optimizer's state or the learning-rate schedule.",
            default=None,
        ),
        switch(
            "--no-save-rng",
            "Do not store the seed of dropout, from which all random state is derived.",
            default=None,
        ),
        path(
            "--load",
            "DIR",
            "Resume from the latest checkpoint in DIR. If there is none, start from scratch.",
        ),
        switch(
            "--no-load-optim",
            "Resume with a fresh optimizer and learning-rate schedule.",
            default=None,
        ),
        switch(
            "--no-load-rng",
            "Derive dropout from --seed instead of the checkpoint's seed.",
            default=None,
        ),
        switch(
            "--finetune",
            "Begin a new run from the weights in --load, at step 0 and at the start of the data.",
        ),
    ),
)
