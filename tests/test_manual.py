"""The manual's examples run and print what it shows, its links hold, and its generated pages are fresh.

Only `console` and `python` blocks are run. One that needs the network, or is a fragment, has another fence.
"""

import glob
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from click.testing import CliRunner

from support import ROOT, SAMPLES
from test_layers import LIBRARY, PACKAGES
from tracefold import lazy
from tracefold_cli.main import cli

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MOST_WORDS = 8000  # in the README and the guides together


def read(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", read(page), re.MULTILINE | re.DOTALL)


def run(command):
    """Return a command's exit status and output. A plain call of tracefold runs in this process."""
    program, *words = shlex.split(command)
    if program == "tracefold" and not re.search(r"[|<>;&$]", command):
        result = CliRunner().invoke(cli, [path for word in words for path in sorted(glob.glob(word)) or [word]])
        return result.exit_code, result.output
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONUTF8": "1"}
    result = subprocess.run(
        command, shell=True, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    )
    return result.returncode, result.stdout


def check_session(text):
    """Run a `console` block. A line of `...` matches any lines, and a command fails only where it shows an error."""
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
        status, output = run(command)
        assert status == 0 or shown.startswith("error: "), output
        assert re.fullmatch("(?:.*\n)*".join(map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))), output), output


@pytest.fixture
def _samples():
    shutil.copytree(SAMPLES, "sample_models")
    lazy.cache.clear()


@pytest.mark.usefixtures("_samples")
@pytest.mark.parametrize("page", [p for p in PAGES if {"console", "python"} & dict(blocks(p)).keys()], ids=name_of)
def test_examples(page):
    for language, text in blocks(page):
        if language == "python":
            exec(text, {})
        elif language == "toml":
            Path("tracefold.toml").write_text(text)
        elif language == "console":
            check_session(text)


@pytest.mark.usefixtures("_samples")
def test_the_ci_script():
    Path("check-model.sh").write_text(dict(blocks(DOCS / "guides" / "ci.md"))["sh"])
    calls = ("0.onnx 1", "1.onnx", "1.onnx 1", "2.onnx")
    statuses, outputs = zip(*(run(f"sh check-model.sh sample_models/update_{call}") for call in calls), strict=True)
    assert statuses == (0, 3, 0, 0)
    assert "`lr` changed from 0.1 to 0.09" in outputs[1]
    assert sorted(os.listdir("dist")) == ["model.feeds.npz", "model.onnx", "report.md"]


def test_the_generated_pages_are_fresh():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"]()
    assert [path.name for path, text in pages.items() if read(path) != text] == [], "Run `make docs`."


def test_the_guides_are_short():
    words = sum(len(read(page).split()) for page in [README, *(DOCS / "guides").glob("*.md")])
    assert words < MOST_WORDS, "Move details to docs/reference/."


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read(page)):
        target = page.parent / (file or page.name)
        assert target.is_file()
        titles = re.findall(r"(?m)^#+ (.*)", read(target)) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if f"({name})" not in read(README)] == []


@pytest.mark.parametrize("page", [DOCS / "architecture.md", DOCS / "extending.md"], ids=name_of)
def test_pages_on_the_source_name_real_files(page):
    paths = re.findall(r"`(\w+/(?:\w+/)*(?:\w+\.py)?)`", read(page))
    assert paths
    assert [path for path in paths if not (LIBRARY / path).exists() and not (ROOT / path).exists()] == []


def test_the_map_has_every_package_in_order():
    assert re.findall(r"(?m)^\|[a-z ]+\| `(\w+)(?:/|\.py)` \|", read(DOCS / "architecture.md")) == PACKAGES


def test_the_samples_are_what_their_script_builds():
    built = runpy.run_path(str(SAMPLES / "build.py"))["samples"]()
    assert built == {path.name: onnx.load(path) for path in SAMPLES.glob("*.onnx")}
