import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support import SAMPLES, floats, layer, parse, run, save
from tracefold import TraceCache, TracefoldError

X = {"x": floats(2, 3)}
UPDATES = sorted(SAMPLES.glob("update_*.onnx"))


def test_alternating_structures_are_both_remembered(sessions_created):
    cache, models = TraceCache(), [layer(w=i, alpha=0.1 + i % 2) for i in range(20)]
    results = [cache.run(model, X)[0] for model in models]
    assert (cache.compiles, cache.hits, len(sessions_created)) == (4, 16, 4)
    np.testing.assert_allclose(results, [run(model, X)[0] for model in models], 1e-6)
    cache.clear()
    assert (cache.compiles, cache.hits, cache.sessions) == (0, 0, 0)


def test_k_constants_that_start_to_change_cost_k_plus_one_compiles():
    cache, graph = TraceCache(), "() => (float y) { y = Sum(a, b, c, d) }"
    for step in range(20):
        values = {name: float(max(step - 4 * index, 0)) for index, name in enumerate("abcd")}
        assert cache.run(parse(graph, **values))[0] == sum(values.values())
    assert cache.compiles == 5


def test_the_session_used_least_recently_goes_first():
    cache = TraceCache(max_sessions=2, promote=False)
    compiles = [(cache.run(layer(w=w), X), cache.compiles)[1] for w in (1, 2, 1, 3, 1, 2)]
    assert (compiles, cache.sessions) == ([1, 2, 2, 3, 3, 4], 2)


def test_threads_share_sessions(sessions_created):
    cache, models = TraceCache(), [layer(w=i) for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda model: cache.run(model, X)[0], models))
    assert (cache.compiles, cache.hits, len(sessions_created)) == (2, 62, 2)
    np.testing.assert_allclose(results, [run(model, X)[0] for model in models], 1e-6)


@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_rewritten_file_is_read_again(pause):
    cache = TraceCache()
    for w in (1, 2, 2, 3):
        save(layer(w=w), "m.onnx")
        time.sleep(pause)
        for _ in range(2):
            np.testing.assert_allclose(cache.run("m.onnx", X)[0], run(layer(w=w), X)[0], 1e-6)


def forbid_work(monkeypatch):
    for name in ("compiler.compiler.read_model", "compiler.compiler.Compiler.merge", "weights.spans.read"):
        monkeypatch.setattr(f"tracefold.{name}", None)


def test_an_unchanged_file_is_not_read_again(monkeypatch):
    cache, x = TraceCache(), {"x": floats(2, 4096)}
    text = "(float[2,4096] x) => (float[2,4096] y) { y = Mul(x, w) }"
    paths = [save(parse(text, w=floats(4096, seed=seed)), f"{seed}.onnx") for seed in range(3)]
    time.sleep(0.05)
    expected = [cache.run(path, x)[0] for path in paths * 2]
    forbid_work(monkeypatch)
    np.testing.assert_array_equal([cache.run(path, x)[0] for path in paths * 2], expected)
    assert (cache.compiles, cache.hits) == (2, 10)


def test_a_link_that_leads_elsewhere_is_read_again():
    cache, paths = TraceCache(), [save(layer(w=w), f"{w}.onnx") for w in (1, 2)]
    time.sleep(0.05)
    for path in paths:
        os.symlink(path, "current.onnx")
        np.testing.assert_allclose(cache.run("current.onnx", X)[0], run(path, X)[0], 1e-6)
        os.remove("current.onnx")


def test_a_handle_outlives_its_file_and_the_cache(monkeypatch):
    cache = TraceCache(max_sessions=1)
    handles = [cache.load(save(layer(w=w), "m.onnx")) for w in (1, 2, 3)]
    assert (cache.compiles, cache.hits) == (2, 1)
    os.remove("m.onnx")
    cache.clear()
    forbid_work(monkeypatch)
    for w, handle in enumerate(handles, 1):
        np.testing.assert_allclose(handle.run(X)[0], run(layer(w=w), X)[0], 1e-6)


def test_a_handle_checks_inputs_that_are_unlike_the_last():
    handle, x = TraceCache().load(layer()), X["x"]
    [expected] = handle.run(X)
    for spelling in (x, x.astype(">f4"), x.astype(np.float64), x.tolist(), np.asfortranarray(x), x):
        np.testing.assert_array_equal(handle.run({"x": spelling})[0], expected)
    with pytest.raises(TracefoldError, match=r"has the shape \[3, 2\]"):
        handle.run({"x": x.T})
    with pytest.raises(TracefoldError, match="'w' is not an input"):
        handle.run({"x": x, "w": x})


def test_errors_leave_the_cache_usable():
    cache = TraceCache()
    with pytest.raises(TracefoldError, match="cannot load it"):
        cache.run(parse("(float[2,3] x) => (float[2,3] y) { y = vendor.Op(x) }", domains=["vendor"]), X)
    with pytest.raises(TracefoldError, match="has no array for the input 'x'"):
        cache.run(layer())
    cache.run(layer(), X)
    assert (cache.compiles, cache.sessions) == (1, 1)


@pytest.mark.parametrize(("flags", "sessions"), [([], 2), (["--no-promote"], 6)])
def test_run_reports_the_sessions_really_created(cli, sessions_created, flags, sessions):
    np.savez("in.npz", w=floats(8, 1))
    report = json.loads(
        cli("run", *UPDATES, "--inputs", "in.npz", "-o", "out", "--json", "--provider", "cpu", *flags).stdout
    )
    assert report["sessions"] == len(sessions_created) == sessions
    assert len(report["promotion_cost"]) == (not flags)
    for path in UPDATES:
        saved = np.load(f"out/{path.stem}.outputs.npz")["w_next"]
        np.testing.assert_allclose(saved, run(path, {"w": floats(8, 1)})[0], 1e-5)


def test_run_explains_itself(cli):
    result = cli("run", *UPDATES)
    assert "compiled (`lr` changed from 0.1 to 0.09 and is now an input)" in result.stdout
    assert "Sessions created: 2 for 6 models" in result.stderr
    assert "Cost of promotion" in result.stderr
    assert "CPUExecutionProvider" in cli("run", UPDATES[0], "--provider", "abacus", status=1).stderr
    assert os.listdir() == []


def test_a_missing_provider_names_the_build_that_has_it(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(TracefoldError, match="`pip install onnxruntime-gpu`"):
        TraceCache(providers="CUDAExecutionProvider")
