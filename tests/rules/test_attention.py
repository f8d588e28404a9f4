"""Attention as exporters spell it, on masks that hide whole rows too."""

import numpy as np
import pytest

from support import floats, folded, ops, parse

LOWEST = np.finfo(np.float32).min
GUARD = "n = IsNaN(soft) p = Where(n, zero, soft)"


def attention(mask, guard, kv_heads):
    repeat = "u{0} = Unsqueeze(t{0}, two) e{0} = Expand(u{0}, twice) {0} = Reshape(e{0}, merged)"
    if kv_heads == 4:
        repeat = "{0} = Identity(t{0})"
    heads = "p{0} = MatMul(x, w{0}) r{0} = Reshape(p{0}, {1}) t{0} = Transpose<perm=[0,2,1,3]>(r{0}) "
    text = f"""(float[N,L,8] x, bool[N,1,1,L] keep, float[N,1,L,L] bias) => (float[N,L,8] y) {{
        {heads.format("q", "split")} {heads.format("k", "kv_split")} {heads.format("v", "kv_split")}
        {repeat.format("k")} {repeat.format("v")} kt = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(tq, kt) d = Div(s, root) {mask} a = Add(d, mask) soft = Softmax(a) {guard}
        o = MatMul(p, v) b = Transpose<perm=[0,2,1,3]>(o) y = Reshape(b, flat) }}"""
    sizes = {"split": [0, 0, 4, 2], "kv_split": [0, 0, kv_heads, 2], "merged": [0, 4, -1, 2], "flat": [0, 0, 8]}
    numbers = {"root": 2**0.5, "zero": 0.0, "lowest": LOWEST, "never": -np.inf, "two": [2], "twice": [1, 1, 2, 1, 1]}
    return parse(text, 23, wq=(8, 8), wk=(8, 2 * kv_heads), wv=(8, 2 * kv_heads), **sizes, **numbers)


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("guard", [GUARD, "p = Identity(soft)"])
@pytest.mark.parametrize(
    "mask", ["mask = Where(keep, zero, lowest)", "mask = Where(keep, zero, never)", "mask = Neg(bias)"]
)
def test_wholly_masked_rows_stay_as_they_were(mask, guard, kv_heads):
    keep, bias = np.array([[1, 1, 0], [0, 0, 0]], bool)[:, None, None], floats(2, 1, 3, 3)
    bias[0, 0, 0], bias[1, 0, 1] = np.inf, -LOWEST
    feed = {"x": floats(2, 3, 8), "keep": keep, "bias": bias}
    result = folded(attention(mask, guard, kv_heads), [feed], rtol=1e-5).model
    [node] = [node for node in result.graph.node if node.op_type == "Attention"]
    assert ops(result)["Softmax"] == ops(result)["Unsqueeze"] == 0
    assert {each.i for each in node.attribute if each.name == "kv_num_heads"} <= {kv_heads}
