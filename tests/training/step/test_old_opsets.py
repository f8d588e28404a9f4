"""A step computes what onnxruntime computes for the original, whatever opset that has.

A case is nodes that compute `y` from `h`. It is tried at each opset where its form is valid: frozen before a
trained factor, the same after an op that hides types and shapes, inside a branch and a function, and, if it has a
gradient, behind a trained factor.
"""

import numpy as np
import pytest

import tracefold
from support import floats, parse, run, session

CASES = []
FROZEN = ["frozen", "untyped", "nested"]
IMAGE = (2, 2, 5, 4)


def case(nodes, opsets, shape=IMAGE, trains=True, **constants):
    for opset in opsets:
        name = f"{len(CASES)}-{nodes.split('<')[0].split('= ')[-1].split('(')[0]}-{opset}"
        CASES.append(pytest.param(nodes, opset, shape, trains, constants, id=name))


for name in ["Softmax", "LogSoftmax", "Hardmax"]:
    for axis in ["", "<axis=2>", "<axis=3>"]:
        case(f"y = {name}{axis}(h)", [7], trains=name != "Hardmax")
    case(f"y = {name}<axis=-2>(h)", [12, 13], trains=name != "Hardmax")
for scales in [[1, 1, 0.6, 0.6], [1, 1, 1.5, 2.5], [1, 1, 0.6, 1.7], [1, 1, 0.6, 1.2], [1, 1, 1.1, 1.2]]:
    for mode in ["nearest", "linear"]:
        case(f'y = Resize<mode="{mode}">(h, s)', [10], s=scales)
case("m = ReduceMax<keepdims=0>(x) o = Div(m, m) t = Mul(s, o) y = Resize(h, t)", [10], s=[1, 1, 0.6, 1.7])
for mode in ["nearest", "linear"]:
    case(f'y = Upsample<mode="{mode}", scales=[1.0, 1.0, 1.5, 2.0]>(h)', [7])
    case(f'y = Upsample<mode="{mode}">(h, s)', [9], s=[1, 1, 2.5, 1.5])
    case(f'y = Resize<mode="{mode}">(h, none, s)', [11], none=np.zeros(0, "f"), s=[1, 1, 0.6, 1.5])
    case(
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="tf_half_pixel_for_nn">(h, none, s)',
        [11],
        none=np.zeros(0, "f"),
        s=[1, 1, 0.6, 1.5],
    )
case("y = Resize(h, none, none, n)", [11], none=np.zeros(0, "f"), n=[2, 2, 3, 7])
case("y = Pad<pads=[0,0,1,2,0,0,-1,1], value=1.5>(h)", [7, 10])
case('y = Pad<pads=[0,0,1,2,0,0,0,1], mode="reflect">(h)', [10])
case("d = Cast<to=11>(h) p = Pad<pads=[0,0,1,2,0,0,0,1]>(d) y = Cast<to=1>(p)", [10])
for bounds in ["", "<min=-0.5>", "<max=0.5>", "<min=-0.5, max=0.3>"]:
    case(f"y = Clip{bounds}(h)", [10])
case("m = Add(h, k) c = Clip<max=1.0>(m) p = Mul(c, z) y = Add(p, h)", [10], k=[0, -np.inf, 0, 0], z=0.0)
case("d = Cast<to=10>(h) c = Clip<min=-0.5, max=0.5>(d) y = Cast<to=1>(c)", [10], trains=False)
case("u = Unsqueeze<axes=[0,3]>(h) s = Sin(u) y = Squeeze<axes=[3]>(s)", [7, 12])
case("u = Unsqueeze<axes=[0,3]>(h) s = Sin(u) y = Squeeze(s)", [12])
case("p, q = Split<axis=3>(h) y = Mul(p, q)", [7, 12, 13, 17])
case("p, y = Split<axis=2, split=[2,3]>(h)", [7, 12])
case("y = Slice<starts=[1,-3], ends=[100,-1], axes=[2,3]>(h)", [9])
case("y = Slice<starts=[1], ends=[2]>(h)", [9])
case("y, i = TopK<k=2, axis=2>(h)", [9])
case("y, i = TopK(h, k)", [10], k=[2])
case("y = Scatter<axis=1>(h, i, u)", [9, 10], (2, 3), i=[[2], [0]], u=(2, 1))
case("y = Dropout<ratio=0.3>(h)", [7, 10, 11])
case("d, m = Dropout<ratio=0.3>(h) y = Add(d, m)", [7])
case("d, m = Dropout(h) f = Cast<to=1>(m) y = Add(d, f)", [10, 11, 12])
STATISTICS = {"g": (2,), "b": (2,), "m": (2,), "v": [0.5, 2.0]}
case("y = BatchNormalization<epsilon=0.1, momentum=0.5>(h, g, b, m, v)", [7, 9, 14], **STATISTICS)
case("y = BatchNormalization<spatial=1>(h, g, b, m, v)", [8], **STATISTICS)
case("y, p, q, r, s = BatchNormalization(h, g, b, m, v)", [9], trains=False, **STATISTICS)
case(
    "y = BatchNormalization<spatial=0>(h, g, b, m, v)",
    [7],
    (3, 2, 2),
    g=(2, 2),
    b=(2, 2),
    m=(2, 2),
    v=[[0.5, 2.0], [1, 3]],
)
for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare"]:
    case(f"y = Reduce{name}<axes=[1,3], keepdims=0>(h)", [7])
