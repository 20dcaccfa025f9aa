"""`--config`: from a file's entries to uses of the parser's own actions."""

import os
import re
from argparse import (
    SUPPRESS,
    Action,
    ArgumentError,
    ArgumentParser,
    BooleanOptionalAction,
    Namespace,
    _AppendAction,
    _CountAction,
    _ExtendAction,
)
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches

from megatron.arguments.config_file import Bare, Entry, Value, read_entries
from megatron.arguments.groups.training import LENGTHS
from megatron.errors import UsageError

_NULLS = ("", "~", "null", "Null", "NULL")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WITH_COMMAS = ("--split", "--pipeline-layers")  # lists that are one word on the command line
_MAX_COUNT = 100
# Ways to set one thing, of which a stronger source's replaces a weaker one's.
_RIVALS = (
    LENGTHS,
    ("lr_warmup_iters", "lr_warmup_samples", "lr_warmup_fraction"),
    ("lr_decay_iters", "lr_decay_samples"),
    ("fp16", "bf16"),
    ("qat", "mixed_qat"),
    ("use_distributed_optimizer", "use_torch_fsdp2"),
)


@dataclass(frozen=True)
class Use:
    """One mention of a flag, with the words that follow it."""

    action: Action
    name: str
    words: tuple[str, ...] = ()

    def apply(self, parser: ArgumentParser, args: Namespace) -> None:
        self.action(parser, args, parser._get_values(self.action, list(self.words)), self.name)


def read_configs(parser: ArgumentParser, paths: Sequence[str]) -> dict[str, list[Use]]:
    """What the files set, by attribute. Where two name the same thing, the later one counts."""
    settings: dict[str, list[Use]] = {}
    for path in paths:
        seen: dict[object, Entry] = {}
        here: dict[str, list[Use]] = {}
        for entry in read_entries(path):
            name, action = _find(parser, entry)
            uses = _uses(parser, entry, name, action)
            # Switches that share an attribute may all be listed, since most will be off.
            earlier = seen.setdefault(name if name and action.nargs == 0 else action.dest, entry)
            if earlier is not entry:
                raise UsageError(
                    f"{entry.place}: {entry.key} sets again what {earlier.key} has set.\n"
                    "Keep one of them."
                )
            here.setdefault(action.dest, []).extend(uses)
        displaced = _with_rivals(dest for dest, uses in here.items() if uses)
        settings |= {dest: [] for dest in displaced & settings.keys()} | here
    return settings


def not_overridden(parser: ArgumentParser, uses: list[Use], typed: Collection[Action]) -> list[Use]:
    """Those of the files' `uses` to which the command line has no answer."""
    settled = _with_rivals(action.dest for action in typed)
    for group in parser._mutually_exclusive_groups:
        rivals = sorted({use.name for use in uses if use.action in group._group_actions})
        if any(action in typed for action in group._group_actions):
            settled.update(action.dest for action in group._group_actions)
        elif len(rivals) > 1:
            raise UsageError(f"--config sets both {rivals[0]} and {rivals[1]}.\nKeep one of them.")
    return [use for use in uses if use.action.dest not in settled]


def _with_rivals(dests: Iterable[str]) -> set[str]:
    found = set(dests)
    return found.union(*(group for group in _RIVALS if not found.isdisjoint(group)))


def expected_value(action: Action) -> str:
    if action.choices:
        return "one of: " + ", ".join(map(str, action.choices))
    if action.nargs == 0:
        return "no value"
    kinds: dict[object, str] = {int: "a whole number", float: "a number"}
    return kinds.get(action.type, "a value; see --help")


def is_repeatable(action: Action) -> bool:
    return isinstance(action, _AppendAction) and not isinstance(action, _ExtendAction)


