"""Tokenize a corpus into the .bin and .idx files that training reads."""

import argparse
import glob
import os
import shlex
import shutil
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from megatron.corpus import Corpus
from megatron.corpus.progress import Progress
from megatron.corpus.sharding import Shard
from megatron.corpus.tokenizing import EncodedBatch, EncodedDocuments, Encoder, Tally, ordered_map
from megatron.data.indexed_dataset import (
    data_file_path,
    index_file_path,
    make_builder,
    open_dataset,
)
from megatron.data.loss_masks import LossMask, LossMaskBuilder, has_conversations
from megatron.data.token_files import mask_file_path, read_record, relative_paths, write_record
from megatron.data.token_shards import finished_record, shard_counts, shard_prefix
from megatron.errors import UsageError
from megatron.runtime.outputs import INCOMPLETE, check_prefix, clean_stop, staged_prefix
from megatron.tokenizer import Tokenizer, build_tokenizer
from megatron.tokenizer.base import difference_in_use
from megatron.tokenizer.chat import read_template
from megatron.tools import add_tokenizer_arguments, one_process_tool, positive_int

_BATCHES_WORTH_WORKERS = 16  # fewer are done by the time that workers have started
_FEWEST_JUDGED = 8  # documents, before half of a later batch counts as a rendered corpus
_MOST_WORKERS = 32  # more would wait for the process that reads


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    Corpus.add_arguments(parser)
    add_tokenizer_arguments(parser, required=True)

    add = parser.add_argument_group("conversations").add_argument
    add("--chat-template", metavar="FILE", help="a Jinja file, in place of the tokenizer's own")
    add(
        "--parse-special-tokens",
        action=argparse.BooleanOptionalAction,
        help="whether text that spells a special token means that token (default: it does not, "
        "and a corpus that is already rendered with a chat template is refused)",
    )

    add = parser.add_argument_group("output").add_argument
    add(
        "--output-prefix",
        required=True,
        metavar="PREFIX",
        help="the files are PREFIX_KEY_document.bin and .idx, or PREFIX_KEY_sentence.bin and .idx",
    )
    add(
        "--dataset-impl",
        default="mmap",
        choices=["lazy", "cached", "mmap"],
        help="the files' format (default: mmap)",
    )
    add(
        "--append-eod",
        action="store_true",
        help="end each document with the end-of-document token, which is the default where the "
        "tokenizer has one and sentences are not split",
    )
    add("--no-append-eod", action="store_true", help="leave that token out")
    add("--split-sentences", action="store_true", help="store an item for each sentence, for BERT")
    add("--keep-newlines", action="store_true", help="keep the line breaks between sentences")

    add = parser.add_argument_group("running").add_argument
    add(
        "--workers",
        type=positive_int,
        metavar="N",
        help="processes that tokenize; the output is the same for any number "
        "(default: one for each core, up to 32)",
    )
    add(
        "--log-interval",
        type=positive_int,
        default=100,
        metavar="N",
        help="when not on a terminal, report progress every N documents; after ten reports, "
        "at most every ten seconds (default: 100)",
    )
    Shard.add_arguments(parser)
    return parser


@dataclass
class _Output:
    """The data set made from one key."""

    key: str
    data_path: str
    """What training is given."""
    prefix: str
    """Of the files. A shard's are in the folder `data_path`."""
    documents: int = 0
    items: int = 0
    tokens: int = 0
    learned_tokens: int = 0
    empty_documents: int = 0
    tally: Tally = field(default_factory=Tally)

    @property
    def has_conversations(self) -> bool:
        return self.tally.first_conversation is not None

    def count(self, new: EncodedDocuments, records: int) -> None:
        self.documents += len(new.items_per_document)
        self.items += len(new.item_lengths)
        self.tokens += len(new.tokens)
        self.learned_tokens += int(new.learned.sum())
        self.empty_documents += records - len(new.items_per_document) - new.tally.unanswered
        self.tally.add(new.tally)


@one_process_tool()
@clean_stop()
def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args(argv)
    shard = Shard.from_arguments(args)
    corpus, tokenizer = Corpus.from_arguments(args, shard), build_tokenizer(args)
    if args.chat_template is not None:
        tokenizer.use_chat_template(read_template(args.chat_template))
    if args.parse_special_tokens and args.split_sentences:
        raise UsageError(
            "--parse-special-tokens is for whole documents.\nRemove --split-sentences."
        )
    sentences = args.split_sentences, args.keep_newlines
    encoder = Encoder(
        tokenizer, _appends_eod(args, tokenizer), *sentences, args.parse_special_tokens
    )
    outputs = _outputs(corpus, args, shard)
    if shard is None:
        _write_datasets(corpus, encoder, args, outputs)
    elif not _write_shard(corpus, encoder, args, outputs, shard):
        print(
            f"Shard {shard.number} of {shard.of} is done already, from this input and these flags"
        )
        return

    if len(corpus.files) > 1:
        print(f"Read {len(corpus.files):,} files, from {corpus.files[0]} to {corpus.files[-1]}")
    for output in outputs:
        describe = _describe_conversations if output.has_conversations else _describe_text
        describe(output, corpus, encoder)
    if not corpus.files:
        print(
            "note: this shard got no input, since only uncompressed local files of lines are cut. "
            "More files would keep all shards busy."
        )