case("y = ReduceSum(h)", [12, 17])
case("y = ReduceMean<axes=[-1]>(h)", [17])
case("i = ArgMax<axis=2>(h) y = Cast<to=1>(i)", [7], trains=False)
for mode in ["avg", "max"]:
    case(
        f'y = RoiAlign<mode="{mode}", output_height=2, output_width=2>(h, r, i)',
        [10, 16],
        trains=False,
        r=[[0.5, 0.5, 3, 3], [1, 1, 1.2, 1.3]],
        i=[0, 1],
    )
for mode in ["", '<mode="bilinear">', '<mode="bicubic">', '<mode="nearest", align_corners=1>']:
    case(f"y = GridSample{mode}(h, g)", [16], trains=False, g=(2, 3, 3, 2))
for axis in ["", "<axis=2>", "<onesided=1>"]:
    case(f"y = DFT{axis}(h)", [17], (2, 4, 3, 1), trains=False)
case("y = DFT(h, n)", [17], (2, 4, 3, 1), trains=False, n=6)
for name in ["MaxPool", "AveragePool", "LpPool"]:
    case(f"y = {name}<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1]>(h)", [7, 11])
    case(f'y = {name}<kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER">(h)', [7])
case("y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(h)", [10])
for counted in [0, 1]:
    settings = f"kernel_shape=[3,3], strides=[3,2], pads=[1,1,0,1], ceil_mode=1, count_include_pad={counted}"
    case(f"y = AveragePool<{settings}>(h)", [10, 17])
case('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(h, w)', [7, 11], w=(2, 1, 3, 3))
case("y = ConvTranspose<strides=[2,2], output_shape=[10,8]>(h, w)", [7, 11], w=(2, 1, 3, 3))
case("y = Gemm<alpha=0.5, beta=2.0, transB=1>(h, w, c)", [7, 9], (2, 3), w=(4, 3), c=(4,))
case("y = PRelu(h, s)", [7], s=(2, 1, 1))
case("y = Max(h, k)", [7], k=IMAGE)
case("y = DepthToSpace<blocksize=2>(h)", [7], (1, 8, 2, 2))
case("y = Flatten<axis=2>(h)", [7])
case("y = MeanVarianceNormalization<axes=[0,2,3]>(h)", [9, 13])
case("i = ArgMax<axis=1>(h) y = OneHot(i, n, v)", [9, 11], trains=False, n=[3], v=[0.5, 2.0])
case("y = OneHot(i, n, h)", [9, 11], (2,), trains=False, n=[3], i=[1, 0, 2])
case("q = QuantizeLinear(h, s, z) y = DequantizeLinear(q, s, z)", [10, 13], trains=False, s=0.1, z=np.uint8(100))
case('"", y = GRU<hidden_size=2>(h, w, r)', [7], (3, 2, 2), w=(1, 6, 2), r=(1, 6, 2))
BODY = "body = b (float[2] s, float[2] v) => (float[2] t, float[2] o) { t = Add(s, v) o = Softmax<axis=0>(t) }"
case(f"l, y = Scan<num_scan_inputs=1, {BODY}>(z, h)", [9, 11], (3, 2), z=(2,))
case(f'l, y = Scan<num_scan_inputs=1, {BODY}>("", z, h)', [8], (2, 3, 2), trains=False, z=(2, 2))
case(f"l, y = Scan<num_scan_inputs=1, directions=[1], {BODY}>(n, z, h)", [8], (2, 3, 2), False, z=(2, 2), n=[3, 2])

# What onnxruntime runs in the default domain beyond the standard.
case("y = LayerNormalization<axis=2, epsilon=0.1>(h, g, b)", [11, 16], g=(5, 4), b=(5, 4))
case("y = SimplifiedLayerNormalization<epsilon=0.1>(h, g)", [14], trains=False, g=(4,))
case("y = ThresholdedRelu<alpha=0.3>(h)", [9])
for settings in ["", "<across_channels=1>", "<normalize_variance=0>"]:
    case(f"y = MeanVarianceNormalization{settings}(h)", [8])
