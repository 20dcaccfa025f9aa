"""JSON Lines, and JSON in free layout: an array of records, or one object after another."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from megatron.corpus import _lines
from megatron.corpus._lines import TextFile
from megatron.corpus._records import Content, Reading, Record, kind_of, texts_of
from megatron.corpus._text import filled_lines
from megatron.errors import UsageError

DEEPEST_NESTING = 200  # well short of Python's own limit, which depends on who calls

# Not strict, because a raw tab in a string can mean only one thing. Numbers are of no use here,
# and `int` refuses those with thousands of digits.
DECODER = json.JSONDecoder(strict=False, parse_int=float)

_SPACE = re.compile(r"[\s\ufeff]*")
_NEAR_THE_END = 16  # characters; no token but a string is longer and invalid when cut
_ONE_OBJECT_A_LINE = (
    "JSON Lines needs one whole object on each line. For plain text, use --input-format text."
)


def read_json_lines(file: TextFile, reading: Reading) -> Iterator[Record]:
    for number, line in filled_lines(file, reading):
        yield number, file.fault(line) or line


def parse_json_line(line: str, keys: Sequence[str]) -> list[str]:
    try:
        record = DECODER.decode(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"not valid JSON ({cause}).\n{_ONE_OBJECT_A_LINE}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(record, dict):
        raise UsageError(f"{kind_of(record)}, not a JSON object.\n{_ONE_OBJECT_A_LINE}")
    return _texts(record, line, keys)


def read_json(file: TextFile, reading: Reading) -> Iterator[Record]:
    """Holds one record at a time. After broken JSON, there is no telling where the next begins."""
    scanner = _Scanner(file)
    for count, (line, value, source, may_be_text) in enumerate(scanner.records(), start=1):
        content: Content
        try:
            if fault := file.fault(source):
                raise fault
            if may_be_text and isinstance(value, str) and list(reading.keys) == ["text"]:
                content = [value]
            elif isinstance(value, dict):
                content = _texts(value, source, reading.keys)
            else:
                raise UsageError(
                    f"{kind_of(value)}, not a JSON object.\n"
                    "Give an array of objects. For plain text, use --input-format text."
                )
        except UsageError as error:
            content = UsageError(f"record {count}: {error}")
        yield line, content


def _texts(record: dict[str, Any], source: str, keys: Sequence[str]) -> list[str]:
    level = [value for value in record.values() if isinstance(value, dict | list)]
    if level and source.count("{") + source.count("[") > DEEPEST_NESTING:
        for _ in range(DEEPEST_NESTING - 1):
            inside = (each.values() if isinstance(each, dict) else each for each in level)
            level = [v for values in inside for v in values if isinstance(v, dict | list)]
        if level:
            raise _too_deep()
    return texts_of(record, keys)


def _too_deep() -> UsageError:
    return UsageError(
        f"the JSON is nested more than {DEEPEST_NESTING} levels deep.\n"
        "Remove that field from the record."
    )


class _Scanner:
    def __init__(self, file: TextFile) -> None:
        self._name, self._blocks = file.name, file.blocks()
        self._text, self._place, self._line = "", 0, 1

    def records(self) -> Iterator[tuple[int, Any, str, bool]]:
        """Each one's line, value and source, and whether it is in an array that opens the file."""
        is_first = True
        while self._peek():
            if self._take("["):
                while not self._take("]"):
                    yield *self._value(), is_first
                    if not self._take(",") and self._peek() != "]":
                        raise self._invalid("Expecting ',' or ']'", self._place)
            else:
                yield *self._value(), False
                self._take(",")
            is_first = False

    def _peek(self) -> str:
        """The next character that is not white space, or nothing at the end of the file."""
        while True:
            self._advance(_SPACE.match(self._text, self._place).end())  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._place += is_next
        return is_next

    def _value(self) -> tuple[int, Any, str]:
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._text, self._place)
                if end < len(self._text) - _NEAR_THE_END or not self._read_more():
                    break
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _NEAR_THE_END
                if not ((near_end or error.msg.startswith("Unterminated")) and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise UsageError(f"{self._name}, line {self._line}: {_too_deep()}") from None
        line, source = self._line, self._text[self._place : end]
        self._advance(end)
        return line, value, source

    def _advance(self, place: int) -> None:
        self._line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_more(self) -> bool:
        """Double what is at hand, so that a long record is parsed only a few times."""
        at_hand, added, blocks = len(self._text) - self._place, 0, []
        if at_hand > _lines.LONGEST_RECORD + _NEAR_THE_END:
            raise UsageError(f"{self._name}, line {self._line}: {_lines.too_long()}")
        while added <= at_hand and (block := next(self._blocks, "")):
            blocks.append(block)
            added += len(block)
        if blocks:
            self._text, self._place = "".join([self._text[self._place :], *blocks]), 0
        return bool(blocks)

    def _invalid(self, cause: str, place: int) -> UsageError:
        line = self._line + self._text.count("\n", self._place, place)
        near = self._text[place : place + 30]
        return UsageError(
            f"{self._name}, line {line}: not valid JSON "
            f"({cause} at {repr(near) if near else 'the end of the file'}).\n"
            "Mend the file, as no record after this can be found. For one object on each line, use "
            "--input-format jsonl, and for plain text --input-format text."
        )