def _describe_text(output: _Output, corpus: Corpus, encoder: Encoder) -> None:
    ends = "end-of-document tokens included" if encoder.append_eod else "no end-of-document tokens"
    ends += "" if encoder.bos is None else "; each document begins with BOS"
    print(f"Wrote {output.prefix}.bin and .idx")
    print(f"  documents: {output.documents:,}")
    if encoder.by_sentence:
        print(f"  sentences: {output.items:,}")
    print(f"  tokens:    {output.tokens:,} ({ends})")
    print(f"  skipped:   {corpus.describe_skipped(empty_documents=output.empty_documents)}")
    print(f"  use with:  --data-path {shlex.quote(output.data_path)}")
    if output.tally.rendered:
        print(
            f"note: {output.tally.rendered:,} document(s) spell special tokens as a chat template "
            f"does, first at {output.tally.first_rendered}. Those tokens stay text."
        )


def _describe_conversations(output: _Output, corpus: Corpus, _: Encoder) -> None:
    skipped = corpus.describe_skipped(
        conversations_without_an_answer=output.tally.unanswered,
        empty_documents=output.empty_documents,
    )
    print(f"Wrote {output.prefix}.bin, .idx and .mask")
    print(f"  conversations: {output.documents:,}")
    print(f"  tokens:        {output.tokens:,}, of which {output.learned_tokens:,} are learned")
    print(f"  skipped:       {skipped}")
    print(f"  use with:      --sft --data-path {shlex.quote(output.data_path)}")


def _appends_eod(args: argparse.Namespace, tokenizer: Tokenizer) -> bool:
    if args.no_append_eod and args.append_eod:
        raise UsageError("--append-eod contradicts --no-append-eod.\nKeep one of them.")
    is_wanted = not args.split_sentences or args.eod_token is not None
    is_default = is_wanted and tokenizer.eod_or_none is not None
    return args.append_eod or (is_default and not args.no_append_eod)


def _outputs(corpus: Corpus, args: argparse.Namespace, shard: Shard | None) -> list[_Output]:
    check_prefix(args.output_prefix)
    level = "sentence" if args.split_sentences else "document"
    paths = {key: f"{args.output_prefix}_{key}_{level}" for key in corpus.fields.names}
    return [
        _Output(key, path, shard_prefix(path, *shard) if shard else path)
        for key, path in paths.items()
    ]


def _write_shard(
    corpus: Corpus,
    encoder: Encoder,
    args: argparse.Namespace,
    outputs: Sequence[_Output],
    shard: Shard,
) -> bool:
    """Write it unless it is done, and say whether it was written."""
    for output in outputs:
        if os.path.exists(whole := index_file_path(output.data_path)):
            raise UsageError(
                f"{whole} exists, and training would read it in place of the shards.\n"
                "Delete that data set, or choose another --output-prefix."
            )
        if others := shard_counts(output.data_path) - {shard.of}:
            raise UsageError(
                f"{output.data_path} has shards of --num-shards {min(others)}.\n"
                "Give that number, delete the folder, or choose another --output-prefix."
            )
        # What an attempt that was killed has left.
        for draft in glob.glob(f"{glob.escape(output.prefix)}{INCOMPLETE}*"):
            shutil.rmtree(draft, ignore_errors=True)
    flags = shard.of, args.dataset_impl, args.keep_newlines, bool(args.parse_special_tokens)
    encoding = encoder.tokenizer.identity, encoder.append_eod, encoder.by_sentence
    about = {
        "number": shard.number,
        "corpus": corpus.digest(*flags, *encoding),
        "input_version": corpus.version(),
    }
    if about["input_version"] and all(_is_done(output.prefix, about) for output in outputs):
        return False
    _write_datasets(corpus, encoder, args, outputs, about)
    return True


def _is_done(prefix: str, shard: dict[str, Any]) -> bool:
    with suppress(UsageError):  # a damaged shard is made again
        if (record := finished_record(prefix)) and record.shard == shard:
            reader = open_dataset(prefix)
            for _ in reader.blocks():
                pass
            if has_conversations(reader):
                LossMask(reader).verify()
            return True
    return False


