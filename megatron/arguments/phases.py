"""Pointing `--load`, `--save` and `--bert-load` at the folders of the right phases."""

from argparse import Namespace
from pathlib import Path

from megatron.errors import UsageError
from megatron.storage.phases import has_saves, newest_phase, phase_folder


def choose_phase_folders(args: Namespace) -> None:
    if args.bert_load:
        args.bert_load = newest_phase(args.bert_load)
    if args.load:
        args.load = newest_phase(args.load, up_to=args.phase)
    if args.phase is None:
        return
    if args.phase > 1 and not args.load:
        raise UsageError(
            f"--phase {args.phase} needs --load.\nName the folder of the phase before it."
        )
    if args.save and args.load:
        args.save = phase_folder(args.save, args.phase)
        # The same command must resume this phase, though `--load` still names where it began.
        if has_saves(Path(args.save)) and not _is_chosen_start(args):
            args.load = args.save


def _is_chosen_start(args: Namespace) -> bool:
    """Whether the flags ask to start this phase again, or to go back within it."""
    load = Path(args.load).resolve()
    within = Path(args.save).resolve() in (load, load.parent)
    return args.finetune or args.ckpt_step is not None or within
