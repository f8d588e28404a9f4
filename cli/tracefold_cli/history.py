"""The `history` command."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from tracefold import TracefoldError
from tracefold.errors import printable
from tracefold_cli import flags, terminal

if TYPE_CHECKING:
    from tracefold.history.database import StoredHistory, StructureEntry

_file = click.argument("file", type=flags.PATH, envvar="TRACEFOLD_HISTORY")


@click.group(short_help="Show or clear a history.")
def history() -> None:
    """Show or clear the file that `optimize --history` keeps. FILE defaults to $TRACEFOLD_HISTORY."""


def _open(file: str) -> StoredHistory:
    from tracefold.history.database import StoredHistory

    if not os.path.exists(file):
        raise TracefoldError("does not exist", file=file, hint="`tracefold optimize --history FILE` creates one.")
    return StoredHistory(file)


@history.command()
@_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show(file: str, as_json: bool) -> None:
    """List each structure with its promoted constants and its programs."""
    from tracefold.history.database import VERSION

    structures = _open(file).contents()
    if as_json:
        contents = {"version": VERSION, "structures": [asdict(entry) for entry in structures]}
        terminal.out([json.dumps(contents, indent=2)])
    elif structures:
        terminal.out(printable(line) for entry in structures for line in _structure_lines(entry))
    else:
        terminal.out(["The history is empty."])


def _structure_lines(entry: StructureEntry) -> Iterator[str]:
    promoted = ", ".join(entry.promoted) or "nothing"
    yield f"structure {entry.structure}  models seen: {entry.models}  promoted: {promoted}"
    for program in entry.programs:
        yield f"  program {program.program}  {program.seen}  {program.source}: {program.reason}"


@history.command()
@_file
def clear(file: str) -> None:
    """Forget everything, so that the next model keeps its constants."""
    _open(file).clear()
    terminal.say(f"Cleared {file}")
