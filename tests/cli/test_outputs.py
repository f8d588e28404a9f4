"""Where files go, and what is left after a bad day."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import COMMAND, SAMPLES, floats, layer, parse, run, save, shell, weights
from tracefold.history.database import StoredHistory

X = {"x": floats(1, 300)}


def heavy(path, scale, **options):
    graph = "(float[N,300] x) => (float[N,300] y) { n = Neg(w) a = MatMul(x, n) y = Mul(a, k) }"
    return save(parse(graph, w=floats(300, 300) * scale, k=float(scale)), path, **options)


def snapshot(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_default_names_and_relative_paths(cli, report):
    path = save(layer(w=2), "in/m.v2.onnx")
    cli("optimize", path, "--promote-input", "w")
    assert sorted(os.listdir()) == ["in", "m.v2.opt.feeds.npz", "m.v2.opt.onnx", "m.v2.opt.report.json"]
    cli("optimize", path, "-o", "a/out.onnx", "--report", "b/r.json", "--train")
    result = report("b/r.json")
    assert (result["models"][0]["output"], result["training"]["state"]) == ("../a/out.onnx", "../a/out.state.npz")
    cli("optimize", path, "-o", "a")
    assert report("a/report.json")["models"][0]["output"] == report("a/report.json")["models"][0]["program"] + ".onnx"


def test_the_markdown_report(cli):
    cli("optimize", *sorted(SAMPLES.glob("update_*.onnx")), "--promote", "--report", "r.md")
    text = Path("r.md").read_text(encoding="utf-8")
    assert "Compiles: 6 before, 1 after" in text
    assert "| Transpose | 1 | 0 |" in text


def test_the_same_input_gives_the_same_bytes_in_any_process():
    for seed in "12":
        environment = os.environ | {"PYTHONHASHSEED": seed}
        arguments = [
            SAMPLES / "shared_bias.onnx",
            "--train",
            "--optimizer",
            "adamw",
            "-o",
            f"{seed}/m.onnx",
            "--no-verify",
        ]
        assert shell("optimize", *arguments, env=environment).returncode == 0
    assert snapshot("1") == snapshot("2")


def test_side_files_of_an_earlier_run_are_kept_and_named(cli):
    cli(
        "optimize",
        heavy("a.onnx", 2, save_as_external_data=True, location="a.data"),
        "-o",
        "o/m.onnx",
        "--train",
        "--promote-input",
        "k",
    )
    before = snapshot("o")
    result = cli("optimize", heavy("b.onnx", 3), "-o", "o/m.onnx", "-q")
    left = {name for name, _ in before.items() & snapshot("o").items()}
    assert left == {"m.feeds.npz", "m.onnx.data", "m.state.npz", "m.step.onnx"}
    assert all(f"warning: o/{name} " in result.stderr.replace("b.onnx: ", "") for name in left)


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "m.onnx.data"}])
def test_the_output_may_be_the_input(cli, options):
    expected = run(heavy("m.onnx", 2, **options), X)[0]
    for name in os.listdir():
        os.chmod(name, 0o640)
    cli("optimize", "m.onnx", "-o", "m.onnx", "--promote-input", "k")
    cli("optimize", "m.onnx", "-o", "m.onnx", "--promote-input", "n")
    np.testing.assert_allclose(run("m.onnx", X | dict(np.load("m.feeds.npz")))[0], expected, 1e-6)
    assert os.stat("m.onnx").st_mode & 0o777 == 0o640


def test_data_that_the_input_needs_is_never_overwritten(cli):
    heavy("m.onnx", 2, save_as_external_data=True, location="out.onnx.data")
    before = snapshot()
    cli("optimize", "m.onnx", "-o", "out.onnx", "--verify")
    assert before.items() <= snapshot().items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--report", "m.onnx"], "is needed as another file"),
        (["-o", "o.onnx", "--report", "o.onnx"], "is needed as another file"),
        (["-o", "h.db", "--history", "h.db"], "is needed as another file"),
        (["-o", os.devnull], "is not a regular file"),
        (["-o", "m.onnx/o.onnx"], "cannot be written"),
        (["m.onnx", "-o", "o.onnx"], "is not a folder"),
    ],
)
def test_impossible_destinations(cli, flags, message):
    save(layer(), "m.onnx")
    before = snapshot()
    assert message in cli("optimize", "m.onnx", *flags, status=1).stderr
    assert (snapshot(), os.listdir()) == (before, ["m.onnx"])


def test_an_unwritable_folder(cli, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    path = save(layer(), "m.onnx")
    monkeypatch.setattr(os, "mkdir", refuse)  # Permissions would not stop root.
    assert "cannot be written: Permission denied. Choose a place" in cli("optimize", path, status=1).stderr


@pytest.mark.parametrize("room", [100, 200_000, 360_100])
def test_a_full_disk_leaves_earlier_outputs(cli, room):
    cli("optimize", heavy("a.onnx", 2), "-o", "o/m.onnx", "--promote-input", "k")
    before = snapshot("o")
    result = shell(
        *("optimize", heavy("b.onnx", 3), "-o", "o/m.onnx", "--promote-input", "k"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    [line] = result.stderr.splitlines()
    assert (result.returncode, "Free some space" in line) == (1, True)
    assert (snapshot("o"), len(os.listdir("o"))) == (before, 3)


# Stops the command just before its Nth rename or removal outside the staging folder.
STOPPER = """
import os, sys
from tracefold_cli.main import main
left, number = int(sys.argv.pop(1)), int(sys.argv.pop(1))
def stopping(function):
    def call(*paths, **options):
        global left
        left -= not options and os.fspath(paths[-1]).startswith("o" + os.sep)
        if left == 0:
            left = -1
            os.kill(os.getpid(), number)
        return function(*paths, **options)
    return call
