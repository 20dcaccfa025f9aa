"""Which save a command goes on from.

Every save records its run's origin: the flags that said what the run began from. While `--save`
holds nothing, those flags are followed. After that, a command is one of four kinds:

- A restart has the run's origin and training flags, and goes on from the run's newest save.
- A resume gives the `--save` folder to `--load`. It goes on too, and may change the flags.
- A branch names another save or skipped range in that folder, and becomes the run's new origin.
- Any other would begin a second run in the folder, and is refused.
"""

import os
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch.distributed as dist

from megatron.arguments.differences import changed_training_flags, plain
from megatron.arguments.flag import in_words, spell
from megatron.arguments.groups import PRECISION
from megatron.arguments.stored import FIRST_WEIGHTS, named_source
from megatron.data.data_path import numbers_and_names
from megatron.distributed.collectives import from_rank
from megatron.errors import UsageError
from megatron.run.state import RunState
from megatron.runtime.console import print_rank_0
from megatron.storage import folders, open_folder, publishing
from megatron.storage.checkpoint import DamagedCheckpointError
from megatron.storage.folders import CheckpointStep, is_same_folder, iteration_of

T = TypeVar("T")
Origin = dict[str, Any]

SKIPPED = "skip_train_iteration_range"
_BRANCH_POINT = {"load", "ckpt_step", SKIPPED}
_DROPS = ("no_load_optim", "no_load_optimizer_state", "no_load_lr_scheduler")


@dataclass(frozen=True)
class Start:
    """What to load. With no `root`, the run starts from random weights."""

    root: str | None
    flag: str = "--load"
    """How the user named `root`."""
    step: CheckpointStep = None
    weights_only: bool = False
    is_restart: bool = False
    """Whether this very command wrote the save, so that what it drops has been dropped before."""
    is_named: bool = False
    """Whether the user chose one save, and not the newest of a run."""
    teacher_save: str | None = None
    """The save of `--distill-teacher` that the run has learned from so far."""
    if_other_data: str | None = None
    """The refusal that is due unless the train data in its new folder turns out to be the run's."""


def choose_start(run: RunState) -> Start:
    """Take the `--save` folder for this run, or refuse. All ranks call this together.

    The run has one origin, so later calls only follow the flags.
    """
    args, saves = run.args, run.saves
    if not args.save or saves.run_origin is not None:
        return named_start(args)
    start, saves.run_origin = on_first_rank(lambda: _take_folder(args, Path(args.save)))
    saves.flags_at_start = {name: plain(value) for name, value in vars(args).items()}
    saves.distill_teacher_save = start.teacher_save
    run.data.refusal_of_other_data = start.if_other_data
    return start


def named_start(args: Namespace) -> Start:
    """What the flags name, whatever `--save` holds. All ranks call this together."""
    if all(getattr(args, dest) is None for dest in ("load", *FIRST_WEIGHTS)):
        return Start(None)
    return on_first_rank(lambda: _named_start(args))


def on_first_rank(look: Callable[[], T]) -> T:
    """Let one rank look at the file system, and give all its answer or its refusal."""
    answer: T | UsageError | None = None
    if dist.get_rank() == 0:
        try:
            answer = look()
        except UsageError as error:
            answer = error
    answer = from_rank(0, answer)
    if isinstance(answer, UsageError):
        raise answer
    return cast(T, answer)


def recorded_origin(saved: Mapping[str, Any]) -> Origin:
    # Before origins were recorded, a `--pretrained-checkpoint` could only be a script's own flag.
    return saved.get("run_origin") or _origin_in({**saved, "pretrained_checkpoint": None})


def _named_start(args: Namespace) -> Start:
    dest, root, step = named_source(args)
    weights_only = args.finetune or dest != "load"
    if root and folders.holds_checkpoint(root, step):
        is_named = step is not None or folders.is_single_save(Path(root))
        return Start(root, spell(dest), step, weights_only, is_named=is_named)
    if args.finetune or (args.phase or 1) > 1:
        cause = "--finetune" if args.finetune else f"--phase {args.phase}"
        raise folders.no_checkpoint(f"{cause} needs weights, and {spell(dest)} {root}")
    if weights_only:
        raise folders.no_checkpoint(f"{spell(dest)} {root}")
    if root is None or is_same_folder(root, args.save):
        return Start(None)
    raise UsageError(
        f"--load {root} holds no checkpoint.\nCheck the path. To start from random weights, remove "
        "--load, or give it the --save folder."
    )


