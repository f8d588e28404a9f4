"""Generated inputs suit the original, and show the models that are wrong only for some of them."""

import re

import numpy as np
import pytest

import tracefold
from support import entry, floats, parse, save


def test_a_frozen_axis_shows_at_the_second_size(difference, pair):
    assert "does not run" in difference(*pair("y = Neg(x)", "r = Reshape(x, s) y = Neg(r)", s=[2, 3]))


def test_images_get_sizes_that_they_can_take():
    graph = "(float[N,1,H,W] x) => (float[?,?,?,?] y) { y = Conv(x, w) }"
    assert entry(tracefold.optimize(parse(graph, w=(1, 1, 20, 20))))["verified"] == "passed"


@pytest.mark.parametrize("shape", ["N,T", "N,1,T"])
def test_waveforms_get_lengths_that_they_can_take(shape):
    graph = f"(float[{shape}] x) => (float[?,?,?] y) {{ r = Reshape(x, s) y = Conv<strides=[320]>(r, w) }}"
    result = tracefold.optimize(parse(graph, s=[0, 1, -1], w=(2, 1, 400)))
    assert entry(result)["verified"] == "passed"


def test_a_batch_of_one_is_tried(difference, pair):
    paths = pair("y = Squeeze(x, axis)", "y = Squeeze(x)", "(float[N,1,3] x) => (float[?,?] y)", axis=[1])
    assert "N=1" in difference(*paths)


def test_axes_get_sizes_that_differ(difference, pair):
    second = "t = Transpose(x) s = Shape(t) y = Reshape(x, s)"
    difference(*pair("y = Identity(x)", second, "(float[H,W] x) => (float[?,?] y)"))


def test_a_long_sequence_is_tried(difference, pair):
    interface = "(float[N,T] x) => (float[?,?] y)"
    difference(*pair("y = Identity(x)", "y = Slice(x, a, b, axis)", interface, a=[0], b=[100], axis=[1]))


def test_a_position_table_is_read_to_its_end(difference, pair):
    nodes = "n = Shape<start=1, end=2>(x) t = Squeeze(n) r = Range(zero, t, one) p = Gather({}, r) y = Add(x, p)"
    table = floats(77, 4)
    constants = {"zero": 0, "one": 1, "table": table, "short": table[:-1]}
    paths = pair(nodes.format("table"), nodes.format("short"), "(float[N,T,4] x) => (float[?,?,4] y)", **constants)
    assert "T=77" in difference(*paths)


@pytest.mark.parametrize("row", [0, -1])
def test_the_first_and_last_rows_of_a_table_are_read(difference, pair, row):
    table = floats(30_000, 2)
    other = table.copy()
    other[row] = 0
    interface = "(int64[1,4] ids) => (float[1,4,2] y)"
    difference(*pair("y = Gather(t, ids)", "y = Gather(u, ids)", interface, t=table, u=other))


def test_an_axis_that_is_the_sum_of_two_others_is_solved(cli, pair):
    nodes = "c = Concat<axis=1>(a, b) y = Add(c, d)"
    paths = pair(nodes, nodes, "(float[N,A] a, float[N,B] b, float[N,C] d) => (float[?,?] y)")
    assert re.search(r"A 0 to \d+, B 0 to \d+", cli("verify", *paths).stderr)


@pytest.mark.parametrize(
    "wrong_mask",
    [
        pytest.param("k = Max(m, one)", id="ignored"),
        pytest.param("r = ReduceMin(m, first) k = Expand(r, shape)", id="the same for all rows"),
        pytest.param("c = CumSum<reverse=1>(m, axis) k = Min(c, one)", id="only padded on the right"),
        pytest.param("c = CumSum(m, axis) k = Min(c, one)", id="only padded on the left"),
        pytest.param("r = ReduceMax(m, second) e = Sub(one, r) k = Add(m, e)", id="never all zeros"),
    ],
)
def test_masks_of_every_kind_are_tried(difference, pair, wrong_mask):
    nodes = "m = Cast<to=1>(attention_mask) shape = Shape(m) {} y = Mul(x, k)"
    interface = "(float[N,T] x, int64[N,T] attention_mask) => (float[N,T] y)"
    constants = {"one": 1.0, "axis": 1, "first": [0], "second": [1]}
    difference(*pair(nodes.format("k = Identity(m)"), nodes.format(wrong_mask), interface, **constants))


