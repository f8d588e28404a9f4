"""`run`, `TraceCache` and lazy tensors on each backend, with real compiles."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from calls import changed, low_rank
from support import SAMPLES, assert_same, floats, parse, run, save, shell
from tracefold import OptionError, TraceCache, TracefoldError, lazy
from tracefold.backends.child import ChildError, in_child

COMPILERS = ["openvino", "iree"]
UPDATES = sorted(SAMPLES.glob("update_*.onnx"))
X = {"x": floats(2, 48)}
BASE = parse("(float[N,48] x) => (float[N,64] y) { m = MatMul(x, w) y = Tanh(m) }", opset=11, w=0.2 * floats(48, 64))


def tuned(seed, rank=4):
    return save(changed(BASE, w=low_rank((48, 64), rank, seed)), f"t{seed}.onnx")


def counts(cli, *arguments):
    """Run models on X, compare their outputs with onnxruntime's, and return the compiles and the cache hits."""
    np.savez("in.npz", **X)
    report = json.loads(cli("run", *arguments, "--inputs", "in.npz", "-o", "out", "--json").stdout)
    for entry in report["models"]:
        np.testing.assert_allclose(np.load(entry["outputs"])["y"], run(entry["source"], X)[0], atol=1e-5)
    return report["compiles"], report["cache_hits"]


@pytest.mark.parametrize("backend", ["onnxruntime", *COMPILERS])
def test_fine_tunes_compile_once_and_a_later_one_not_at_all(cli, backend):
    flags = ["--backend", backend, "--base", save(BASE, "base.onnx"), "--cache", "cache"]
    assert counts(cli, tuned(1, rank=2), tuned(2), tuned(3), *flags) == (1, 0)
    assert counts(cli, tuned(4, rank=3), *flags, "--max-compiles", 0) == (0, 1)


@pytest.mark.parametrize("backend", COMPILERS)
def test_types_scalars_and_dynamic_sizes_cross_the_interface(backend):
    model = parse(
        """(bool[n] f, float s, uint8[n] u, int64[n] i, float[2] unused, float d)
        => (bool[n] g, float t, uint8[n] u, int64[n] j, float[n] same, float[n] twin)
        { g = Not(f) t = Add(s, d) j = Add(i, i) same = Cast<to=1>(u) twin = Identity(same) }""",
        d=2.0,
    )
    handle = TraceCache(backend=backend).load(model)

    def feed(n):
        return {"f": floats(n) > 0, "s": np.array(n, "f"), "u": np.arange(200, 200 + n, dtype="B"), "i": -np.arange(n)}

    feeds = [feed(n) | {"unused": floats(2)} for n in (1, 5, 3, 5) * 4]
    with ThreadPoolExecutor(4) as pool:
        for given, outputs in zip(feeds, list(pool.map(handle.run, feeds)), strict=True):
            assert_same(run(model, given), outputs)
    with pytest.raises(TracefoldError, match="'d' cannot be given"):
        handle.run(feeds[0] | {"d": np.array(1, "f")})
    if backend == "openvino":
        with pytest.raises(TracefoldError, match="integers in 32 bits"):
            handle.run(feeds[0] | {"i": np.array([2**40])})


@pytest.mark.parametrize("backend", [pytest.param("openvino", marks=pytest.mark.slow), "iree"])
def test_bad_inputs_give_errors_and_not_values(backend):
    text = "(int64[N] i, float[M,3] x) => (float[?,3] y) { j = Reshape(i, k) g = Gather(w, j) y = Add(g, x) }"
    model, good = parse(text, w=(5, 3), k=[-1]), {"i": np.array([-5, 4]), "x": floats(2, 3)}
    handle = TraceCache(backend=backend).load(model)
    for bad, message in ({"i": np.array([0, 5])}, "outside its table of 5"), ({"x": floats(3, 3)}, "mismatch"):
        assert_same(run(model, good), handle.run(good), 1e-6)
        with pytest.raises(TracefoldError, match=message):
            handle.run(good | bad)
    with pytest.raises(TracefoldError, match="needs the rank of the input 'x'"):
        TraceCache(backend=backend).load(parse("(float[] x) => (float[] y) { y = Neg(x) }"))


