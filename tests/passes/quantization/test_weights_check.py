"""The check of --weights fails for wrong integers, however loose the tolerance of the outputs is."""

import numpy as np
import pytest

import tracefold
from support import floats, parse
from tracefold.ir.attributes import make_attribute
from tracefold.passes.quantization import quantizing, sensitivity
from tracefold.weights.weight import Weight

MODELS = {
    "product": parse("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", 21, w=(32, 32)),
    "table": parse("(int64[N] i) => (float[N,64] y) { y = Gather(w, i) }", 21, w=(64, 64)),
    "kernel": parse("(float[N,16,4] x) => (float[N,16,1] y) { y = Conv(x, w) }", 21, w=(16, 16, 4)),
}


def one_scale_off(parts):
    parts[1].flat[-1] *= 1.25


def all_scales_a_little_off(parts):
    parts[1] *= 1.02


def one_zero_point_off(parts):
    parts[2].view(np.uint8).flat[3] ^= 1


def nibbles_swapped(parts):
    data = parts[0].view(np.uint8)
    data[...] = (
        data << 4 | data >> 4 if parts[0].dtype == np.uint8 else data.reshape(-1, 2)[:, ::-1].reshape(data.shape)
    )


def integers_transposed(parts):
    parts[0] = parts[0].T.reshape(parts[0].shape)


FAULTS = [
    *((width, fault) for width in ("int8", "int4") for fault in (one_scale_off, all_scales_a_little_off)),
    ("int8", integers_transposed),
    ("int4", one_zero_point_off),
    ("int4", nibbles_swapped),
]


@pytest.mark.parametrize(
    "name", ["product", *(pytest.param(name, marks=pytest.mark.slow) for name in ("table", "kernel"))]
)
@pytest.mark.parametrize(("width", "damage"), FAULTS)
def test_damaged_integers_are_caught(monkeypatch, name, width, damage):
    def store_wrongly(*arguments, store=quantizing.store):
        stored = store(*arguments)
        parts = [part.numpy().copy() for part in stored.parts]
        damage(parts)
        return stored._replace(parts=list(map(Weight.from_array, parts)))

    monkeypatch.setattr(quantizing, "store", store_wrongly)
    with pytest.raises(tracefold.CheckError, match="further from the source's than rounding"):
        tracefold.optimize(MODELS[name], weights=width, atol=1e9)


def test_blocks_along_the_wrong_axis_are_caught(monkeypatch):
    def read_wrongly(b, matrix, stored, read=quantizing.read_integers):
        integers, scales = stored.parts
        read(b, matrix, stored._replace(parts=[integers, scales.reshaped(scales.dims[::-1])]))
        matrix.uses[0].node.inputs[1].producer.set_attribute(make_attribute("axis", 1))

    monkeypatch.setattr(quantizing, "read_integers", read_wrongly)
    with pytest.raises(tracefold.CheckError, match="further from the source's than rounding"):
        tracefold.optimize(MODELS["product"], weights="int8", atol=1e9)


def test_a_layer_that_loses_an_attribute_is_caught(monkeypatch):
    def read_wrongly(b, matrix, stored, read=quantizing.read_integers):
        read(b, matrix, stored)
        matrix.uses[0].node.remove_attribute("alpha")

    monkeypatch.setattr(quantizing, "read_integers", read_wrongly)
    model = parse("(float[N,32] x) => (float[N,32] y) { y = Gemm<alpha=1.01>(x, w) }", 21, w=(32, 32))
    with pytest.raises(tracefold.CheckError, match="the Gemm node that gives 'y' has changed"):
        tracefold.optimize(model, weights="int8", fold=False)


def test_an_error_that_only_a_default_session_has_is_caught(monkeypatch):
    monkeypatch.setattr(sensitivity.Trials, "to_blame", lambda *_: [])
    matrix, offset = floats(32, 32), np.zeros(32, np.float32)
    matrix[0], offset[0] = 0, 500
    model = parse("(float[N,32] x) => (float[N,32] y) { h = Add(x, offset) y = MatMul(h, w) }", w=matrix, offset=offset)
    with pytest.raises(tracefold.CheckError, match="in a default session, output 'y' has an error"):
        tracefold.optimize(model, weights="int8", fold=False)


def test_an_offset_that_all_logits_share_hides_no_error(monkeypatch):
    monkeypatch.setattr(sensitivity.Trials, "to_blame", lambda *_: [])
    matrix, mask = floats(32, 32), np.ones(32, np.float32)
    matrix[0], mask[0] = 200, 0
    text = "(float[N,32] x) => (float[N,32] y) { h = Mul(x, mask) m = MatMul(h, w) y = Sub(m, offset) }"
    with pytest.raises(tracefold.CheckError, match="with int8 weights, output 'y' has an error"):
        tracefold.optimize(parse(text, w=matrix, mask=mask, offset=1000.0), weights="int8", fold=False)
