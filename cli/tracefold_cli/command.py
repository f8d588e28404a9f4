"""A command whose options come from the library's declarations, with a short help and a full one."""

from __future__ import annotations

from typing import Any

import click

from tracefold_cli import config, flags

HEADINGS = ["Output", "Data", "Folding", "Cleanup", "Sizes", "Promotion", "Backend", "The run", "Training"]


class Command(click.Command):
    """A command with two helps: `-h` shows the `common` flags on one screen, and `--help` all under headings."""

    def __init__(self, name: str, common: str = "", **details: Any) -> None:
        super().__init__(name, **details, context_settings={"help_option_names": ["--help"]})
        self._common = common.split()
        short_help = click.Option(["-h"], is_flag=True, is_eager=True, expose_value=False, callback=self._short_help)
        self.params += [config.config_flag(), *flags.declared_flags(name), short_help]

    def flags_by_heading(self) -> dict[str, list[flags.Flag]]:
        found = [each for each in self.params if isinstance(each, flags.Flag)]
        headings = dict.fromkeys([*HEADINGS, *(each.heading for each in found)])
        return {title: group for title in headings if (group := [each for each in found if each.heading == title])}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, group in self.flags_by_heading().items():
            with formatter.section(heading):
                formatter.write_dl([(each.spelling, _full_text(each)) for each in group if not each.hidden])
        with formatter.section("Help"):
            formatter.write_dl([("-h", "Show the common options."), ("--help", "Show this page.")])

    def _short_help(self, ctx: click.Context, param: click.Parameter, is_asked: bool) -> None:
        if not is_asked or ctx.resilient_parsing:
            return
        formatter = ctx.make_formatter()
        self.format_usage(ctx, formatter)
        formatter.write(f"\n  {self.short_help}\n")
        options = [each for group in self.flags_by_heading().values() for each in group]
        shown = [each for each in options if not self._common or each.opts[0] in self._common]
        with formatter.section("Options"):
            formatter.write_dl([(each.spelling, f"{str(each.help).partition('. ')[0].rstrip('.')}.") for each in shown])
        formatter.write(f"\n`{ctx.command_path} --help` shows examples and all {len(options)} options.")
        click.echo(formatter.getvalue())
        ctx.exit()


def _full_text(option: flags.Flag) -> str:
    return f"{option.help}  [default: {option.default_text}]" if option.default_text else str(option.help)