def _take_folder(args: Namespace, root: Path) -> tuple[Start, Origin]:
    # A run within a save would hide that from its readers, and be pruned along with it.
    around = [path for path in root.resolve().parents if iteration_of(path) is not None]
    for path in () if folders.saved_folders(root) else (root.resolve(), *around):
        if any(path.glob("mp_rank_*")):
            raise UsageError(
                f"--save {root} would write into the checkpoint {path}.\n"
                f"Save to its run's folder, {path.parent}, or to a new one."
            )
    publishing.lock_folder(root)
    start, origin = _go_on_or_begin(args, root)
    later = Path(folders.newest_phase(str(folders.run_folder(root))))
    phase = folders.phase_of_folder(later)
    if phase > folders.phase_of_folder(root) and not start.is_restart:
        raise UsageError(
            f"{later} is of phase {phase}, and this run is phase {args.phase or 1}, with other "
            f"flags than those that led there.\nAdd --phase {phase} to resume that, or save to "
            "another folder."
        )
    return start, origin


def _go_on_or_begin(args: Namespace, root: Path) -> tuple[Start, Origin]:
    asked = _origin_in(vars(args))
    loads_root = is_same_folder(args.load, root)
    is_resume = loads_root and args.ckpt_step is None and not args.finetune
    is_within = loads_root or _is_save_in(args.load, root)

    # Only a resume follows the tracker, which people edit in order to go back.
    saves = _tracked_saves(root) if is_resume else folders.current_saves(root)
    if not saves or (iteration := iteration_of(saves[0])) is None:
        if saves and not is_within:
            raise _another_run(args, [f"{saves[0]} is not this command's"])
        return _named_start(args), asked

    newest = _first_readable(saves, args)
    origin = _origin_to_compare(newest["args"], asked, is_within, args)
    differences = _differences(origin, asked, args)
    # Within its own folder a run needs no first weights, but others would mean another run.
    if is_within and (other := differences.pop("first_weights", None)) and asked["first_weights"]:
        raise _another_run(args, [other])
    if is_resume:
        passed = [pair for pair in origin[SKIPPED] if pair[1] <= newest["iteration"]]
        origin = origin | {SKIPPED: asked[SKIPPED] or passed}
        origin |= {name: True for name in _DROPS if asked[name]}
        start = _resume(args, newest["args"])
    elif is_within and not args.finetune and differences.keys() & _BRANCH_POINT:
        first_weights = origin["first_weights"] or origin["load"]
        return _named_start(args), asked | {"first_weights": first_weights}
    else:
        start = _restart(args, newest["args"], differences)
    _mend_tracker(root, iteration)
    return start, origin


def _resume(args: Namespace, saved: Mapping[str, Any]) -> Start:
    """A resume that changes no flag is a restart too."""
    changes, moved = _changed_flags(args, saved)
    before, once = saved.get("flags_at_start", saved), (*_DROPS, "no_save_optim")
    is_restart = not changes and all(bool(before.get(n)) == bool(getattr(args, n)) for n in once)
    teacher = None if "distill_teacher" in changes else saved.get("distill_teacher_save")
    start = Start(args.save, is_restart=is_restart, teacher_save=teacher)
    if moved and is_restart and (drops := [name for name in _DROPS if getattr(args, name)]):
        refusal = (
            f"{spell(drops[0])} has acted before, and the data is new: {moved[0]}.\n"
            "Remove that flag. To let it act again, save to another folder."
        )
        return replace(start, if_other_data=refusal)
    return start


def _restart(args: Namespace, saved: Mapping[str, Any], differences: Mapping[str, str]) -> Start:
    changes, moved = _changed_flags(args, saved)
    changes.pop(SKIPPED, None)  # It is part of the origin.
    if differences or changes:
        raise _another_run(args, [*differences.values(), *changes.values()])
    teacher = saved.get("distill_teacher_save")
    refusal = str(_another_run(args, moved)) if moved else None
    return Start(args.save, is_restart=True, teacher_save=teacher, if_other_data=refusal)


def _changed_flags(args: Namespace, saved: Mapping[str, Any]) -> tuple[dict[str, str], list[str]]:
    """A clause for each training flag that differs, and apart those on data that may have moved."""
    before = saved.get("flags_at_start", saved)
    changes = changed_training_flags(before, args)
    for flag in PRECISION.flags:  # Like the layout, these follow the machine that a job gets.
        changes.pop(flag.dest, None)
    # Jobs often copy their data to a disk of their own, so its content must decide.
    is_known = (saved.get("data_fingerprints") or {}).get("train")
    moved = [
        changes.pop(dest)
        for dest in changes.keys() & {"data_path", "train_data_path"}
        if is_known and numbers_and_names(before[dest]) == numbers_and_names(getattr(args, dest))
    ]
    return changes, moved


