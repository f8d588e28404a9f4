"""The commands and code in the README and docs/ run, and print what they are shown to print.

Only `console` and `python` blocks are run. One that needs the network, or is a fragment, has another fence.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import click
import onnx
import pytest

from support import ROOT, SAMPLES
from test_layers import LAYERS, LIBRARY
from tracefold import lazy
from tracefold_cli.main import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def sh(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    return subprocess.run(
        command, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    )


@pytest.fixture(autouse=True)
def _with_samples():
    shutil.copytree(SAMPLES, "sample_models")
    lazy.cache.clear()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if {"console", "python"} & dict(blocks(p)).keys()], ids=lambda p: p.name
)
def test_examples(page):
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        for command, shown in (
            re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE) if language == "console" else ()
        ):
            result = sh(command)
            assert result.returncode == 0, result.stdout
            assert re.fullmatch("(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))), result.stdout), (
                result.stdout
            )


def test_the_ci_script():
    Path("check-model.sh").write_text(dict(blocks(ROOT / "docs" / "ci.md"))["sh"])
    runs = [
        sh(f"sh check-model.sh sample_models/update_{arguments}")
        for arguments in ("0.onnx 1", "1.onnx", "1.onnx 1", "2.onnx")
    ]
    assert [run.returncode for run in runs] == [0, 3, 0, 0]
    assert "`lr` changed from 0.1 to 0.09" in runs[1].stdout
    assert sorted(os.listdir("dist")) == ["model.feeds.npz", "model.onnx", "report.md"]


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    options = [p for command in cli.commands.values() for p in command.params if isinstance(p, click.Option)]
    assert [flag for option in options for flag in (*option.opts, *option.secondary_opts) if flag not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        text = (page.parent / (file or page.name)).read_text(encoding="utf-8")
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text)]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_page_names_real_files():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.py)?)`", text)
    assert paths
    assert [path for path in paths if not (LIBRARY / path).exists() and not (ROOT / path).exists()] == []


def test_the_architecture_page_has_the_layers_in_order():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^\| `(\w+)(?:/|\.py)` \|", text) == LAYERS


def test_the_samples_are_what_their_script_builds():
    built = runpy.run_path(str(SAMPLES / "build.py"))["samples"]()
    assert built == {path.name: onnx.load(path) for path in SAMPLES.glob("*.onnx")}