def _key(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


def _find(parser: ArgumentParser, entry: Entry) -> tuple[str, Action]:
    """The flag that a key names. If it names an attribute instead, the flag's name is empty."""
    flags = {n: a for n, a in parser._option_string_actions.items() if a.dest != "help"}
    known = {_key(action.dest): ("", action) for action in reversed(flags.values())}
    known |= {_key(name): (name, action) for name, action in flags.items()}
    if (found := known.get(_key(entry.key))) is None:
        shown = [_key(name) for name, action in flags.items() if action.help != SUPPRESS]
        spelled = _key(entry.key).lower().replace("learning-rate", "lr")
        nearest = get_close_matches(spelled, shown, n=1, cutoff=0.6)
        nearest = nearest or [key for key in shown if key.startswith(_key(entry.key))]
        remedy = "--help lists the flags."
        if nearest:
            remedy = f"Did you mean {nearest[0].replace('-', '_' if '_' in entry.key else '-')}?"
        raise UsageError(f"{entry.place}: there is no flag {entry.key}.\n{remedy}")
    if found[0] == "--config":
        raise UsageError(
            f"{entry.place}: one file cannot include another.\nGive --config once for each."
        )
    return found


def _uses(parser: ArgumentParser, entry: Entry, name: str, action: Action) -> list[Use]:
    value = entry.value
    if isinstance(value, Bare) and value in _NULLS:
        return []
    if isinstance(action, _CountAction):
        if not (isinstance(value, str) and value.isdecimal() and float(value) <= _MAX_COUNT):
            raise _wrong(entry, f"a count up to {_MAX_COUNT}")
        return [Use(action, action.option_strings[0])] * int(value)
    if action.nargs == 0:
        return _switched(parser, entry, name, action)
    values = value if is_repeatable(action) and isinstance(value, list) else [value]
    uses = [Use(action, name or action.option_strings[0], _words(entry, action, v)) for v in values]
    for use in uses:
        try:
            parser._get_values(action, list(use.words))
        except ArgumentError as error:
            is_plain = action.choices or action.type in (int, float)
            wanted = expected_value(action) if is_plain else f"another value: {error.message}"
            raise _wrong(entry, wanted) from None
    return uses


def _switched(parser: ArgumentParser, entry: Entry, name: str, action: Action) -> list[Use]:
    """Under a flag's name, `true` gives the flag. Under an attribute's, it is the value."""
    truth = _truth(entry, entry.value)
    if name and truth:
        return [Use(action, name)]
    if isinstance(action, BooleanOptionalAction):
        wanted = truth if not name else name.startswith("--no-")
        return [Use(action, action.option_strings[0 if wanted else -1])]
    if not isinstance(action.const, bool):
        if name:
            return []
        raise UsageError(f"{entry.place}: {entry.key} is no flag.\n--help lists the flags.")
    wanted = not action.const if name else truth
    setters = [a for a in parser._actions if a.dest == action.dest and a.const is wanted]
    if not setters and bool(parser.get_default(action.dest)) != wanted:
        raise UsageError(
            f"{entry.place}: the script has no flag that makes {action.dest} {wanted}.\n"
            "Remove the line."
        )
    return [Use(setter, setter.option_strings[0]) for setter in setters[:1]]


def _words(entry: Entry, action: Action, value: Value) -> tuple[str, ...]:
    if action.nargs not in (None, "?") and isinstance(value, Bare) and " " in value:
        raise _wrong(entry, "a list such as [a, b], or quotes around one value with spaces")
    items = value if isinstance(value, list) else [value]
    words = tuple(_word(entry, action, item) for item in items)
    if action.nargs in (None, "?"):
        if action.option_strings[0] in _WITH_COMMAS:
            return (",".join(words),)
        if isinstance(value, list) and (value or action.nargs is None):
            raise _wrong(entry, "one value, not a list")
    elif isinstance(action.nargs, int) and len(words) != action.nargs:
        raise _wrong(entry, f"a list of {action.nargs}")
    elif action.nargs == "+" and not words:
        raise _wrong(entry, "at least one value")
    return words


def _word(entry: Entry, action: Action, value: Value) -> str:
    if isinstance(value, list):
        raise _wrong(entry, "no list within a list")
    if action.type is bool:  # for which every word is true, except the empty one
        return "true" if value and _truth(entry, value) else ""
    is_text = action.type in (None, str) and not action.choices
    if is_text and isinstance(value, Bare) and value.lower() in ("true", "false", "null"):
        raise _wrong(entry, f"text; if that is the word {value}, put quotes around it")
    if isinstance(value, Bare) and value.startswith("~/"):
        return os.path.expanduser(value)
    if isinstance(value, Bare) and re.search(r"\$[A-Za-z_{]", value):
        raise _wrong(entry, "no shell variable; if the $ is meant, put quotes around the value")
    if action.type is int:
        with suppress(ArithmeticError):  # such as 1e6, which `int` does not read
            if (number := Decimal(value)).adjusted() < 30 and number == number.to_integral():
                return f"{number.to_integral():f}"
    return str(value)


def _truth(entry: Entry, value: Value) -> bool:
    if isinstance(value, list) or value.lower() not in _TRUTHS:
        raise _wrong(entry, "true or false")
    return _TRUTHS[value.lower()]


def _wrong(entry: Entry, wanted: str) -> UsageError:
    shown = repr(entry.value)
    shown = shown if len(shown) <= 60 else f"{shown[:57]}..."
    return UsageError(f"{entry.place}: {entry.key} cannot be {shown}.\nIt takes {wanted}.")
