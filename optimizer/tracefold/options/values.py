"""The types of option values, and checks on them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from tracefold.errors import OptionError

if TYPE_CHECKING:
    import numpy.typing as npt

PathLike = str | os.PathLike[str]
ArraysLike: TypeAlias = "PathLike | Mapping[str, npt.ArrayLike]"
Patterns = str | Sequence[str]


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