def decoder(path, join="Concat<axis=1>(past_key, new)", is_merged=False):
    """One head of attention over a cache. A merged decoder has a flag that says whether to read the cache."""
    flag, present = "", f"present = {join}"
    if is_merged:
        flag = ", bool[1] use_cache_branch"
        present = f"""present = If(use_cache_branch) <then_branch = t () => (float[?,?,4] p) {{ p = {join} }},
            else_branch = e () => (float[?,?,4] q) {{ q = Identity(new) }}>"""
    graph = f"""(int64[batch,tokens] input_ids, int64[batch,total] attention_mask, float[batch,past,4] past_key{flag})
        => (float[batch,tokens,4] y, float[batch,?,4] present) {{
        e = Gather(table, input_ids) new = Identity(e) {present}
        k = Transpose<perm=[0,2,1]>(present) s = MatMul(new, k)
        m = Cast<to=1>(attention_mask) u = Unsqueeze(m, axis) off = Sub(one, u) bias = Mul(off, never)
        masked = Add(s, bias) w = Softmax(masked) y = MatMul(w, present) }}"""
    return save(parse(graph, table=(50, 4), axis=[1], one=1.0, never=-1e4), path)


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_decoder_with_a_cache_needs_no_inputs(is_merged):
    model = entry(tracefold.optimize(decoder("m.onnx", is_merged=is_merged), verify=True))
    assert (model["verified"], model["notes"]) == ("passed", [])
    assert "past 0 to " in model["verification"]


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_cache_that_is_joined_at_the_wrong_end_is_caught(difference, is_merged):
    right = decoder("a.onnx", is_merged=is_merged)
    wrong = decoder("b.onnx", "Concat<axis=1>(new, past_key)", is_merged)
    assert "output 'present'" in difference(right, wrong)


@pytest.mark.parametrize(("then", "otherwise"), [("Abs", "Sin"), ("Neg", "Cos")])
@pytest.mark.parametrize(
    ("extra_input", "condition", "limit"),
    [
        (", bool flag", "c = Identity(flag)", 0),
        (", int64 rate", "c = Equal(rate, limit)", 16_000),
        (", float heat", "c = Greater(heat, limit)", 750.0),
        ("", "n = Shape<end=1>(x) c = Equal(n, limit)", 13),
        ("", "n = Shape<end=1>(x) c = Greater(n, limit)", 300),
    ],
)
def test_both_sides_of_an_if_are_tried(difference, pair, extra_input, condition, limit, then, otherwise):
    def nodes(first, second):
        return f"""{condition} y = If(c) <then_branch = t () => (float[?,?] p) {{ p = {first}(x) }},
            else_branch = e () => (float[?,?] q) {{ q = {second}(x) }}>"""

    interface = f"(float[N,3] x{extra_input}) => (float[?,?] y)"
    paths = pair(nodes("Neg", "Sin"), nodes(then, otherwise), interface, limit=limit)
    assert "output 'y'" in difference(*paths)


@pytest.mark.parametrize(
    "second",
    [
        "y = Min(x, limit)",
        "c = Greater(x, far) y = Where(c, limit, x)",
        "a = Abs(x) c = Less(a, near) y = Where(c, limit, x)",
    ],
)
def test_large_and_small_values_are_tried(difference, pair, second):
    difference(*pair("y = Identity(x)", second, limit=20.0, far=1e6, near=1e-7))


def test_a_default_is_both_used_and_overridden(difference, pair):
    interface = "(float[N,3] x, float gain) => (float[?,?] y)"
    paths = pair("y = Mul(x, gain)", "y = Mul(x, two)", interface, gain=2.0, two=2.0)
    assert "optional inputs changed" in difference(*paths)
    other_default = save(parse(f"{interface} {{ y = Mul(x, gain) }}", gain=3.0), "c.onnx")
    difference(paths[0], other_default)


@pytest.mark.parametrize("assumed", [True, False])
def test_an_input_of_optional_type_is_both_given_and_left_out(difference, pair, assumed):
    nodes = "c = {} f = Cast<to=1>(c) y = Add(x, f)"
    interface = "(float[N,3] x, optional(float[3]) extra) => (float[?,?] y)"
    paths = pair(nodes.format("OptionalHasElement(extra)"), nodes.format("Identity(k)"), interface, k=assumed)
    assert "output 'y'" in difference(*paths)


