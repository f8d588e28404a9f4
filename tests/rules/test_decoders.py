"""Decoders with a key/value cache: their attention, their masks, and the last token."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from calls import changed, low_rank
from support import assert_same, entry, floats, folded, nodes_of, ops, parse, run, save, weights

LAYERS = range(2)
PASTS = [f"past_{kind}{layer}" for layer in LAYERS for kind in "kv"]
PRESENTS = [name.replace("past", "present") for name in PASTS]
START = """h0 = Gather(table, ids) rows = Shape(ids) split = Concat<axis=0>(rows, rest, four)
    flat = Concat<axis=0>(rows, rest) p = Cast<to=1>(positions) pu = Unsqueeze(p, two) half = Mul(pu, frequencies)
    angles = Concat<axis=2>(half, half) c = Cos(angles) s = Sin(angles)
    cos = Unsqueeze(c, one) sin = Unsqueeze(s, one)"""
HEADS = "{0}m# = MatMul(h#, w{0}) {0}r# = Reshape({0}m#, split) {0}t# = Transpose<perm=[0,2,1,3]>({0}r#)"
ROTATE = """{0}a#, {0}b# = Split<axis=3, num_outputs=2>({0}t#) {0}n# = Neg({0}b#) {0}j# = Concat<axis=3>({0}n#, {0}a#)
    {0}c# = Mul({0}t#, cos) {0}s# = Mul({0}j#, sin) {0}# = Add({0}c#, {0}s#)"""
REPEAT = """{0}u# = Unsqueeze(present_{0}#, two) {0}e# = Expand({0}u#, twice) {0}l# = Shape<start=2>(present_{0}#)
    {0}i# = Shape<end=1>(present_{0}#) {0}g# = Concat<axis=0>({0}i#, four, {0}l#) {0}all# = Reshape({0}e#, {0}g#)"""
LAYER = f"""{" ".join(map(HEADS.format, "qkv"))} {" ".join(map(ROTATE.format, "qk"))}
    present_k# = Concat<axis=2>(past_k#, k#) present_v# = Concat<axis=2>(past_v#, vt#)
    {" ".join(map(REPEAT.format, "kv"))}
    keys# = Transpose<perm=[0,1,3,2]>(kall#) scores# = MatMul(q#, keys#) masked# = Add(scores#, mask)
    soft# = Softmax(masked#) nan# = IsNaN(soft#) safe# = Where(nan#, zero, soft#) o# = MatMul(safe#, vall#)
    back# = Transpose<perm=[0,2,1,3]>(o#) merged# = Reshape(back#, flat) out# = MatMul(merged#, wq)"""
BODY = " ".join([START, *(LAYER.replace("#", str(i)) + f" h{i + 1} = Add(h{i}, out{i})" for i in LAYERS)])
BODY += " logits = MatMul(h2, head)"
INPUTS = "int64[B,S] ids, int64[B,S] positions, float[B,1,S,T] mask, " + ", ".join(f"float[B,2,P,4] {x}" for x in PASTS)
OUTPUTS = "float[B,S,40] logits, " + ", ".join(f"float[B,2,T,4] {name}" for name in PRESENTS)


def decoder(body=BODY, inputs=INPUTS, outputs=OUTPUTS):
    sizes = {"one": [1], "two": [2], "four": [4], "rest": [-1], "twice": [1, 1, 2, 1, 1]}
    stored = {"wq": floats(16, 16) / 4, "wk": floats(16, 8, seed=1) / 4, "wv": floats(16, 8, seed=2) / 4}
    stored |= {"table": floats(40, 16), "head": floats(40, 16).T, "frequencies": [1.0, 0.1], "zero": 0.0}
    return parse(f"({inputs}) => ({outputs}) {{ {body} }}", 23, **sizes, **stored)


