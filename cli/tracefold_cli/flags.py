"""Flags that several commands share, and values as people type them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from tracefold import OptionError
from tracefold.options import Loss, Optimizer, Pool, parse_size
from tracefold_cli import paths, shapes

_Command = TypeVar("_Command", bound=Callable[..., Any])
Flag = Callable[[Any], Any]  # a decorator, as `click.option` returns one
PATH = paths.UserPath()


def together(*decorators: Flag) -> Callable[[_Command], _Command]:
    """Return one decorator that declares all of these flags, in this order."""

    def apply(command: _Command) -> _Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def globs(name: str, description: str) -> Flag:
    return click.option(name, multiple=True, metavar="GLOB", help=description)


def size(ctx: click.Context, param: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    try:
        return parse_size(text)
    except OptionError as error:
        raise click.BadParameter(str(error)) from error


def comma_lists(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(word for text in texts for word in re.split(r"[,\s]+", text) if word)


def choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


models = click.argument(
    "models", nargs=-1, required=True, type=PATH, metavar="MODEL...", callback=paths.expand_patterns
)
keep_metadata = click.option("--keep-metadata", is_flag=True, help="Keep stack traces and source paths in the model.")
quiet = click.option("-q", "--quiet", is_flag=True, help="Print only errors and warnings.")
report = click.option("--report", type=PATH, metavar="FILE", help="Where the report goes; .md gives Markdown.")
promote_input = globs("--promote-input", "Make inputs of the constants with these names.")
keep_tied = globs("--keep-tied", "Keep these shared constants shared.")
inputs = click.option(
    "--inputs", type=PATH, metavar="FILE.npz", help="The inputs to run on, by name.  [default: generated]"
)
verification = together(
    click.option(
        "--inputs",
        type=PATH,
        multiple=True,
        metavar="FILE.npz",
        help="Inputs to run on, by name; any that it lacks are generated. May be repeated.",
    ),
    click.option(
        "--test-shape",
        multiple=True,
        metavar="NAME=1,3,640,640",
        callback=shapes.several_shapes,
        help="Also try an input at this shape. The model stays dynamic.",
    ),
    click.option(
        "--test-dim",
        multiple=True,
        metavar="NAME=512",
        callback=shapes.several_axes,
        help="Also try a named axis at this size. The model stays dynamic.",
    ),
    click.option("--custom-ops", type=PATH, metavar="LIBRARY", help="Load this library of ops into onnxruntime."),
    click.option(
        "--rtol",
        type=float,
        help="Error allowed, relative to an output's largest value.  [default: by type, for each element]",
    ),
    click.option("--atol", type=float, default=0.0, help="Absolute error allowed on top of that."),
)
objective = together(
    click.option(
        "--loss",
        type=choice(Loss),
        help="The loss to minimize; `output` is the model's own.  [default: mse, or cross-entropy with --head]",
    ),
    click.option(
        "--shift-labels/--no-shift-labels",
        default=None,
        help="Predict the next token.  [default: in `train`, if the target equals the tokens]",
    ),
    click.option("--learn-padding", is_flag=True, help="Also train on masked positions, and a table's row of zeros."),
    click.option(
        "--class-axis", type=int, default=-1, metavar="N", help="The output's axis of classes.  [default: last]"
    ),
    click.option("--output-name", metavar="NAME", help="The output that the loss reads.  [default: the first]"),
    globs("--trainable", "Train only these constants."),
    globs("--freeze", "Do not train these constants."),
)
tuning = together(
    click.option("--head", type=int, metavar="N", help="Give the model a new last layer with N classes."),
    click.option("--head-at", metavar="VALUE", help="Put the head on this inner value."),
    click.option("--pool", type=choice(Pool), help="Reduce a sequence or a feature map before the head."),
    click.option("--lora", type=int, metavar="RANK", help="Freeze the model, and train factors beside its matrices."),
    click.option("--lora-alpha", type=float, metavar="X", help="Scale the factors by X / RANK.  [default: RANK]"),
    globs("--lora-target", "Give factors only to these matrices."),
    click.option("--update-statistics", is_flag=True, help="Let BatchNormalization learn its mean and variance."),
    click.option("--seed", type=int, default=0, metavar="N", help="Seeds new weights, shuffling and dropout."),
)
update = together(
    click.option(
        "--optimizer",
        type=choice(Optimizer),
        default="sgd",
        show_default=True,
        help="How the parameters are updated; `none` only computes gradients.",
    ),
    click.option("--lr", type=float, help="The first step size.  [default: 0.01 for sgd, else 0.001]"),
    click.option("--lr-decay", type=float, default=1.0, help="Multiply the step size by this after each step."),
    click.option("--momentum", type=float, default=0.0, help="Momentum for sgd."),
    click.option(
        "--weight-decay",
        type=float,
        help="How strongly the parameters are pulled toward zero.  [default: 0.01 for adamw, else 0]",
    ),
    click.option("--clip-norm", type=float, help="Clip gradients to this global norm."),
)
