import json
import os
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


@pytest.mark.parametrize("settled", [0, 2 * 10**9])
def test_a_rewritten_file_is_read_again(settled, monkeypatch):
    monkeypatch.setattr("tracefold.compiler.sessions._SETTLED_NS", settled)
    cache = TraceCache()
    for w in (1, 2, 2, 3):
        save(layer(w=w), "m.onnx")
        for _ in range(2):
            np.testing.assert_allclose(cache.run("m.onnx", X)[0], run(layer(w=w), X)[0], 1e-6)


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
