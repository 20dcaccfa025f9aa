"""The flags without which our transformer cannot be built."""

from argparse import Namespace

from megatron.errors import UsageError

MODEL_SIZES = ("num_layers", "hidden_size", "num_attention_heads", "max_position_embeddings")


def missing_sizes(args: Namespace) -> list[str]:
    missing = [dest for dest in MODEL_SIZES if getattr(args, dest) is None]
    if args.seq_length is None and args.encoder_seq_length is None:
        missing.append("seq_length")
    return ["--" + dest.replace("_", "-") for dest in missing]


def require_sizes(args: Namespace) -> None:
    if missing := missing_sizes(args):
        raise UsageError(
            f"missing {', '.join(missing)}.\n"
            "The script builds this package's transformer, which needs its sizes; see --help."
        )
