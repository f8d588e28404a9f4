"""Models that differ only in their initializers are fingerprinted without being decoded."""

import numpy as np
import onnx
import pytest

import tracefold
from calls import changed
from support import floats, parse, save
from tracefold.compiler.compiler import Compiler
from tracefold.program import variant
from tracefold.program.passes import Pipeline
from tracefold.program.variant import Identity


def model(table_seed=0):
    text = """(float[2,32] x) => (float[?,?] y) {
        table = Constant<value = float[1] {0}>()
        m = MatMul(x, w) n = MatMul(m, table) s = Add(n, b) y = Reshape(s, to) }"""
    result = parse(text, w=(32, 32), b=(32,), to=[4, 16], unused=(3,))
    result.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(floats(32, 32, seed=table_seed)))
    return result


def described():
    result = changed(model(), b=1)
    onnx.helper.set_model_props(result, {"step": "7"})
    return result


@pytest.mark.parametrize(
    ("other", "decodings"),
    [
        (changed(model(), w=1), 1),
        (changed(model(), b=1, unused=1), 1),
        (changed(model(), w=1, b=1), 1),
        (described(), 1),
        (changed(model(), to=np.array([4, -8])), 2),
        (model(table_seed=1), 2),
    ],
)
def test_the_fingerprint_is_that_of_the_decoded_model(tmp_path, monkeypatch, other, decodings):
    compiler = Compiler(Pipeline())
    paths = [save(model(), tmp_path / "a.onnx"), save(other, tmp_path / "b.onnx")]
    alone = Identity.of(compiler.read(paths[1]).source)
    decoded, decode = [], variant.decode
    monkeypatch.setattr(variant, "decode", lambda *arguments: decoded.append(arguments) or decode(*arguments))
    _, second = compiler.read_all(paths)
    assert len(decoded) == decodings
    assert second.outline == alone.outline
    assert [weight.digest() for weight in second.weights] == [weight.digest() for weight in alone.weights]


def test_a_damaged_sibling_is_named(tmp_path):
    damaged = model()
    damaged.graph.initializer[0].raw_data = bytes(2000)
    with pytest.raises(tracefold.TracefoldError, match=r"b\.onnx: tensor 'w' has 2000 bytes"):
        Compiler(Pipeline()).read_all([model(), save(damaged, tmp_path / "b.onnx")])
