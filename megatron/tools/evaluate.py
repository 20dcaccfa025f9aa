"""Measure a checkpoint's loss on every token of a text file or of a preprocessed set."""

import math
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from megatron.console import is_last_rank, print_rank_last
from megatron.corpus._command import positive_int
from megatron.errors import UsageError
from megatron.global_vars import get_args, get_metrics_file, get_tokenizer
from megatron.inference import load_model
from megatron.scoring._score import Score, score
from megatron.scoring._stream import find_prefix, read_stream
from megatron.scoring._windows import Windows

__all__ = ["main"]

_LARGEST_EXPONENT = math.log(sys.float_info.max)


def _add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.description = __doc__
    add = parser.add_argument_group("Evaluation").add_argument
    add(
        "--input",
        required=True,
        type=_existing_input,
        metavar="FILE",
        help="A text file, or the prefix of a .bin and .idx pair.",
    )
    add(
        "--stride",
        type=positive_int,
        metavar="N",
        help="Start a window of --seq-length tokens every N tokens. A smaller N gives each token "
        "more context, and takes longer. If unset, --seq-length.",
    )
    add(
        "--encoding", metavar="NAME", help="Of a text file with no byte-order mark. Default: utf-8."
    )
    return parser


def _existing_input(path: str) -> str:
    find_prefix(path)  # so that a mistyped path fails before a large model is loaded
    return path


def _check(args: Namespace) -> None:
    if args.stride > args.seq_length:
        raise UsageError(
            f"--stride {args.stride} is above --seq-length {args.seq_length}, which would skip "
            "tokens.\nLower --stride, or raise --seq-length."
        )
    if args.world_size > 1 and os.path.exists(args.input) and not os.path.isfile(args.input):
        raise UsageError(
            f"each rank reads --input {args.input}, which is no regular file.\n"
            "Save the text in a file that all hosts see."
        )


def _record(args: Namespace, result: Score, text_bytes: int | None) -> dict[str, Any]:
    loss, bits = result.nats / result.tokens, result.nats / math.log(2)
    return {
        "iteration": args.iteration,
        "loss": loss,
        "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
        "bits_per_token": bits / result.tokens,
        "bits_per_byte": bits / text_bytes if text_bytes else None,
        "tokens": result.tokens,
        "bytes": text_bytes,
        "input": args.input,
        "seq_length": args.seq_length,
        "stride": args.stride,
    }


def _report(record: dict[str, Any]) -> str:
    per_byte = "unknown: the tokenizer gives no text for these ids"
    if record["bytes"]:
        per_byte = f"{record['bits_per_byte']:.6f} ({record['bytes']:,} bytes)"
    return (
        f"tokens scored:  {record['tokens']:,} "
        f"(--seq-length {record['seq_length']}, --stride {record['stride']})\n"
        f"loss:           {record['loss']:.6f}\n"
        f"perplexity:     {record['perplexity']:.4f}\n"
        f"bits per token: {record['bits_per_token']:.6f}\n"
        f"bits per byte:  {per_byte}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    model = load_model(_add_flags, argv, also_accepts=["--metrics-file"])
    args = get_args()
    args.stride = args.stride or args.seq_length
    _check(args)
    stream = read_stream(args.input, get_tokenizer(), args.encoding)
    if stream.warning and is_last_rank():
        print(f"warning: {stream.warning}", file=sys.stderr)

    windows = Windows(len(stream.tokens), args.seq_length, args.stride)
    record = _record(args, score(model, stream.tokens, windows), stream.text_bytes)
    print_rank_last(_report(record))
    if (metrics := get_metrics_file()) is not None:
        metrics.write("test", record, {})
    dist.barrier()  # the first rank may host the store, which the others still watch


if __name__ == "__main__":
    main()
