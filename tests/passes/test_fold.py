"""Folding's flags and functions."""

import numpy as np
import onnx
import pytest

import tracefold
from support import FUNCTION, counts, entry, floats, folded, ops, parse, run, weights
from tracefold import OptionError, TracefoldError
from tracefold.rewrite import driver
from tracefold.runtime import sandbox


def many_fills(count):
    outputs = ", ".join(f"float[200] y{i}" for i in range(count))
    nodes = " ".join(f"y{i} = ConstantOfShape<value=float[1] {{{i}}}>(s)" for i in range(count))
    return parse(f"() => ({outputs}) {{ {nodes} }}", s=[200])


@pytest.mark.parametrize("limit", [0, 1000, 4096, 20000])
def test_growth_stays_within_the_limit_for_the_whole_file(limit):
    model = many_fills(40)
    new = tracefold.optimize(model, max_growth=limit).model
    assert limit - 1000 < new.ByteSize() - model.ByteSize() <= limit


def test_long_names_count_as_growth():
    name = "n" * 300
    nodes = " ".join(f"v{i + 1} = Add(v{i}, a)" for i in range(50))
    model = parse(f"(float[2] {name}, float[2] v0) => (float[2] v50) {{ a = Identity({name}) {nodes} }}")
    assert tracefold.optimize(model, max_growth=0).model.ByteSize() <= model.ByteSize()


def test_integers_stored_as_varints_do_not_swell():
    model = parse("(int64[2000] x) => (int64[2000] y) { n = Neg(c) y = Add(x, n) }")
    model.graph.initializer.append(onnx.helper.make_tensor("c", onnx.TensorProto.INT64, [2000], [1] * 2000))
    result = folded(model)
    assert result.model.ByteSize() <= model.ByteSize()
    assert "would store 16,000 bytes" in entry(result)["left"][0]["reason"]


def test_skip_op_keeps_the_op_and_what_depends_on_it():
    graph = """(float[2,3] x) => (float[?] y) { r = Sqrt(c) n = Neg(r) s = Shape(x) k = ReduceProd(s)
        f = Reshape(x, k) y = Mul(f, n) }"""
    result = folded(parse(graph, c=4.0), skip_op=["Sqrt"])
    assert ops(result.model) == counts("Sqrt Neg Reshape Mul")
    assert ops(folded(parse(graph, c=4.0), skip_op="ReduceProd").model) == counts("Reshape Mul")


def test_misspelt_rules_and_ops_get_suggestions():
    model = many_fills(1)
    with pytest.raises(OptionError, match="Did you mean 'fuse_gelu'"):
        tracefold.optimize(model, skip_rule="fuse-gelo")
    with pytest.raises(TracefoldError, match="Did you mean 'Transpose'"):
        tracefold.optimize(model, skip_op="transpose")


def test_no_fold_changes_nothing():
    model = parse(
        "(float[2] x) => (float[2] y) { k = Constant<value_float=2.0>() r = Sqrt(k) y = Mul(x, r) }", unused=(500,)
    )
    assert tracefold.optimize(model, fold=False).model == model


def test_a_function_is_inlined_with_its_attributes_and_defaults():
    body = """Scale <k: float = 3.0> (v, unused) => (w) { c = Constant<value_float: float = @k>() r = Sqrt(c)
        w = Mul(v, r) }"""
    graph = "(float[2] x) => (float[2] y) { a = local.Scale<k=4.0>(x) y = local.Scale(a) }"
    result = folded(parse(graph + FUNCTION + body, domains=["local"]), skip_rule="scale_chain")
    assert (ops(result.model), len(result.model.functions)) == (counts("Mul*2"), 0)
    assert entry(result)["rules"]["inline_function"] == 2


def test_a_function_with_many_calls_is_folded_in_place():
    steps = " ".join(f"s{i + 1} = Sin(s{i})" for i in range(30))
    body = f"Layer (v) => (s30) {{ c = Constant<value_float=4.0>() e = Exp(c) s0 = Mul(v, e) {steps} }}"
    calls = " ".join(f"h{i + 1} = local.Layer(h{i})" for i in range(30))
    graph = f"(float[2] h0) => (float[2] y) {{ {calls} known = local.Layer(k) y = Add(h30, known) }}"
    new = folded(parse(graph + FUNCTION + body, domains=["local"], k=(2,))).model
    assert ops(new) == counts("Layer*30 Sin*30 Mul Add")


