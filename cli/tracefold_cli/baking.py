"""Reads the arguments of --bake."""

from __future__ import annotations

import os

import click

from tracefold_cli import paths


def values_or_files(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[object]:
    """Return a path for each FILE, and a mapping for each NAME=VALUE."""
    sources: list[object] = []
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or os.path.isfile(paths.expand_home(text)):
            sources.append(paths.expand_home(text))
        elif not name.strip() or not value.strip():
            raise click.BadParameter(f"{text!r} is not like NAME=16000, NAME=[1,2] or FILE.npz.")
        else:
            from tracefold.passes.cleanup.bake import Unparsed  # It loads onnx, which --help does without.

            sources.append({name.strip(): Unparsed(value)})
    return sources
