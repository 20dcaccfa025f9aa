"""The command line of a training script.

`groups.py` declares the flags. `parse_args` reads them, fills them in from a recipe and from a
checkpoint, checks them, derives what follows from them, and checks that too.
"""

import shutil
import sys
import textwrap
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from megatron.arguments.checks import TOKENIZER_INPUTS, check_flags
from megatron.arguments.derive import derive_values
from megatron.arguments.flag import in_words, spell
from megatron.arguments.groups import DEFAULTS, RIVALS
from megatron.arguments.layout_checks import check_layout
from megatron.arguments.parser import CommandLine, ExtraArgsProvider, read_flags
from megatron.arguments.recipe import apply_recipe, describe_recipe, withdraw_misfits
from megatron.arguments.stored import LONGEST, choose_phase_folders, take_checkpoint_args
from megatron.arguments.views import own_args
from megatron.redaction import redact
from megatron.runtime.console import on_terminal_as, print_rank_0


def parse_args(
    extra_args_provider: ExtraArgsProvider | None = None,
    defaults: Mapping[str, Any] = {},
    ignore_unknown_args: bool = False,
    *,
    argv: Sequence[str] | None = None,
) -> Namespace:
    """Read `argv` or else the command line, and raise a `UsageError` for the first mistake in it.

    `extra_args_provider(parser)` adds a script's own flags. `defaults` has the script's values
    for the attributes that the user leaves open.
    """
    argv = sys.argv[1:] if argv is None else argv
    line = read_flags(argv, extra_args_provider, ignore_unknown_args, defaults=defaults)
    return complete_args(line, defaults)


def complete_args(line: CommandLine, defaults: Mapping[str, Any]) -> Namespace:
    """Check the flags that have been read, and add the values that follow from them."""
    unset = {dest: v for dest, v in defaults.items() if getattr(line.args, dest, None) is None}
    vars(line.args).update(unset)
    args = own_args(line.args)
    choose_phase_folders(args)
    chosen = line.chosen - args.displaced_defaults.keys()
    apply_recipe(args, line.given, chosen)
    taken = take_checkpoint_args(args, chosen)
    if args.mock_data and args.vocab_size and "tokenizer_type" not in line.chosen | taken:
        args.tokenizer_type = "NullTokenizer"  # Random ids stand for no text.
    if args.seq_length is LONGEST:
        args.seq_length = args.max_position_embeddings
    # A script's default gives way to another means of setting the same, as fp16 does to bf16.
    for rivals in RIVALS:
        left_open = [dest for dest in rivals if spell(dest) not in line.given]
        for dest in left_open if len(left_open) < len(rivals) else ():
            setattr(args, dest, DEFAULTS[dest])
    withdraw_misfits(args)
    check_flags(args, line.given)
    for dest, readers in TOKENIZER_INPUTS.items():
        if args.tokenizer_type in readers and dest not in taken:
            # Whoever picks this tokenizer has no other way to give it its input.
            args.displaced_defaults.pop(dest, None)
    derive_values(args)
    check_layout(args)
    if args.recipe:
        print_rank_0(describe_recipe(args))
    if line.hints:
        print_rank_0(f"note: these hints have no effect here: {', '.join(line.hints)}.")
    return line.args


def print_arguments(args: Namespace, line: CommandLine | None = None) -> None:
    """On the first rank: v2.5's table of every value, or on a terminal the flags that are set."""
    values = redact(vars(args))
    names = sorted(values, key=str.lower)
    rows = [f"  {name} {'.' * (48 - len(name))} {values[name]}" for name in names]
    header, footer = " arguments ".center(59, "-"), " end of arguments ".center(59, "-")
    with on_terminal_as(lambda: _changed_flags(line)) if line else nullcontext():
        print_rank_0("\n".join([header, *rows, footer]))


def _changed_flags(line: CommandLine) -> str:
    """Those that the user has chosen and that differ from their defaults, as they are typed."""
    actions = {use.action.dest: use.action for use in line.parser.uses}
    flags = []
    for dest in sorted(line.chosen):
        value, action = getattr(line.args, dest, None), actions.get(dest)
        name = max(action.option_strings, key=len) if action else spell(dest)
        if value != line.parser.get_default(dest):
            is_switch = action and action.nargs == 0 and value == action.const
            flags.append(name if is_switch else f"{name}={in_words(redact(value))}")
    width = min(shutil.get_terminal_size().columns, 120)
    text = " ".join(["> flags that differ from the defaults:", *flags])
    return textwrap.fill(
        text, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