os.replace, os.unlink = stopping(os.replace), stopping(os.unlink)
main()
"""


@pytest.mark.parametrize(
    ("number", "in_place"), [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGINT, False)]
)
def test_a_stop_at_any_point_never_leaves_a_model_beside_another_runs_files(cli, number, in_place):
    external = {"save_as_external_data": True, "location": "m.onnx.data"}
    for point in range(1, 20):
        shutil.rmtree("o", ignore_errors=True)
        shutil.rmtree("in", ignore_errors=True)
        Path("h.db").unlink(missing_ok=True)
        old, new = heavy("in/a/m.onnx", 2, **external), heavy("o/m.onnx" if in_place else "in/b/m.onnx", 3, **external)
        allowed = [run(path, X)[0] for path in (old, new)]
        if not in_place:
            cli("optimize", old, "-o", "o/m.onnx", "--promote-input", "k", "--no-verify")
        before = snapshot("o")
        arguments = [point, int(number), "optimize", new, "-o", "o/m.onnx", "--promote-input", "k", "--history", "h.db"]
        result = subprocess.run(
            [sys.executable, "-c", STOPPER, *map(str, arguments), "-q", "--no-verify"], capture_output=True
        )
        assert b"Traceback" not in result.stderr
        assert point > 1 or snapshot("o") == before
        assert os.path.exists("o/m.onnx") or (number == signal.SIGKILL and not in_place)
        if os.path.exists("o/m.onnx"):
            feeds = dict(np.load("o/m.feeds.npz")) if len(onnx.load("o/m.onnx").graph.input) > 1 else {}
            got = run("o/m.onnx", X | feeds)[0]
            assert any(np.allclose(got, want, atol=1e-3) for want in allowed)
        assert len(StoredHistory("h.db").contents()) == (result.returncode == 0)
        if result.returncode == 0:
            break
        assert result.returncode == (130 if number == signal.SIGINT else -number)
    assert 4 < point < 19


def test_what_a_killed_run_left_is_cleared_away(cli):
    for name, age in ((".tracefold-staging-old", 3600), (".tracefold-staging-new", 0)):
        os.mkdir(name)
        os.utime(name, (time.time() - age,) * 2)
    cli("optimize", SAMPLES / "update_0.onnx")
    assert [name for name in os.listdir() if name.startswith(".")] == [".tracefold-staging-new"]


@pytest.mark.parametrize("command", ["optimize", "inspect"])
def test_a_closed_pipe_is_quiet_and_the_files_are_written(command):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [*COMMAND, command, SAMPLES / "shared_bias.onnx", "--train"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, b"Error" in result.stderr) == (0, False)
    assert os.path.exists("shared_bias.opt.step.onnx") == (command == "optimize")


def test_more_models_than_file_handles():
    paths = [heavy(f"in/{i}.onnx", i + 1) for i in range(150)]
    result = shell(
        *("optimize", *paths, "--promote", "--no-verify", "-q"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100)),
    )
    assert (result.returncode, result.stderr) == (0, "")
    np.testing.assert_array_equal(np.load("optimized/0.feeds.npz")["w"], weights(paths[0])["w"])


def test_arrays_from_a_newer_release_are_refused():
    tracefold.optimize(layer(), "m.onnx", promote_input="w")
    Path("new.npz").write_bytes(Path("m.feeds.npz").read_bytes().replace(b"tracefold 1", b"tracefold 2"))
    with pytest.raises(tracefold.TracefoldError, match="newer tracefold"):
        tracefold.optimize(layer(), inputs="new.npz")
