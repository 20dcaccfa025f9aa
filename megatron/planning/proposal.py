"""The whole command that `megatron plan --model-size` prints. `options` are that tool's own."""

import re
from argparse import Namespace
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

from megatron.arguments.parser import read_flags
from megatron.errors import UsageError
from megatron.planning import sizing
from megatron.planning.command import OTHER_VOCABULARY, VALUE_FLAGS, Command
from megatron.planning.job import (
    parameters,
)
from megatron.planning.machines import read_hardware
from megatron.runtime import device

_DESCRIBE_A_MODEL = (
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--load",
    "--pretrained-checkpoint",
)


def whole_run(options: Namespace, flags: list[str]) -> list[str]:
    """The user's flags, behind those that complete them to a run of `--model-size`."""
    line, size = read_flags(flags), options.model_size
    args, chosen = line.args, line.chosen
    if clashes := [flag for flag in _DESCRIBE_A_MODEL if flag in line.given]:
        raise UsageError(f"--model-size and {clashes[0]} both set the model.\nKeep one of them.")
    if options.model == "bert" or str(args.tokenizer_type).startswith("Bert"):
        raise UsageError("--model-size proposes a GPT.\nFor BERT, give the model's own flags.")
    if args.rampup_batch_size and not (args.global_batch_size and args.train_samples):
        raise UsageError(
            "--model-size cannot choose a batch or a length for --rampup-batch-size.\n"
            "Add both --global-batch-size and --train-samples."
        )
    has_data = bool(args.data_path or args.train_data_path)
    has_tokenizer = bool(args.tokenizer_model or args.vocab_file)
    vocab_size = options.vocab_size or args.vocab_size
    if has_data and not (has_tokenizer or (args.tokenizer_type == "NullTokenizer" and vocab_size)):
        raise UsageError(
            "the command names data but no tokenizer, whose size is part of the model's.\n"
            "Add the tokenizer's flags, as you gave them to preprocess-data."
        )
    length = args.seq_length or sizing.usual_length(size)
    values: dict[str, Any] = {"seq_length": length, "max_position_embeddings": length}
    if has_data:
        values |= {"save": "runs/planned", "save_interval": 1000}
    else:
        values["mock_data"] = True
    if not has_tokenizer:
        values["vocab_size"] = vocab_size = vocab_size or OTHER_VOCABULARY[0]
    if options.hardware != "local" or device.accelerator_count():
        values["bf16"] = True
    rest = [*sizing.as_flags(values, chosen), *flags]

    def count(model: list[str]) -> int:
        """Without the layout, which most of the models that are tried would not fit."""
        nonlocal vocab_size  # so that the tokenizer is read once
        plain = [f"{VALUE_FLAGS[name]}=1" for name in ("tensor", "context", "micro_batch")]
        with redirect_stderr(StringIO()):
            job = Command([*model, *rest, *plain], "gpt", vocab_size, None).job
        vocab_size = job.config.vocab_size
        return parameters(job, 1)

    batch, least_batch = args.global_batch_size, options.devices * (args.micro_batch_size or 1)
    samples = args.train_samples or (args.train_iters or 0) * (batch or 0)
    model = sizing.model_flags(size, chosen, count)
    training = sizing.training_values(size, length, least_batch, batch, samples * length)
    return [*model, *sizing.as_flags(training, chosen), *rest]


def launcher(options: Namespace) -> str:
    ranks = on_host = options.devices
    if options.hardware != "local":
        on_host = read_hardware(options.hardware).devices_per_host
    if ranks == 1:
        return "megatron"
    if ranks <= on_host:
        return f"torchrun --nproc-per-node {ranks} -m megatron"
    return (
        f"srun --nodes {-(-ranks // on_host)} --ntasks {ranks} --ntasks-per-node {on_host} "
        f"--gpus-per-node {on_host} --cpus-per-task 8 --kill-on-bad-exit=1 megatron"
    )


def in_lines(command: str) -> str:
    """For a shell. A flag stays on one line with its values, and no quotation is broken."""
    start, _, flags = command.partition(" pretrain-gpt ")
    lines = [f"{start} pretrain-gpt"]
    for flag in re.split(r" (?=--[a-z])", flags):
        if len(lines[-1]) + len(flag) < 98 or lines[-1].count("'") % 2:
            lines[-1] += f" {flag}"
        else:
            lines.append(f"    {flag}")
    return " \\\n".join(lines)