def merged_decoder():
    """Return a decoder with a branch for the first step, which ignores the past, and one for the later steps."""
    without_past = BODY
    for name in PASTS:
        without_past = without_past.replace(f"Concat<axis=2>({name}, ", "Identity(")
    names = ["logits", *PRESENTS]
    bodies = [f"g () => ({OUTPUTS}) {{ {body} }}" for body in (BODY, without_past)]
    for name in names:
        bodies = [body.replace(name, f"inner_{name}") for body in bodies]
    choice = f"{', '.join(names)} = If(use_cache_branch) <then_branch = {bodies[0]}, else_branch = {bodies[1]}>"
    return decoder(choice, f"{INPUTS}, bool[1] use_cache_branch")


def feed(batch, new, past, **changes):
    ids = np.arange(batch * new).reshape(batch, new)
    pasts = {name: floats(batch, 2, past, 4, seed=seed) for seed, name in enumerate(PASTS)}
    return {"ids": ids, "positions": ids + past, "mask": floats(batch, 1, new, past + new), **pasts, **changes}


FEEDS = [
    feed(2, 3, 0),
    feed(3, 1, 5),
    feed(3, 2, 4, positions=np.array([[4, 5]]), mask=floats(1, 1, 1, 6)),
    feed(3, 2, 4, positions=np.array([[4]]), mask=floats(3, 1, 2, 1)),
    feed(3, 2, 0, **dict.fromkeys(PASTS, floats(1, 2, 0, 4))),  # An empty past may have any batch size.
    feed(2, 2, 1, mask=np.full((2, 1, 2, 3), -np.inf, np.float32)),
]


def attentions(model):
    return [node for node in nodes_of(model.graph) if node.op_type == "Attention"]


def test_attention_takes_the_cache_through_its_own_past_and_present():
    result = folded(decoder(), FEEDS, rtol=1e-5, opset=23).model
    assert [name for node in attentions(result) for name in node.output[1:]] == PRESENTS
    left = ops(result)
    assert (left["RotaryEmbedding"], left["Transpose"], left["Pad"]) == (4, 1, 0)
    assert left["Expand"] <= 4  # the two tables of the rotation, and the mask of each layer


@pytest.mark.parametrize(
    ("end", "outputs"),
    [("end = Shape<start=2, end=3>(present_k1)", 3), ("count = Size(present_k1) end = Unsqueeze(count, nought)", 1)],
)
def test_a_mask_may_be_cut_to_a_size_of_the_cache(end, outputs):
    cut = f"nought = Sub(one, one) {end} mask1 = Slice(mask, nought, end, rest) masked1 = Add(scores1, mask1)"
    result = folded(decoder(BODY.replace("masked1 = Add(scores1, mask)", cut)), FEEDS, rtol=1e-5, opset=23).model
    assert [len(node.output) for node in attentions(result)] == [3, outputs]


def test_a_heavy_decoder_is_verified_without_running_it(monkeypatch):
    monkeypatch.setattr("tracefold.verify.rewritten._LIGHT_BYTES", 0)
    monkeypatch.setattr("tracefold.verify.isolated.outline._MOST_NODES", 40)  # enough for one layer
    assert "compared alone" in entry(tracefold.optimize(decoder(), opset=23, verify=True))["verification"]


def test_keys_and_values_that_are_declared_with_two_lengths_may_have_them():
    model = decoder(inputs=INPUTS.replace("P,4] past_k1", "Q,4] past_k1"))
    result = folded(model, [feed(2, 1, 3, past_k1=floats(2, 2, 0, 4))], rtol=1e-5, opset=23).model
    assert len(attentions(result)) == 1


def test_without_flags_no_axis_name_is_trusted():
    half_fused = tracefold.optimize(decoder(), opset=23, skip_rule="fuse_cached_attention", verify=False).model
    assert ops(half_fused)["RotaryEmbedding"] == 4
    folded(half_fused, [feed(2, 1, 3, past_k1=floats(2, 2, 0, 4))], rtol=1e-5)


