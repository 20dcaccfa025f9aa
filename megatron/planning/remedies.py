"""Why no layout fits, and which changes would make one fit."""

from collections.abc import Iterator
from dataclasses import replace

from megatron.errors import UsageError
from megatron.planning import Search
from megatron.planning.command import Command, layout_flags

MAX_DEVICES = 2**20


def _remedies(command: Command, search: Search) -> Iterator[str]:
    """Changes of which each is enough for some layout to fit."""
    machine, names = search.machine, sorted(search.fixed)

    def has_room_without(*freed: str) -> bool:
        fixed = {name: value for name, value in search.fixed.items() if name not in freed}
        return replace(search, fixed=fixed, accepts=lambda _: True).has_room()

    if names and has_room_without(*names):
        for freed in [[name] for name in names if has_room_without(name)] or [names]:
            yield "leave out " + " ".join(
                f for f, name in command.layout_given.items() if name in freed
            )
    if not machine.is_cpu and replace(search, fixed={**search.fixed, "offload": True}).has_room():
        yield "add --optimizer-cpu-offload"
    # Small multiples and doublings of the count, and doublings of the smallest that can be.
    counts = {start << n for start in (search.devices, search.least_devices) for n in range(21)}
    counts |= {search.devices * times for times in range(2, 8)}
    for more in sorted(counts) if machine.name != "local" else ():
        if search.devices < more <= MAX_DEVICES and replace(search, devices=more).has_room():
            yield f"use --devices {more}"
            break


def nothing_fits(command: Command, search: Search) -> UsageError:
    remedies, devices = list(_remedies(command, search)), search.devices
    if devices % (least := search.least_devices):
        cause = f"the given sizes need a multiple of {least} devices."
        remedies = remedies or [f"use --devices {-(-devices // least) * least}"]
    elif (smallest := search.smallest()) is None:
        cause = (
            f"no layout of {devices} device(s) divides the heads, the layers and the batch as the "
            "flags ask."
        )
        remedies.append("choose a --global-batch-size or a count of devices with more divisors")
    else:
        layout, memory = smallest
        cause = (
            f"nothing fits the {search.machine.usable_bytes / 2**30:.1f} GiB that a device has for "
            f"it. The smallest layout needs {memory}:\n{' '.join(layout_flags(layout))}"
        )
        remedies = remedies or ["shrink the model or --seq-length, or use more memory"]
    return UsageError(f"{cause}\nTo make it fit: {'; or '.join(remedies)}.")
