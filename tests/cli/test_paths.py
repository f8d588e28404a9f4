"""Paths as people type them, and command lines in the manner of other tools."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import SAMPLES, layer, save

# Lets click and the module that expands paths believe that they run on Windows.
AS_ON_WINDOWS = """
import os, types, click.core
from tracefold_cli import main, paths
click.core.os = paths.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
main.main()
"""


@pytest.fixture(autouse=True)
def _with_model(_in_empty_folder):
    save(layer(), "in.onnx")


@pytest.mark.parametrize(
    ("line", "status", "advice"),
    [
        ("optimize in.onnx out.onnx", 1, "pass -o out.onnx"),
        ("optimize in.onnx out.onnx 3", 1, "pass -o out.onnx"),
        ("optimize in.onnx in.onnx out/", 1, "pass -o out/"),
        ("optimize in.onnx .", 1, "pass -o ."),
        ("run in.onnx out", 1, "pass -o out"),
        ("run in.onnx batch.npz", 1, "pass --inputs batch.npz"),
        ("optimize in.onnx -o a.onnx --input-shape x:1,3 z:1,8", 1, "repeat the flag"),
        ("optimize in.onnx -o a.onnx --skip-op Exp Mul", 1, "repeat the flag"),
        ("in.onnx out.onnx", 2, "tracefold optimize in.onnx -o"),
        ("optimize in.onnx --overwrite-input-shape x:1,3", 2, "--input-shape NAME"),
        ("optimize in.onnx --optShapes=x:1x3", 2, "--input-shape NAME"),
        ("optimize in.onnx --model_check", 2, "verified by default"),
        ("optimize in.onnx --skip-constant-folding", 2, "--no-fold"),
    ],
)
def test_habits_from_other_tools_get_advice(cli, line, status, advice):
    assert advice in cli(*line.split(), status=status).stderr
    assert os.listdir() == ["in.onnx"]


@pytest.mark.parametrize("flags", [[], ["--history", "h.db"]])
def test_two_models_need_an_output_as_the_second_may_be_an_old_one(cli, flags):
    paths = [shutil.copy(SAMPLES / f"update_{index}.onnx", name) for index, name in enumerate(["in.onnx", "out.onnx"])]
    assert "pass -o out.onnx" in cli("optimize", *paths, *flags, status=2).stderr
    assert sorted(os.listdir()) == paths
    cli("optimize", *paths, *flags, "--promote")
    assert os.path.exists("optimized/report.json")


def test_a_tilde_that_the_shell_left_is_the_home_folder(cli, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, os.path.abspath("home"))
    monkeypatch.setenv("TRACEFOLD_HISTORY", "~/history.db")
    save(layer(), "home/m.onnx")
    cli("optimize", "~/m.onnx", "--output=~/out.onnx", "--promote", "--no-verify")
    assert {"out.onnx", "history.db"} <= set(os.listdir("home"))
    assert sorted(os.listdir()) == ["home", "in.onnx"]
    assert "models seen: 1" in cli("history", "show").stdout


def test_a_model_pattern_is_expanded_unless_a_file_has_that_name(cli):
    for name in ("v2.onnx", "v1.onnx", "v[1].onnx"):
        save(layer(), name)
    models = json.loads(cli("run", "v?.onnx", "v[1].onnx", "--json").stdout)["models"]
    assert [model["source"] for model in models] == ["v1.onnx", "v2.onnx", "v[1].onnx"]


def test_an_output_is_never_a_pattern(cli):
    Path("out1.onnx").write_text("mine")
    cli("optimize", "in.onnx", "-o", "out[1].onnx", "--no-verify")
    assert Path("out1.onnx").read_text() == "mine"


def test_on_windows_patterns_are_expanded_in_paths_only(report):
    Path("weights.txt").touch()
    for line in ("optimize i*.onnx --promote-input w* -o out.onnx", "verify i*.onnx o*.onnx --feeds *.feeds.npz"):
        subprocess.run([sys.executable, "-c", AS_ON_WINDOWS, *line.split(), "-q"], check=True)
    assert report("out.report.json")["models"][0]["promoted"] == ["w"]
