"""Flags for what a run reports."""

from megatron.arguments.flag import (
    NON_NEGATIVE,
    Group,
    integer,
    new,
    off_switch,
    path,
    switch,
    value,
)

LOGS = Group(
    "Config and logs",
    (
        new(
            value(
                "--config",
                None,
                "Take flags from a YAML or JSON file. The command line wins over it, and so does a "
                "later --config.",
                action="append",
                metavar="FILE",
            )
        ),
        new(path("--log-file", "PATH", "Append all that the ranks print, errors included.")),
        integer("--log-interval", 100, "Print the iteration line after every N steps."),
        switch("--log-params-norm", "Report the L2 norm of all parameters."),
        switch("--log-num-zeros-in-grad", "Report how many elements of the gradient are 0."),
        new(
            path(
                "--metrics-file",
                "PATH",
                "Append one JSON object for every step and every evaluation, at full precision.",
            )
        ),
        path("--tensorboard-dir", "DIR", "Turn TensorBoard logging on, and write it to DIR."),
        integer("--tensorboard-log-interval", 1, "Write to TensorBoard after every N steps."),
        integer("--tensorboard-queue-size", 1000, "Let up to N events wait to be written to disk."),
        switch("--log-timers-to-tensorboard", "Plot the timers."),
        switch("--log-batch-size-to-tensorboard", "Plot the global batch size."),
        switch(
            "--log-validation-ppl-to-tensorboard", "Plot perplexity beside the validation loss."
        ),
        switch(
            "--log-memory-to-tensorboard",
            "Plot memory use: the allocator's on a GPU, and resident memory on CPU.",
        ),
        off_switch(
            "--no-log-learnig-rate-to-tensorboard",
            "log_learning_rate_to_tensorboard",
            "Do not plot the learning rate. The name is spelled as in v2.5.",
        ),
        off_switch(
            "--no-log-loss-scale-to-tensorboard",
            "log_loss_scale_to_tensorboard",
            "Do not plot the loss scale.",
        ),
        new(switch("--profile", "Record some steps of every rank in one trace, for Perfetto.")),
        new(integer("--profile-step-start", 10, "Begin to record after step N.", NON_NEGATIVE)),
        new(integer("--profile-step-end", 12, "Stop recording after step N.")),
        new(
            path(
                "--profile-file",
                "PATH",
                "Where the trace goes; a name that ends in .gz compresses it. If unset, trace.json "
                "in --save, or else in --tensorboard-dir, or else in the current folder.",
            )
        ),
    ),
)