def test_a_fusion_that_would_copy_the_cache_or_add_nodes_is_declined():
    text = """(float[B,2,S,8] q, float[B,2,S,8] k, float[B,2,P,8] past) => (float[B,2,S,8] y, float[B,2,T,8] present) {
        present = Concat<axis=2>(past, k) t = Transpose<perm=[0,1,3,2]>(present)
        s = MatMul(q, t) p = Softmax(s) y = MatMul(p, present) }"""
    assert ops(folded(parse(text, 23), [], opset=23).model) == ops(parse(text, 23))


def test_both_branches_of_a_merged_decoder_are_fused_and_baking_splits_it():
    feeds = [each | {"use_cache_branch": np.array([bool(each["past_k0"].size)])} for each in FEEDS]
    assert len(attentions(folded(merged_decoder(), feeds, rtol=1e-5, opset=23).model)) == 4
    later = tracefold.optimize(merged_decoder(), opset=23, bake={"use_cache_branch": [True]}).model
    assert (ops(later)["If"], len(attentions(later))) == (0, 2)
    assert_same(run(decoder(), FEEDS[1]), run(later, FEEDS[1]), 1e-5)


POSITIONS = """n = Shape<start=1, end=2>(x) l = Squeeze(n) r = Range(start, l, step) columns = Unsqueeze(r, first)
    rows = Unsqueeze(r, last)"""
CAUSAL = {
    f"{POSITIONS} seen = LessOrEqual(columns, rows) mask = Where(seen, zero, never)": True,
    f"{POSITIONS} later = Less(rows, columns) mask = Where(later, never, zero)": True,
    f"{POSITIONS} seen = LessOrEqual(rows, columns) mask = Where(seen, zero, never)": False,
    f"{POSITIONS} next = Add(rows, step) seen = LessOrEqual(columns, next) mask = Where(seen, zero, never)": False,
    f"{POSITIONS} seen = LessOrEqual(columns, rows) mask = Where(seen, zero, little)": False,
    "n = Shape<start=1, end=2>(x) nn = Concat<axis=0>(n, n) all = Expand(never, nn) mask = Trilu(all, step)": True,
    "n = Shape<start=1, end=2>(x) nn = Concat<axis=0>(n, n) all = Expand(little, nn) mask = Trilu(all, step)": False,
    "mask = Identity(triangle)": True,
    "mask = Transpose(triangle)": False,
}


@pytest.mark.parametrize("length", ["L", "3"])
@pytest.mark.parametrize("mask", CAUSAL)
def test_a_mask_that_is_only_causal_becomes_the_attribute(mask, length):
    text = f"""(float[N,{length},8] x) => (float[N,?,8] y) {{ {mask} size = Shape<end=2>(x)
        split = Concat<axis=0>(size, rest) h = Reshape(x, split) q = Transpose<perm=[0,2,1,3]>(h)
        k = Transpose<perm=[0,2,3,1]>(h) s = MatMul(q, k) a = Add(s, mask) p = Softmax(a) o = MatMul(p, q)
        b = Transpose<perm=[0,2,1,3]>(o) y = Reshape(b, flat) }}"""
    numbers = {"start": 0, "step": 1, "zero": 0.0, "never": -np.inf, "little": -2.0}
    triangle = np.triu(np.full((3, 3), -np.inf, np.float32), 1)
    model = parse(text, 23, rest=[-1, 2], flat=[0, 0, 8], first=[0], last=[1], triangle=triangle, **numbers)
    result = folded(model, [{"x": floats(2, 3, 8)}], rtol=1e-5, opset=23).model
    is_causal = any(each.name == "is_causal" for node in attentions(result) for each in node.attribute)
    assert is_causal == CAUSAL[mask]


@pytest.mark.parametrize(
    "options", [{}, {"opset": 23}, {"opset": 21, "weights": "int8"}, {"float16": True}, {"fold": False}], ids=str
)
def test_the_last_token_has_the_originals_last_logits(options):
    result = tracefold.optimize(decoder(), last_token=True, **options).model
    assert result.graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1
    (logits, *presents), is_lossy = run(decoder(), FEEDS[0]), "weights" in options or "float16" in options
    assert_same([logits[:, -1:], *presents], run(result, FEEDS[0]), 0.1 if is_lossy else 1e-5)


