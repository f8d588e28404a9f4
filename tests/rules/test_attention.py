"""Attention as exporters spell it, on masks that hide whole rows too."""

import numpy as np
import pytest

import tracefold
from support import floats, folded, ops, parse, run

LOWEST = np.finfo(np.float32).min
GUARD = "n = IsNaN(soft) p = Where(n, zero, soft)"
KEYS_IN_ONE_STEP = "kt = Transpose<perm=[0,1,3,2]>(k)"
KEYS_FROM_DYNAMO = "km = Reshape(k, rows) ks = Transpose<perm=[0,2,1]>(km) kt = Reshape(ks, columns)"
MASKS = [
    "mask = Where(keep, zero, lowest) a = Add(d, mask)",
    "mask = Where(keep, zero, never) a = Add(d, mask)",
    "mask = Neg(bias) a = Add(d, mask)",
    "mask = Where(keep, zero, lowest) once = Add(d, mask) a = Add(once, mask)",
]


def attention(mask, guard, kv_heads, keys=KEYS_IN_ONE_STEP, length="L"):
    repeat = "u{0} = Unsqueeze(t{0}, two) e{0} = Expand(u{0}, twice) {0} = Reshape(e{0}, merged)"
    if kv_heads == 4:
        repeat = "{0} = Identity(t{0})"
    heads = "p{0} = MatMul(x, w{0}) r{0} = Reshape(p{0}, {1}) t{0} = Transpose<perm=[0,2,1,3]>(r{0}) "
    inputs = f"float[N,{length},8] x, bool[N,1,1,{length}] keep, float[N,1,{length},{length}] bias"
    text = f"""({inputs}) => (float[N,{length},8] y) {{
        {heads.format("q", "split")} {heads.format("k", "kv_split")} {heads.format("v", "kv_split")}
        {repeat.format("k")} {repeat.format("v")} {keys}
        s = MatMul(tq, kt) d = Div(s, root) {mask} soft = Softmax(a) {guard}
        o = MatMul(p, v) b = Transpose<perm=[0,2,1,3]>(o) y = Reshape(b, flat) }}"""
    sizes = {"split": [0, 0, 4, 2], "kv_split": [0, 0, kv_heads, 2], "merged": [0, 4, -1, 2], "flat": [0, 0, 8]}
    sizes |= {"two": [2], "twice": [1, 1, 2, 1, 1], "rows": [-1, 3, 2], "columns": [-1, 4, 2, 3]}
    numbers = {"root": 2**0.5, "zero": 0.0, "lowest": LOWEST, "never": -np.inf}
    weights = {"wq": (8, 8), "wk": (8, 2 * kv_heads), "wv": (8, 2 * kv_heads)}
    return parse(text, 23, **weights, **sizes, **numbers)


def assert_fused(model, kv_heads):
    keep, bias = np.array([[1, 1, 0], [0, 0, 0]], bool)[:, None, None], floats(2, 1, 3, 3)
    bias[0, 0, 0], bias[1, 0, 1] = np.inf, -LOWEST
    result = folded(model, [{"x": floats(2, 3, 8), "keep": keep, "bias": bias}], rtol=1e-5).model
    [node] = [node for node in result.graph.node if node.op_type == "Attention"]
    assert ops(result)["Softmax"] == ops(result)["Unsqueeze"] == 0
    assert {each.i for each in node.attribute if each.name == "kv_num_heads"} <= {kv_heads}


@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("guard", [GUARD, "p = Identity(soft)"])
@pytest.mark.parametrize("mask", MASKS)
def test_wholly_masked_rows_stay_as_they_were(mask, guard, kv_heads):
    assert_fused(attention(mask, guard, kv_heads), kv_heads)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_keys_that_are_transposed_with_batch_and_heads_merged(kv_heads):
    assert_fused(attention(MASKS[0], GUARD, kv_heads, KEYS_FROM_DYNAMO, length=3), kv_heads)


