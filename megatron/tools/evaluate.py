"""Measure a checkpoint's loss on every token of a text, or its scores on benchmark tasks."""

import math
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from megatron.arguments import spell
from megatron.arguments.inference import read_inference_flags
from megatron.arguments.rules import DOCUMENT_FLAGS
from megatron.corpus import Corpus
from megatron.corpus.tasks import Task, read_tasks
from megatron.corpus.text import VERBATIM
from megatron.data.indexed_dataset import TokenReader, data_file_path, index_file_path, open_dataset
from megatron.data.loss_masks import refuse_conversations
from megatron.data.token_checks import check_all_ids, check_tokenizer
from megatron.data.token_shards import is_sharded
from megatron.errors import UsageError
from megatron.generation.scoring import Windows, masked_score, score
from megatron.generation.tasks import TaskSuite, report
from megatron.global_vars import get_run, get_tokenizer
from megatron.inference import load_model
from megatron.run.sinks import MetricsFile
from megatron.run.state import Record, RunState
from megatron.runtime.console import outliving_the_reader, print_rank_last
from megatron.runtime.faults import report_errors_briefly
from megatron.tokenizer import Tokenizer
from megatron.tokenizer.base import SpecialTokens, UnsupportedError, without_surrogates
from megatron.tools import positive_int

_ACCEPTED = (
    *("--metrics-file", "--eval-tasks", "--eval-tasks-limit"),
    *("--context-parallel-size", "--cp-comm-type", *DOCUMENT_FLAGS),
)
_MASK_EVERY = 7  # about the 15% that training masks
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class TokenizedText(NamedTuple):
    tokens: np.ndarray
    text_bytes: int | None
    """The size of the whole text in UTF-8. None if the tokenizer's ids stand for no text."""

    def scored_bytes(self, tokenizer: Tokenizer, masks_after_eod: bool) -> int | None:
        """Without the bytes of the first token, and of any others whose loss is left out."""
        if self.text_bytes is None:
            return None
        unscored = self.tokens[:1].tolist()
        if masks_after_eod:
            unscored += self.tokens[1:][self.tokens[:-1] == tokenizer.eod].tolist()
        return max(0, self.text_bytes - sum(_bytes_of(token, tokenizer) for token in unscored))


def find_prefix(path: str) -> str | None:
    """The prefix of the preprocessed set that `path` means, or None if it is a text file."""
    stem, suffix = os.path.splitext(path)
    if suffix in (".bin", ".idx") and os.path.isfile(index_file_path(stem)):
        return stem
    if os.path.exists(path) and not os.path.isdir(path):
        return None
    if (
        os.path.exists(index_file_path(path))
        or os.path.exists(data_file_path(path))
        or is_sharded(path)
    ):
        return path
    raise UsageError(
        f"--input {path} is neither a file nor the prefix of a .bin and .idx pair.\n"
        f"Check the path; a relative one starts from {os.getcwd()}."
    )


def read_input(
    path: str, tokenizer: Tokenizer, encoding: str | None = None, **reading: Any
) -> TokenizedText:
    """`reading` has the options of `Corpus` that the user has set."""
    if (prefix := find_prefix(path)) is None:
        return _from_file(
            Corpus([path], encoding=encoding, text_unit=VERBATIM, **reading), tokenizer
        )
    if encoding is not None or reading:
        raise UsageError(
            f"--input {path} is preprocessed.\n"
            "Remove --encoding and the other flags that say how to read a file."
        )
    return _from_dataset(open_dataset(prefix), tokenizer)


def _from_file(corpus: Corpus, tokenizer: Tokenizer) -> TokenizedText:
    """Records become the documents that preprocessing makes. Plain text is one, with no end."""
    texts = corpus.map(
        lambda text: (tokenizer.tokenize_to_array(text), len(without_surrogates(text).encode()))
    )
    documents = [(ids, size) for ids, size in texts if len(ids)]
    eod = None if "text" in corpus.formats else tokenizer.eod_or_none
    start, end = (np.array([] if id_ is None else [id_], np.int32) for id_ in (tokenizer.bos, eod))
    parts = [part for ids, _ in documents for part in (start, ids, end)]
    _check_length(corpus.files[0], sum(map(len, parts)))
    text_bytes = sum(size for _, size in documents)
    return TokenizedText(np.concatenate(parts), text_bytes if tokenizer.has_text else None)


