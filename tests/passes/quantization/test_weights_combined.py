"""--weights with fine-tunes, float16 and training."""

import numpy as np
import onnx
import pytest

import tracefold
from calls import changed, low_rank
from support import assert_same, entry, floats, ops, parse, run, save, weights

X = floats(64, 32, seed=9)
BASE = parse(
    "(float[N,32] x) => (float[N,40] y) { h = Gemm<transB=1>(x, w, b) t = Tanh(h) y = MatMul(t, v) }",
    w=floats(48, 32) / 6,
    b=(48,),
    v=floats(48, 40, seed=1) / 7,
)


def integers(model):
    return {name: array.tobytes() for name, array in weights(model).items() if name.endswith(".quantized")}


def test_fine_tunes_of_an_integer_base_share_one_program_across_calls(cli, report):
    flags = ["--base", save(BASE, "base.onnx"), "--weights", "int8", "--history", "h.db", "--verify"]
    for seed, compiles in ((1, 1), (2, 0)):
        model = changed(BASE, w=low_rank((48, 32), 2, seed))
        cli("optimize", save(model, f"m{seed}.onnx"), "-o", f"out{seed}/", *flags)
        made = report(f"out{seed}/report.json")
        [files] = made["models"]
        program, feeds = f"out{seed}/{files['output']}", tracefold.load_feeds(f"out{seed}/{files['feeds']}")
        assert made["compiles"]["after"] == compiles
        assert integers(program) == integers(tracefold.optimize(BASE, weights="int8").model) != {}
        assert {array.dtype for array in feeds.values()} == {np.dtype(np.float32)}
        assert_same(run(model, {"x": X}), run(program, {"x": X} | feeds, optimized=True), 0.02)


def test_a_promoted_matrix_stays_in_floats_with_a_note():
    result = tracefold.optimize(BASE, weights="int8", promote_input="w", verify=True)
    assert list(integers(result.model)) == ["v.quantized"]
    assert any("leaves the inputs" in note for note in entry(result)["notes"])


@pytest.mark.parametrize(("width", "rtol"), [("int8", 0.02), ("int4", 0.2)])
def test_with_float16_the_scales_are_float16(width, rtol):
    result = tracefold.optimize(BASE, "q.onnx", weights=width, float16=True, external_data=True, verify=True)
    assert [each["bits"] for each in entry(result)["quantized"]] == [int(width[3:])] * 2
    assert [array.dtype for name, array in weights("q.onnx").items() if ".scale" in name] == [np.float16] * 2
    assert_same(run(BASE, {"x": X}), run("q.onnx", {"x": X}, optimized=True), rtol)


def test_a_backend_may_round_the_activations():
    result = tracefold.optimize(BASE, weights="int8", backend="onnxruntime", verify=True)
    assert "on onnxruntime" in entry(result)["verification"]


def test_a_step_has_integers_for_what_is_frozen(cli):
    cli("optimize", save(BASE, "m.onnx"), "--train", "--freeze", "v", "--weights", "int8", "--verify", "-o", "q.onnx")
    assert list(integers("q.onnx")) == ["v.quantized"]
    assert ops(onnx.load("q.step.onnx"))["DequantizeLinear"] == 1


@pytest.mark.parametrize("width", [pytest.param("int8", marks=pytest.mark.slow), "int4"])
def test_lora_trains_factors_beside_the_integers(width):
    [target] = run(changed(BASE, v=low_rank((48, 40), 2, 1)), {"x": X})
    data = {"x": X, "target": target}
    settings = {"lora": 4, "optimizer": "adam", "lr": 0.02, "epochs": 40, "batch_size": 64, "verify": True}
    result = tracefold.train(BASE, data, weights=width, validation=data, **settings)
    assert integers(result.model) == integers(tracefold.optimize(BASE, weights=width).model) != {}
    assert {"w.lora_a", "w.lora_b", "v.lora_a", "v.lora_b"} == set(result.report["parameters"])
    assert result.report["notes"] == []
    loss = np.square(run(result.model, {"x": X})[0] - target).mean()
    assert loss < result.report["losses"][0] / 3
    assert loss == pytest.approx(result.report["epochs"][-1]["validation_loss"], rel=0.1)
