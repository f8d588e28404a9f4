"""The command group, which turns errors into messages and exit statuses."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

import tracefold
from tracefold.errors import brief
from tracefold_cli import habits, startup, terminal
from tracefold_cli.diff import diff
from tracefold_cli.evaluate import evaluate
from tracefold_cli.history import history
from tracefold_cli.inspect import inspect
from tracefold_cli.optimize import optimize
from tracefold_cli.run import run
from tracefold_cli.train import train
from tracefold_cli.verify import verify

BAD_INPUT, CHECK_FAILED, INTERRUPTED = 1, 3, 130


class _Group(click.Group):
    """The group of commands, which turns each exception into a message and an exit status."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        is_model = args[0] not in self.commands and (args[0].lower().endswith(".onnx") or os.path.isfile(args[0]))
        if is_model and not ctx.resilient_parsing:
            ctx.fail(f"No such command {args[0]!r}. To optimize it, run: tracefold optimize {args[0]} -o OUT.onnx")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with terminal.library_warnings():
                return super().invoke(ctx)
        except click.NoSuchOption as error:
            advice = habits.advice_for_flag(error.option_name)
            if advice is None or error.ctx is None or error.ctx.command is not optimize:
                raise
            raise click.UsageError(f"No such option {error.option_name!r}. {advice}", error.ctx) from error
        except tracefold.OptionError as error:
            raise click.UsageError(str(error)) from error
        except tracefold.TracefoldError as error:
            terminal.error(str(error))
            if isinstance(error, tracefold.CheckError):
                ctx.exit(CHECK_FAILED)
            ctx.exit(BAD_INPUT)
        except OSError as error:
            terminal.error(
                f"{error.filename or 'I/O failed'}: {error.strerror or error}. Check the disk and run again."
            )
            ctx.exit(BAD_INPUT)
        except ImportError as error:
            terminal.error(f"a package is missing or broken: {brief(error)}. Install it again.")
            ctx.exit(BAD_INPUT)
        except MemoryError:
            terminal.error("out of memory. Free some, or give the process a higher limit.")
            ctx.exit(BAD_INPUT)
        except KeyboardInterrupt as interrupt:
            terminal.error(str(interrupt) or "interrupted.")
            ctx.exit(INTERRUPTED)


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(tracefold.__version__, prog_name="tracefold", message="%(prog)s %(version)s")
def cli() -> None:
    """Fold, promote or copy each constant of an ONNX model.

    \b
    Examples:
      tracefold optimize model.onnx
      tracefold optimize model.onnx --train
      tracefold optimize v*.onnx --promote -o out/
      tracefold inspect model.onnx --format trace

    Exit status: 0 done, 1 bad input or I/O, 2 usage, 3 a check failed.
    """


for command in (optimize, inspect, diff, verify, run, train, evaluate, history):
    cli.add_command(command)


def main() -> None:
    startup.treat_signals_as_interrupts()
    startup.tune_for_short_run()
    terminal.tolerate_any_name(sys.stdout)
    try:
        # On Windows click would expand every argument, the patterns of --freeze too. `paths` expands only paths.
        cli(prog_name="tracefold", windows_expand_args=False)
    finally:
        startup.skip_final_collection()