def _from_dataset(reader: TokenReader, tokenizer: Tokenizer) -> TokenizedText:
    refuse_conversations(
        reader, "Score them with pretrain_gpt.py --sft --skip-train --full-validation."
    )
    check_tokenizer(reader, tokenizer.identity)
    _check_length(reader.path, reader.total_tokens)
    check_all_ids(reader.blocks(), tokenizer.vocab_size, reader.path)  # and the checksum too
    parts = [np.memmap(file, reader.dtype, mode="r") for file in reader.data_files]
    tokens = np.concatenate(parts) if len(parts) > 1 else parts[0]
    return TokenizedText(tokens, _restored_bytes(reader, tokenizer))


def _check_length(path: str, tokens: int) -> None:
    if tokens < 2:
        raise UsageError(
            f"--input {path} has {tokens} token(s), so there is nothing to predict.\n"
            "Give a text of two tokens or more."
        )


def _restored_bytes(reader: TokenReader, tokenizer: Tokenizer) -> int | None:
    """The size of the items' text, of which BOS and the end-of-document token are no part."""
    if not tokenizer.has_text:
        return None
    marks = {tokenizer.bos, tokenizer.eod_or_none}
    items = (reader.get(number).tolist() for number in range(len(reader)))
    texts = (tokenizer.detokenize([id_ for id_ in ids if id_ not in marks]) for ids in items)
    try:
        return sum(len(text.encode()) for text in texts)
    except UnsupportedError:
        return None


def _bytes_of(token: int, tokenizer: Tokenizer) -> int:
    """The bytes that a token at the start of a text stands for."""
    if token in (tokenizer.bos, tokenizer.eod_or_none):
        return 0
    text = spelling = tokenizer.inv_vocab.get(token, "")
    with suppress(UnsupportedError):
        text = tokenizer.detokenize([token])
    if "\ufffd" in text and "\ufffd" not in spelling:  # it ends within a character
        # Byte-level BPE spells each byte as one character.
        return 1 if _BYTE_TOKEN.fullmatch(spelling) else len(spelling)
    return len(text.encode())


def _add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.description = __doc__
    add = parser.add_argument_group("Evaluation").add_argument
    add(
        "--input",
        type=_existing_input,
        metavar="FILE",
        help="Plain text, JSON, a table or Parquet, or the prefix of a .bin and .idx pair.",
    )
    add(
        "--stride",
        type=positive_int,
        metavar="N",
        help="Start a window of --seq-length tokens every N tokens. A smaller N gives each token "
        "more context, and takes longer. If unset, --seq-length.",
    )
    add(
        "--mask-every",
        type=positive_int,
        metavar="N",
        help="For BERT: read each window N times, each time with other tokens masked, N apart. "
        f"A larger N hides less of the context, and takes longer. If unset, {_MASK_EVERY}.",
    )
    Corpus.add_format_arguments(add)
    return parser


def _existing_input(path: str) -> str:
    find_prefix(path)  # so that a mistyped path fails before a large model is loaded
    return path


def _check(args: Namespace) -> None:
    is_bert = args.model_kind == "bert"
    if args.stride if is_bert else args.mask_every:
        flag, other = ("--stride", "GPT") if is_bert else ("--mask-every", "BERT")
        raise UsageError(f"{flag} is for {other}, which --load does not hold.\nRemove the flag.")
    if is_bert and args.seq_length < 3:
        raise UsageError("--seq-length leaves no room beside [CLS] and [SEP].\nUse 3 or more.")
    if (args.stride or 0) > args.seq_length:
        raise UsageError(
            f"--stride {args.stride} is above --seq-length {args.seq_length}, which would skip "
            "tokens.\nLower --stride, or raise --seq-length."
        )
    if args.world_size > 1 and os.path.exists(args.input) and not os.path.isfile(args.input):
        raise UsageError(
            f"each rank reads --input {args.input}, which is no regular file.\n"
            "Save the text in a file that all hosts see."
        )


def _reading(args: Namespace) -> dict[str, Any]:
    """The options of `Corpus` that are not at their defaults."""
    options = {
        "keys": (args.json_keys, ["text"]),
        "input_format": (args.input_format, "auto"),
        "quoting": (args.quoting, True),
        "skip_bad_records": (args.skip_bad_records, False),
    }
    return {name: value for name, (value, default) in options.items() if value != default}


