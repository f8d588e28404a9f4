"""Expands `~` and patterns in paths where the shell has not: on Windows, in quotes, and after `--output=`."""

from __future__ import annotations

import glob
import os
from typing import Any

import click

from tracefold.options.values import expand_home


class UserPath(click.Path):
    """A path with `~` expanded. It is checked where it is opened, so that a missing file is no usage error."""

    def __init__(self) -> None:
        super().__init__(readable=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        path = expand_home(os.fspath(value))
        if os.name == "nt" and ("*" in path or "?" in path):  # No file there has such a name.
            matches = _matches(path)
            if len(matches) == 1:
                return matches[0]
        return path


def expand_patterns(ctx: click.Context, param: click.Parameter, paths: tuple[str, ...]) -> tuple[str, ...]:
    """Return the paths with patterns expanded. One that matches nothing stays, and is reported as a missing file."""
    expanded: list[str] = []
    for path in paths:
        if not os.path.lexists(path) and (matches := _matches(path)):
            expanded += matches
        else:
            expanded.append(path)
    return tuple(expanded)


def _matches(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern, recursive=True))
