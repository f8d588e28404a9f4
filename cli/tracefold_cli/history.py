"""tracefold history"""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

import click

from tracefold import TracefoldError
from tracefold.errors import printable
from tracefold_cli import flags, terminal

if TYPE_CHECKING:
    from tracefold.promotion.history import History

_file = click.argument("file", type=flags.PATH, envvar="TRACEFOLD_HISTORY")


@click.group(short_help="Show or clear a history.")
def history() -> None:
    """Show or clear the file that `optimize --history` keeps. FILE defaults to $TRACEFOLD_HISTORY."""


def _open(file: str) -> History:
    from tracefold.promotion.history import History

    if not os.path.exists(file):
        raise TracefoldError("does not exist", file=file, hint="`tracefold optimize --history FILE` creates one.")
    return History(file)


@history.command()
@_file
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show(file: str, as_json: bool) -> None:
    """List each structure with its promoted constants and its programs."""
    from tracefold.promotion.history import VERSION

    structures = _open(file).contents()
    if as_json:
        terminal.out([json.dumps({"version": VERSION, "structures": structures}, indent=2)])
        return
    lines = []
    for entry in structures:
        promoted = ", ".join(entry["promoted"]) or "nothing"
        lines.append(f"structure {entry['structure']}  models seen: {entry['models']}  promoted: {promoted}")
        lines += ["  program {program}  {seen}  {source}: {reason}".format(**p) for p in entry["programs"]]
    terminal.out(map(printable, lines or ["The history is empty."]))


@history.command()
@_file
def clear(file: str) -> None:
    """Forget everything, so that the next model keeps its constants."""
    _open(file).clear()
    terminal.say(f"Cleared {file}")
