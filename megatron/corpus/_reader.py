"""A corpus as a stream of batches, which are parsed apart from reading so that workers share it."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from megatron.corpus._detect import detect_format, read_head
from megatron.corpus._formats import PARSERS
from megatron.corpus._lines import Line, open_text, size_of
from megatron.errors import UsageError

_BATCH_CHARACTERS = 2**19


@dataclass(frozen=True)
class Batch:
    """Consecutive records of one file."""

    path: str
    input_format: str
    keys: Sequence[str]
    # Lists of plain values pickle several times as fast as a list of `Line`s.
    line_numbers: list[int]
    records: list[str]
    #: How far into the corpus this batch ends.
    bytes_read: int

    def documents(self) -> Iterator[tuple[int, list[str]]]:
        """Each record's line number, and its text for each key."""
        parse = PARSERS[self.input_format]
        for number, record in zip(self.line_numbers, self.records, strict=True):
            try:
                yield number, parse(record, self.keys)
            except UsageError as error:
                raise self.error_at(number, error) from None

    def error_at(self, line_number: int, error: UsageError) -> UsageError:
        return UsageError(f"{self.path}, line {line_number}: {error}")


class Corpus:
    """Input files, to be read once, in order."""

    def __init__(
        self,
        paths: Sequence[str],
        keys: Sequence[str] = ("text",),
        input_format: str = "auto",
        encoding: str | None = None,
    ) -> None:
        self.paths = paths
        self.keys = list(dict.fromkeys(keys))
        self.total_bytes = sum(map(size_of, paths))
        #: Counted as the files are read.
        self.blank_lines = 0
        self._input_format = input_format
        self._encoding = encoding

    @staticmethod
    def add_arguments(parser: ArgumentParser) -> None:
        group = parser.add_argument_group("input")
        group.add_argument(
            "--input", nargs="+", required=True, metavar="FILE", help="JSON Lines or plain text"
        )
        group.add_argument(
            "--input-format",
            choices=["auto", *PARSERS],
            default="auto",
            help="jsonl has an object on each line, and text a document on each line; "
            "auto (the default) judges by the first lines and stops if in doubt",
        )
        group.add_argument(
            "--json-keys",
            nargs="+",
            default=["text"],
            metavar="KEY",
            help="the keys that hold the text (default: text)",
        )
        group.add_argument(
            "--encoding", help="for files that have no byte-order mark (default: utf-8)"
        )

    @classmethod
    def from_arguments(cls, args: Namespace) -> "Corpus":
        return cls(args.input, args.json_keys, args.input_format, args.encoding)

    def batches(self) -> Iterator[Batch]:
        earlier_bytes = 0
        for path in self.paths:
            with open_text(path, self._encoding) as file:
                lines = iter(file)
                head = read_head(lines)
                input_format = self._input_format
                if head and input_format == "auto":
                    input_format = detect_format(path, head, self.keys)
                for numbers, records in _grouped(chain(head, lines)):
                    bytes_read = earlier_bytes + file.bytes_read
                    yield Batch(path, input_format, self.keys, numbers, records, bytes_read)
                earlier_bytes += file.bytes_read
                self.blank_lines += file.blank_lines

    def texts(self) -> Iterator[str]:
        """Every text under every key."""
        for batch in self.batches():
            for _, texts in batch.documents():
                yield from texts


def _grouped(lines: Iterable[Line]) -> Iterator[tuple[list[int], list[str]]]:
    numbers, records, characters = [], [], 0
    for number, text in lines:
        numbers.append(number)
        records.append(text)
        characters += len(text) + 64  # a tiny record still costs memory and time
        if characters >= _BATCH_CHARACTERS:
            yield numbers, records
            numbers, records, characters = [], [], 0
    if records:
        yield numbers, records
