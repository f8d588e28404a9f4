"""Commands whose --help lists their flags under headings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import click

from tracefold_cli.flags import Flag, together


class GroupedCommand(click.Command):
    """`groups` maps each heading to its flags. To add a flag, put a `click.option(...)` in its group's list."""

    def __init__(self, *args: Any, groups: Mapping[str, Sequence[Flag]], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.groups = {heading: _parameters(flags) for heading, flags in groups.items()}
        for parameters in self.groups.values():
            self.params.extend(parameters)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        grouped = {parameter for parameters in self.groups.values() for parameter in parameters}
        others = [parameter for parameter in self.get_params(ctx) if parameter not in grouped]
        for heading, parameters in {**self.groups, "Other": others}.items():
            records = [option.get_help_record(ctx) for option in parameters if isinstance(option, click.Option)]
            rows = [record for record in records if record is not None]
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def _parameters(flags: Sequence[Flag]) -> list[click.Parameter]:
    """Return the parameters that these decorators declare."""

    @click.command()
    @together(*flags)
    def holder() -> None:
        """This command is never run."""

    return holder.params