case("y = Affine<alpha=2.0, beta=0.5>(h)", [9])
case("y = Scale<scale=2.0>(h)", [9])
case("y = ScaledTanh<alpha=2.0, beta=0.5>(h)", [9])
case("y = ParametricSoftplus<alpha=2.0, beta=0.5>(h)", [9])
case("y = ImageScaler<scale=0.5, bias=[1.0, 2.0]>(h)", [7])
case("y = Crop<border=[1,2,0,1]>(h)", [7])
case("y = Crop<border=[1,2,0,0], scale=[2,2]>(h)", [7])
case("y = DynamicSlice(h, s, e, a)", [9], s=[1], e=[-1], a=[2])


def placed(nodes, place, opset, constants):
    """Return the text of a graph's nodes, and of its functions, with `nodes` in the given place."""
    if place == "trained":
        return f"h = Mul(x, factor) {nodes} out = Identity(y)", ""
    if place == "untyped":
        return f"h = com.microsoft.QuickGelu(x) {nodes} out = Mul(y, factor)", ""
    if place == "frozen":
        return f"h = Identity(x) {nodes} out = Mul(y, factor)", ""
    if "LayerNormalization" in nodes:  # onnxruntime crashes on its own one inside a function.
        branches = (
            f"then_branch = a () => (float[] y) {{ {nodes} }}, else_branch = b () => (float[] n) {{ n = Neg(h) }}"
        )
        return f"h = Identity(x) picked = If<{branches}>(flag) out = Mul(picked, factor)", ""
    names = ", ".join(["x", "h", *constants])
    function = f'<domain: "local", opset_import: ["": {opset}]> F ({names}) => (y) {{ {nodes} }}'
    branches = (
        f"then_branch = a () => (float[] first) {{ first = local.F({names}) }},"
        f"else_branch = b () => (float[] second) {{ called = local.F({names}) second = Neg(called) }}"
    )
    return f"h = Identity(x) picked = If<{branches}>(flag) out = Mul(picked, factor)", function


@pytest.mark.parametrize(("nodes", "opset", "shape", "trains", "constants"), CASES)
def test_the_step_computes_what_the_original_does(nodes, opset, shape, trains, constants):
    feed = {"x": floats(*shape, seed=5), "flag": np.array(True)}
    places = list(FROZEN)
    if trains:
        places.append("trained")
    for place in places:
        body, functions = placed(nodes, place, opset, constants)
        sizes = ",".join(["N", *map(str, shape[1:])])
        text = f"(float[{sizes}] x, bool flag) => (float[] out) {{ {body} }} {functions}"
        model = parse(text, opset, domains=["local", "com.microsoft"], factor=[1.5], **constants)
        [output] = run(model, feed)
        target = floats(*output.shape, seed=6)
        result = tracefold.optimize(model, train=True, optimizer="none", trainable="factor", verify=False)
        step = session(result.step, optimized=True)
        [loss] = step.run(["loss"], feed | result.state | {"target": target})
        assert loss == pytest.approx(np.mean((output - target) ** 2), rel=1e-5), place


def test_an_opset_older_than_onnxruntime_runs():
    graph = "(float[2,3] x) => (float[2,3] y) { h = Add<broadcast=1>(x, b) y = Clip<min=0.0>(h) }"
    result = tracefold.optimize(parse(graph, 6, b=(3,)), train=True, trainable="b", optimizer="none", verify=False)
    x = floats(2, 3, seed=1)
    [got] = session(result.step).run(["b.grad"], {"x": x, "target": np.zeros_like(x), **result.state})
    np.testing.assert_allclose(got, np.maximum(x + result.state["b"], 0).sum(0) / 3, rtol=1e-5)


@pytest.mark.parametrize("opset", [13, 18])
def test_a_function_of_another_opset_is_read_at_that_of_the_model(opset):
    text = """(float[N,2,3] x) => (float[N,2,3] y) { h = Mul(x, w) y = local.F(h) }
        <domain: "local", opset_import: ["": 11]> F (a) => (b) { b = Softmax(a) }"""
    model, x = parse(text, opset, domains=["local"], w=(3,)), floats(2, 2, 3)
    result = tracefold.optimize(model, train=True, trainable="w", optimizer="none", verify=False)
    [loss] = session(result.step).run(["loss"], {"x": x, "target": run(model, {"x": x})[0], **result.state})
    assert loss < 1e-12