def test_a_function_at_another_opset_keeps_its_meaning():
    body = '<domain: "local", opset_import: ["": 11]> Old (v) => (w) { w = Softmax<axis=0>(v) }'
    model = parse("(float[2,3] x) => (float[2,3] y) { y = local.Old(x) }" + body, domains=["local"])
    assert len(tracefold.optimize(model, verify=False).model.functions) == 1


def test_a_node_that_cannot_be_computed_does_not_stop_the_others():
    graph = "() => (int64[1] y, float[1] z, float[1] u) { y = Div(low, minus) z = Exp(c) u = Gather(c, far) }"
    new = tracefold.optimize(parse(graph, low=[-(2**63)], minus=[-1], c=[0.0], far=[5]), verify=False).model
    assert {"Gather"} <= ops(new).keys() <= {"Gather", "Div"}
    assert weights(new)["z"] == 1


@pytest.mark.parametrize("opset", [1, 6, onnx.defs.onnx_opset_version(), 99])
def test_very_old_and_very_new_opsets_come_through(opset):
    model = parse("(float[2] x) => (float[2] y) { dead = Abs(x) e = Exp(c) y = Max(x, e) }", opset, c=(2,))
    new = tracefold.optimize(model).model
    assert ops(new) == counts("Max" if opset in (6, onnx.defs.onnx_opset_version()) else "Exp Max")
    assert new.opset_import == model.opset_import


def test_many_constant_nodes_share_one_session(monkeypatch):
    opened, session = [], sandbox.session
    monkeypatch.setattr(sandbox, "session", lambda *a, **k: opened.append(None) or session(*a, **k))
    nodes = " ".join(f"e{i} = Erf(c{i}) v{i + 1} = Mul(v{i}, e{i})" for i in range(100))
    model = parse(f"(float[2] v0) => (float[2] v100) {{ {nodes} }}", **{f"c{i}": (2,) for i in range(100)})
    assert ops(tracefold.optimize(model, verify=False, skip_rule="scale_chain").model) == counts("Mul*100")
    assert len(opened) == 1


def test_a_long_chain_needs_no_recursion_and_few_visits(monkeypatch):
    visits, visit = [], driver._Driver._visit
    monkeypatch.setattr(driver._Driver, "_visit", lambda self, node: visits.append(None) or visit(self, node))
    nodes = " ".join(
        f"s{i} = Shape(v{i}) r{i} = Reshape(v{i}, s{i}) v{i + 1} = Sin(r{i})" for i in reversed(range(1500))
    )
    new = tracefold.optimize(parse(f"(float[N] v0) => (float[N] v1500) {{ {nodes} }}"), verify=False).model
    assert ops(new) == counts("Sin*1500")
    assert len(visits) <= 2 * 4500


def test_a_large_transposed_weight_is_right():
    model = parse("(float[2,700] x) => (float[2,900] y) { t = Transpose(w) y = MatMul(x, t) }", w=(900, 700))
    np.testing.assert_array_equal(weights(folded(model).model)["t"], weights(model)["w"].T)


def test_equal_weights_of_two_branches_are_stored_once():
    model = parse("""(float[500] x, bool p) => (float[500] y) { y = If(p) <then_branch = a ()
        => (float[500] s) { s = Add(x, w) },
        else_branch = b () => (float[500] d) { d = Sub(x, w) }> }""")
    for attribute in model.graph.node[0].attribute:
        attribute.g.initializer.append(onnx.numpy_helper.from_array(floats(500), "w"))
    assert folded(model).model.ByteSize() < 2500


DYNAMIC = """(float[batch,length] x, float[batch,2] u) => (float[batch,?] y, int64[2] s) {
    y = Concat<axis=1>(x, u) s = Shape(y) }"""


