import re

import click
import pytest

from tracefold_cli.main import cli as tracefold_command

COMMANDS = tracefold_command.commands
WITH_OPTIONS = ["optimize", "train", "inspect", "verify", "run"]


def flags_by_heading(help_text):
    sections = re.findall(r"(?m)^(\w[\w ]*):\n((?:  .*\n)+)", help_text)
    return {heading: re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", rows) for heading, rows in sections}


def test_optimize_groups_its_flags(cli):
    groups = flags_by_heading(cli("optimize", "--help").stdout)
    assert list(groups) == [
        "Output",
        "Folding",
        "Cleanup",
        "Sizes",
        "Promotion",
        "Backend",
        "Training",
        "Verification",
        "Help",
    ]
    assert "--max-growth" in groups["Folding"]
    assert "--history" in groups["Promotion"]
    assert "--lr" in groups["Training"]
    assert "--rtol" in groups["Verification"]


@pytest.mark.parametrize("name", ["optimize", "train", "inspect", "verify"])
def test_the_full_help_has_each_flag_once(cli, name):
    groups = flags_by_heading(cli(name, "--help").stdout)
    declared = [each.opts[-1] for each in COMMANDS[name].params if isinstance(each, click.Option) and not each.hidden]
    assert sorted(flag for flags in groups.values() for flag in flags) == sorted({*declared, "--help"} - {"-h"})


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_the_short_help_fits_on_one_screen(cli, name):
    lines = cli(name, "-h").stdout.splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert f"{name} --help" in lines[-1]


@pytest.mark.parametrize("command", [*COMMANDS.values(), *COMMANDS["history"].commands.values()], ids=str)
def test_each_flag_has_a_sentence(command):
    for option in command.params:
        if isinstance(option, click.Option) and option.opts != ["-h"]:
            assert re.match(r"[^\[]+\.", option.help or ""), option.name
