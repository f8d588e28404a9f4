"""--fold-feeds, and what promotion says about the cost of each run."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tracefold
from calls import Call, changed, low_rank
from support import assert_same, counts, floats, ops, parse, run, weights

NET = """(float[N,3,6,6] x) => (float[N,1,5] y) {{
    {c} = Conv(x, w) n = BatchNormalization({c}, gain, shift, mean, variance) r = Relu(n) f = Reshape(r, flat)
    {t} = Transpose(v) s = Mul({t}, scale) y = MatMul(f, s) }}"""


def net(seed, is_new=False, names="ct"):
    """A new layer has zeros and ones, which fold away or merge where they are baked."""
    rng = np.random.default_rng(seed)
    shapes = {"w": (4, 3, 3, 3), "v": (5, 64), "scale": (), "gain": 4, "shift": 4, "mean": 4, "variance": 4}
    constants = {name: rng.uniform(0.5, 1.5, shape).astype(np.float32) for name, shape in shapes.items()}
    if is_new:
        zeros, ones = np.zeros(4, np.float32), np.ones(4, np.float32)
        constants |= {"scale": np.float32(1), "gain": ones, "shift": zeros, "mean": zeros, "variance": ones}
    return parse(NET.format(c=names[0] + "0", t=names[1] + "0"), flat=[0, 1, 64], **constants)


def test_the_program_has_the_nodes_of_a_baked_model(cli, tmp_path):
    call = Call(cli, tmp_path, [net(0, is_new=True), net(1), net(2, names="de")], "--promote", "--fold-feeds")
    assert call.compiles == 1
    assert ops(call.program()) == ops(tracefold.optimize(net(1)).model) == counts("Conv Relu Reshape MatMul")
    assert call.shapes(0) == {"w.folded": (4, 3, 3, 3), "gain.folded": (4,), "v.folded": (64, 5)}
    assert call.entries[1]["promoted"] == list(call.feeds(1))
    assert call.report["suggestions"] == []


def test_it_is_suggested_where_it_helps(cli, tmp_path):
    call = Call(cli, tmp_path, [net(0), net(1)], "--promote")
    assert call.report["suggestions"] == ["--fold-feeds would spare each run about 3 nodes"]
    assert call.report["suggestions"][0] in call.done.output
    assert sorted(call.feeds(0)) == ["gain", "mean", "scale", "shift", "v", "variance", "w"]


def test_named_constants_stay_as_they_are(cli, tmp_path):
    call = Call(cli, tmp_path, [net(0), net(1)], "--promote", "--fold-feeds", "--promote-input", "scale")
    assert sorted(call.feeds(0)) == ["gain.folded", "scale", "v.folded", "w.folded"]


def test_what_does_not_vary_stays_baked(cli, tmp_path):
    call = Call(cli, tmp_path, [net(0), changed(net(0), shift=1)], "--promote", "--fold-feeds")
    assert ops(call.program()) == counts("Conv Relu Reshape MatMul")
    assert "v.folded" not in call.feeds(0)


def test_a_history_reuses_the_program(tmp_path):
    models = [net(0), net(1), net(2, is_new=True, names="de")]
    results = [tracefold.optimize(model, history=tmp_path / "history.db", fold_feeds=True) for model in models]
    assert [result.report["compiles"]["after"] for result in results] == [1, 1, 0]
    feed = {"x": floats(2, 3, 6, 6)}
    assert_same(run(models[2], feed), run(results[1].model, feed | results[2].feeds), 1e-5)


@pytest.mark.parametrize("flags", [[], ["--fold-feeds"]])
def test_without_a_base_an_adapter_program_holds_no_models_values(cli, tmp_path, flags):
    call = Call(cli, tmp_path, [net(0), net(1)], "--promote", "--feeds-format", "adapter", *flags)
    feed = {"x": floats(2, 3, 6, 6)}
    assert call.compiles == 1
    assert {weights(call.program())[name].size for name in call.feeds(0)} == {0}
    with pytest.raises(Exception, match="needs an active adapter"):
        run(call.path(1), feed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fold_feeds": True}, "needs --promote"),
        ({"fold_feeds": True, "promote": True, "fold": False}, "contradicts --no-fold"),
        ({"base": "base.onnx", "promote": False}, "contradicts --no-promote"),
        ({"feeds_format": "pickle"}, "one of npz, safetensors, adapter"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(tracefold.OptionError, match=message):
        tracefold.optimize(net(0), **options)


def layers():
    return parse("(float[N,64] x) => (float[N,32] y) { m = MatMul(x, w) y = MatMul(m, v) }", w=(64, 64), v=(64, 32))


@pytest.mark.parametrize(
    ("changes", "warns", "suggests"),
    [
        ({"w": floats(64, 64)}, True, False),
        ({"w": low_rank((64, 64), 2, 0)}, True, True),
        ({"v": 1e-2 * floats(64, 32)}, False, False),
    ],
)
def test_promoting_most_weights_warns_and_a_low_rank_suggests_a_base(cli, tmp_path, changes, warns, suggests):
    call = Call(cli, tmp_path, [layers(), changed(layers(), **changes)], "--promote")
    assert any("most of the weights" in note for note in call.entries[0]["notes"]) == warns
    assert any("--base" in text for text in call.report["suggestions"]) == suggests


QUANTIZED = {
    "QDQ": """xq = QuantizeLinear(x, scale, zero) xd = DequantizeLinear(xq, scale, zero)
        wd = DequantizeLinear(w, ws, wz) bd = DequantizeLinear(b, bs)
        c = Conv(xd, wd, bd) cq = QuantizeLinear(c, out, zero) y = DequantizeLinear(cq, out, zero)""",
    "QOperator": """xq = QuantizeLinear(x, scale, zero) cq = QLinearConv(xq, scale, zero, w, ws, wz, out, zero, b)
        y = DequantizeLinear(cq, out, zero)""",
}


@pytest.mark.parametrize("form", QUANTIZED)
def test_promoted_scales_warn_exactly_if_the_int8_kernel_is_lost(cli, tmp_path, form):
    model = parse(
        f"(float[1,8,8,8] x) => (float[1,8,6,6] y) {{ {QUANTIZED[form]} }}",
        w=(20 * floats(8, 8, 3, 3)).astype(np.int8),
        b=np.arange(8, dtype=np.int32),
        scale=0.03,
        bs=3e-4,
        zero=np.uint8(128),
        ws=0.01,
        wz=np.int8(0),
        out=0.1,
    )
    call = Call(cli, tmp_path, [model, changed(model, scale=0.01, bs=1e-4, out=0.02)], "--promote")
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "ran.onnx")
    ort.InferenceSession(call.path(0), options)
    is_lost = "QLinearConv" not in ops(onnx.load(tmp_path / "ran.onnx"))
    assert any("int8 kernels" in note for note in call.entries[0]["notes"]) == is_lost == (form == "QDQ")