@pytest.mark.parametrize(
    "options", [{"input_shape": {"x": [3, 5]}}, {"dim": {"batch": 3}, "input_shape": {"x": [-1, 5]}}]
)
def test_fixed_axes_fold_and_reach_the_whole_interface(options):
    result = tracefold.optimize(parse(DYNAMIC), verify=True, **options)
    graph = result.model.graph
    shapes = [[dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in (*graph.input, *graph.output)]
    assert shapes == [[3, 5], [3, 2], [3, 7], [2]]
    assert run(result.model, {"x": floats(3, 5), "u": floats(3, 2)})[1].tolist() == [3, 7]
    assert ops(result.model) == counts("Concat")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": {"bacth": 1}}, "names no axis.*Did you mean 'batch'"),
        ({"input_shape": {"X": [1, 1]}}, "names no input.*Did you mean 'x'"),
        ({"input_shape": {"x": [1]}}, "has rank 2, not 1"),
        ({"input_shape": {"u": [1, 3]}}, "fixed at 2, not 3"),
        ({"input_shape": {"x": [1, 3], "u": [2, 2]}}, "set to both 1 and 2"),
    ],
)
def test_wrong_shapes_are_refused(options, message):
    with pytest.raises(TracefoldError, match=message):
        tracefold.optimize(parse(DYNAMIC), **options)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Conv(x, w)",
        "a = Transpose<perm=[0,7]>(x)",
        "a = Reshape(x, none)",
        "a = Concat<axis=9>(x, w)",
        "a = Gather<axis=5>(w, none)",
        "a = Add(x)",
        "a = Slice(x, none, w)",
    ],
)
def test_an_invalid_node_is_left_as_it_is(nodes):
    model = parse(f"(float[2,2] x) => (float[?,?] y) {{ {nodes} y = Mul(a, w) }}", w=(2,), none=np.zeros(0, np.int64))
    result = tracefold.optimize(model)
    assert (ops(result.model), entry(result)["verified"]) == (ops(model), "not verified")


@pytest.mark.parametrize(
    ("node", "first", "second"),
    [
        ('Resize(x, "", {})', np.float32([1, 2]), np.float32([1, 3])),
        ("Expand(x, {})", "p", "q"),
        ("Gather({}, far)", np.arange(100), np.arange(100) + 1),
    ],
)
def test_nodes_that_look_alike_do_not_share_what_is_known_of_them(node, first, second):
    constants, inputs = {"far": [70]}, "float[1,1] x"
    if isinstance(first, str):
        inputs += ", int64[2] p, int64[2] q"
    else:
        constants |= {"p": first, "q": second}
    measure = "Identity" if node.startswith("Gather") else "Shape"
    nodes = f"a = {node.format('p')} b = {node.format('q')} m = {measure}(a) n = {measure}(b) y = Sub(m, n)"
    feed = {"x": floats(1, 1)} | ({"p": np.int64([2, 3]), "q": np.int64([4, 5])} if isinstance(first, str) else {})
    new = folded(parse(f"({inputs}) => (int64[?] y) {{ {nodes} }}", **constants), [feed]).model
    assert run(new, feed)[0].any()


def test_repeated_constant_nodes_merge_but_outputs_and_branches_keep_theirs():
    same = "Constant<value=float[2] {1, 2}>()"
    graph = f"""(float[2] x, bool p) => (float[2] y, float[2] c, float[2] d) {{
        i = If(p) <then_branch = g () => (float[2] s) {{ k = {same} s = Add(x, k) }},
                   else_branch = h () => (float[2] e) {{ e = {same} }}>
        a = {same} b = {same} c = {same} d = {same} unused = {same} m = Mul(i, a) y = Sub(m, b) }}"""
    new = folded(parse(graph)).model
    assert ops(new) == counts("If Add Mul Sub")
    assert len({node.input[1] for node in new.graph.node if node.op_type in ("Mul", "Sub")}) == 1


def test_a_target_stays_computed_where_loading_would_reject_it_as_a_constant():
    graph = """(float[2,3] x, bool flag) => (float[?,?] y) { y = If(flag) <
        then_branch = t () => (float[?,?] p) { s = Concat<axis=0>(rest, rest) p = Reshape(x, s) },
        else_branch = e () => (float[?,?] q) { q = Neg(x) }> }"""
    result = folded(parse(graph, rest=[-1]), [{"x": np.ones((2, 3), np.float32), "flag": np.array(False)}])
    assert ops(result.model) == counts("If Concat Reshape Neg")
