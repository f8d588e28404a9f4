"""onnxruntime computes most float16 nodes in float32, so these tests run onnx's reference, which really rounds."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tracefold
from support import assert_same, entry, floats, parse, run, weights
from tracefold.runtime.tolerance import Tolerance, compare

X = floats(2, 64)


def halved(model, feed, **options):
    result = tracefold.optimize(model, float16=True, **{"verify": True} | options)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    assert_same(run(model, feed), ReferenceEvaluator(result.model).run(None, feed), 5e-3)
    return result


def kept(result):
    return {each["op"]: each["reason"] for each in entry(result)["kept_float32"]}


def test_weights_are_halved_and_the_interface_stays():
    model = parse("(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w) y = Tanh(p) }", w=floats(64, 64) / 8)
    result = halved(model, {"x": X})
    assert ({array.dtype for array in weights(result.model).values()}, kept(result)) == ({np.dtype("float16")}, {})


@pytest.mark.parametrize(("gain", "reason"), [(1e4, "overflows"), (1e-6, "vanishes")])
def test_values_that_do_not_fit_stay_float32(gain, reason):
    text = """(float[N,64] x) => (float[N,64] y) {
        s = Sin(x) a = Mul(s, gain) p = MatMul(a, w) b = Abs(p) m = ReduceMax(b) d = Div(p, m) y = Tanh(d) }"""
    result = halved(parse(text, gain=gain, w=(64, 64)), {"x": X})
    assert (kept(result)["MatMul"], kept(result)["Div"], "Tanh" in kept(result)) == (reason, reason, False)
    assert weights(result.model)["w"].dtype == np.float16


@pytest.mark.parametrize("verify", [True, False])
def test_masks_epsilons_and_sizes_stay_exact(verify):
    text = """(float[N,64] x, int64[N,64] mask) => (float[N,64] y, float[N,64] z, int64[2] size) {
        f = Cast<to=1>(mask) n = Sub(one, f) bias = Mul(n, lowest) a = Add(x, bias) y = Softmax(a)
        q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, tiny) r = Sqrt(e) z = Div(x, r)
        s = Shape(x) c = Cast<to=1>(s) m = Mul(c, odd) size = Cast<to=7>(m) }"""
    model = parse(text, one=1.0, lowest=np.finfo(np.float32).min, last=[1], tiny=1e-12, odd=1001.0)
    feed = {"x": X * [[1], [0]], "mask": np.zeros((2, 64), np.int64)}
    feed["x"] = feed["x"].astype(np.float32)
    result = halved(model, feed, verify=verify)
    assert any("was not run" in note for note in entry(result)["notes"]) != verify


def test_a_branch_gets_its_outer_values_in_float32():
    text = """(float[N,64] x, bool c) => (float[N,64] y) { h = Tanh(x) y = If(c) <
        then_branch = a () => (float[N,64] p) { p = Mul(h, w) },
        else_branch = b () => (float[N,64] q) { q = Neg(h) }> }"""
    halved(parse(text, w=(64,)), {"x": X, "c": np.array(True)})


def test_tolerance_follows_the_whole_tensor_even_in_a_quiet_channel():
    want = np.ones((64, 2), np.float32) * np.float32([10, 0.01])
    tolerance = Tolerance(in_float16=True)
    assert compare(want, want + 0.09, tolerance).problem is None
    assert "where 0.4 is allowed" in compare(want, want + np.float32([0, 0.5]), tolerance).problem