def test_a_bias_for_each_pair_of_positions_goes_into_the_mask():
    mask = "mask = Where(keep, zero, lowest) pairs = Cast<to=1>(near) biased = Add(d, pairs) a = Add(biased, mask)"
    assert_fused(attention(f"near = Less(bias, zero) {mask}", "p = Identity(soft)", 4), 4)


@pytest.mark.parametrize("batches", [(3, 3, 3), (3, 1, 1), (1, 3, 3), (1, 1, 3), (3, 1, 3)])
def test_a_batch_of_one_is_still_broadcast(batches):
    text = """(float[N,2,3,4] q, float[N,2,5,4] k, float[N,1,3,5] mask) => (float[N,2,3,4] y) {
        t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) a = Add(s, mask) p = Softmax(a) y = MatMul(p, k) }"""
    queries, keys, masks = batches
    feed = {"q": floats(queries, 2, 3, 4), "k": floats(keys, 2, 5, 4), "mask": floats(masks, 1, 3, 5)}
    assert ops(folded(parse(text, 23), [feed], rtol=1e-5).model)["Attention"] == 1


def with_length_of_mask(kv_heads, mask_axis="L"):
    """dynamo takes the length from any input with that axis, and leaves the number of heads to a -1."""
    heads = "p{0} = MatMul(x, w{0}) r{0} = Reshape<allowzero=1>(p{0}, split) t{0} = Transpose<perm=[0,2,1,3]>(r{0})"
    repeat = "u{0} = Unsqueeze(t{0}, two) e{0} = Expand(u{0}, twice) {0} = Reshape<allowzero=1>(e{0}, merged)"
    if kv_heads == 4:
        repeat = "{0} = Identity(t{0})"
    text = f"""(float[N,L,8] x, float[N,{mask_axis}] mask) => (float[N,?,?] y) {{
        n = Shape<end=1>(x) l = Shape<start=1>(mask) split = Concat<axis=0>(n, l, rest, two)
        merged = Concat<axis=0>(n, four, l, two)
        {" ".join(map(heads.format, "qkv"))} {" ".join(map(repeat.format, "kv"))}
        rows = Concat<axis=0>(rest, l, two) first = Shape<end=2>(k) columns = Concat<axis=0>(first, two, l)
        {KEYS_FROM_DYNAMO} s = MatMul(tq, kt) p = Softmax(s) o = MatMul(p, v) b = Transpose<perm=[0,2,1,3]>(o)
        flat = Concat<axis=0>(n, l, rest) y = Reshape<allowzero=1>(b, flat) }}"""
    sizes = {"rest": [-1], "two": [2], "four": [4], "twice": [1, 1, 2, 1, 1]}
    return parse(text, 23, wq=(8, 8), wk=(8, 2 * kv_heads), wv=(8, 2 * kv_heads), **sizes)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_heads_are_counted_when_the_length_comes_from_another_input(kv_heads):
    feeds = [{"x": floats(batch, length, 8), "mask": floats(batch, length)} for batch, length in ((2, 3), (1, 1))]
    result = folded(with_length_of_mask(kv_heads), feeds, rtol=1e-5).model
    [node] = [node for node in result.graph.node if node.op_type == "Attention"]
    assert {each.name: each.i for each in node.attribute if each.i} == {"q_num_heads": 4, "kv_num_heads": kv_heads}
    assert ops(result)["Transpose"] == 0


def test_counted_heads_fail_loudly_if_axes_of_one_name_differ():
    result = tracefold.optimize(with_length_of_mask(4), verify=False).model
    with pytest.raises(Exception, match="cannot be reshaped"):
        run(result, {"x": floats(1, 6, 8), "mask": floats(1, 3)})


def test_heads_are_not_counted_from_an_axis_of_another_name():
    feeds = [{"x": floats(1, 6, 8), "mask": floats(1, length)} for length in (6, 3)]
    assert ops(folded(with_length_of_mask(4, "M"), feeds, rtol=1e-5).model)["Attention"] == 0