MLP = """(float[N,T,32] x, float[N,1,32] shift) => (float[N,T,32] logits%s) {
    square = Mul(x, x) mean = ReduceMean(square, axes) normal = Div(x, mean) moved = Add(normal, shift)
    gate = MatMul(moved, a) up = MatMul(moved, b) both = Mul(gate, up) down = MatMul(both, c) logits = Add(x, down) }"""


def last_logits(model, **options):
    result = tracefold.optimize(model, last_token=True, **options).model
    for length in (5, 1):
        given = {"x": floats(2, length, 32), "shift": floats(2, 1, 32)}
        logits, *others = run(model, given)
        assert_same([logits[:, -1:], *others], run(result, given), 1e-5)
    return [node.op_type for node in result.graph.node]


def mlp(other_outputs="", axes=-1):
    return parse(MLP % other_outputs, a=floats(32, 48), b=floats(32, 48, seed=1), c=(48, 32), axes=[axes])


def test_the_last_layers_see_one_row_and_siblings_become_one_product():
    left = last_logits(mlp())
    assert (left[0], left.count("Slice"), left.count("MatMul"), left.count("Split")) == ("Slice", 1, 2, 1)


def test_all_rows_are_kept_where_they_mix_or_are_an_output():
    left = last_logits(mlp(axes=1))
    assert left.index("ReduceMean") < left.index("MatMul")
    left = last_logits(mlp(", float[N,T,48] both"))
    assert left.index("Split") < left.index("Slice")


def test_siblings_stay_apart_by_default_and_for_globs_that_name_them():
    assert ops(folded(mlp(), rtol=1e-5).model)["MatMul"] == 3
    assert last_logits(mlp(), skip_rule="merge_products").count("MatMul") == 3
    result = tracefold.optimize(mlp(), last_token=True, weights="int8", keep_float32="a").model
    assert weights(result)["a"].dtype == np.float32


@pytest.mark.parametrize("flags", [[], ["--base", "base.onnx"], ["--fold-feeds"]], ids=str)
def test_fine_tunes_share_a_program_for_the_last_token(cli, flags):
    save(mlp(), "base.onnx")
    tuned = [save(changed(mlp(), a=low_rank((32, 48), 2, seed)), f"{seed}.onnx") for seed in (1, 2)]
    cli("optimize", *tuned, "-o", "out", "--last-token", "--promote", "--verify", *flags)
    report = json.loads(Path("out/report.json").read_text())
    assert report["compiles"]["after"] == 1
    for path, model in zip(tuned, report["models"], strict=True):
        given = {"x": floats(2, 5, 32), "shift": floats(2, 1, 32)}
        got = run(f"out/{model['output']}", given | tracefold.load_feeds(f"out/{model['feeds']}"))
        assert_same(run(path, given)[0][:, -1:], got[0], 1e-4)


def test_the_last_token_is_cut_before_the_product_in_each_branch():
    result = tracefold.optimize(merged_decoder(), last_token=True).model
    onnx.checker.check_model(result, full_check=True)
    assert [each.g.node[-1].op_type for each in result.graph.node[-1].attribute] == ["MatMul"] * 2
    for use_cache in (False, True):
        given = FEEDS[0] | {"use_cache_branch": np.array([use_cache])}
        assert_same(run(merged_decoder(), given)[0][:, -1:], run(result, given)[0], 1e-5)


@pytest.mark.parametrize(
    ("outputs", "message"), [("float[N,T,4] a, float[N,T,4] b", "finds 2"), ("float[N,?] c", "finds none")]
)
def test_the_last_token_needs_to_know_the_logits(outputs, message):
    model = parse(f"(float[N,T,4] x) => ({outputs}) {{ a = Neg(x) b = Abs(x) c = Flatten(x) }}")
    with pytest.raises(tracefold.TracefoldError, match=message):
        tracefold.optimize(model, last_token=True)
