"""Attention as exporters spell it, on masks that hide whole rows too."""

from functools import partial

import numpy as np
import pytest

import support
import tracefold
from support import counts, floats, ops, parse, run
from tracefold.rewrite.workspace import Workspace
from tracefold.rules import attention as attention_rules
from tracefold.rules import rotary

folded = partial(support.folded, opset=23)
LOWEST = np.finfo(np.float32).min
GUARD = "n = IsNaN(soft) p = Where(n, zero, soft)"
KEYS_IN_ONE_STEP = "kt = Transpose<perm=[0,1,3,2]>(k)"
KEYS_FROM_DYNAMO = "km = Reshape(k, rows) ks = Transpose<perm=[0,2,1]>(km) kt = Reshape(ks, columns)"
ATTEND = f"""qt = Transpose<perm=[0,2,1,3]>(q) kt = Transpose<perm=[0,2,3,1]>(k) vt = Transpose<perm=[0,2,1,3]>(v)
    s = MatMul(qt, kt) a = Add(s, mask) soft = Softmax(a) {GUARD} o = MatMul(p, vt)
    y = Transpose<perm=[0,2,1,3]>(o) }}"""
MASKS = [
    "mask = Where(keep, zero, lowest) a = Add(d, mask)",
    "mask = Where(keep, zero, never) a = Add(d, mask)",
    "mask = Neg(bias) a = Add(d, mask)",
    "mask = Where(keep, zero, lowest) once = Add(d, mask) a = Add(once, mask)",
]


@pytest.fixture
def at_any_cost(monkeypatch):
    """Fuse even where the guards outnumber the nodes of one small layer."""
    for module in (attention_rules, rotary):
        monkeypatch.setattr(module, "without_growth", lambda op, b, fuse: fuse(op, b))


def attention(mask, guard, kv_heads, keys=KEYS_IN_ONE_STEP, length="L", batch="N"):
    repeat = "u{0} = Unsqueeze(t{0}, two) e{0} = Expand(u{0}, twice) {0} = Reshape(e{0}, merged)"
    if kv_heads == 4:
        repeat = "{0} = Identity(t{0})"
    heads = "p{0} = MatMul(x, w{0}) r{0} = Reshape(p{0}, {1}) t{0} = Transpose<perm=[0,2,1,3]>(r{0}) "
    inputs = f"float[{batch},{length},8] x, bool[{batch},1,1,{length}] keep, float[{batch},1,{length},{length}] bias"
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
def test_wholly_masked_rows_stay_as_they_were(at_any_cost, mask, guard, kv_heads):
    assert_fused(attention(mask, guard, kv_heads, length=3, batch=2), kv_heads)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_keys_that_are_transposed_with_batch_and_heads_merged(at_any_cost, kv_heads):
    assert_fused(attention(MASKS[0], GUARD, kv_heads, KEYS_FROM_DYNAMO, length=3), kv_heads)


def test_a_bias_for_each_pair_of_positions_goes_into_the_mask(at_any_cost):
    mask = "mask = Where(keep, zero, lowest) pairs = Cast<to=1>(near) biased = Add(d, pairs) a = Add(biased, mask)"
    assert_fused(attention(f"near = Less(bias, zero) {mask}", "p = Identity(soft)", 4), 4)


@pytest.mark.parametrize("batches", [(3, 3, 3), (3, 1, 1), (1, 3, 3), (1, 1, 3), (3, 1, 3)])
def test_a_batch_of_one_is_still_broadcast(at_any_cost, batches):
    text = """(float[N,3,2,4] q, float[N,5,2,4] k, float[N,1,3,5] mask) => (float[N,3,2,4] y) {"""
    text += ATTEND.replace("(v)", "(k)")
    queries, keys, masks = batches
    feed = {"q": floats(queries, 3, 2, 4), "k": floats(keys, 5, 2, 4), "mask": floats(masks, 1, 3, 5)}
    assert ops(folded(parse(text, 23, zero=0.0), [feed], rtol=1e-5).model)["Attention"] == 1


