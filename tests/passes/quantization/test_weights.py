"""--weights: what is stored, how onnxruntime runs it, and what stays in floats."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tracefold
from support import counts, entry, floats, nodes_of, ops, parse, run, save, weights

ERRORS = {"int8": 0.02, "int4": 0.2}
X, IDS = floats(3, 64, seed=9), np.array([[0, 7, 39], [5, 5, 1]])
both_widths = pytest.mark.parametrize("width", [pytest.param("int8", marks=pytest.mark.slow), "int4"])


def error(want, got):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(np.float64(want))


def layer(body="y = MatMul(x, w)", opset=18, **constants):
    return parse(f"(float[N,64] x) => (float[?,?] y) {{ {body} }}", opset, **{"w": (64, 48)} | constants)


def bits(result):
    return {each["name"]: each["bits"] for each in entry(result)["quantized"]}


def ops_in_default_session(model):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 4
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return ops(onnx.load("fused.onnx"))


def quantized(model, feed, width, **options):
    """Quantize, and check that the result is valid, verified, and close to the model in both kinds of session."""
    result = tracefold.optimize(model, weights=width, verify=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    for optimized in (False, True):
        assert 0 < error(run(model, feed)[0], run(result.model, feed, optimized=optimized)[0]) < ERRORS[width]
    return result


BRANCH = "{name}_branch = {name}() => (float[N,48] {name}_y) {{ {name}_y = MatMul({x}, {w}) }}"
IF = "s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) n = Abs(x) y = If(c) <{}, {}>"
LOOP = """y = Loop(two, , x) <body = b(int64 i, bool go, float[N,64] h) => (bool on, float[N,64] next) {
    on = Identity(go) next = MatMul(h, w) }>"""


def branches(second):
    return IF.format(BRANCH.format(name="then", x="x", w="w"), BRANCH.format(name="else", x="n", w=second))


PRODUCTS = {
    "MatMul": (layer(), 1),
    "Gemm": (layer("y = Gemm(x, w, b)", b=(48,)), 1),
    "transB": (layer("y = Gemm<transB=1>(x, w, b)", w=(48, 64), b=(48,)), 1),
    "Transpose": (layer("v = Identity(w) t = Transpose(v) y = MatMul(x, t)", w=(48, 64)), 1),
    "odd sizes": (layer("h = MatMul(x, w) r = Relu(h) y = MatMul(r, v)", w=(64, 45), v=(45, 37)), 2),
    "bias and Clip": (layer("m = MatMul(x, w) h = Add(m, b) r = Clip(h, low) y = Neg(r)", b=(48,), low=0.0), 1),
    "used thrice": (layer("a = MatMul(x, w) b = MatMul(a, w) y = MatMul(b, w)", w=(64, 64)), 3),
    "If": (layer(branches("v"), v=(64, 48), zero=0.0), 2),
    "shared by branches": (layer(branches("w"), zero=0.0), 2),
    "Loop": (layer(LOOP, w=(64, 64), two=2), 1),
}


@both_widths
@pytest.mark.parametrize("name", PRODUCTS)
def test_onnxruntime_runs_each_product_with_its_own_kernel(name, width):
    model, products = PRODUCTS[name]
    result = quantized(model, {"x": X}, width, fold=False)
    assert set(bits(result).values()) == {int(width[3:])}
    assert {node.domain for node in nodes_of(result.model.graph)} == {""}
    fused = ops_in_default_session(result.model)
    assert (fused["MatMulNBits"], fused["DequantizeLinear"]) == (products, 0)


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("size", [16, 256])
def test_the_block_size_sets_the_number_of_scales(width, size):
    result = quantized(layer(), {"x": X}, width, block_size=size)
    assert weights(result.model)["w.scale"].shape == (-(-64 // size), 48)
    assert ops_in_default_session(result.model) == counts("MatMulNBits")


@both_widths
def test_the_report_has_the_true_error_and_the_file_shrinks(cli, report, width):
    model = layer(w=(64, 640))
    path = save(model, "m.onnx")
    printed = cli("optimize", path, "--weights", width, "-o", "q.onnx", "--report", "r.json")
    assert f"Stored 1 weight in {width[3:]} bits" in printed.stdout + printed.stderr
    [made] = report("r.json")["models"]
    [restored] = run("q.onnx", {"x": np.eye(64, dtype=np.float32)})
    true_error = pytest.approx(error(weights(model)["w"], restored), rel=1e-3)
    assert made["quantized"] == [
        {"name": "w", "shape": [64, 640], "bits": int(width[3:]), "error": true_error, "reason": None}
    ]
    assert made["bytes"]["after"] / made["bytes"]["before"] < {"int8": 0.29, "int4": 0.17}[width]


@both_widths
@pytest.mark.parametrize(("shape", "ids"), [("[B,T]", IDS), ("", np.array(-1))])
def test_a_table_is_looked_up_first(width, shape, ids):
    model = parse(f"(int64{shape} ids) => (float[{'?,' * ids.ndim}40] y) {{ y = Gather(w, ids) }}", w=(40, 40))
    result = quantized(model, {"ids": ids}, width)
    assert bits(result) == {"w": int(width[3:])}
    stored = weights(result.model)
    assert {node.op_type for node in result.model.graph.node if node.input[0] in stored} == {"Gather"}


TIED = """(int64[B,T] ids) => (float[B,T,40] y) {{
    e = Gather(w, ids) h = LayerNormalization(e, gain) {head} y = MatMul(h, t) }}"""


def tied(gain=1.0, is_copied=False):
    table = floats(40, 64)
    copy = {"t": table.T} if is_copied else {}
    text = TIED.format(head="" if is_copied else "t = Transpose(w)")
    return parse(text, w=table, gain=np.ones(64, np.float32) * np.float32(gain), **copy)


@both_widths
@pytest.mark.parametrize("is_copied", [False, True])
def test_a_tied_table_is_stored_once_in_8_bits(width, is_copied):
    result = quantized(tied(is_copied=is_copied), {"ids": IDS}, width)
    assert bits(result) == {"w": 8}
    assert [array.dtype for array in weights(result.model).values() if array.size >= 40 * 64] == [np.int8]
    assert ops_in_default_session(result.model)["MatMulNBits"] == 1
    assert run(result.model, {"ids": IDS[:0]}, optimized=True)[0].shape == (0, 3, 40)


def test_an_outlying_gain_does_not_drown_the_other_channels():
    gain, matrix = np.ones(64, np.float32), floats(64, 48)
    gain[[3, 40]], matrix[[3, 40]] = 64, matrix[[3, 40]] / 64
    model = layer("h = LayerNormalization(x, gain) y = MatMul(h, w)", w=matrix, gain=gain)
    result = tracefold.optimize(model, weights="int8", verify=False)
    assert error(run(model, {"x": X})[0], run(result.model, {"x": X}, optimized=True)[0]) < 0.03  # It would be 0.1.
    assert bits(quantized(tied(gain), {"ids": IDS}, "int8")) == {"w": 8}


OTHER_LAYERS = {
    "Conv": ("[N,8,6,6]", 4, "y = Conv(x, w)", (16, 8, 3, 3)),
    "ConvTranspose": ("[N,16,4]", 3, "y = ConvTranspose(x, w)", (16, 16, 4)),
    "LSTM": ("[3,N,32]", 3, '"", y = LSTM<hidden_size=16>(x, w, r)', (1, 64, 32)),
    "matrix first": ("[64,N]", 2, "y = MatMul(w, x)", (48, 64)),
    "stack": ("[2,N,32]", 3, "y = MatMul(x, w)", (2, 32, 40)),
    "both ways": ("[N,64]", 2, "h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t)", (64, 48)),
    "Einsum": ("[N,64]", 2, 'y = Einsum<equation="ij,kj->ik">(x, w)', (48, 64)),
}


@both_widths
@pytest.mark.parametrize(
    "name", ["Conv", *(pytest.param(name, marks=pytest.mark.slow) for name in list(OTHER_LAYERS)[1:])]
)
def test_the_weights_of_other_layers_shrink_too(name, width):
    shape, rank, body, dims = OTHER_LAYERS[name]
    text = f"(float{shape} x) => (float[{','.join('?' * rank)}] y) {{ {body} }}"
    model = parse(text, w=floats(*dims) / 8, r=floats(1, 64, 16) / 8)
    feed = {"x": floats(*map(int, shape[1:-1].replace("N", "3").split(",")))}
    assert bits(quantized(model, feed, width, fold=False))["w"] == int(width[3:])


def amplifying(factor):
    """Return two layers side by side. A column of zeros in the input hides the large rows of `touchy`."""
    touchy, mask = floats(64, 48), np.ones(64, np.float32)
    touchy[::16], mask[::16] = touchy[::16] * factor, 0
    body = "a = MatMul(x, w) r = Relu(x) m = Mul(r, mask) s = Sqrt(m) b = MatMul(s, touchy) y = Add(a, b)"
    return layer(body, touchy=touchy, mask=mask)


@pytest.mark.parametrize(("width", "factor", "kept"), [("int4", 40, 8), ("int8", 300, 32), ("int4", 3000, 32)])
def test_only_the_matrix_that_harms_the_outputs_keeps_more_bits(width, factor, kept):
    result = quantized(amplifying(factor), {"x": X}, width)
    assert bits(result) == {"w": int(width[3:]), "touchy": kept}
    assert entry(result)["quantized"][1]["reason"] == "too large an error at the outputs"


def test_a_matrix_stays_if_only_onnxruntimes_rounding_of_activations_harms_it():
    matrix, offset = floats(64, 48, seed=5), np.zeros(64, np.float32)
    matrix[::32], offset[::32] = 0, 500
    model = layer("a = MatMul(x, w) h = Add(x, offset) b = MatMul(h, v) y = Sub(a, b)", v=matrix, offset=offset)
    assert bits(quantized(model, {"x": X}, "int8", fold=False)) == {"w": 8, "v": 32}


@pytest.mark.slow
def test_ordinary_errors_of_many_layers_cost_no_bits():
    body = " ".join(f"h{index + 1} = MatMul(h{index}, w{index})" for index in range(48))
    rotations = {f"w{index}": np.linalg.qr(floats(32, 32, seed=index))[0] for index in range(48)}
    model = parse(f"(float[N,32] h0) => (float[N,32] h48) {{ {body} }}", 21, **rotations)
    result = tracefold.optimize(model, weights="int8", fold=False, verify=True)
    assert set(bits(result).values()) == {8}
    assert error(run(model, {"h0": X[:, :32]})[0], run(result.model, {"h0": X[:, :32]}, optimized=True)[0]) > 0.045


@both_widths
def test_rows_that_go_straight_into_a_product_are_right(width):
    text = "(int64[B,T] ids) => (float[B,T,48] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    quantized(parse(text, table=(40, 64), w=(64, 48)), {"ids": IDS}, width, fold=False)


def test_a_tolerance_of_the_users_decides_the_bits():
    assert bits(tracefold.optimize(layer(), weights="int4", rtol=0.02, verify=True)) == {"w": 8}


def test_near_ties_of_an_argmax_cost_no_bits():
    text = "(float[N,64] x) => (int64[N,1] y) { scores = MatMul(x, w) y = ArgMax<axis=1>(scores) }"
    assert bits(tracefold.optimize(parse(text, w=(64, 2000)), weights="int4", verify=True)) == {"w": 4}


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_weight_that_is_not_finite_stays_with_a_note(bad):
    matrix = floats(64, 48)
    matrix[3, 5] = bad
    result = tracefold.optimize(layer("a = MatMul(x, w) b = MatMul(x, v) y = Add(a, b)", v=matrix), weights="int8")
    assert bits(result) == {"w": 8, "v": 32}
    np.testing.assert_array_equal(weights(result.model)["v"], matrix)
    assert any("NaN and infinity" in note for note in entry(result)["notes"])


@pytest.mark.slow
@both_widths
@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_weights_of_any_magnitude_are_stored(width, scale):
    model = layer(w=floats(64, 48) * np.float32(scale))
    result = tracefold.optimize(model, weights=width, fold=False, verify=True)
    assert entry(result)["quantized"][0]["error"] < ERRORS[width]
    assert bits(result) == {"w": int(width[3:])}


def test_a_table_of_ids_stays_exact():
    ids = np.arange(40 * 64, dtype=np.float32).reshape(40, 64)
    model = parse("(int64[N] i) => (float[N,64] y) { y = Gather(w, i) }", w=ids)
    assert bits(tracefold.optimize(model, weights="int8", verify=False)) == {"w": 32}


def test_a_quantized_model_stays_as_it_is_with_a_note():
    body = "v = DequantizeLinear(q, s) h = MatMul(x, v) y = MatMul(h, w)"
    for model in layer(body, q=np.ones((64, 64), np.int8), s=0.5), tracefold.optimize(tied(), weights="int8").model:
        result = tracefold.optimize(model, weights="int4", verify=True)
        assert result.model == tracefold.optimize(model).model
        assert entry(result)["notes"] == ["it is quantized already, so --weights leaves it as it is"]


def test_a_model_without_matrices_keeps_its_opset():
    result = tracefold.optimize(layer(w=(64, 2)), weights="int8", verify=True)
    assert result.model.opset_import[0].version == 18
    assert entry(result)["notes"] == ["--weights has stored nothing as integers"]


@pytest.mark.slow
@pytest.mark.parametrize(("opset", "asked", "written"), [(11, None, 21), (23, None, 23), (18, 23, 23)])
def test_the_opset_is_raised_as_far_as_blocks_need(opset, asked, written):
    result = quantized(layer(opset=opset), {"x": X}, "int4", opset=asked)
    assert result.model.opset_import[0].version == written


@pytest.mark.parametrize("pattern", ["v", "Gemm"])
def test_keep_float32_names_what_stays(pattern):
    model = layer("a = MatMul(x, w) r = Relu(a) y = Gemm(r, v, b)", v=(48, 48), b=(48,))
    assert bits(quantized(model, {"x": X}, "int8", keep_float32=pattern)) == {"w": 8, "v": 32}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weights", "int8", "--opset", "18"], "--weights needs opset 21 or later"),
        (["--weights", "int8", "--block-size", "24"], "--block-size must be one of 16, 32, 64, 128, 256"),
        (["--block-size", "64"], "--block-size needs --weights"),
        (["--weights", "int3"], "int8"),
    ],
)
def test_bad_options_are_refused(cli, flags, message):
    assert message in cli("optimize", save(layer(), "m.onnx"), *flags, status=2).stderr
