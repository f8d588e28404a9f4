"""Prints logs and dumps to standard output, and the rest to standard error. Text from a model is never markup."""

from __future__ import annotations

import errno
import io
import logging
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TextIO, cast

from tracefold.errors import printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType
    from rich.table import Table

    from tracefold.report import view

_PIPED_WIDTH = 200
_FIRST_LINES, _LAST_LINES = 14, 4  # of a shortened log
_TAG_END = 18  # Each line of the log starts with a tag of this width, in brackets.
_DIM, _RESET = "\x1b[2m", "\x1b[0m"
_stop_progress: list[Callable[[], None]] = []  # how to stop each progress bar that was started


def tolerate_any_name(stream: TextIO) -> None:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")


def _write(stream: TextIO | None, text: str) -> None:
    """Write, and go quietly on if the reader has left."""
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as failure:
        is_lost_output = stream is sys.stdout and not _reader_has_left(stream, failure)
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if is_lost_output:
            failure.filename = "standard output"
            raise


def _reader_has_left(stream: TextIO, failure: OSError) -> bool:
    """Tell a closed pipe or terminal from a failing disk."""
    if failure.errno == errno.EIO:
        return stat.S_ISCHR(os.fstat(stream.fileno()).st_mode)
    return failure.errno in (errno.EPIPE, errno.EINVAL)


class _TolerantStream:
    """Standard error for rich, whose own writes would raise once the terminal is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        _write(self._stream, text)

    def flush(self) -> None:
        """Do nothing, as each write is flushed already."""

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


def out(lines: Iterable[str]) -> None:
    while _stop_progress:  # A progress bar would draw over the text.
        stop = _stop_progress.pop()
        stop()
    _write(sys.stdout, "".join(f"{line}\n" for line in lines))


def log(lines: Iterable[str], may_shorten: bool = False) -> None:
    """Print a log. A terminal gets dimmed tags and, if a long log `may_shorten`, only its two ends."""
    shown = list(lines)
    if sys.stdout is not None and sys.stdout.isatty():
        if not os.environ.get("NO_COLOR") and os.name != "nt":
            shown = [f"{_DIM}{line[:_TAG_END]}{_RESET}{line[_TAG_END:]}" for line in shown]
        if may_shorten and len(shown) > 2 * (_FIRST_LINES + _LAST_LINES):
            left_out = len(shown) - _FIRST_LINES - _LAST_LINES
            shown[_FIRST_LINES:-_LAST_LINES] = [f"... {left_out:,} more lines; --log or a pipe gets them all"]
    out(shown)


def _stderr_is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _console() -> Console:
    from rich.console import Console

    width = None  # rich finds it out.
    if not _stderr_is_terminal() and "COLUMNS" not in os.environ:
        width = _PIPED_WIDTH
    return Console(
        file=cast("TextIO", _TolerantStream(sys.stderr)), markup=False, highlight=False, emoji=False, width=width
    )


def show(blocks: Iterable[view.Block]) -> None:
    """Print the lines and tables of a report."""
    from tracefold.report.view import Line

    for block in blocks:
        if isinstance(block, Line):
            say(block.text, style=block.style)
        else:
            _print(_table(block))


def _print(item: RenderableType) -> None:
    console = _console()
    is_table = hasattr(item, "columns")
    with console.capture() as captured:
        console.print(item, soft_wrap=not is_table)
    _write(sys.stderr, "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))


def say(*lines: str, style: str = "") -> None:
    from rich.text import Text

    _print(Text("\n".join(map(printable, lines)), style))


def error(message: str) -> None:
    say(*f"error: {message}".split("\n"), style="red")


def warning(message: str) -> None:
    say(f"warning: {message}", style="yellow")


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning(record.getMessage())


@contextmanager
def library_warnings() -> Iterator[None]:
    """Show what the library logs while it works, such as that it waits for a lock."""
    logger, handler = logging.getLogger("tracefold"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def _table(table: view.Table) -> Table:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in table.headings:
        is_numeric = heading in table.numeric
        result.add_column(Text(printable(heading)), justify="right" if is_numeric else "left", overflow="fold")
    for count, row in enumerate(table.rows, start=1):
        is_before_totals = bool(table.totals) and count == len(table.rows) - table.totals
        result.add_row(*(Text(printable(str(cell))) for cell in row), end_section=is_before_totals)
    return result


@contextmanager
def progress(enabled: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function that shows what is being done and how far it is. Only a terminal sees it."""
    if not (enabled and _stderr_is_terminal()):
        yield lambda text, done, total: None
        return
    from rich import progress as bars

    columns = [bars.SpinnerColumn(), bars.TextColumn("{task.description}", markup=False), bars.BarColumn()]
    display = bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=_console(), transient=True, redirect_stdout=False
    )
    task = display.add_task("Starting", total=None)
    _stop_progress.append(display.stop)

    def update(text: str, done: int, total: int) -> None:
        display.update(task, description=printable(text), completed=done, total=total if total > 1 else None)

    with display:
        yield update
