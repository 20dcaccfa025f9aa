"""Convert a checkpoint between this package's format and Megatron-LM v2.5's."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace

from megatron import conversion
from megatron.conversion import Contents
from megatron.corpus._command import clean_stop, positive_int
from megatron.errors import UsageError, short_errors
from megatron.tools._checkpoint_source import add_step_argument, open_source

__all__ = ["main"]

_V25_FLAGS = {
    "--tensor-model-parallel-size": "(default: 1)",
    "--pipeline-model-parallel-size": "(default: 1)",
    "--num-layers-per-virtual-pipeline-stage": "for the interleaved schedule",
    "--make-vocab-size-divisible-by": "1 adds the fewest padding rows (default: the checkpoint's)",
}


def _native_writer(contents: Contents, args: argparse.Namespace) -> conversion.Writer:
    return conversion.NativeWriter(contents)


def _v25_writer(contents: Contents, args: argparse.Namespace) -> conversion.Writer:
    layout = conversion.V25Layout(
        tensor=args.tensor_model_parallel_size or 1,
        pipeline=args.pipeline_model_parallel_size or 1,
        layers_per_chunk=args.num_layers_per_virtual_pipeline_stage,
    )
    return conversion.V25Writer(contents, layout, args.make_vocab_size_divisible_by)


_FORMATS: dict[str, Callable[[Contents, argparse.Namespace], conversion.Writer]] = {
    "megatron": _native_writer,
    "v2.5": _v25_writer,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--load", required=True, metavar="DIR", help="a run's folder, or one save in it")
    add_step_argument(parser)
    add("--save", required=True, metavar="DIR", help="a folder that holds no checkpoint yet")
    add("--to", required=True, choices=list(_FORMATS), help="the format to write")
    add("--release", action="store_true", help="write only the weights, as release/")
    add(
        "--num-attention-heads",
        type=positive_int,
        metavar="N",
        help="for old files that do not hold their arguments",
    )
    group = parser.add_argument_group("with --to v2.5", "The flags that v2.5 will be run with.")
    for flag, help in _V25_FLAGS.items():
        group.add_argument(flag, type=positive_int, metavar="N", help=help)
    return parser


def _check_flags(args: argparse.Namespace) -> None:
    for flag in _V25_FLAGS:
        if args.to != "v2.5" and getattr(args, flag[2:].replace("-", "_")) is not None:
            raise UsageError(
                f"{flag} is only for --to v2.5.\n"
                f"Remove it: what --to {args.to} writes loads on any layout."
            )


def _with_heads(contents: Contents, heads: int) -> Contents:
    saved = contents.metadata["args"]
    if saved.get("num_attention_heads", heads) != heads:
        raise UsageError(
            f"--num-attention-heads is {heads} but the checkpoint has "
            f"{saved['num_attention_heads']}.\nRemove the flag."
        )
    args = saved | {"num_attention_heads": heads}
    return replace(contents, metadata=contents.metadata | {"args": args})


def _convert(args: argparse.Namespace) -> None:
    _check_flags(args)
    with open_source(args, args.num_attention_heads) as checkpoint:
        contents = conversion.read_contents(checkpoint)
        if args.num_attention_heads:
            contents = _with_heads(contents, args.num_attention_heads)
        if args.release:
            contents = contents.as_release()
        writer = _FORMATS[args.to](contents, args)
        folder = conversion.save(writer, args.save)
    print(f"Converted {checkpoint.folder} ({checkpoint.origin}) to {folder} ({args.to}).")
    for note in writer.notes:
        print(f"note: {note}")


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    with short_errors(), clean_stop():
        _convert(args)


if __name__ == "__main__":
    main()
