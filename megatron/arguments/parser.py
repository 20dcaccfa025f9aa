"""From the command line to a namespace, with every mistake a `UsageError`."""

import re
from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Any, NoReturn

from megatron.arguments.config import (
    Use,
    expected_value,
    not_overridden,
    read_configs,
    usable_names,
)
from megatron.arguments.differences import plain
from megatron.arguments.flag import Flag, truth
from megatron.arguments.foreign import REFUSALS, RETIRED, SEE_HELP, explain_unknown, in_our_words
from megatron.arguments.groups import FLAGS, GROUPS
from megatron.arguments.help import FOR_A_FIRST_RUN, FOR_A_TRAINED_MODEL, LayeredHelp
from megatron.errors import UsageError
from megatron.redaction import note_secrets

ExtraArgsProvider = Callable[[ArgumentParser], ArgumentParser]

_REFUSED = {flag: refusal for refusal in REFUSALS for flag in refusal.flags}


class Parser(ArgumentParser):
    """It raises `UsageError`, and notes each flag that it reads."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.uses: list[Use] = []
        self.scripts_own: list[Action] = []
        self.register("type", bool, truth)

    @property
    def taken(self) -> set[str]:
        """The names of the script's own flags, and of their attributes."""
        return {name for own in self.scripts_own for name in (own.dest, *own.option_strings)}

    def _get_values(self, action: Action, arg_strings: list[str]) -> Any:
        """Every flag passes here, with its words, before its action is called."""
        if action.option_strings:
            self.uses.append(Use(action, action.option_strings[0], tuple(arg_strings)))
        return super()._get_values(action, arg_strings)

    def error(self, message: str) -> NoReturn:
        if found := re.match(r"argument ([^/:]+)[^:]*: (.*?)( \(choose from .*)?$", message):
            name, cause = found[1], found[2]
            if action := self._option_string_actions.get(name):
                raise UsageError(f"{name}: {cause}.\nIt takes {expected_value(action)}.") from None
        raise UsageError(f"{message}.\n{SEE_HELP}") from None


@dataclass(frozen=True)
class CommandLine:
    """The command line and its `--config` files, as read."""

    args: Namespace
    parser: Parser
    given: set[str]
    """The names of those of our flags that either gives."""
    chosen: set[str]
    """The attributes that the user has set, in either way. A switch that is set off counts."""
    in_files: set[str]
    """The attributes that a file names, also if that was taken back."""
    hints: list[str]
    """The flags of later releases of Megatron-LM that are taken, and have no effect."""
    once_misread: set[str]
    """The attributes to which v2.5's parser gives another value, as a stored run may have it: it
    passes over a script's default for a flag that has one of its own, and reads `False` as true."""


def build_parser(
    extra_args_provider: ExtraArgsProvider | None = None, hidden: Collection[str] = ()
) -> tuple[Parser, list[Flag]]:
    """The parser, and those of our flags that it lacks because the script defines them itself.

    The provider sees the flags of v2.5 that work here. The others are added after it, where it
    has left both the name and the attribute free.
    """
    parser = Parser(usage="%(prog)s FLAGS", add_help=False, allow_abbrev=False)
    essentials = FOR_A_TRAINED_MODEL if "--train-iters" in hidden else FOR_A_FIRST_RUN
    parser.add_argument("-h", "--help", action=LayeredHelp, essentials=essentials)
    sections = [(parser.add_argument_group(group.title), group.flags) for group in GROUPS]
    section_of = {flag: section for section, flags in sections for flag in flags}

    def add(flag: Flag) -> None:
        options: dict[str, Any] = dict(flag.options, help=flag.help.replace("%", "%%"))
        if flag.name in hidden or flag in _REFUSED:
            options["help"] = SUPPRESS
        elif "action" not in options and flag.default is not None:
            options["help"] += " Default: %(default)s."
        if "choices" in options:
            options["choices"] = list(options["choices"])
        # A provider's `set_defaults` may have come before the flag, and must still count.
        preset = parser.get_default(flag.dest)
        options["default"] = copy(flag.default) if preset is None else preset
        section_of.get(flag, parser).add_argument(flag.name, dest=flag.dest, **options)

    for flag in FLAGS:
        if not flag.is_new:
            add(flag)
    if extra_args_provider is not None:
        _let_script_add_flags(parser, extra_args_provider)
    taken, displaced = parser.taken, []
    for flag in (*_REFUSED, *(flag for flag in FLAGS if flag.is_new)):
        if taken.isdisjoint((flag.name, flag.dest)):
            add(flag)
        elif flag.is_new:
            displaced.append(flag)
    return parser, displaced


def _let_script_add_flags(parser: Parser, provider: ExtraArgsProvider) -> None:
    ours = set(parser._actions)
    try:
        provider(parser)
    except ArgumentError as error:
        raise UsageError(
            f"the script's extra_args_provider cannot add its {error}.\n"
            "Give the script's flag another name."
        ) from None
    parser.scripts_own = [action for action in parser._actions if action not in ours]


def flags_in(argv: Sequence[str]) -> set[str]:
    """Abbreviations are off, so a flag is given exactly when its whole name is in the result."""
    return {word.partition("=")[0] for word in argv}