def with_length_of_mask(kv_heads):
    """dynamo takes the length from any input with that axis, and leaves the number of heads to a -1."""
    heads = "p{0} = MatMul(x, w{0}) r{0} = Reshape<allowzero=1>(p{0}, split) t{0} = Transpose<perm=[0,2,1,3]>(r{0})"
    repeat = "u{0} = Unsqueeze(t{0}, two) e{0} = Expand(u{0}, twice) {0} = Reshape<allowzero=1>(e{0}, merged)"
    if kv_heads == 4:
        repeat = "{0} = Identity(t{0})"
    text = f"""(float[N,L,8] x, float[N,L] mask) => (float[N,?,?] y) {{
        n = Shape<end=1>(x) l = Shape<start=1>(mask) split = Concat<axis=0>(n, l, rest, two)
        merged = Concat<axis=0>(n, four, l, two)
        {" ".join(map(heads.format, "qkv"))} {" ".join(map(repeat.format, "kv"))}
        rows = Concat<axis=0>(rest, l, two) first = Shape<end=2>(k) columns = Concat<axis=0>(first, two, l)
        {KEYS_FROM_DYNAMO} s = MatMul(tq, kt) p = Softmax(s) o = MatMul(p, v) b = Transpose<perm=[0,2,1,3]>(o)
        flat = Concat<axis=0>(n, l, rest) y = Reshape<allowzero=1>(b, flat) }}"""
    sizes = {"rest": [-1], "two": [2], "four": [4], "twice": [1, 2, 2, 1, 1]}
    return parse(text, 23, wq=(8, 8), wk=(8, 2 * kv_heads), wv=(8, 2 * kv_heads), **sizes)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_heads_that_a_reshape_counts_are_not_worth_padding(kv_heads):
    sizes = ((2, 3), (1, 1), (0, 3))
    feeds = [{"x": floats(batch, length, 8), "mask": floats(batch, length)} for batch, length in sizes]
    assert ops(folded(with_length_of_mask(kv_heads), feeds, rtol=1e-5).model)["Pad"] == 0


def encoder(layers):
    heads = "p{0}{1} = MatMul(x{1}, w{0}) r{0}{1} = Reshape(p{0}{1}, split) {0}{1} = Transpose<perm={2}>(r{0}{1}) "
    nodes = " ".join(
        f"""{heads.format("q", i, [0, 2, 1, 3])} {heads.format("k", i, [0, 2, 3, 1])}
        {heads.format("v", i, [0, 2, 1, 3])}
        s{i} = MatMul(q{i}, k{i}) d{i} = Div(s{i}, root) a{i} = Add(d{i}, mask) w{i} = Softmax(a{i})
        o{i} = MatMul(w{i}, v{i}) b{i} = Transpose<perm=[0,2,1,3]>(o{i}) x{i + 1} = Reshape(b{i}, flat)"""
        for i in range(layers)
    )
    text = f"""(float[N,L,8] x0) => (float[N,L,8] x{layers}) {{
        m = ReduceMax(x0, last) t = Transpose<perm=[0,2,1]>(m) c = Less(t, zero) u = Unsqueeze(c, one)
        mask = Where(u, lowest, zero) {nodes} }}"""
    sizes = {"split": [0, 0, 4, 2], "flat": [0, 0, 8], "last": [-1], "one": [1]}
    return parse(text, 23, wq=(8, 8), wk=(8, 8), wv=(8, 8), root=2**0.5, zero=0.0, lowest=LOWEST, **sizes)


@pytest.mark.parametrize(("layers", "fused"), [(1, 0), (6, 6), (20, 20)])
def test_layers_share_the_cost_of_their_guards(layers, fused):
    result = folded(encoder(layers), [{"x0": floats(2, 3, 8) / 4}], rtol=1e-4).model
    assert ops(result)["Attention"] == fused


@pytest.mark.parametrize("skipped", [[], ["common_subexpression", "shared_size", "duplicate_weight"]], ids=len)
def test_no_fusion_leaves_more_nodes_than_it_found(monkeypatch, skipped):
    replace, growths = Workspace.replace, []

    def counting(work, rule, *arguments):
        before = len(work.root)
        if (is_made := replace(work, rule, *arguments)) and rule.startswith("fuse"):
            growths.append(len(work.root) - before)
        return is_made

    monkeypatch.setattr(Workspace, "replace", counting)
    for model in (*map(encoder, range(1, 8)), *(attention(mask, GUARD, 2) for mask in MASKS)):
        tracefold.optimize(model, opset=23, skip_rule=skipped, verify=False)
    assert max(growths) <= 0


