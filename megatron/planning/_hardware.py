"""Files of a GPU's data-sheet figures."""

import math
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from megatron.errors import UsageError

_FOLDER = Path(__file__).parent / "hardware"
BUILT_IN = tuple(sorted(path.stem for path in _FOLDER.glob("*.yaml")))
_MAX_BYTES, _VERSION = 2**16, 1
_SMALLEST, _LARGEST = 1e-3, 1e6


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The fields of a file. docs/planning.md says what they mean."""

    version: int = _VERSION
    tflops: float
    fp32_tflops: float | None = None
    memory_gib: float
    memory_gb_per_second: float
    devices_per_host: int
    link_gb_per_second: float
    network_gb_per_second: float
    host_gb_per_second: float = 32.0
    sustained_share: float = 0.84
    unfused_attention: bool = False


_FIELDS = {field.name: field for field in fields(Hardware)}


def read_hardware(name: str) -> Hardware:
    """A built-in file, or the user's own."""
    path = _FOLDER / f"{name.lower()}.yaml" if name.lower() in BUILT_IN else Path(name)
    values: dict[str, Any] = {}
    for key, text, line in _entries(path):
        where = f"{name}, line {line}"
        if key not in _FIELDS:
            nearest = get_close_matches(key, _FIELDS, n=1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(_FIELDS)}."
            raise UsageError(f"{where}: there is no field {key[:40]!r}.\n{remedy}")
        if key in values:
            raise UsageError(f"{where}: {key} is given twice.\nKeep one of them.")
        values[key] = _value(key, text, where)
    if values.get("version", _VERSION) != _VERSION:
        raise UsageError(f"{name} is of version {values['version']}.\nUpgrade this package.")
    required = (key for key, field in _FIELDS.items() if field.default is MISSING)
    if missing := [key for key in required if key not in values]:
        raise UsageError(
            f"{name} lacks {', '.join(missing)}.\nFor an example, see {_FOLDER / 'h100.yaml'}."
        )
    return Hardware(**values)


def _entries(path: Path) -> list[tuple[str, str, int]]:
    """Names, values and lines. Values stay text, since YAML takes 010 for 8 and 1e3 for a word."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read --hardware {path}: {error.strerror}.\n"
            f"Give {', '.join(BUILT_IN)}, local, or the path of a hardware file."
        ) from None
    form = "A hardware file is UTF-8 YAML or JSON, with lines such as `tflops: 312`."
    if len(content) > _MAX_BYTES:
        raise UsageError(f"{path} is over {_MAX_BYTES // 1024} KiB.\n{form}")
    if content.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        content = content.replace(b"\t", b" ")  # which JSON allows, and YAML does not
    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}," if mark else ""
        raise UsageError(f"{path}{where} cannot be parsed.\n{form}") from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else None
    if pairs is None or not all(isinstance(n, yaml.ScalarNode) for pair in pairs for n in pair):
        raise UsageError(f"{path} is not a flat list of fields.\n{form}")
    return [(key.value, value.value, key.start_mark.line + 1) for key, value in pairs]


def _value(key: str, text: str, where: str) -> float | bool:
    kind, number = _FIELDS[key].type, math.nan
    with suppress(ValueError):
        number = float(text)
    if kind is bool:
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        wanted = "true or false"
    elif kind is int:
        if 1 <= number <= _LARGEST and number.is_integer():
            return int(number)
        wanted = "a whole number above 0"
    else:
        largest = 1 if key == "sustained_share" else _LARGEST
        if _SMALLEST <= number <= largest:
            return number
        wanted = f"a number from {_SMALLEST} to {largest:.0f}, with no unit and no comma"
    raise UsageError(f"{where}: {key} is {text[:40]!r}.\nWrite {wanted}.")
