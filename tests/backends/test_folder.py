"""The cache folder. Each `TraceCache` here stands for a process of its own."""

import json
import os
import stat
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from support import COMMAND, floats, layer, parse, run, save
from tracefold import CheckError, TraceCache, TracefoldError

X = {"x": floats(2, 3)}


def visit(*models, **options):
    """Run models through a new cache on the folder, and return its compiles and cache hits."""
    cache = TraceCache(cache="cache", **options)
    for model in models:
        np.testing.assert_allclose(cache.run(model, X)[0], run(model, X)[0], 1e-5)
    return cache.compiles, cache.cache_hits


def files(pattern="*"):
    return [path for path in Path("cache").rglob(pattern) if path.is_file()]


def test_promotion_is_learned_across_processes():
    assert [visit(layer(w=w)) for w in (1, 1, 2, 3, 1)] == [(1, 0), (0, 1), (1, 0), (0, 1), (0, 1)]


def test_the_variable_names_the_folder(monkeypatch):
    monkeypatch.setenv("TRACEFOLD_CACHE", "cache")
    TraceCache(cache=False).load(layer())
    assert os.listdir() == []
    TraceCache().load(layer())
    assert visit(layer()) == (0, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("onnxruntime.__version__", "99.0"), ("tracefold.__version__", "99"), ("tracefold.cache.folder._cpu", list)],
)
def test_another_version_or_cpu_compiles_again(monkeypatch, name, value):
    visit(layer())
    monkeypatch.setattr(name, value)
    assert visit(layer()) == (1, 0)


@pytest.mark.parametrize("name", ["program.onnx", "promoted.json", "digests.json", "*"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"\xff", None])
def test_a_damaged_entry_is_compiled_again(name, damage):
    visit(layer())
    for path in files(name):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert [visit(layer()), visit(layer())] == [(1, 0), (0, 1)]


def test_a_failed_compile_teaches_nothing():
    visit(layer(w=1))
    with pytest.raises(CheckError):
        visit(layer(w=2), max_compiles=0)
    assert visit(layer(w=1)) == (0, 1)


def test_the_least_recently_used_program_goes():
    a, b, c = (layer(alpha=alpha) for alpha in (0.1, 0.2, 0.3))
    visit(a, promote=False)
    options = {"promote": False, "cache_size": int(2.5 * sum(path.stat().st_size for path in files()))}
    compiles = []
    for model in (b, a, c, a, b):
        for entry in Path("cache").glob("*/programs/*"):  # Some file systems count only whole seconds.
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        compiles.append(visit(model, **options)[0])
    assert compiles == [1, 0, 1, 0, 1]
    assert visit(c, promote=False, cache_size=1) == (1, 0)
    assert files() == []


def test_a_shared_entry_has_nothing_of_one_variant():
    def variant(seed):
        model = parse("(float[2,3] x) => (float[2,3] y) { y = Mul(x, w) }", w=floats(3, seed=seed), unused=floats(9))
        model.doc_string = model.graph.node[0].doc_string = "secret"
        onnx.helper.set_model_props(model, {"customer": "secret"})
        return model

    visit(variant(1), variant(2))
    stored = b"".join(path.read_bytes() for path in files())
    private = [floats(3, seed=1).tobytes(), floats(3, seed=2).tobytes(), floats(9).tobytes(), b"secret"]
    assert [stored.count(each) for each in private] == [1, 0, 0, 0]  # The first has a program of its own.


def test_the_folder_is_private():
    visit(layer())
    assert {stat.S_IMODE(path.stat().st_mode) for path in files()} == {0o600}
    assert stat.S_IMODE(os.stat("cache").st_mode) == 0o700
    for mode in (0o770, 0o1777):
        os.chmod("cache", mode)
        with pytest.raises(TracefoldError, match="others can write to it"):
            visit(layer())
    with pytest.raises(TracefoldError, match="is not a folder"):
        TraceCache(cache=save(layer(), "m.onnx"))


def test_another_users_folder_is_refused(monkeypatch):
    os.mkdir("cache", 0o755)
    monkeypatch.setattr(os, "geteuid", lambda: os.stat("cache").st_uid + 1)
    with pytest.raises(TracefoldError, match="belongs to another user"):
        visit(layer())


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "iree"])
def test_processes_that_start_together_compile_once(backend):
    command = [*COMMAND, "run", save(layer(), "m.onnx"), "--cache", "cache", "--json", "-q", "--backend", backend]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert sorted(json.loads(each.communicate()[0])["compiles"] for each in processes) == [0, 0, 0, 1]
