"""An infinite slope behind something that cuts it off gives a gradient of 0, not NaN."""

import numpy as np
import pytest

import tracefold
from support import ops, parse, session

# Each row has a window that is wholly negative, one that is mixed, and one that is positive.
X = np.float32([[[[-4, -5, -6, 1.5, 2, 0.7], [-7, -8, 0.4, -9, 1.2, 2.3]]]])
WINDOW = "kernel_shape=[2,2], strides=[2,2]"
CONSTANTS = {"zero": 0.0, "one": 1.0, "half": 0.5, "floor": -3.0, "minus": -1.0, "rows": [2], "twice": [1, 1, 2, 2.0]}
CONSTANTS |= {"mask": (X > 0).astype("f"), "kept": X > 0, "blocked": np.where(X > 0, 0, -np.inf).astype("f")}
CONSTANTS |= {"pads": [0, 0, 0, 1, 0, 0, 1, 0], "flat": [12, 1], "square": [3, 3], "some": [0, 3, 4, 1, 5, 2, 8, 10, 9]}
CUTS = [
    "r = Relu(h)",
    "r = Clip(h, zero)",
    "r = Max(h, zero)",
    "n = Neg(h) m = Min(n, zero) r = Neg(m)",
    "r = Where(kept, h, zero)",
    "r = Mul(h, mask)",
    "r = LeakyRelu<alpha=0.0>(h)",
    "r = ThresholdedRelu<alpha=0.1>(h)",
    "r = HardSigmoid(h)",
    "r = HardSwish(h)",
    "c = Clip(h, minus) r = Add(c, one)",
    "c = Relu(h) r = Mul(c, c)",
    f"c = Relu(h) r = MaxPool<{WINDOW}>(c)",
    f"c = MaxPool<{WINDOW}>(h) r = Relu(c)",
    f"c = Clip(h, zero) r = MaxPool<{WINDOW}>(c)",
    "c = Relu(h) r = MaxPool<kernel_shape=[2,2]>(c)",
    f"c = Relu(h) r = AveragePool<{WINDOW}>(c)",
    "c = Relu(h) r = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0]>(c)",
    f"c = Relu(h) r = LpPool<{WINDOW}>(c)",
    "c = Relu(h) r = ReduceMax(c, rows)",
    "c = Relu(h) r = ReduceL2(c, rows)",
    "c = Relu(h) r = ReduceSum(c, rows)",
    'c = Relu(h) r = Resize(c, "", twice)',
    "c = Relu(h) r = Pad(c, pads)",
    "c = Relu(h) t = Reshape(c, flat) r = Gather(t, some)",
    'c = Relu(h) t = Reshape(c, flat) p = Gather(t, some) s = Reshape(p, square) r = Einsum<equation="ii->i">(s)',
]
POLES = [
    "y = Sqrt(r)",
    "y = Pow(r, half)",
    "l = Log(r) y = Max(l, floor)",
    "d = Div(minus, r) y = Clip(d, floor)",
    "d = Reciprocal(r) y = Tanh(d)",
]


def check(nodes):
    def model(shift):
        graph = f"(float[N,1,2,6] x) => (float[] y) {{ h = Add(x, shift) {nodes} }}"
        return parse(graph, shift=shift.astype("f"), **CONSTANTS)

    def loss(shift):
        return np.mean((session(model(shift)).run(None, {"x": X})[0].astype(float) - 2) ** 2)

    start = model(np.zeros(X.shape))
    result = tracefold.optimize(start, train=True, optimizer="none", trainable="shift", verify=False)
    target = np.full_like(session(start).run(None, {"x": X})[0], 2)
    [got] = session(result.step, optimized=True).run(["shift.grad"], {"x": X, "target": target, **result.state})
    nudges = np.eye(X.size).reshape(-1, *X.shape) / 256
    want = [(loss(nudge) - loss(-nudge)) * 128 for nudge in nudges]
    np.testing.assert_allclose(got.ravel(), want, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize("cut", CUTS)
def test_a_root_behind_each_cut(cut):
    check(f"{cut} {POLES[0]}")


@pytest.mark.parametrize("pole", POLES[1:])
@pytest.mark.parametrize("cut", CUTS[:3])
def test_each_pole_behind_a_cut(cut, pole):
    check(f"{cut} {pole}")


@pytest.mark.parametrize(
    "nodes",
    [
        *(f"r = Mul(h, mask) y = LpPool<{WINDOW}, p={p}>(r)" for p in (1, 2, 3)),
        "r = Mul(h, zero) y = GlobalLpPool(r)",
        "r = Mul(h, mask) y = ReduceL2(r, rows)",
        "r = Relu(h) y = LpNormalization<axis=2>(r)",
        "r = Relu(h) y = LpNormalization<axis=2, p=1>(r)",
        "c = Clip(h, minus, one) y = Acos(c)",
        "m = Add(h, blocked) y = Softmax(m)",
        "m = Add(h, blocked) l = LogSoftmax(m) y = Where(kept, l, zero)",
        "m = Add(h, blocked) y = ReduceLogSumExp(m)",
        "m = Add(h, blocked) y = Max(m, floor)",
        "m = Add(h, blocked) y = ReduceMax(m)",
        "m = Add(h, blocked) y = Exp(m)",
        """t = Reshape(h, flat) y = Scan<num_scan_inputs=1, body = b (float[1] v) => (float[1] o) {
            c = Relu(v) o = Sqrt(c) }>(t)""",
        """t = Reshape(h, flat) r = Scan<num_scan_inputs=1, body = b (float[1] v) => (float[1] o) { o = Relu(v) }>(t)
            y = Sqrt(r)""",
    ],
)
def test_norms_at_zero_and_infinite_masks(nodes):
    check(nodes)


def test_a_root_behind_dropout():
    graph = "(float[N,8] x) => (float[N,8] y) { h = Mul(x, w) d = Dropout(h, ratio, on) y = Sqrt(d) }"
    model = parse(graph, w=np.ones(8, "f"), ratio=0.5, on=True)
    data = {"x": np.ones((4, 8), "f"), "target": np.zeros((4, 8), "f")}
    result = tracefold.optimize(model, train=True, optimizer="none", trainable="w", verify=False)
    assert np.isfinite(session(result.step).run(["w.grad"], data | result.state)[0]).all()
    assert np.isfinite(tracefold.train(model, data, trainable="w", epochs=2).report["losses"]).all()


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(r)",
        "y = Div(r, half)",
        "s = Mul(r, r) v = ReduceMean(s, rows) e = Add(v, half) d = Sqrt(e) y = Div(r, d)",
        "n = ReduceL2(r, rows) d = Clip(n, half) y = Div(r, d)",
    ],
)
def test_a_mask_is_multiplied_in_where_no_slope_can_be_infinite(nodes):
    graph = f"(float[N,1,2,6] x) => (float[] y) {{ h = Add(x, shift) r = Relu(h) {nodes} }}"
    step = tracefold.optimize(parse(graph, shift=X, **CONSTANTS), train=True, trainable="shift", verify=False).step
    assert ops(step)["Where"] == nodes.count("ReduceL2")