@pytest.mark.parametrize(
    ("nodes", "note"),
    [
        ("c = IsNaN(x) y = Compress(x, c)", "the output 'y' was empty in every run"),
        ("z = Sub(x, x) q = Div(z, z) y = Concat<axis=0>(x, q)", "'y' was partly NaN in every"),
        ("c = IsNaN(x) y = Cast<to=1>(c)", "the output 'y' was the same in every run"),
    ],
)
def test_an_output_that_shows_nothing_is_named(cli, report, nodes, note):
    path = save(parse(f"(float[N] x) => (float[?] y) {{ {nodes} }}"), "m.onnx")
    assert note in cli("optimize", path, "-q").stderr
    assert note in report("m.opt.report.json")["models"][0]["notes"][0]
    assert note in cli("verify", path, path).stderr


def test_an_output_that_is_constant_by_design_gets_no_note():
    model = parse("(float[2] x) => (float[2] y, int64[1] s, float z) { y = Neg(x) s = Shape(x) z = Neg(k) }", k=1.0)
    assert entry(tracefold.optimize(model))["notes"] == []


@pytest.mark.parametrize("weight", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("output", "last"), [("float[N,3] y", "y = Identity(m)"), ("seq(float[N,3]) y", "y = SequenceConstruct(m)")]
)
def test_an_output_that_is_never_finite_is_no_agreement(cli, weight, output, last):
    graph = f"(float[N,2] x) => (float[N,2] fine, {output}) {{ fine = Neg(x) m = MatMul(x, w) {last} }}"
    path = save(parse(graph, w=np.full((2, 3), weight, np.float32)), "m.onnx")
    assert entry(tracefold.optimize(path))["verified"] == "not verified"
    for command in (["optimize", path, "--verify"], ["verify", path, path]):
        assert "the output 'y' was NaN or infinite in every run" in cli(*command, status=3).stderr


@pytest.mark.parametrize("nodes", ["y = Log(x)", "y = Concat<axis=0>(x, never)", "y = Neg(never)"])
def test_infinities_beside_numbers_or_by_design_pass(nodes):
    model = entry(tracefold.optimize(parse(f"(float[N] x) => (float[?] y) {{ {nodes} }}", never=[-np.inf])))
    assert (model["verified"], model["notes"]) == ("passed", [])


@pytest.mark.parametrize(("target", "empty"), [([0, -1, 2], "N=0"), ([-1, 0, 2], "T=0")])
def test_an_empty_batch_and_an_empty_sequence_are_tried(difference, pair, target, empty):
    paths = pair("y = Neg(x)", "r = Reshape(x, s) y = Neg(r)", "(float[N,T,2] x) => (float[?,?,2] y)", s=target)
    assert re.search(f"the result does not run .*{empty}", difference(*paths))


@pytest.mark.parametrize("axes", [("?,?", "?"), ("a,b", "c")])
def test_a_state_gets_the_batch_of_a_signal_whatever_their_axes_are_called(axes):
    graph = """(float[%s] x, float[2,%s,8] state) => (float[?,16] y) { s = Unsqueeze(x, one)
        c = Conv<strides=[128]>(s, w) m = ReduceMean<keepdims=0>(c, two) h = Gather(state, first)
        y = Concat<axis=1>(m, h) }"""
    model = parse(graph % axes, w=(8, 1, 256), one=[1], two=[2], first=0)
    assert entry(tracefold.optimize(model))["verified"] == "passed"


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_an_original_that_crashes_on_an_empty_input_is_verified_on_the_others(cli, op):
    graph = f"(float[T,N,3] x) => (float[T,1,N,2] y) {{ i = Identity(x) y = {op}<hidden_size=2>(i, w, r) }}"
    rows = {"LSTM": 8, "GRU": 6}[op]
    path = save(parse(graph, w=(1, rows, 3), r=(1, rows, 2)), "m.onnx")
    assert cli("optimize", path, "--verify", "-q").stderr == ""
    assert cli("verify", path, "m.opt.onnx", "-q").stderr == ""
