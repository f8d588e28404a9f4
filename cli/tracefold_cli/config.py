"""Reads options from a TOML file."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

import click

from tracefold.errors import OptionError, TracefoldError, suggest, unreadable
from tracefold_cli import flags


def config_flag() -> flags.Flag:
    text = "Read options from this file. Its keys are the long flags, and the command line wins."
    details: dict[str, Any] = {"type": flags.PATH, "is_eager": True, "expose_value": False, "callback": _load}
    return flags.Flag(["--config"], metavar="FILE.toml", help=text, **details)


def _load(ctx: click.Context, param: click.Parameter, path: str | None) -> None:
    """Make a file's values the command's defaults, as the texts that a user would type."""
    if path is None:
        return
    options = [each for each in ctx.command.params if isinstance(each, flags.Flag) and each is not param]
    by_key = {name[2:]: each for each in options for name in (*each.opts, *each.secondary_opts) if name[:2] == "--"}
    ctx.default_map = {}
    for typed, value in _read(path).items():
        key = typed.lower().replace("_", "-").lstrip("-")
        if key not in by_key:
            raise OptionError(f"{ctx.info_name} has no option {typed!r}", file=path, hint=suggest(key, by_key))
        option = by_key[key]
        if option.name in ctx.default_map:
            raise OptionError(f"sets {option.opts[-1]} twice", file=path, hint="Keep one of the two.")
        try:
            ctx.default_map[str(option.name)] = _value(ctx, option, f"--{key}", value)
        except click.BadParameter as error:
            raise OptionError(f"{typed}: {error.message}", file=path) from error


def _read(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unreadable(path, error) from error
    except ValueError as error:
        hint = "Save it as UTF-8, with lines like `opset = 21` or `report = 'out\\report.md'`."
        raise TracefoldError(f"is not TOML: {error}", file=path, hint=hint) from error


def _value(ctx: click.Context, option: flags.Flag, spelled: str, value: object) -> object:
    if option.is_flag:
        return click.BOOL.convert(str(value), option, ctx) != (spelled in option.secondary_opts)
    if isinstance(value, dict):  # dim = { batch = 1 }
        value = [f"{name}={item}" for name, item in value.items()]
    if isinstance(value, list) and not option.multiple:
        raise click.BadParameter("it takes one value.")
    texts = list(map(str, value if isinstance(value, list) else [value]))
    result = texts if option.multiple else texts[0]
    option.process_value(ctx, result)  # A wrong value is blamed on the file.
    return result
