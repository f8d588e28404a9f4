"""A frozen part may hold any op that onnxruntime runs, though inference knows nothing of what it gives."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run, session, weights
from tracefold import TracefoldError

DOMAINS = ["com.microsoft", "ai.onnx.ml", "vendor"]
CONSTANTS = {"gain": (4,), "image": [0, 4, 1], "three": 3, "flag": True}
FROZEN = [
    "f = com.microsoft.Gelu(x)",
    "f = com.microsoft.SkipLayerNormalization(x, x, gain, gain)",
    "g = com.microsoft.FusedMatMul<transB=1>(x, x) f = MatMul(g, x)",
    "f = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(x)",
    "f = SimplifiedLayerNormalization(x, gain)",
    "g = com.microsoft.Gelu(x) s = SplitToSequence(g) f = ConcatFromSequence<axis=0>(s)",
    """h = ReduceMax<keepdims=0>(x) l = ReduceMin<keepdims=0>(x) c = Greater(h, l) f = If<
        then_branch = a () => (float[] p) { p = com.microsoft.Gelu(x) },
        else_branch = b () => (float[] q) { q = SimplifiedLayerNormalization(x, gain) }>(c)""",
    """f = Loop<body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
        d = Identity(c) t = com.microsoft.Gelu(s) }>(three, flag, x)""",
]
HEADS = [
    ("m = MatMul(f, w) y = Add(m, b)", {"w": (4, 2), "b": (2,)}),
    ("y = Gemm<transB=1>(f, w, b)", {"w": (2, 4), "b": (2,)}),
    ("y = LayerNormalization<axis=1>(f, w, b)", {"w": (4,), "b": (4,)}),
    ("y = BatchNormalization(f, w, b, gain, variance)", {"w": (4,), "b": (4,)}),
    ("u = Reshape(f, image) y = Conv(u, w, b)", {"w": (2, 4, 1), "b": (2,)}),
    ("m = MatMul(x, w) y = Mul(f, m)", {"w": (4, 4)}),
    (
        """y = Scan<num_scan_inputs=1, body = b (float[4] v) => (float[4] o) {
            side = com.microsoft.Gelu(gain) p = Mul(side, w) o = Mul(v, p) }>(f)""",
        {"w": (4,)},
    ),
]


def build(nodes, opset, trained):
    graph = f"(float[batch,4] x) => (float[] y) {{ {nodes} }}"
    return parse(graph, opset, domains=DOMAINS, **CONSTANTS, variance=np.ones(4, "f"), **trained)


def assert_trains(nodes, opset, trained):
    model, x = build(nodes, opset, trained), floats(6, 4, seed=20)
    [output] = run(model, {"x": x})
    data = {"x": x, "target": floats(*output.shape, seed=21)}
    result = tracefold.train(model, data, trainable=list(trained), epochs=3, lr=1e-3)
    losses = result.report["losses"]
    assert losses[0] == pytest.approx(np.mean((output - data["target"]) ** 2), rel=1e-4)
    assert losses[-1] < losses[0]
    assert all((weights(result.model)[name] != weights(model)[name]).any() for name in trained)


@pytest.mark.parametrize("opset", [14, 18])
@pytest.mark.parametrize("frozen", FROZEN)
def test_a_head_trains_after_each_kind_of_op(frozen, opset):
    assert_trains(f"{frozen} {HEADS[0][0]}", opset, HEADS[0][1])


@pytest.mark.parametrize(("head", "trained"), HEADS)
@pytest.mark.parametrize("opset", [14, 18])
def test_each_kind_of_head_trains(head, trained, opset):
    assert_trains(f"{FROZEN[0]} {head}", opset, trained)


def test_dropout_after_an_op_of_unknown_type():
    nodes = "g = com.microsoft.Gelu(x) f = Dropout(g, ratio, flag) y = MatMul(f, w)"
    data = {"x": floats(6, 4), "target": floats(6, 2)}
    model = build(nodes, 18, {"w": (4, 2), "ratio": 0.1})
    assert (weights(tracefold.train(model, data, trainable="w").model)["w"] != weights(model)["w"]).all()


def test_a_model_that_takes_no_generated_input_is_still_understood():
    graph = """(float[batch,?] x) => (float[] y) { g = com.microsoft.Gelu(x) p = MatMul(g, wide)
        f = com.microsoft.Gelu(p) y = LayerNormalization<axis=1>(f, w) }"""
    model = parse(graph, domains=DOMAINS, wide=(37, 4), w=(4,))
    result = tracefold.optimize(model, train=True, trainable="w", optimizer="none", verify=False)
    x = floats(3, 37)
    [output] = run(model, {"x": x})
    [got] = session(result.step).run(["w.grad"], {"x": x, "target": np.zeros_like(output), **result.state})
    np.testing.assert_allclose(got, 2 * (output**2).sum(0) / result.state["w"] / output.size, rtol=1e-4)


def test_a_rank_that_depends_on_the_sizes_is_not_fixed():
    graph = "(float[batch,1,4] x) => (float[] y) { g = com.microsoft.Gelu(x) f = Squeeze(g) y = Mul(f, w) }"
    model = parse(graph, domains=DOMAINS, w=(4,))
    result = tracefold.optimize(model, train=True, trainable="w", optimizer="none", verify=False)
    for batch in (1, 3):
        x = floats(batch, 1, 4)
        [output] = run(model, {"x": x})
        [got] = session(result.step).run(["w.grad"], {"x": x, "target": np.zeros_like(output), **result.state})
        want = 2 * (output**2).reshape(-1, 4).sum(0) / result.state["w"] / output.size
        np.testing.assert_allclose(got, want, rtol=1e-4)


def test_an_op_that_onnxruntime_lacks_gives_a_step_or_a_plain_error():
    model = build(f"f = vendor.Op(x) {HEADS[0][0]}", 18, HEADS[0][1])
    assert list(tracefold.optimize(model, train=True, trainable=["w", "b"]).state) == ["w", "b"]
    model = build(f"f = vendor.Op(x) {HEADS[2][0]}", 18, HEADS[2][1])
    with pytest.raises(TracefoldError, match=r"LayerNormalization .* not known ahead of time"):
        tracefold.optimize(model, train=True, trainable=["w", "b"])


def test_a_domain_that_is_not_imported():
    """onnxruntime's transformer optimizer writes such models, and onnxruntime runs them."""
    model = parse("(float[N,4] x) => (float[N,2] y) { f = com.microsoft.Gelu(x) y = MatMul(f, w) }", 11, w=(4, 2))
    data = {"x": floats(6, 4), "target": floats(6, 2)}
    first, second = tracefold.train(model, data, epochs=2).report["losses"]
    assert second < first
