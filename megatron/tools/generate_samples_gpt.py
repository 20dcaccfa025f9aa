"""Generate text with a GPT model, with the flags and the files of v2.5's tool of this name."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from megatron import text_generation_utils
from megatron.arguments.groups import FLAGS
from megatron.arguments.inference import read_inference_flags, training_flags_in
from megatron.arguments.rules import DOCUMENT_FLAGS
from megatron.errors import UsageError
from megatron.generation import Sampling
from megatron.generation.text import warn
from megatron.inference import load_model
from megatron.runtime.console import outliving_the_reader
from megatron.runtime.faults import report_errors_briefly

# Scripts for v2.5 hand this tool the flags of their training run.
_TRAINING_FLAGS = [flag.name for flag in FLAGS if not flag.is_new]


def add_text_generate_args(parser: ArgumentParser) -> ArgumentParser:
    add = parser.add_argument_group("text generation").add_argument
    add("--temperature", type=float, default=1.0, help="Below 1 is safer, above 1 more varied.")
    add("--greedy", action="store_true", help="Do not sample: pick the best token.")
    add("--top_p", type=float, default=0.0, help="Sample from this much of the best tokens' mass.")
    add("--top_k", type=int, default=0, help="Sample from this many of the best tokens.")
    add("--out-seq-length", type=int, default=1024, help="The most new tokens of each sample.")
    add("--sample-input-file", type=str, help="A prompt on each line. Default: ask for prompts.")
    add("--sample-output-file", type=str, help="Default: that file's name with .out added.")
    add("--num-samples", type=int, default=0, help="Write this many documents, with no prompt.")
    add("--genfile", type=str, help="The file for those, in JSON Lines.")
    add("--recompute", action="store_true", help="Keep no cache of keys and values. Slow.")
    return parser


@outliving_the_reader()
def main(argv: Sequence[str] | None = None) -> None:
    report_errors_briefly()
    argv = sys.argv[1:] if argv is None else argv
    flags = read_inference_flags(argv, add_text_generate_args, _TRAINING_FLAGS)
    _check(flags)
    chunks = load_model(add_text_generate_args, argv, also_accepts=_TRAINING_FLAGS)
    of_training = [flag for flag in training_flags_in(argv) if flag not in DOCUMENT_FLAGS]
    if unused := _unused(flags) + of_training:
        warn(f"this kind of generation makes no use of {', '.join(unused)}.")
    try:
        if flags.num_samples:
            text_generation_utils.generate_and_write_samples_unconditional(chunks)
        elif flags.sample_input_file is not None:
            text_generation_utils.generate_samples_input_from_file(chunks)
        else:
            text_generation_utils.generate_samples_interactive(chunks)
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def _check(flags: Namespace) -> None:
    Sampling.from_flags(flags, flags.seed)
    if flags.out_seq_length < 1:
        raise UsageError(f"--out-seq-length is {flags.out_seq_length}.\nIt must be 1 or more.")
    if flags.num_samples < 0:
        raise UsageError(f"--num-samples is {flags.num_samples}.\nIt must be 0 or more.")
    if flags.num_samples and not flags.genfile:
        raise UsageError("--num-samples needs --genfile.\nName the file to write the samples to.")


def _unused(flags: Namespace) -> list[str]:
    reads_file = not flags.num_samples and flags.sample_input_file is not None
    is_unused = {
        "--genfile": flags.genfile and not flags.num_samples,
        "--sample-input-file": flags.sample_input_file and not reads_file,
        "--sample-output-file": flags.sample_output_file and not reads_file,
    }
    return [name for name in is_unused if is_unused[name]]
