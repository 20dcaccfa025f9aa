"""Reading the YAML or JSON of `--config` as keys and text.

Values stay text until their flag's own type reads them. So YAML's guesses never apply: `1e-4` is a
number, `010` is ten, and `no` or `8:1` are what they look like.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import yaml

from megatron.errors import UsageError

MAX_BYTES = 2**20
MAX_VALUES = 100_000
_MAX_DEPTH = 2  # a flag that may be repeated, and takes a list each time

# libyaml's parser, unlike PyYAML's own, lets a tab follow a colon.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "int", "float", "bool", "seq")}
_FLAT = "The file is flat: one `flag: value` a line, where a value may be a list."


class Bare(str):
    """Text without quotes, which alone can mean `null`, `true` or `false`."""


Value: TypeAlias = "str | list[Value]"


@dataclass(frozen=True)
class Entry:
    key: str
    value: Value
    place: str
    """The file and the line, for messages."""


def read_entries(path: str) -> list[Entry]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read --config {path}: {error.strerror}.\nName a YAML or JSON file."
        ) from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"--config {path} is larger than 1 MiB.\nName a file of flags.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise UsageError(f"--config {path} is not Unicode text.\nSave it as UTF-8.") from None
    try:
        return _from_json(text, path)
    except (json.JSONDecodeError, RecursionError):
        return _YamlReader(text, path).entries()  # which has the more helpful errors


def _from_json(text: str, path: str) -> list[Entry]:
    """YAML's parsers read most JSON, but not the escapes of characters beyond 16 bits."""
    pairs = json.loads(
        text, object_pairs_hook=tuple, parse_int=Bare, parse_float=Bare, parse_constant=Bare
    )
    if not isinstance(pairs, tuple):
        raise UsageError(f"{path} does not map flags to values.\n{_FLAT}")

    def convert(key: str, value: Any, depth: int = 0) -> Value:
        if isinstance(value, list) and depth < _MAX_DEPTH:
            return [convert(key, item, depth + 1) for item in value]
        if isinstance(value, list | tuple):
            raise UsageError(f"{path}: the value of {key} is nested.\n{_FLAT}")
        return value if isinstance(value, str) else Bare(json.dumps(value))

    return [Entry(key, convert(key, value), path) for key, value in pairs]


class _YamlReader:
    """Works from the parser's events, so that no tag builds an object and no alias multiplies."""

    def __init__(self, text: str, path: str) -> None:
        self._path, self._events = path, self._checked(yaml.parse(text, _LOADER))
        self._anchors: dict[str, Value] = {}
        self._values = 0

    def entries(self) -> list[Entry]:
        try:
            return list(self._entries())
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
            place = f"{self._path}, line {mark.line + 1}" if mark else self._path
            raise UsageError(
                f"{place}: this is neither YAML nor JSON: {problem or 'it is not text'}.\n"
                "Write `flag: value` with its space, on this line and the one before. Put single "
                "quotes around a value with odd characters."
            ) from None

    def _entries(self) -> Iterator[Entry]:
        for event in self._events:
            if isinstance(event, yaml.MappingStartEvent):
                while not isinstance(key := next(self._events), yaml.MappingEndEvent):
                    if not isinstance(key, yaml.ScalarEvent):
                        raise UsageError(f"{self._place(key)}: this key is no name.\n{_FLAT}")
                    yield Entry(key.value, self._value(next(self._events), key), self._place(key))
            elif isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                raise UsageError(f"{self._place(event)}: this is not `flag: value`.\n{_FLAT}")

    def _value(self, event: Any, key: Any, depth: int = 0) -> Value:
        value: Value | None = None
        if isinstance(event, yaml.ScalarEvent):
            is_bare = not event.style and event.tag != "tag:yaml.org,2002:str"
            value = Bare(event.value) if is_bare else event.value
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise UsageError(
                    f"{self._place(event)}: no value before *{event.anchor} has that name.\n"
                    "If it is text, put quotes around it."
                )
            value = self._anchors[event.anchor]
        elif isinstance(event, yaml.SequenceStartEvent) and depth < _MAX_DEPTH:
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, key, depth + 1))
        if value is None or not self._fits(value, depth):
            raise UsageError(f"{self._place(key)}: the value of {key.value} is nested.\n{_FLAT}")
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _fits(self, value: Value, depth: int) -> bool:
        self._values += 1
        if self._values > (1 + _MAX_DEPTH) * MAX_VALUES:  # each list counts its items again
            raise UsageError(f"{self._path} has too many values.\nKeep it under {MAX_VALUES:,}.")
        if isinstance(value, str):
            return True
        return depth < _MAX_DEPTH and all(self._fits(item, depth + 1) for item in value)

    def _checked(self, events: Iterator[Any]) -> Iterator[Any]:
        for event in events:
            if (tag := getattr(event, "tag", None)) and tag not in _HARMLESS_TAGS:
                raise UsageError(
                    f"{self._place(event)}: the tag {tag} is not supported.\nWrite a plain value."
                )
            yield event

    def _place(self, event: Any) -> str:
        return f"{self._path}, line {event.start_mark.line + 1}"
