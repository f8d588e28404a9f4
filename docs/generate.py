"""Writes the pages of the reference that come from the source's declarations. `make docs` runs this."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tracefold.rules import GENERATION_RULES, STANDARD_RULES
from tracefold_cli.command import Command
from tracefold_cli.flags import Flag
from tracefold_cli.main import cli

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page. Edit the declarations in the source instead. -->"

RULES = STANDARD_RULES + GENERATION_RULES


def pages() -> dict[Path, str]:
    """Return the text of each generated page."""
    blocks = {"options.md": options_page(), "rules.md": rules_page()}
    return {REFERENCE / name: "\n\n".join([NOTICE, *page]) + "\n" for name, page in blocks.items()}


def options_page() -> Iterator[str]:
    commands = {name: command for name, command in cli.commands.items() if isinstance(command, Command)}
    yield "# Options"
    yield (
        f"These are the options of {', '.join(f'[`{name}`](#{name})' for name in commands)}.\n"
        "[Commands](commands.md#options) says how to spell them, and how to keep them in a file.\n"
        "An option marked `...` can be repeated."
    )
    first_seen: dict[tuple[str, ...], str] = {}
    for name, command in commands.items():
        yield f"## {name}"
        yield first_paragraph(command.help)
        for heading, flags in command.flags_by_heading().items():
            rows = {flag: flag_row(flag) for flag in flags}
            owners = {flag: first_seen.setdefault(row, name) for flag, row in rows.items()}
            own = [row for flag, row in rows.items() if owners[flag] == name]
            yield f"### {heading}"
            for other in commands:
                if other != name and (shared := [f"`{flag.opts[-1]}`" for flag in flags if owners[flag] == other]):
                    yield f"As for [`{other}`](#{other}): {', '.join(shared)}."
            if own:
                yield table(["Option", "Default", "Meaning"], own)


def flag_row(flag: Flag) -> tuple[str, ...]:
    return f"`{flag.spelling}`{' ...' if flag.multiple else ''}", flag.default_text, str(flag.help)


def rules_page() -> Iterator[str]:
    yield "# Rules"
    yield (
        "`--skip-rule NAME` switches a rule off, and the report counts how often each applied. ≈ marks a rule that\n"
        "[changes rounding](guarantees.md#the-results). A fill is a tensor of one repeated value."
    )
    yield table(["Name", "Rewrite"], (rule_row(*each) for each in RULES.summaries().items()))


def rule_row(name: str, summary: str) -> tuple[str, ...]:
    mark = " ≈" if name in RULES.inexact_names() else ""
    return f"`{name}`{mark}", summary.removesuffix(".").replace("*", r"\*")


def first_paragraph(docstring: str | None) -> str:
    return inspect.cleandoc(docstring or "").partition("\n\n")[0].replace("\n", " ")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
