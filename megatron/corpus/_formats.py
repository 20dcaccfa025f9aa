"""The input formats. Each turns a record of a file into a text for each key."""

import json
from collections.abc import Callable, Sequence

from megatron.errors import UsageError

Parser = Callable[[str, Sequence[str]], list[str]]

_JSON_TYPES = {
    type(None): "null",
    bool: "a boolean",
    int: "a number",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
_ONE_OBJECT_A_LINE = (
    "JSON Lines needs one whole object on each line. For plain text, use --input-format text."
)


def _parse_json_line(line: str, keys: Sequence[str]) -> list[str]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"not valid JSON ({cause}).\n{_ONE_OBJECT_A_LINE}") from None
    except (RecursionError, ValueError):
        raise UsageError(
            "the JSON is nested too deeply, or has a number with thousands of digits.\n"
            "Remove that field from the line."
        ) from None
    if not isinstance(record, dict):
        raise UsageError(f"{_JSON_TYPES[type(record)]}, not a JSON object.\n{_ONE_OBJECT_A_LINE}")

    for key in keys:
        if key not in record:
            present = ", ".join(map(repr, list(record)[:20])) or "none"
            raise UsageError(
                f"no key {key!r}; the keys there are: {present}.\n"
                "Name the key that holds the text with --json-keys."
            )
        if not isinstance(record[key], str):
            raise UsageError(
                f"{key!r} is {_JSON_TYPES[type(record[key])]}, not a string.\n"
                "Mend or remove the line, or name another key with --json-keys."
            )
    return [record[key] for key in keys]


def _parse_text_line(line: str, keys: Sequence[str]) -> list[str]:
    if list(keys) != ["text"]:
        raise UsageError(
            f"plain text has no keys to choose with --json-keys {' '.join(keys)}.\n"
            "Leave out --json-keys, or give a JSON Lines file."
        )
    return [line]


PARSERS: dict[str, Parser] = {"jsonl": _parse_json_line, "text": _parse_text_line}
