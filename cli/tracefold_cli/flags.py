"""Makes click's options of the library's declarations, and declares those that only the commands have."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_origin

import click

from tracefold import OptionError
from tracefold.options import flag
from tracefold.options.chosen import options_of
from tracefold.options.declaration import Option
from tracefold.pipeline import option_groups
from tracefold_cli import paths

PATH = paths.UserPath()


class Flag(click.Option):
    """An option with what the help and the manual say of it."""

    def __init__(
        self,
        names: Sequence[str],
        heading: str = "Output",
        default_text: str = "",
        spelling: str = "",
        **details: Any,
    ) -> None:
        super().__init__(names, **details)
        self.heading, self.default_text = heading, default_text
        self.spelling = spelling or " ".join([", ".join(self.opts), self.metavar or ""]).strip()


own = partial(click.option, cls=Flag)
models = click.argument(
    "models", nargs=-1, required=True, type=PATH, metavar="MODEL...", callback=paths.expand_patterns
)
quiet = own("-q", "--quiet", is_flag=True, help="Print only errors and warnings.")
data_paths = partial(own, multiple=True, type=PATH, metavar="PATH", callback=paths.expand_patterns, heading="Data")
data = data_paths(
    "--data", required=True, help="A table of texts, a folder of pictures by class, or arrays in .npz or .npy files."
)
report = own(
    "--report",
    type=PATH,
    metavar="FILE",
    help="Where the report goes. A name that ends in .md gets Markdown, and one in .html a web page.",
    default_text="beside the output",
)


def declared_flags(command: str) -> list[Flag]:
    """Return a flag for each option that the library declares for a command. One that is not typed gives None."""
    return list(map(_flag_of, options_of(command, option_groups()).values()))


def typed(values: dict[str, Any]) -> dict[str, Any]:
    """Return those of a command's values that the user gave."""
    return {name: value for name, value in values.items() if value is not None and value != ()}


def _flag_of(option: Option) -> Flag:
    name, origins = flag(option.name), [get_origin(kind) or kind for kind in option.types]
    make = partial(
        Flag,
        help=option.help,
        heading=option.heading,
        default_text=option.default_text or _default_text(option.default),
        hidden=option.is_hidden,
    )
    if bool in origins:  # Every switch has a --no- form, so that a command line can override a configuration.
        spelling = name if option.default is False else f"{name}, --no-{name[2:]}"
        return make([f"{name}/--no-{name[2:]}"], default=None, spelling=spelling)
    if option.parse is not None:
        return make([name], metavar=option.metavar, multiple=True, callback=partial(_parsed, option.parse))
    kind: Any = next((kind for kind in (str, int, float) if kind in origins), str)
    if option.choices:
        kind = click.Choice(option.choices, case_sensitive=False)
    elif os.PathLike in origins:
        kind = PATH
    return make([name], metavar=option.metavar or "|".join(option.choices), type=kind, multiple=Sequence in origins)


def _default_text(default: object) -> str:
    if default is True:
        return "on"
    return f"{default:g}" if isinstance(default, int | float) and default else str(default or "")


def _parsed(parse: Callable[[Sequence[str]], object], ctx: click.Context, _: object, texts: Sequence[str]) -> object:
    try:
        return parse(texts) if texts else None
    except OptionError as error:
        raise click.BadParameter(str(error)) from error