def read_flags(
    argv: Sequence[str],
    extra_args_provider: ExtraArgsProvider | None = None,
    ignore_unknown_args: bool = False,
    training_only: Collection[str] = (),
    defaults: Mapping[str, Any] = {},
) -> CommandLine:
    """The values as parsed, before any is checked or derived.

    The flags in `training_only` are refused. `defaults` are the script's, and replace ours.
    """
    note_secrets(list(argv))  # A mistake's message may repeat a word.
    parser, displaced = build_parser(extra_args_provider, hidden=training_only)
    defaults = {dest: value for dest, value in defaults.items() if value is not None}
    overruled = {d for d, value in defaults.items() if parser.get_default(d) not in (None, value)}
    parser.set_defaults(**defaults)
    not_ours = {flag.name for flag in displaced} | parser.taken
    argv, hints = in_our_words(argv, parser._option_string_actions)
    given = flags_in(argv) - not_ours
    _check_usable(given, training_only)

    paths = [] if "--config" in not_ours else _config_paths(parser, argv)
    in_files = read_configs(parser, paths, hints)
    from_files = list(chain.from_iterable(in_files.values()))
    note_secrets([{use.name: use.words} for use in from_files])
    _excuse_required(parser, {use.action for use in from_files if not use.is_off})
    args = _parse(parser, argv, ignore_unknown_args)
    typed = list(parser.uses)
    from_files = not_overridden(parser, from_files, {use.action for use in typed})
    given |= {use.name for use in from_files if not use.is_off} - not_ours
    _check_usable(given, training_only)
    for action, name, words, is_off in sorted(from_files, key=lambda use: not use.is_off):
        if is_off:
            setattr(args, action.dest, not action.const)
        else:
            action(parser, args, parser._get_values(action, list(words)), name)
    note_secrets([defaults, vars(args)])
    _record_scripts_flags(args, parser, displaced)

    chosen = {use.action.dest for use in (*typed, *from_files)}
    truths = [(use.action.dest, w) for use in typed if use.action.type is bool for w in use.words]
    misread = (overruled - chosen) | {dest for dest, word in truths if word and not truth(word)}
    hints = list(dict.fromkeys(hints))
    return CommandLine(args, parser, given, chosen, set(in_files), hints, misread)


def _check_usable(given: set[str], training_only: Collection[str]) -> None:
    for flag, refusal in _REFUSED.items():
        if flag.name in given:
            raise UsageError(f"{flag.name} {refusal.reason}.\n{refusal.remedy}")
    if useless := sorted(given.intersection(training_only)):
        raise UsageError(
            f"this tool trains nothing, and has no use for {', '.join(useless)}.\n"
            f"Remove {'it' if len(useless) == 1 else 'them'}; {SEE_HELP}"
        )


def _config_paths(parser: ArgumentParser, argv: Sequence[str]) -> list[str]:
    """The script's own default, if it has set one, and then the user's files."""
    preset = parser.get_default("config") or []
    parser.set_defaults(config=list(map(str, preset if isinstance(preset, list) else [preset])))
    early = Parser(add_help=False, allow_abbrev=False)
    early.add_argument("--config", action="append", default=parser.get_default("config"))
    return early.parse_known_args(argv)[0].config


def _excuse_required(parser: ArgumentParser, in_files: set[Action]) -> None:
    for action in in_files:
        action.required = False
    for group in parser._mutually_exclusive_groups:
        group.required = group.required and in_files.isdisjoint(group._group_actions)


def _parse(parser: Parser, argv: Sequence[str], ignore_unknown_args: bool) -> Namespace:
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--pipeline-layers"] and word.startswith("-1,"):
            words[-1] += f"={word}"  # argparse would take a value such as `-1,4` for a flag.
        else:
            words.append(word)
    parser.uses.clear()
    args, left = parser.parse_known_args(words)
    if ignore_unknown_args or not left:
        return args
    if names := [word.partition("=")[0] for word in left if re.match(r"-+[^\W\d]", word)]:
        raise UsageError(explain_unknown(names, usable_names(parser)))
    raise UsageError(
        f"the value {left[0]!r} belongs to no flag.\n"
        "Remove it, or check the flag before it: a switch takes no value, most others take one."
    )


def _record_scripts_flags(args: Namespace, parser: Parser, displaced: list[Flag]) -> None:
    """Note which attributes are the script's, for `own_args` and for comparing stored runs."""
    for flag, refusal in _REFUSED.items():
        if refusal.reason == RETIRED and flag.dest not in parser.taken:
            vars(args).pop(flag.dest, None)
    # A new spelling of an old flag, like --local-rank, leaves the attribute ours.
    old = {flag.dest for flag in FLAGS if not flag.is_new}
    args.displaced_defaults = {f.dest: f.default for f in displaced if f.dest not in old}
    for flag in displaced:
        vars(args).setdefault(flag.dest, flag.default)
    args.script_flags = {
        action.dest: [max(action.option_strings, key=len), plain(getattr(args, action.dest, None))]
        for action in parser.scripts_own
        if action.option_strings and action.dest not in old
    }
