"""Every entry point goes through the one compiler, and a pass needs only its line in the list."""

import numpy as np
import pytest

import tracefold
from support import SAMPLES, floats, parse
from tracefold import lazy
from tracefold.compiler import pipeline
from tracefold.dump.events import Changed
from tracefold.passes.contract import compiler_pass

MODEL = SAMPLES / "shared_bias.onnx"
DATA = {"image": floats(2, 1, 8, 8), "target": floats(2, 320)}


@pytest.fixture
def counted(monkeypatch):
    seen = []

    @compiler_pass("CountingPass", when=lambda options: True, log_tag="Count")
    def count_nodes(context):
        seen.append(len(context.model.graph))
        return [Changed("nodes counted", seen[-1])]

    monkeypatch.setattr(pipeline, "_OPTIMIZATION", [*pipeline._OPTIMIZATION, count_nodes])
    return seen


def test_every_entry_point_runs_the_listed_passes(cli, counted):
    lazy.cache.clear()
    tracefold.optimize(MODEL, verify=False)
    tracefold.train(MODEL, DATA, verify=False)
    tracefold.TraceCache().run(MODEL, {"image": DATA["image"]})
    cli("inspect", MODEL)
    cli("run", MODEL)
    (lazy.Tensor([1.0]) + 1).numpy()
    assert counted == [9, 9, 9, 9, 9, 1]


def test_a_pass_with_a_tag_is_in_the_log(counted):
    assert tracefold.optimize(MODEL, verify=False).log[:3] == [
        "[   PassRunner   ] Start running 'CountingPass'",
        "[      Count     ]      9 nodes counted",
        "[   PassRunner   ] Finished running 'CountingPass'",
    ]


def test_train_folds_again_without_rounding_like_optimize():
    graph = """(float[N,4,6] x) => (float[N,4,6] y) { c = Conv(x, w) s = Mul(c, scale) t = Sin(s) y = Add(t, bias) }"""
    model = parse(graph, w=(4, 4, 1), scale=np.full((4, 1), 1e7 / 3, "f"), bias=(6,))
    report = tracefold.train(model, {"x": floats(8, 4, 6), "target": floats(8, 4, 6)}, trainable="bias").report
    assert report["verified"] == "passed"
    assert report["notes"] == ["verification failed with fuse_channelwise, so rules that change rounding were skipped"]