def _write_datasets(
    corpus: Corpus,
    encoder: Encoder,
    args: argparse.Namespace,
    outputs: Sequence[_Output],
    shard: dict[str, Any] | None = None,
) -> None:
    """Write a data set for each of the corpus's keys. `shard` is for their records."""
    tokenizer = encoder.tokenizer
    identity = tokenizer.identity | {"bos": encoder.bos}
    for output in outputs:
        _keep_older_tokenization(output.prefix, identity, encoder.append_eod)

    with ExitStack() as stack:
        masks_before = [mask_file_path(output.prefix) for output in outputs]
        if shard is None:  # All of them appear, or none.
            stand_in = stack.enter_context(staged_prefix(args.output_prefix, masks_before))
            prefixes = [f"{stand_in}{o.prefix.removeprefix(args.output_prefix)}" for o in outputs]
        else:
            stages = (staged_prefix(o.prefix, [mask_file_path(o.prefix)]) for o in outputs)
            prefixes = [str(stack.enter_context(stage)) for stage in stages]
        builders = []
        for prefix in prefixes:
            builder = make_builder(data_file_path(prefix), args.dataset_impl, tokenizer.vocab_size)
            builders.append(stack.enter_context(closing(builder)))
        masks = [stack.enter_context(closing(LossMaskBuilder(prefix))) for prefix in prefixes]
        progress = stack.enter_context(closing(Progress(corpus.total_bytes, args.log_interval)))
        for batch in stack.enter_context(closing(_encoded(corpus, encoder, args.workers))):
            corpus.reject(batch.rejections)
            for output, builder, mask, new in zip(
                outputs, builders, masks, batch.by_key, strict=True
            ):
                output.count(new, batch.records)
                _check_kind(output, new, args)
                builder.add_documents(new.tokens, new.item_lengths, new.items_per_document)
                mask.add(new.learned)
            progress.advance(batch.records, batch.bytes_read)

        if shard is None or all(output.documents for output in outputs):  # A shard may be empty.
            _check_outputs(corpus, outputs, args)
        files = {name: getattr(args, name) for name, place in tokenizer.required.items() if place}
        for output, builder, mask, prefix in zip(outputs, builders, masks, prefixes, strict=True):
            builder.finalize(index_file_path(prefix))
            mask.close()
            if not output.has_conversations:
                Path(mask_file_path(prefix)).unlink()
            append_eod = encoder.append_eod and not output.has_conversations
            write_record(prefix, identity, relative_paths(files, output.prefix), append_eod, shard)


def _check_kind(output: _Output, new: EncodedDocuments, args: argparse.Namespace) -> None:
    """Refuse what the documents so far show to be a mistake. `new` are the latest of them."""
    tally, count = output.tally, len(new.items_per_document)
    if tally.first_text and tally.first_conversation:
        raise UsageError(
            f"{output.key!r} is a text at {tally.first_text}, and a conversation at "
            f"{tally.first_conversation}.\n"
            "Preprocess each kind by itself, and blend the two with --data-path under --sft."
        )
    if tally.first_conversation and (args.split_sentences or args.append_eod):
        flag = "--split-sentences" if args.split_sentences else "--append-eod"
        raise UsageError(
            f"{flag} is for plain text, and {tally.first_conversation} is a conversation, whose "
            f"tokens the chat template decides.\nRemove {flag}."
        )
    if 2 * new.tally.rendered > count >= min(_FEWEST_JUDGED, output.documents):
        raise UsageError(
            f"the documents from {new.tally.first_rendered} on are already rendered with a chat "
            "template, so their special tokens may be meant.\n"
            "Add --parse-special-tokens to read them as such, or --no-parse-special-tokens to keep "
            "them as text. To learn only the answers, give the messages in place of the text."
        )


def _check_outputs(corpus: Corpus, outputs: Sequence[_Output], args: argparse.Namespace) -> None:
    for output in outputs:
        if not output.documents:
            raise _no_documents(corpus, output)
    if args.chat_template is not None and not any(o.has_conversations for o in outputs):
        raise UsageError(
            "--chat-template is for conversations, and the input has only text.\n"
            "Remove it, or name the key of the messages with --json-keys."
        )


def _encoded(
    corpus: Corpus, encoder: Encoder, workers: int | None
) -> Generator[EncodedBatch, None, None]:
    """By default there is a worker for each core, unless the corpus is small."""
    unread = corpus.batches()
    first = list(islice(unread, 0 if workers else _BATCHES_WORTH_WORKERS))
    if len(first) == _BATCHES_WORTH_WORKERS:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        workers = min(cores or 1, _MOST_WORKERS)
    return ordered_map(encoder, chain(first, unread), workers or 1)


def _keep_older_tokenization(prefix: str, identity: dict[str, Any], append_eod: bool) -> None:
    """The command that made data of version 1 may now give other ids, under a run that reads it."""
    record = None
    with suppress(UsageError):  # damaged data may be replaced
        record = read_record(prefix)
    if record is None or "bos" in record.tokenizer:
        return
    difference = difference_in_use(record.tokenizer, identity)
    if append_eod and not record.append_eod:
        difference = difference or "only the new one would have end tokens"
    if difference:
        raise UsageError(
            f"{prefix} is from an earlier release, and would be replaced by a data set that is "
            f"tokenized in another way: {difference}.\n"
            "Choose another --output-prefix, or delete its files if no run needs them."
        )


def _no_documents(corpus: Corpus, output: _Output) -> UsageError:
    cause = f"every {output.key!r} is empty" if output.empty_documents else "it is empty or blank"
    if output.tally.unanswered:
        cause = f"none of its {output.tally.unanswered:,} conversation(s) has an answer to learn"
    if bad := corpus.skipped["bad records"]:
        cause = f"{bad:,} bad records were skipped"
    return UsageError(
        f"--input {' '.join(corpus.paths)} has no documents: {cause}.\n"
        "Check --input and --json-keys."
    )
