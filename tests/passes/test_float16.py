"""onnxruntime computes most float16 nodes in float32, so these tests run onnx's reference, which really rounds."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import tracefold
from support import FUNCTION, assert_same, entry, floats, nodes_of, parse, run, save, weights
from tracefold.passes.float16.rehearsal import Rehearsal
from tracefold.runtime import sandbox
from tracefold.runtime.tolerance import Tolerance, compare
from tracefold.storage.reader import read_model

X, W, V = floats(2, 64, seed=7), floats(64, 64) / 8, floats(64, 64, seed=1) / 8
PCM = np.float32(30000 * np.cos(np.arange(128) / 4)).reshape(2, 64)
LAYER = "(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w) y = Tanh(p) }"


def halved(model, *feeds, rtol=5e-3, **options):
    result = tracefold.optimize(model, float16=True, **{"verify": True} | options)
    onnx.checker.check_model(result.model, full_check=True)
    assert (result.model.graph.input, result.model.graph.output) == (model.graph.input, model.graph.output)
    for feed in feeds:
        with np.errstate(all="ignore"):
            assert_same(run(model, feed), ReferenceEvaluator(result.model).run(None, feed), rtol)
    return result


def kept(result):
    return {each["node"]: each["reason"] for each in entry(result)["kept_float32"]}


def in_float16(result, op="MatMul"):
    """Return, for each node of an op, whether it computes in float16."""
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    graphs = [graph, *(attribute.g for node in nodes_of(graph) for attribute in node.attribute)]
    halves = {info.name for each in graphs for info in each.value_info if info.type.tensor_type.elem_type == 10}
    return [node.output[0] in halves for node in nodes_of(graph) if node.op_type == op]


def notes(result):
    return " ".join(entry(result)["notes"])


def test_with_real_inputs_a_layer_computes_in_float16():
    result = halved(parse(LAYER, w=W), {"x": X}, inputs={"x": X})
    assert (weights(result.model)["w"].dtype, in_float16(result), notes(result)) == (np.float16, [True], "")


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "normalization",
    [
        "n = LayerNormalization(p, g)",
        "q = Mul(p, p) m = ReduceMean(q, last) e = Add(m, tiny) r = Sqrt(e) n = Div(p, r)",
        "q = Pow(p, two) m = ReduceMean(q, last) e = Add(m, tiny) r = Sqrt(e) i = Reciprocal(r) n = Mul(p, i)",
        "q = Mul(p, p) e = Add(q, two) n = Log(e)",
    ],
)
def test_an_input_of_unknown_range_stays_float32_until_it_is_normalized(normalization, verify):
    text = f"(float[N,64] x) => (float[N,64] y) {{ p = MatMul(x, w) {normalization} y = MatMul(n, v) }}"
    model = parse(text, w=W * 8, v=V, g=np.ones(64, np.float32), last=[1], tiny=1e-12, two=2.0)
    result = halved(model, {"x": PCM}, {"x": X * 1e-3}, verify=verify)
    assert in_float16(result) == [False, True]
    assert (weights(result.model)["w"].dtype == np.float32) == ("Log" in normalization)


@pytest.mark.parametrize(
    "step", ["n = Clip(p, zero, infinity)", "n = BatchNormalization(p, g, g, g, g)", "n = Div(p, x)", "n = Relu(p)"]
)
def test_what_bounds_nothing_does_not_count_as_a_normalization(step):
    text = f"(float[N,64] x) => (float[N,64] y) {{ p = MatMul(x, w) {step} y = MatMul(n, v) }}"
    model = parse(text, w=W * 8, v=V, g=np.ones(64, np.float32), zero=0.0, infinity=np.inf)
    result = halved(model, {"x": PCM}, fold=False)
    assert in_float16(result) == [False, False]
    assert "pass --inputs" in notes(result)


def test_integer_samples_have_an_unknown_range_too():
    model = parse("(int16[N,64] x) => (float[N,64] y) { f = Cast<to=1>(x) y = MatMul(f, w) }", w=W * 8)
    halved(model, {"x": PCM.astype(np.int16)})


@pytest.mark.parametrize(("gain", "expected"), [(1, True), (300, False)])
def test_an_image_may_have_pixels_up_to_255(gain, expected):
    model = parse("(float[1,3,8,8] x) => (float[1,32,8,8] y) { y = Conv(x, w) }", w=floats(32, 3, 1, 1) * gain)
    assert in_float16(halved(model, {"x": np.full((1, 3, 8, 8), 255, np.float32)}), "Conv") == [expected]


@pytest.mark.parametrize("step", ["q = Mul(p, p)", "a = Div(p, c) q = Exp(a)"])
def test_squares_and_exponentials_stay_float32_even_with_real_inputs(step):
    text = f"(float[N,64] x) => (float[N,1] y) {{ p = MatMul(x, w) {step} y = ReduceSum(q, last) }}"
    halved(parse(text, w=W, last=[1], c=40.0), {"x": X * 200}, inputs={"x": X}, rtol=2e-2)


def test_a_sum_over_a_dynamic_axis_may_be_long():
    text = """(float[N,64] x) => (float[64,64] y) {
        p = MatMul(x, w) s = Sigmoid(p) a = Mul(s, c) t = Transpose(a) y = MatMul(t, a) }"""
    halved(parse(text, w=W, c=8.0), {"x": floats(9000, 64)})


@pytest.mark.parametrize(("gain", "reason"), [(2e4, "overflows"), (1e-5, "vanishes")])
def test_measured_values_that_do_not_fit_stay_float32(gain, reason):
    text = "(float[N,64] x) => (float[N,64] y) { s = Sin(x) y = MatMul(s, w) }"
    result = halved(parse(text, w=W * np.float32(gain)), {"x": X}, rtol=1e-2)
    assert kept(result) == {"y": reason}
    assert weights(result.model)["w"].dtype == (np.float16 if gain > 1 else np.float32)


def test_masks_epsilons_and_sizes_stay_exact():
    text = """(float[N,64] x, int64[N,64] mask) => (float[N,64] y, float[N,64] z, int64[2] size) {
        p = MatMul(x, w) f = Cast<to=1>(mask) n = Sub(one, f) bias = Mul(n, lowest) a = Add(p, bias) y = Softmax(a)
        b = Abs(p) e = Add(b, tiny) z = Div(p, e)
        s = Shape(x) c = Cast<to=1>(s) m = Mul(c, odd) size = Cast<to=7>(m) }"""
    model = parse(text, w=W, one=1.0, lowest=np.finfo(np.float32).min, tiny=1e-12, odd=1001.0)
    feed = {"x": X * np.float32([[1], [0]]), "mask": np.zeros((2, 64), np.int64)}
    assert in_float16(halved(model, feed, inputs={"x": X, "mask": feed["mask"] + 1})) == [True]


def test_a_logarithm_gets_small_probabilities_unrounded():
    text = "(float[N,64] x) => (float[N,64] y) { p = MatMul(x, w) s = Softmax(p) y = Log(s) }"
    halved(parse(text, w=W), {"x": X * 10}, inputs={"x": X})


@pytest.mark.parametrize(
    "ids",
    [
        "i = ArgMax<axis=1>(p) j = Add(i, first) c = Cast<to=1>(j)",
        "i = ArgMax<axis=1>(p) c = Gather(labels, i)",
        "i = ArgMax<axis=1, keepdims=0>(p) c = Gather(column, i)",
        "c = Identity(id)",
    ],
)
def test_floats_that_hold_ids_stay_exact(ids):
    text = f"""(float[N,64] x, float[N,1] id) => (float[N,65] y) {{
        p = MatMul(x, w) q = MatMul(x, v) {ids} r = Concat<axis=1>(c, q) y = Relu(r) }}"""
    labels = np.arange(3001, 3129, 2, dtype=np.float32)
    model = parse(text, w=W, v=V, first=5001, labels=labels, column=labels[:, None])
    feed = {"x": X, "id": np.float32([[3001], [4097]])}
    result = halved(model, feed, inputs=feed)
    assert_same(run(model, feed)[0][:, 0], ReferenceEvaluator(result.model).run(None, feed)[0][:, 0])


BRANCHES = """(float[N,64] x, bool c) => (float[N,64] y) { h = Tanh(x) y = If(c) <
    then_branch = a () => (float[N,64] p) { p = MatMul(h, w) },
    else_branch = b () => (float[N,64] p) { m = MatMul(h, v) p = Relu(m) }> }"""


@pytest.mark.parametrize(("gain", "expected"), [(1, [True, True]), (1e5, [True, False])])
def test_each_branch_is_measured_and_converted(gain, expected):
    model = parse(BRANCHES, w=W, v=V * np.float32(gain))
    result = halved(model, *({"x": X, "c": np.array(c)} for c in (True, False)))
    assert in_float16(result) == expected
    assert result.model.ByteSize() < 0.55 * model.ByteSize()


def test_a_branch_that_never_ran_only_has_its_weights_halved():
    result = halved(parse(BRANCHES, w=W, v=V), inputs={"x": X, "c": np.array(True)})
    assert (in_float16(result), kept(result)["m"]) == ([True, False], "never ran")
    assert weights(result.model)["v"].dtype == np.float16


@pytest.mark.parametrize(("last", "expected"), [("Tanh(p)", True), ("Add(p, h)", False)])
def test_a_loop_is_converted_unless_its_state_can_grow(last, expected):
    text = f"""(float[2,64] x, int64 n) => (float[2,64] y) {{ t = Tanh(x) y = Loop(n, yes, t) <
        body = b (int64 i, bool go, float[2,64] h) => (bool on, float[2,64] o) {{
            on = Identity(go) p = MatMul(h, w) o = {last} }}> }}"""
    result = halved(parse(text, w=W, yes=True), {"x": X, "n": np.array(3 if expected else 30)})
    assert in_float16(result) == [expected]


def test_a_scan_is_converted():
    text = """(float[2,64] x, float[T,2,64] xs) => (float[2,64] y, float[T,2,64] ys) { t = Tanh(x) ts = Tanh(xs)
        y, ys = Scan(t, ts) <num_scan_inputs = 1,
            body = b (float[2,64] h, float[2,64] e) => (float[2,64] o, float[2,64] p) {
            a = Add(h, e) p = MatMul(a, w) o = Tanh(p) }> }"""
    assert in_float16(halved(parse(text, w=W), {"x": X, "xs": floats(3, 2, 64)})) == [True]


def test_functions_are_converted():
    text = "(float[N,64] x) => (float[N,64] y) { h = local.F(x, w) y = local.F(h, v) }"
    model = parse(f"{text} {FUNCTION} F (a, m) => (b) {{ t = Tanh(a) b = MatMul(t, m) }}", domains=["local"], w=W, v=V)
    assert in_float16(halved(model, {"x": X}, fold=False)) == [True, True]


@pytest.mark.parametrize("verify", [True, False])
def test_nodes_that_lose_accuracy_are_found_in_one_comparison(verify, monkeypatch):
    calls, inner_values = [], Rehearsal.inner_values
    monkeypatch.setattr(Rehearsal, "inner_values", lambda *given: calls.append(1) or inner_values(*given))
    text = """(float[N,64] x) => (float[N,64] y) { t = Tanh(x) h = MatMul(t, w) r = Tanh(h) p = MatMul(r, v)
        up = Add(p, offset) a = Abs(up) down = Sub(a, offset) y = MatMul(down, u) }"""
    result = halved(parse(text, w=W, v=V, u=W.T, offset=1000.0), {"x": X}, verify=verify, fold=False)
    assert (in_float16(result), kept(result)["up"], len(calls)) == ([True, False, True], "loses accuracy", 2)


def test_weights_whose_rounding_matters_stay_float32():
    text = """(float[N,64] x) => (float[N,64] y) {
        t = Tanh(x) a = MatMul(t, w) b = MatMul(t, v) d = Sub(a, b) s = Mul(d, gain) y = MatMul(s, u) }"""
    result = halved(parse(text, w=W, v=W + V / 1000, u=V, gain=1000.0), {"x": X}, fold=False)
    assert [weights(result.model)[name].dtype.itemsize for name in "wvu"] == [4, 4, 2]


NORMALIZED = """(float[N,64] x) => (float[N,64] y) { t = Tanh(x) p = MatMul(t, w) y = LayerNormalization(p, g) }"""


def test_every_variant_is_measured_with_its_own_feeds(cli, tmp_path):
    models = [parse(NORMALIZED, w=W * np.float32(gain), g=(64,)) for gain in (1, 1e5)]
    paths = [save(model, tmp_path / f"{index}.onnx") for index, model in enumerate(models)]
    cli("optimize", *paths, "--promote", "--float16", "-o", f"{tmp_path}/out/")
    [program] = (tmp_path / "out").glob("*.onnx")
    got = ReferenceEvaluator(str(program)).run(None, {"x": X, "w": weights(models[1])["w"]})
    assert_same(run(models[1], {"x": X}), got, 5e-3)


@pytest.mark.parametrize(("gain", "expected"), [(1, True), (1e5, False)])
def test_a_promoted_model_is_measured_with_the_feeds_beside_it(tmp_path, gain, expected):
    model = parse(NORMALIZED, w=W * np.float32(gain), g=(64,))
    tracefold.optimize(model, tmp_path / "fed.onnx", promote_input="w", verify=False)
    assert in_float16(tracefold.optimize(tmp_path / "fed.onnx", float16=True, verify=True)) == [expected]


@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_left_with_a_note(number):
    text = "(float[N,64] x) => (float[N,64] y, float[N,64] z) { t = Tanh(x) y = MatMul(t, w) z = MatMul(t, v) }"
    broken = W.copy()
    broken[0, 0] = number
    result = halved(parse(text, w=broken, v=V))
    assert_same(broken, weights(result.model)["w"])
    assert (in_float16(result), "NaN or infinity" in notes(result)) == ([False, True], True)


def test_a_quantized_model_is_left_with_a_note():
    text = "(float[N,64] x) => (float[N,64] y) { w = DequantizeLinear(q, s) p = MatMul(x, w) y = MatMul(p, v) }"
    result = halved(parse(text, q=np.int8(W * 100), s=0.01, v=V))
    assert (weights(result.model)["v"].dtype, "quantized already" in notes(result)) == (np.float32, True)


def test_a_model_that_does_not_run_computes_in_float32():
    text = "(float[N,64] x) => (float[N,64] y) { t = Tanh(x) p = MatMul(t, w) y = custom.Op(p) }"
    result = tracefold.optimize(parse(text, domains=["custom"], w=W), float16=True)
    assert (in_float16(result), weights(result.model)["w"].dtype) == ([False], np.float16)
    assert "only stores the weights" in notes(result)


def test_a_result_that_saves_next_to_nothing_says_so():
    assert "saves only 0%" in notes(halved(parse(LAYER, w=W), skip_op="MatMul"))


def test_tolerance_follows_the_whole_tensor_even_in_a_quiet_channel():
    want = np.ones((64, 2), np.float32) * np.float32([10, 0.01])
    tolerance = Tolerance(in_float16=True)
    assert compare(want, want + 0.09, tolerance).problem is None
    assert "where 0.3 is allowed" in compare(want, want + np.float32([0, 0.5]), tolerance).problem


@pytest.mark.parametrize(
    ("count", "error", "allows_outliers", "agrees"),
    [(1, 0.1, True, True), (1, 0.1, False, False), (1, 0.3, True, False), (100, 0.1, True, False)],
)
def test_only_a_few_moderate_outliers_are_allowed(count, error, allows_outliers, agrees):
    want = np.ones(1000, np.float32)
    got = want + np.float32(error) * (np.arange(1000) < count)
    tolerance = Tolerance(in_float16=True, allows_outliers=allows_outliers, meaning="probability")
    assert (compare(want, got, tolerance).problem is None) == agrees


@pytest.mark.parametrize(("output", "options"), [("w", {}), ("z", {"keep_float32": "z"})])
def test_a_weight_that_stays_float32_gets_no_second_copy(output, options):
    text = (
        f"(float[N,64] x) => (float[N,64] y, float[?,64] {output}) {{ t = Tanh(x) y = MatMul(t, w) z = MatMul(x, w) }}"
    )
    assert list(weights(halved(parse(text, w=W), **options).model)) == ["w"]


@pytest.mark.parametrize("knows_the_pattern", [True, False])
def test_the_result_loads_in_a_default_session(knows_the_pattern, monkeypatch):
    if not knows_the_pattern:
        monkeypatch.setattr("tracefold.passes.float16.choice._is_fused_transpose", lambda node: False)
    text = """(float[2,3,64] x) => (float[3,2,64] y) {
        t = Tanh(x) p = MatMul(t, w) r = Relu(p) s = Transpose<perm=[1,0,2]>(r) y = MatMul(s, v) }"""
    result = halved(parse(text, w=W, v=V))
    with sandbox.opened(read_model(result.model), sandbox.Setup(optimized=True)):
        assert in_float16(result) == [True, True] or not knows_the_pattern


def test_the_mask_of_an_attention_node_does_not_reach_the_layers_after_it():
    text = """(float[1,2,64] x, bool[2,2] mask) => (float[1,2,64] y) { t = Tanh(x) bias = Where(mask, zero, lowest)
        a = Attention<q_num_heads=2, kv_num_heads=2>(t, t, t, bias) y = MatMul(a, w) }"""
    model = parse(text, 23, w=W, zero=0.0, lowest=np.finfo(np.float32).min)
    assert in_float16(halved(model, {"x": X[None], "mask": np.tri(2, dtype=bool)})) == [True]


def test_attention_is_a_mean_however_long():
    text = """(float[N,64] x) => (float[N,64] y) { t = Tanh(x) q = MatMul(t, w) k = Tanh(q) s = Gemm<transB=1>(q, k)
        a = Softmax(s) n = IsNaN(a) p = Where(n, zero, a) y = MatMul(p, k) }"""
    assert in_float16(halved(parse(text, w=W, zero=0.0), {"x": X})) == [True, True]
