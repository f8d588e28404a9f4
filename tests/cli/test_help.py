import re

import click
import pytest

from tracefold_cli.groups import GroupedCommand
from tracefold_cli.main import cli as tracefold_command

COMMANDS = tracefold_command.commands


def flags_by_heading(help_text):
    sections = re.findall(r"(?m)^(\w+):\n((?:  .*\n)+)", help_text)
    return {heading: re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", rows) for heading, rows in sections}


def test_optimize_groups_its_flags(cli):
    groups = flags_by_heading(cli("optimize", "--help").stdout)
    assert list(groups) == ["Output", "Folding", "Cleanup", "Sizes", "Promotion", "Training", "Verification", "Other"]
    assert "--max-growth" in groups["Folding"]
    assert "--history" in groups["Promotion"]
    assert "--lr" in groups["Training"]
    assert "--rtol" in groups["Verification"]


@pytest.mark.parametrize("name", ["optimize", "train"])
def test_each_flag_is_under_one_heading(cli, name):
    groups = flags_by_heading(cli(name, "--help").stdout)
    assert groups.pop("Other") == ["--help"]
    declared = [option.opts[-1] for option in COMMANDS[name].params if isinstance(option, click.Option)]
    assert [flag for flags in groups.values() for flag in flags] == declared


def test_a_hidden_flag_makes_no_heading():
    command = GroupedCommand("c", groups={"Shown": [click.option("--a")], "Hidden": [click.option("--b", hidden=True)]})
    assert flags_by_heading(command.get_help(click.Context(command)) + "\n") == {"Shown": ["--a"], "Other": ["--help"]}


@pytest.mark.parametrize("command", [*COMMANDS.values(), *COMMANDS["history"].commands.values()], ids=str)
def test_each_flag_has_a_sentence(command):
    for option in command.params:
        if isinstance(option, click.Option):
            assert re.match(r"[^\[]+\.", option.help or ""), option.name
