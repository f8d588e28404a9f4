"""Reads shapes and the sizes of named axes, in the forms that people know from other tools."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import TypeVar

from tracefold.errors import OptionError

_Value = TypeVar("_Value")

_INTEGER = r"[-+]?\d+(?:_\d+)*"
_SIZE = rf"(?:{_INTEGER}|\?|None)"
_SIZES = rf"{_SIZE}(?:(?:\s*[,xX*\N{{MULTIPLICATION SIGN}}]\s*|\s+){_SIZE})*"
_SHAPE = rf"[\[(]\s*(?:{_SIZES}\s*,?\s*)?[\])]|{_SIZES}|scalar|"
# A name takes as little as it can, so a colon is a part of it only where no value can end: `input:0:1x3`.
_NAME = r""""[^"]+"|'[^']+'|[^=:]+?(?:[=:][^,;\s]*?)??"""
_SIGN = r"\s*[=:]\s*|(?=\[)"
# A number that is followed by a sign is the next name, as in `0=1,3,1=1,8`.
_END = r"[,;\s]++(?![=:])|$"


def shapes(texts: Iterable[str]) -> dict[str, list[int]]:
    return _one_each(several_shapes(texts))


def axes(texts: Iterable[str]) -> dict[str, int]:
    return _one_each(several_axes(texts))


def batch_axes(texts: Iterable[str]) -> dict[str, int]:
    return _one_each(_assignments(texts, _INTEGER, int, "NAME=1 or A=0,B=1"))


def several_shapes(texts: Iterable[str]) -> dict[str, list[list[int]]]:
    return _assignments(texts, _SHAPE, _read_shape, "NAME=1,3,224,224 or A=1x3,B=1x8")


def several_axes(texts: Iterable[str]) -> dict[str, list[int]]:
    return _assignments(texts, _INTEGER, int, "NAME=8 or A=1,B=8")


def _assignments(
    texts: Iterable[str], value_pattern: str, read: Callable[[str], _Value], example: str
) -> dict[str, list[_Value]]:
    result: dict[str, list[_Value]] = {}
    for text in texts:
        pairs = _split(text.strip(), value_pattern)
        if not pairs:
            raise OptionError(f"{text!r} is not like {example}. `tracefold inspect MODEL -v` shows the names.")
        for name, typed in pairs:
            result.setdefault(name, []).append(read(typed))
    return result


def _one_each(assignments: dict[str, list[_Value]]) -> dict[str, _Value]:
    for name, values in assignments.items():
        if any(value != values[0] for value in values):
            raise OptionError(f"{name!r} is given two different values.")
    return {name: values[0] for name, values in assignments.items()}


def _split(text: str, value_pattern: str) -> list[tuple[str, str]]:
    """Return the names with their values, or nothing if some of the text is neither."""
    assignment = re.compile(rf"(?P<name>{_NAME})(?:{_SIGN})(?P<value>{value_pattern})(?:{_END})")
    pairs, position = [], 0
    while position < len(text):
        found = assignment.match(text, position)
        if found is None:
            return []
        pairs.append((_unquoted(found["name"].strip()), found["value"]))
        position = found.end()
    return pairs


def _unquoted(name: str) -> str:
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        return name[1:-1]
    return name


def _read_shape(text: str) -> list[int]:
    return [_read_size(size) for size in re.findall(_SIZE, text)]


def _read_size(text: str) -> int:
    if text in ("?", "None"):
        return -1  # The axis stays dynamic.
    return int(text)