def test_the_number_of_heads_may_change_with_the_inputs():
    feeds = [{"x": floats(1, 6, 8), "mask": floats(1, length)} for length in (6, 3, 12)]
    folded(with_length_of_mask(4), feeds, rtol=1e-5)


@pytest.mark.parametrize("guard", [GUARD, "p = Identity(soft)"])
@pytest.mark.parametrize("mask", MASKS[:3])
def test_an_empty_batch_or_sequence_still_runs(at_any_cost, mask, guard):
    feeds = [
        {"x": floats(n, length, 8), "keep": np.ones((n, 1, 1, length), bool), "bias": floats(n, 1, length, length)}
        for n, length in ((0, 3), (2, 0), (0, 0), (2, 3))
    ]
    may_give_nan = guard != GUARD and mask != MASKS[0]  # That needs the heads apart, where padding does not pay.
    assert ops(folded(attention(mask, guard, 4), feeds, rtol=1e-5).model)["Attention"] == (not may_give_nan)


@pytest.mark.parametrize(
    ("queries", "keys", "values"), [(3, 0, 0), (0, 5, 5), (1, 5, 5), (3, 1, 5)], ids=["no keys", "no queries", "q", "k"]
)
def test_lengths_may_be_empty_or_broadcast_against_the_mask(at_any_cost, queries, keys, values):
    text = "(float[1,Q,2,4] q, float[1,K,2,4] k, float[1,V,2,4] v, float[R,V] mask) => (float[1,?,2,4] y) {" + ATTEND
    feed = {name: floats(1, length, 2, 4) for name, length in zip("qkv", (queries, keys, values), strict=True)}
    feed["mask"] = floats(queries and 3, values)
    assert ops(folded(parse(text, 23, zero=0.0), [feed], rtol=1e-5).model)["Attention"] == 1


def test_nothing_is_padded_where_the_original_fails_on_empty_inputs():
    """The -1 that proves it is folded away before attention is fused."""
    text = """(float[N,L,8] x) => (float[N,L,8] y) { n = Shape<end=2>(x) split = Concat<axis=0>(n, rest)
        r = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(r) k = Transpose<perm=[0,2,3,1]>(r)
        s = MatMul(q, k) p = Softmax(s) o = MatMul(p, q) b = Transpose<perm=[0,2,1,3]>(o) y = Reshape(b, flat) }"""
    model = parse(text, 23, rest=[-1, 2], flat=[0, 0, 8])
    for shape in ((0, 3, 8), (2, 0, 8)):
        with pytest.raises(Exception, match="cannot be reshaped"):
            run(model, {"x": floats(*shape)})
    assert ops(folded(model, rtol=1e-5).model) == counts("Attention")


@pytest.mark.parametrize(("x", "table"), [((2, 3), (1, 3)), ((1, 3), (2, 3)), ((2, 1), (2, 3)), ((0, 3), (1, 3))])
@pytest.mark.parametrize("heads", ["2", "H"])
def test_a_rotary_embedding_still_broadcasts(at_any_cost, x, table, heads):
    text = f"""(float[N,L,{heads},4] x, float[M,1,P,2] half) => (float[?,?,?,4] y) {{
        h = Transpose<perm=[0,2,1,3]>(x) a, b = Split<axis=3, num_outputs=2>(h) n = Neg(b) t = Concat<axis=3>(n, a)
        angles = Concat<axis=3>(half, half) cos = Cos(angles) sin = Sin(angles)
        c = Mul(h, cos) s = Mul(t, sin) y = Add(c, s) }}"""
    feed = {"x": floats(*x, 2, 4), "half": floats(table[0], 1, table[1], 2)}
    assert ops(folded(parse(text, 23), [feed], rtol=1e-5).model)["RotaryEmbedding"] == 1
