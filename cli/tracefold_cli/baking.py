"""Reads the values of --bake."""

from __future__ import annotations

import ast
import os
import re

import click

from tracefold_cli import paths

_WORDS = {"true": "True", "false": "False", "inf": "1e999", "infinity": "1e999"}


def values_or_files(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[object]:
    sources: list[object] = []
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or os.path.isfile(paths.expand_home(text)):
            sources.append(paths.expand_home(text))
        elif not name.strip() or not value.strip():
            raise click.BadParameter(f"{text!r} is not like NAME=16000, NAME=[1,2] or FILE.npz.")
        else:
            sources.append({name.strip(): _read_value(value.strip())})
    return sources


def _read_value(text: str) -> object:
    """Anything but numbers, truth values and lists of them is text."""
    literal = (
        text if text[0] in "'\"" else re.sub(r"[A-Za-z]+", lambda word: _WORDS.get(word[0].lower(), word[0]), text)
    )
    try:
        return ast.literal_eval(literal)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
