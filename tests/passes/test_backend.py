"""`optimize --backend` writes what that backend loads, and verifies it there."""

import onnx
import pytest

import tracefold
from support import SAMPLES, assert_same, entry, floats, ops, parse, run
from tracefold import CheckError, OptionError

HEADS = "(float[2,4,3,8] x) => (float[2,4,3,8] y) "
FUSED = HEADS + "{ n = RMSNormalization(x, g) r = RotaryEmbedding(n, c, c) y = Attention<is_causal=1>(r, r, x) }"
PARTS = HEADS + "{ t = Transpose<perm=[0,1,3,2]>(x) d = MatMul(x, t) s = Softmax(d) y = MatMul(s, x) }"
NEGATION = "(float[N,3] x) => (float[N,3] y) { y = Neg(x) }"


@pytest.mark.parametrize(
    ("backend", "title", "kept"),
    [
        ("iree", "IREE", set()),
        pytest.param("openvino", "OpenVINO", {"Attention", "RMSNormalization"}, marks=pytest.mark.slow),
    ],
)
def test_ops_that_a_backend_lacks_are_spelled_out(backend, title, kept):
    model, feed = parse(FUSED, opset=23, g=(8,), c=(2, 3, 4)), {"x": floats(2, 4, 3, 8)}
    result = tracefold.optimize(model, backend=backend)
    assert set(ops(result.model)) & set(ops(model)) == kept
    assert entry(result)["verified"] == "passed" and f"on {title}" in entry(result)["verification"]
    assert_same(run(model, feed), run(result.model, feed), 1e-4)


def test_no_rule_writes_them():
    model = parse(PARTS, opset=23)
    assert "Attention" in ops(tracefold.optimize(model, verify=False, opset=23).model)
    assert ops(tracefold.optimize(model, backend="iree", verify=False, opset=23).model) == ops(model)


def test_an_old_opset_is_raised():
    result = tracefold.optimize(parse(NEGATION, opset=11), backend="iree", verify=False)
    assert result.model.opset_import[0].version == 17
    onnx.checker.check_model(result.model, full_check=True)
    with pytest.raises(OptionError, match="needs --opset 17 or later"):
        tracefold.optimize(parse(NEGATION), backend="iree", opset=13)


@pytest.mark.slow
def test_what_the_backend_rejects_or_computes_otherwise_fails():
    with pytest.raises(CheckError, match=r"OpenVINO cannot compile it.*Det"):
        tracefold.optimize(parse("(float[3,3] x) => (float y) { y = Det(x) }"), backend="openvino")
    with pytest.raises(CheckError, match="on OpenVINO, output 'y' has an error"):  # It computes in float32.
        tracefold.optimize(parse("(double[N,9] x) => (double[N,9] y) { y = Exp(x) }"), backend="openvino")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "iree"])
def test_feeds_steps_and_float16_are_verified_there_too(cli, report, backend):
    cli("optimize", *SAMPLES.glob("update_[01].onnx"), "--promote", "--backend", backend, "--verify", "-o", "out")
    assert all("agree with onnxruntime" in each["verification"] for each in report("out/report.json")["models"])
    model = parse("(float[N,8] x) => (float[N,4] y) { m = MatMul(x, w) y = Tanh(m) }", w=(8, 4))
    for options, checks in ({"train": True}, 2), ({"float16": True}, 1):
        result = tracefold.optimize(model, backend=backend, verify=True, **options)
        assert entry(result)["verification"].count("agree with onnxruntime") == checks
