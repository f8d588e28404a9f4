"""The models and data from which the stored files in released/ were made. They never change."""

import onnx

from calls import changed, low_rank
from support import floats, parse

LINEAR = parse("(float[N,3] x) => (float[N,2] y) { m = MatMul(x, w) y = Add(m, b) }", w=(3, 2), b=(2,))
DATA = {"x": floats(8, 3), "target": floats(8, 2)}
HELD_OUT = {"x": floats(4, 3, seed=1), "target": floats(4, 2, seed=1)}
TRAINING = {"optimizer": "adamw", "batch_size": 4, "lr_decay": 0.9, "verify": False}

SIAMESE = parse(
    "(float[N,3] a, float[N,3] b) => (float[N,2] y) { p = MatMul(a, w) q = MatMul(b, w) y = Sub(p, q) }", w=(3, 2)
)
PAIRS = {"a": floats(8, 3), "b": floats(8, 3, seed=1), "target": floats(8, 2)}

TIED_TABLE = parse(
    "(int64[N,S] ids) => (float[N,S,6] y) { e = Gather(table, ids) h = Tanh(e) y = MatMul(h, transposed) }",
    table=floats(6, 4),
    transposed=floats(6, 4).T.copy(),
)
TOKENS = {"ids": [[1, 2, 3], [3, 4, 5], [0, 1, 2], [5, 0, 1]], "target": [[1, 2, 3], [3, 4, 5], [0, 1, 2], [5, 0, 1]]}

HALF = parse("(float16[N,3] x) => (float16[N,2] y) { y = MatMul(x, w) }", w=floats(3, 2).astype("float16"))

BASE = parse("(float[N,24] x) => (float[N,16] y) { m = MatMul(x, w) y = Add(m, b) }", w=(24, 16), b=(16,))


def fine_tune(seed):
    return changed(BASE, w=low_rank((24, 16), 2, seed), b=floats(16, seed=seed))


def export(batch):
    text = f"(float[{batch},2,4] x) => (float[{batch},3] y) {{ r = Reshape(x, flat) y = MatMul(r, w) }}"
    return parse(text, flat=[batch, 8], w=(8, 3))


def regressor(seed):
    coefficients = ", ".join(f"{value:.4f}" for value in floats(4, seed=seed))
    node = f"y = ai.onnx.ml.LinearRegressor<coefficients=[{coefficients}], intercepts=[0.5], targets=1>(x)"
    header = '<ir_version: 9, opset_import: ["": 18, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} g (float[n,4] x) => (float[n,1] y) {{ {node} }}")
