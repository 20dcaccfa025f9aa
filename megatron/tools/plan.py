"""Predict the memory and speed of a training command, and list its best layouts.

Give it the command's own flags. Layout flags among them stay fixed, and the others are searched,
--micro-batch-size too. It reads no data and builds no model. For example: --devices 8 --hardware
h100 --num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048
--max-position-embeddings 2048 --global-batch-size 512 --bf16. Or let it write the whole command:
--model-size 7B --devices 64 --hardware h200
"""

import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence

from megatron.arguments.parser import Parser
from megatron.errors import UsageError, short_errors
from megatron.planning import Prediction, Search, predict, sizing
from megatron.planning.command import Command, layout_flags
from megatron.planning.local import measure
from megatron.planning.machines import BUILT_IN, DataSheet, Machine, read_hardware
from megatron.planning.proposal import in_lines, launcher, whole_run
from megatron.planning.remedies import MAX_DEVICES, nothing_fits
from megatron.planning.report import as_tables, row_of
from megatron.runtime.console import ending_with_the_reader
from megatron.tools import positive_int

_OFFLOADED_BYTES = 16  # for each parameter: a master weight, its gradient and two moments


def _parser() -> Parser:
    usage = "%(prog)s FLAGS --devices N --hardware NAME"
    parser = Parser(usage=usage, description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--devices", type=positive_int, metavar="N", required=True, help="The job's ranks.")
    add(
        "--hardware",
        metavar="NAME",
        required=True,
        help=f"{', '.join(BUILT_IN)}, a file of data-sheet figures, or local for this machine.",
    )
    add(
        "--model-size",
        type=sizing.model_size,
        metavar="SIZE",
        help="Propose a Llama-style model of about SIZE parameters, such as 350M or 7B, and print "
        "a whole command that trains it. Any flags that you add win.",
    )
    add("--no-search", action="store_true", help="Score the command exactly as it stands.")
    add("--top", type=positive_int, default=10, metavar="N", help="List N layouts. Default: 10.")
    add("--json", action="store_true", help="Print an array of rows, and any notes on stderr.")
    add("--model", choices=("gpt", "bert"), help="If unset, BERT's flags or tokenizer mean BERT.")
    add("--vocab-size", type=positive_int, metavar="N", help="Take this, not the tokenizer's.")
    add(
        "--attention",
        choices=("fused", "unfused"),
        help="Price a data sheet's attention as this package computes it, or as v2.5 did.",
    )
    return parser


def _machine(options: Namespace, command: Command) -> Machine:
    job = command.job
    if options.hardware == "local":
        if options.attention:
            raise UsageError("--hardware local measures attention as it is.\nRemove --attention.")
        return measure(job, options.devices)
    hardware = read_hardware(options.hardware)
    unfused = options.attention == "unfused"
    is_v25_model = job.config.position_embedding_type == "learned_absolute"
    if options.attention is None and hardware.unfused_attention and is_v25_model:
        unfused = True
        command.notes.append(
            "attention is priced as v2.5's, like that of the published runs on this hardware. "
            "This package's should be faster: see --attention fused."
        )
    if job.element_bytes == 4:
        command.notes.append("this run is in fp32. A GPU is many times faster with --bf16.")
    return DataSheet(options.hardware, hardware, job, unfused)


def _predictions(options: Namespace, command: Command, machine: Machine) -> list[Prediction]:
    search = Search(command.job, machine, options.devices, command.fixed, command.accepts)
    if not options.no_search:
        if command.job.global_batch is None:
            command.notes.append("without --global-batch-size, the batch grows with the data size.")
        if found := search.fastest(options.top):
            return found
        raise nothing_fits(command, search)
    prediction = predict(command.job, command.layout, machine)
    if prediction.memory.total > machine.usable_bytes:
        if found := search.fastest(1):
            remedy = f"This would: {' '.join(layout_flags(found[0].layout))}"
        else:
            remedy = str(nothing_fits(command, search)).splitlines()[-1]
        command.notes.append(f"as it stands, the command does not fit. {remedy}")
    return [prediction]


def _plan(argv: Sequence[str] | None) -> None:
    options, flags = _parser().parse_known_args(argv)
    if flags and (script := re.search(r"pretrain[-_](gpt|bert)(\.py)?$", flags[0])):
        options.model, flags = options.model or script[1], flags[1:]
    if options.devices > MAX_DEVICES:
        raise UsageError(f"--devices {options.devices} is too many.\nGive at most {MAX_DEVICES}.")
    ranks = options.devices if options.no_search else None
    if options.model_size:
        flags, options.model = whole_run(options, flags), "gpt"
    command = Command(flags, options.model, options.vocab_size, ranks)
    try:
        machine = _machine(options, command)
        predictions = _predictions(options, command, machine)
        rows = [row_of(each, command.job, machine) for each in predictions]
        for row, each in zip(rows, predictions, strict=True) if options.model_size else ():
            layout = [] if options.no_search else layout_flags(each.layout, command.fixed)
            row["command"] = f"{launcher(options)} pretrain-gpt {shlex.join([*flags, *layout])}"
        if options.model_size and command.job.args.mock_data:
            command.notes.append(
                "the command trains on random tokens. For real ones, plan again with --data-path "
                "and the tokenizer's flags."
            )
        if any(row["offload"] for row in rows):
            command.notes.append(
                f"offload needs {_OFFLOADED_BYTES * rows[0]['parameters'] / 2**30:,.0f} GiB of the "
                "hosts' memory for each copy of the optimizer's state, which is not checked."
            )
    finally:
        for note in command.notes:
            print(f"note: {note}", file=sys.stderr)
    if options.json:
        print(json.dumps(rows, indent=2))
        return
    print(as_tables(rows, machine))
    if options.model_size:
        print(f"\nFor the first, run:\n{in_lines(rows[0]['command'])}")
    elif not options.no_search:
        print(f"\nFor the first, add:\n{rows[0]['flags']}")


@ending_with_the_reader()
def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        _plan(argv)


if __name__ == "__main__":
    main()