def _is_save_in(load: str | None, root: Path) -> bool:
    path = Path(load or "").resolve()
    is_save = iteration_of(path) is not None or path.name == folders.RELEASE
    return bool(load) and is_save and is_same_folder(path.parent, root)


def _tracked_saves(root: Path) -> list[Path]:
    """The save that the tracker names and those before it, or all if it names none."""
    try:
        tracked = folders.find_save(root)
    except DamagedCheckpointError:
        return folders.current_saves(root)
    return [tracked, *folders.fallbacks(root)] if tracked else []


def _first_readable(saves: Sequence[Path], args: Namespace) -> dict[str, Any]:
    problems = []
    for folder in saves:
        try:
            with open_folder(folder, False, args.num_attention_heads) as checkpoint:
                return checkpoint.metadata
        except DamagedCheckpointError as error:  # Loading reports it, if one is whole.
            problems.append(str(error).splitlines()[0])
    remedy = f"There is no whole checkpoint in {args.save}. Restore one from a copy."
    raise DamagedCheckpointError("\n".join([*problems, remedy]))


def _mend_tracker(root: Path, iteration: int) -> None:
    """Loading reads the tracker, and so do the tools if the run has no step left to save."""
    with suppress(DamagedCheckpointError):
        if folders.read_tracker(root) == iteration:
            return
    print_rank_0(f"note: {folders.tracker_path(root)} did not name {iteration}, and does now.")
    publishing.write_tracker(root, iteration)


def _origin_in(flags: Mapping[str, Any]) -> Origin:
    """The origin that a command's flags state. Those of an old save may lack any of them."""
    for overrides in ("sources_as_given", "displaced_defaults"):
        flags = {**flags, **(flags.get(overrides) or {})}
    weights = next(filter(None, map(flags.get, FIRST_WEIGHTS)), None)
    load, weights, save = (
        os.path.realpath(path) if path else None
        for path in (flags.get("load"), weights, flags.get("save"))
    )
    step = flags.get("ckpt_step")
    if load and folders.ITERATION_NAME.fullmatch(Path(load).name):
        load, step = str(Path(load).parent), iteration_of(Path(load))
    elif load == save and step is None and not flags.get("finetune"):
        load = None  # The folder was empty when the run began.
    origin = {"load": load, "ckpt_step": step, "first_weights": weights, "save": save}
    origin[SKIPPED] = sorted(map(list, flags.get(SKIPPED) or ()))
    return origin | {name: bool(flags.get(name)) for name in ("finetune", *_DROPS)}


def _origin_to_compare(
    saved: Mapping[str, Any], asked: Origin, is_within: bool, args: Namespace
) -> Origin:
    origin = recorded_origin(saved)
    if "run_origin" in saved or origin["load"] or not saved.get("load"):
        return origin
    # A job that resumed, and that recorded no origin, has left no trace of where its run began.
    if is_within:
        return origin | {"first_weights": asked["first_weights"]}
    return asked if args.phase else origin


def _differences(origin: Origin, asked: Origin, args: Namespace) -> dict[str, str]:
    """For each part of the origin that differs, a clause that names the flag and both values."""
    same = {name for name in origin if origin[name] == asked[name]} | {"save"}
    same |= {
        name for name in ("load", "first_weights") if _is_same_source(origin, name, asked, name)
    }
    # `--load X --finetune` and `--pretrained-checkpoint X` name the same first weights.
    if not origin["first_weights"] and _is_same_source(origin, "load", asked, "first_weights"):
        same.add("first_weights")
    weights_flag = "bert_load" if args.bert_load else "pretrained_checkpoint"
    return {
        name: f"{spell(weights_flag if name == 'first_weights' else name)} was "
        f"{_words(origin[name])}, and is {_words(asked[name])}"
        for name in origin
        if name not in same
    }


def _is_same_source(origin: Origin, name: str, asked: Origin, asked_name: str) -> bool:
    """The same folder, or one that has been moved along with the `--save` folder."""
    before, now = origin[name], asked[asked_name]
    if not (before and now and origin["save"]):
        return False
    moved = os.path.join(asked["save"], os.path.relpath(before, origin["save"]))
    return now in (before, os.path.normpath(moved))


def _words(value: Any) -> str:
    if isinstance(value, list):
        value = [f"{first}-{last}" for first, last in value] or None
    return in_words(value)


def _another_run(args: Namespace, differences: Sequence[str]) -> UsageError:
    return UsageError(
        f"--save {args.save} holds another run: {'; '.join(differences)}.\n"
        f"Save to another folder. To go on with that run under these flags, give --load "
        f"{args.save}, without --ckpt-step, --finetune or other first weights."
    )