@pytest.mark.parametrize("backend", ["openvino", pytest.param("iree", marks=pytest.mark.slow)])
def test_a_lazy_loop_takes_two_compiles(backend):
    cache, expected, elsewhere = TraceCache(backend=backend), floats(4), lazy.cache.compiles
    with lazy.using(cache):
        w = lazy.Tensor(expected).as_input()
        for step in range(200):
            w, expected = (each - 0.01 * 0.99**step * np.tanh(each) for each in (w, expected))
            w.numpy()
    np.testing.assert_allclose(w.numpy(), expected, atol=1e-4)
    assert (cache.compiles, lazy.cache.compiles) == (2, elsewhere)


@pytest.mark.parametrize("options", [{"fold_feeds": True}, {"promote_shapes": True}, {"promote": False}])
def test_lazy_tensors_follow_the_options_of_their_cache(options):
    with lazy.using(TraceCache(**options)):
        for size, scale in [(2, 1), (2, 2), (3, 2), (4, 3), (4, 4), (4, 3)]:
            y = lazy.Tensor(floats(size)).as_input() * np.exp(lazy.Tensor(float(scale)))
            np.testing.assert_allclose(y.numpy(), floats(size) * np.exp(scale), 1e-5)


def test_fold_feeds_and_promote_shapes_compile_once(cli):
    text = "(float[N,48] x) => (float[N,48] y) { e = Exp(w) y = Mul(x, e) }"
    paths = [save(parse(text, w=0.1 * floats(48, seed=seed)), f"{seed}.onnx") for seed in range(3)]
    assert counts(cli, *paths[:2], "--fold-feeds", "--cache", "cache") == (1, 0)
    assert counts(cli, paths[2], "--fold-feeds", "--cache", "cache") == (0, 1)
    assert "w.folded" in cli("run", *paths, "--fold-feeds").stderr
    exports = [save(parse(f"(float[{n},3] x) => (float[{n},3] y) {{ y = Neg(x) }}"), f"n{n}.onnx") for n in (2, 3, 5)]
    assert json.loads(cli("run", *exports, "--promote-shapes", "--json").stdout)["compiles"] == 1


def test_the_compile_limit_stops_a_run_before_the_compile(cli, sessions_created):
    result = cli("run", *UPDATES, "--max-compiles", 1, "-o", "out", status=3)
    assert "--max-compiles is 1" in result.stderr and "`lr` changed" in result.stderr
    assert (len(sessions_created), os.listdir()) == (1, [])


@pytest.mark.parametrize("backend", COMPILERS)
def test_a_rejected_op_is_named(backend):
    model = parse("(float[2] x) => (float[2] y) { y = vendor.Wobble(x) }", domains=["vendor"])
    with pytest.raises(TracefoldError, match=r"cannot compile.*Wobble"):
        TraceCache(backend=backend).load(model)
    with pytest.raises(TracefoldError, match=r"'x' is a string.*cannot exchange"):
        TraceCache(backend=backend).load(parse("(string[2] x) => (string[2] y) { y = Identity(x) }"))


@pytest.mark.parametrize("backend", COMPILERS)
def test_a_compiler_that_takes_too_long_is_stopped(backend, monkeypatch, tmp_path):
    monkeypatch.setattr("tracefold.limits.compile_seconds", lambda size: 0.001)
    with pytest.raises(TracefoldError, match="cannot compile it: it takes more than"):
        TraceCache(backend=backend, cache="cache").load(BASE)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_crash_costs_only_the_child():
    with pytest.raises(ChildError, match=r"it crashed \(Killed"):
        in_child(partial(signal.raise_signal, signal.SIGKILL), 0)


def test_a_missing_package_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "iree.runtime", None)
    for command in ("run", "optimize"):
        message = " ".join(cli(command, UPDATES[0], "--backend", "iree", status=1).stderr.split())
        assert "pip install iree-base-compiler iree-base-runtime" in message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tvm"}, "must be one of onnxruntime, openvino, iree"),
        ({"backend": "iree", "providers": "cpu"}, "execution providers are onnxruntime's"),
        ({"base": "b.onnx", "promote": False}, "--base contradicts --no-promote"),
        ({"cache_size": "big"}, "is not a size"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OptionError, match=message):
        TraceCache(**options)


def test_openvino_never_loads_its_telemetry(tmp_path):
    """The real package is shadowed, so that a failure of this test sends nothing."""
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    script = "from tracefold.backends.openvino import import_openvino as i; assert i().convert_model"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
def test_iree_prints_nothing_as_the_process_ends():
    assert shell("run", UPDATES[0], "--backend", "iree", "-q").stderr == ""
