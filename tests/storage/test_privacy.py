"""A file is as private as those that it was made from, and as the one that it replaces."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tracefold
from support import floats, parse, save
from tracefold.storage.privacy import Access, restrict

DATA = {"x": floats(4, 40), "target": floats(4, 40)}
OPTIMIZE = ["optimize", "m.onnx", "-o", "out/m.onnx", "--history", "out/h.db", "--no-verify"]
TRAIN = ["train", "m.onnx", "--data", "d.npz", "-o", "out/m.onnx", "--checkpoint", "out/c.npz", "--no-verify"]
RUN = ["run", "m.onnx", "--inputs", "x.npz", "-o", "out"]


def model():
    return parse("(float[N,40] x) => (float[N,40] y) { a = MatMul(x, w) y = Mul(a, k) }", w=(40, 40), k=2.0)


@pytest.fixture(autouse=True)
def _public_files():
    usual = os.umask(0o022)
    for name in ("m", "base"):
        save(model(), f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    np.savez("d.npz", **DATA)
    np.savez("x.npz", x=DATA["x"])
    np.savez("k.npz", k=np.float32(3))
    for name in os.listdir():
        os.chmod(name, 0o644)
    yield
    os.umask(usual)


def modes(folder="out"):
    return {path.stat().st_mode & 0o777 for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("command", "private"),
    [
        ([*OPTIMIZE, "--train", "--promote-input", "k"], "m.onnx"),
        ([*OPTIMIZE, "--promote-input", "k", "--feeds-format", "safetensors"], "m.data"),
        ([*OPTIMIZE, "--base", "base.onnx"], "base.data"),
        ([*OPTIMIZE, "--bake", "k.npz"], "k.npz"),
        (TRAIN, "m.data"),
        (TRAIN, "d.npz"),
        (RUN, "m.data"),
        (RUN, "x.npz"),
    ],
)
@pytest.mark.parametrize("mode", [0o644, 0o640, 0o600])
def test_every_file_is_as_private_as_each_source(cli, monkeypatch, command, private, mode):
    seen, replace = set(), os.replace

    def watched(staged, final):
        seen.add((os.stat(staged).st_mode & 0o777, Path(staged).parent.stat().st_mode & 0o777))
        replace(staged, final)

    os.chmod(private, mode)
    monkeypatch.setattr(os, "replace", watched)
    cli(*command)
    assert (modes(), seen) == ({mode}, {(mode, 0o700)})


def test_private_feeds_make_a_private_result():
    tracefold.optimize("m.onnx", "p.onnx", promote_input="k", verify=False)
    os.chmod("p.feeds.npz", 0o600)
    tracefold.optimize("p.onnx", "out/m.onnx", verify=False)
    assert modes() == {0o600}


@pytest.mark.parametrize("is_link", [False, True])
def test_the_files_of_a_private_output_are_private(is_link):
    os.mkdir("out")
    Path("old" if is_link else "out/m.onnx").touch(0o600)
    if is_link:
        os.symlink("../old", "out/m.onnx")
    tracefold.optimize("m.onnx", "out/m.onnx", promote_input="k", verify=False)
    assert modes() == {0o600}


def test_public_results_and_their_history_close_when_the_model_does(cli):
    cli(*OPTIMIZE)
    os.chmod("m.onnx", 0o600)
    cli(*OPTIMIZE)
    assert modes() == {0o600}


def test_a_source_that_is_gone_counts_as_private():
    result = tracefold.optimize("m.onnx", verify=False)
    os.remove("m.onnx")
    result.save("out/m.onnx")
    assert modes() == {0o600}


def test_another_group_gets_no_access():
    restrict(Path("d.npz"), [Access(0o640, os.stat("d.npz").st_gid + 1)])
    assert os.stat("d.npz").st_mode & 0o777 == 0o600


def test_a_checkpoint_that_is_rescued_to_a_shared_folder_is_private(monkeypatch):
    def fail(done, total, loss):
        os.rename("out", "moved")
        Path("out").touch()
        raise KeyboardInterrupt

    os.mkdir("shared")
    monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("shared"))
    with pytest.raises(KeyboardInterrupt):
        tracefold.train("m.onnx", DATA, "out/m.onnx", on_step=fail, verify=False)
    assert modes("shared") == {0o600}
