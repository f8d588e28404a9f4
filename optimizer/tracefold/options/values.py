"""The types of option values, and checks on them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from tracefold.errors import OptionError

PathLike = str | os.PathLike[str]
ArraysLike = PathLike | Mapping[str, Any]  # a file of arrays, or arrays by name
Patterns = str | Sequence[str]
FeedsFormat = Literal["npz", "safetensors", "adapter"]


def parse_size(size: int | str) -> int:
    """Read a number of bytes. KB, MB and GB are powers of 1000; KiB and a bare K, and so on, of 1024."""
    text = re.sub(r"(?<=\d)[_,](?=\d{3}(\D|$))", "", str(size).strip().lower())
    found = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?", text)
    if not found:
        raise OptionError(f"{size!r} is not a size", hint="Write it like 4096, 10MB or '10 MiB'.")
    number, prefix, unit = found.groups()
    return int(float(number) * (1000 if unit == "b" else 1024) ** ("kmgt".index(prefix) + 1 if prefix else 0))


def listed(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def comma_lists(texts: Sequence[str]) -> list[str]:
    """Return the words of some lists, which have commas or spaces between them."""
    return [word for text in texts for word in re.split(r"[,\s]+", text) if word]


def array_sets(given: ArraysLike | Sequence[ArraysLike] | None) -> list[ArraysLike]:
    """Return a list of the sets of arrays that an option names, which may be one or several."""
    if isinstance(given, Mapping | str | os.PathLike):
        return [given]
    return list(given or ())


def expand_home(path: str) -> str:
    """Expand `~` where the shell has not: on Windows, in quotes, and after `--output=`."""
    if os.path.lexists(path):
        return path
    if os.name == "nt":  # as click does there, for cmd and PowerShell
        path = os.path.expandvars(path)
    return os.path.expanduser(path)


def check(holds: bool, problem: str, hint: str = "") -> None:
    if not holds:
        raise OptionError(problem, hint=hint)


def check_range(name: str, value: float | None, least: float, most: float = math.inf, above: bool = False) -> None:
    if value is not None:
        wanted = f"{'above' if above else 'at least'} {least:g}" + (f" and at most {most:g}" if most < math.inf else "")
        fits = math.isfinite(value) and least <= value <= most and not (above and value == least)
        check(fits, f"{flag(name)} must be {wanted}, not {value}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
