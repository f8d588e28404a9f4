"""Flags that several commands share, and values as people type them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from tracefold import OptionError
from tracefold.options import Loss, Optimizer, parse_size
from tracefold_cli import paths

_Command = TypeVar("_Command", bound=Callable[..., Any])
PATH = paths.UserPath()


def together(*decorators: Callable[[Any], Any]) -> Callable[[_Command], _Command]:
    def apply(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def globs(name: str, text: str) -> Callable[[Any], Any]:
    return click.option(name, multiple=True, metavar="GLOB", help=text)


def size(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except OptionError as error:
        raise click.BadParameter(str(error)) from error


def comma_lists(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for text in texts for word in re.split(r"[,\s]+", text) if word)


def choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


models = click.argument(
    "models", nargs=-1, required=True, type=PATH, metavar="MODEL...", callback=paths.expand_patterns
)
quiet = click.option("-q", "--quiet", is_flag=True, help="Print only errors and warnings.")
promote_input = globs("--promote-input", "Make inputs of the constants with these names.")
keep_tied = globs("--keep-tied", "Keep these shared constants shared.")
inputs = click.option("--inputs", type=PATH, metavar="FILE.npz", help="Inputs by name.  [default: generated]")
tolerances = together(
    click.option(
        "--rtol", type=float, help="Error allowed, relative to an output's largest value.  [default: by type]"
    ),
    click.option("--atol", type=float, default=0.0, help="Absolute error allowed on top of that."),
)
objective = together(
    click.option("--loss", type=choice(Loss), default="mse", show_default=True, help="`output` takes the model's own."),
    click.option("--output-name", metavar="NAME", help="The output that the loss reads.  [default: the first]"),
    globs("--trainable", "Train only these constants."),
    globs("--freeze", "Do not train these constants."),
)
update = together(
    click.option(
        "--optimizer", type=choice(Optimizer), default="sgd", show_default=True, help="`none` gives gradients."
    ),
    click.option("--lr", type=float, help="The first step size.  [default: 0.01 for sgd, else 0.001]"),
    click.option("--lr-decay", type=float, default=1.0, help="Multiply the step size by this after each step."),
    click.option("--momentum", type=float, default=0.0, help="Momentum for sgd."),
    click.option("--weight-decay", type=float, help="[default: 0.01 for adamw, else 0]"),
    click.option("--clip-norm", type=float, help="Clip gradients to this global norm."),
)