def _perplexity(loss: float) -> float:
    return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)


def _score_gpt(run: RunState, text: TokenizedText) -> tuple[dict[str, Any], str]:
    """The figures, and the report's last lines."""
    length, stride = run.args.seq_length, run.args.stride or run.args.seq_length
    text_bytes = text.scored_bytes(get_tokenizer(), run.args.eod_mask_loss)
    nats, tokens = score(run, text.tokens, Windows(len(text.tokens), length, stride))
    bits = nats / math.log(2)
    figures = {
        "loss": nats / tokens,
        "perplexity": _perplexity(nats / tokens),
        "bits_per_token": bits / tokens,
        "bits_per_byte": bits / text_bytes if text_bytes else None,
        "tokens": int(tokens),
        "bytes": text_bytes,
    }
    per_byte = "unknown: the tokenizer gives no text for these ids"
    if text_bytes:
        per_byte = f"{bits / text_bytes:.6f} ({text_bytes:,} bytes)"
    lines = f"bits per token: {bits / tokens:.6f}\nbits per byte:  {per_byte}"
    return figures | {"input": run.args.input, "seq_length": length, "stride": stride}, lines


def _score_bert(run: RunState, text: TokenizedText) -> tuple[dict[str, Any], str]:
    special, every = SpecialTokens.of(get_tokenizer()), run.args.mask_every or _MASK_EVERY
    ids = text.tokens
    if get_tokenizer().eod_or_none == special.sep:  # which BERT never learns to predict
        ids = ids[ids != special.sep]
    nats, hits, tokens = masked_score(run, ids, special, every)
    figures = {
        "loss": nats / tokens,
        "perplexity": _perplexity(nats / tokens),
        "accuracy": hits / tokens,
        "tokens": int(tokens),
    }
    settings = {"input": run.args.input, "seq_length": run.args.seq_length, "mask_every": every}
    return figures | settings, f"accuracy:       {hits / tokens:.6f}"


_SCORERS = {"gpt": (_score_gpt, "stride"), "bert": (_score_bert, "mask_every")}


def _score_text(run: RunState) -> Record:
    args = run.script_args
    _check(args)
    scorer, setting = _SCORERS[args.model_kind]
    fields, more = scorer(
        run, read_input(args.input, get_tokenizer(), args.encoding, **_reading(args))
    )
    print_rank_last(
        f"tokens scored:  {fields['tokens']:,} "
        f"(--seq-length {args.seq_length}, {spell(setting)} {fields[setting]})\n"
        f"loss:           {fields['loss']:.6f}\nperplexity:     {fields['perplexity']:.4f}\n{more}"
    )
    return Record("test", run.iteration, fields)


def _score_tasks(run: RunState, tasks: Sequence[Task]) -> Record:
    suite = TaskSuite(run, tasks)
    scores = suite.scores(suite.log_likelihoods())
    print_rank_last(report(tasks, scores))
    return Record("tasks", run.iteration, scores)


def _read_tasks(flags: Namespace) -> list[Task]:
    """Before the model is loaded, so that a mistake costs no time."""
    if flags.input is None and not flags.eval_tasks:
        raise UsageError("there is nothing to evaluate.\nGive --input or --eval-tasks.")
    options = flags.stride, flags.mask_every, flags.encoding, _reading(flags)
    if flags.input is None and any(options):
        raise UsageError(
            "--stride, --mask-every and the flags that say how to read a file apply only to "
            "--input.\nRemove them."
        )
    return read_tasks(flags.eval_tasks or (), flags.eval_tasks_limit)


@outliving_the_reader()
def main(argv: Sequence[str] | None = None) -> None:
    report_errors_briefly()
    argv = sys.argv[1:] if argv is None else argv
    tasks = _read_tasks(read_inference_flags(argv, _add_flags, _ACCEPTED))
    load_model(_add_flags, argv, also_accepts=_ACCEPTED, kinds=["gpt"] if tasks else _SCORERS)
    run = get_run()
    records = [_score_text(run)] if run.script_args.input else []
    records += [_score_tasks(run, tasks)] if tasks else []
    for record in records:
        record.fields |= {"int8": True} if run.args.qat else {}
        if metrics := run.find_sink(MetricsFile):
            metrics.write(record)
    dist.barrier()  # the first rank may host the store, which the others still watch
