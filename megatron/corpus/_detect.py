"""Telling JSON Lines from prose.

Any file can be read as prose, and a model will train on the result without complaint. So a file
counts as prose only if nothing suggests otherwise, and doubt is an error.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from megatron.corpus._lines import Line
from megatron.errors import UsageError

_HEAD_LINES = 200
_HEAD_CHARACTERS = 2**20

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv")
_OBJECT_START = re.compile(r"""\s*\{\s*(["'“]|\w+\s*:|$)""")
_ARRAY_START = re.compile(r"""\s*\[[\s\[]*([{"]|$)""")
_QUOTED_FIELD = re.compile(r'(?<![^\n,;\t|])"[^"]*(?:""[^"]*)*"(?![^\n,;\t|])')
_IF_PROSE = "If it is plain text, add --input-format text."


def read_head(lines: Iterator[Line]) -> list[Line]:
    """Take enough lines to judge a file by."""
    head, characters = [], 0
    for line in lines:
        head.append(line)
        characters += len(line.text)
        if len(head) == _HEAD_LINES or characters > _HEAD_CHARACTERS:
            break
    return head


def detect_format(path: str, head: Sequence[Line], keys: Sequence[str]) -> str:
    """The format of the file that starts with the lines `head`, of which there is at least one."""
    suffix = PurePath(path).suffix.lower()
    first = head[0].text
    if isinstance(_json_value(first), dict):
        return "jsonl"
    if _ARRAY_START.match(first):
        raise UsageError(
            f"--input {path} looks like a JSON array, which is not supported.\n"
            f"Write one object on each line, as `jq -c '.[]'` does. {_IF_PROSE}"
        )
    if suffix in _JSON_SUFFIXES or _OBJECT_START.match(first):
        return "jsonl"  # whose reader says what is wrong with the first line
    if line := _find_json(head, keys):
        raise UsageError(
            f"{path}, line {line.number} looks like JSON, but line {head[0].number} is not a "
            f"JSON object.\nIf this is JSON Lines, mend line {head[0].number}. {_IF_PROSE}"
        )
    if suffix in _TABLE_SUFFIXES or _is_table([line.text for line in head], keys):
        raise UsageError(
            f"--input {path} looks like a table (CSV or TSV), which is not supported.\n"
            f"Convert it to JSON Lines. {_IF_PROSE}"
        )
    return "text"


def _json_value(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _find_json(head: Sequence[Line], keys: Sequence[str]) -> Line | None:
    """A line that gives the file away as JSON. Prose may quote some, so not any will do."""
    wanted_key = re.compile("|".join(rf'"{re.escape(key)}"\s*:\s*"' for key in keys))
    for line in head:
        if wanted_key.search(line.text):
            return line
    values = [line for line in head if isinstance(_json_value(line.text), dict | list)]
    strings = [line for line in head if isinstance(_json_value(line.text), str)]
    if len(values) >= len(head) / 2 or len(strings) == len(head):
        return (values or strings)[0]
    return None


def _is_table(lines: Sequence[str], keys: Sequence[str]) -> bool:
    if lines[0].strip('"') in keys:  # the header of a single column
        return True
    # Quoted fields may hold delimiters and line breaks, which must not count.
    text = _QUOTED_FIELD.sub(
        lambda field: re.sub(r'[\n,;\t|"]', "", field[0]) or "_", "\n".join(lines)
    )
    for delimiter in ",;\t|":
        rows = [row.lstrip("\t").split(delimiter) for row in text.split("\n")]
        if _has_header(rows, keys) or _has_columns(rows):
            return True
    return False


def _has_header(rows: Sequence[list[str]], keys: Sequence[str]) -> bool:
    """Whether a row near the top names a wanted key, and is as wide as the next."""
    wanted = {key.lower() for key in keys}
    for index, row in enumerate(rows[:10]):
        names = [field.strip().lower() for field in row]
        is_header = len(names) > 1 and names[-1] and all(len(name.split()) <= 2 for name in names)
        if is_header and wanted.intersection(names):
            return all(len(below) == len(row) for below in rows[index + 1 : index + 2])
    return False


def _has_columns(rows: Sequence[list[str]]) -> bool:
    [(width, count)] = Counter(map(len, rows)).most_common(1)
    if width < 2 or count < max(2, 0.7 * len(rows)):
        return False
    # Prose with a steady number of commas puts spaces after them, or ends a line in one.
    tight = sum(len(row) == width and any(field[:1].strip() for field in row[1:]) for row in rows)
    return tight > count / 2
