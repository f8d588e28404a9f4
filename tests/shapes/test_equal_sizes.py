"""One name on two axes is not one size. Sizes are equal only where the model could not run otherwise."""

import numpy as np
import pytest

from support import counts, floats, folded, ops, parse
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model

GAP = "a = Shape<end=1>(x) b = Shape<end=1>(u) gap = Sub(a, b)"
BRANCH = """y = If(p) <then_branch = t () => (float[?,?] r) { r = Gemm<transA=1>(x, u) },
    else_branch = e () => (float[?,?] s) { s = Neg(x) }>"""
LOOP = """y = Loop(none, , x) <body = b (int64 i, bool on, float[?,?] v) => (bool more, float[?,?] w) {
    more = Identity(on) w = Gemm<transA=1>(x, u) }>"""


def two_inputs(nodes, shape="n,2"):
    graph = f"(float[{shape}] x, float[{shape}] u, bool p) => (float[?,?] y, int64[1] gap) {{ {nodes} {GAP} }}"
    return parse(graph, none=0)


def feed(x, u):
    return {"x": floats(*x), "u": floats(*u, seed=1), "p": np.array(False)}


def inferred(graph, **constants):
    model = decode(read_model(parse(graph, **constants)).lazy)
    shapes = ShapeAnalysis(model).infer_all()
    values = [*model.graph.inputs, *(output for node in model.graph for output in node.outputs)]
    return shapes, {value.name: shapes[value].shape for value in values}


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Transpose(x) y = MatMul(t, u)",
        "y = Gemm<transA=1>(x, u)",
        "y = Concat<axis=1>(x, u)",
    ],
)
def test_sizes_that_a_node_needs_equal_are_equal_before_it_too(nodes):
    result = folded(two_inputs(nodes), [feed((n, 2), (n, 2)) for n in (1, 3)])
    assert "Sub" not in ops(result.model)


@pytest.mark.parametrize(
    ("nodes", "shape", "x", "u"),
    [
        ("y = Neg(x)", "n,2", (3, 2), (5, 2)),
        ("y = Add(x, u)", "n,2", (1, 2), (5, 2)),
        ("y = Concat<axis=0>(x, u)", "n,2", (3, 2), (5, 2)),
        ("y = Concat<axis=1>(x, u)", "n,m", (1, 0), (5, 2)),
        ("s = Shape(u) y = Reshape<allowzero=1>(x, s)", "n,m", (2, 3), (3, 2)),
        ('y = Einsum<equation="ni,nj->ij">(x, u)', "n,2", (1, 2), (5, 2)),
        (BRANCH, "n,2", (3, 2), (5, 2)),
        (LOOP, "n,2", (3, 2), (5, 2)),
    ],
)
def test_sizes_that_may_differ_stay_apart(nodes, shape, x, u):
    assert "Sub" in ops(folded(two_inputs(nodes, shape), [feed(x, u), feed(u, x)]).model)


def test_a_reshape_equates_numbers_of_elements():
    graph = "(float[n,2,3] x, float[m,6] u) => (float[?,?] y) { s = Shape(u) y = Reshape<allowzero=1>(x, s) }"
    _, found = inferred(graph)
    assert found["u"] == found["y"] == (found["x"][0], 6)


def test_a_dead_node_proves_nothing():
    model = two_inputs("dead = Gemm<transA=1>(x, u) y = Neg(x)")
    assert "Sub" in ops(folded(model, [feed((2, 2), (2, 2))], skip_rule="dead_code").model)


def test_an_empty_cache_need_not_have_the_batch_size():
    graph = """(float[batch,past] cache, float[batch,1] new) => (float[?,?] y) { c = Concat<axis=1>(cache, new)
        rows = Shape<end=1>(c) t = Concat<axis=0>(rows, one) first = ReduceSum(cache, one) y = Expand(first, t) }"""
    feeds = [{"cache": floats(*shape), "new": floats(3, 1)} for shape in [(1, 0), (3, 4)]]
    assert "Expand" in ops(folded(parse(graph, one=[1]), feeds).model)


def test_axes_of_one_name_may_be_empty_together():
    graph = """(float[n,1,2] x, float[n,2] u) => (int64[3] s) { pairs = Add(x, u) flat = Flatten<axis=2>(pairs)
        t = Shape(pairs) y = Reshape(flat, t) s = Shape(y) }"""
    folded(parse(graph), [{"x": floats(n, 1, 2), "u": floats(n, 2)} for n in (0, 3)])


def test_a_reshape_that_allows_zero_still_takes_an_empty_batch():
    graph = """(float[n,m,3] x) => (float[?,?] y) { rows = Shape<end=1>(x) t = Concat<axis=0>(rows, rest)
        y = Reshape<allowzero=1>(x, t) }"""
    folded(parse(graph, rest=[-1]), [{"x": floats(n, 2, 3)} for n in (0, 4)])


def test_names_on_outputs_and_inner_values_are_not_trusted():
    graph = """(float[n] x) => (float[n] y, int64[1] gap) <float[n] kept> { positive = Greater(x, zero)
        kept = Compress(x, positive) y = Neg(kept) a = Shape(x) b = Shape(y) c = Shape(kept) d = Max(b, c)
        gap = Sub(a, d) }"""
    assert "Sub" in ops(folded(parse(graph, zero=0.0), [{"x": np.float32([1, -1, 2])}]).model)


ATTENTION = """q{0} = Transpose<perm=[0,2,1]>(h{0}) s{0} = MatMul(h{0}, q{0}) m{0} = Add(s{0}, mask)
    c{0} = MatMul(m{0}, h{0}) h{1} = Add(c{0}, h{0})"""


def test_a_mask_that_broadcasts_leaves_the_layers_with_one_shape():
    layers = " ".join(ATTENTION.format(index, index + 1) for index in range(3))
    inputs = "float[batch,seq,4] words, float[batch,seq,4] kinds, float[batch,1,seq] mask"
    shapes, found = inferred(f"({inputs}) => (float[?,?,?] h3) {{ h0 = Add(words, kinds) {layers} }}")
    assert found["h1"] == found["h2"] == found["h3"]
    assert found["s1"] == found["m1"] == found["m2"]
    assert found["h0"][1:] == found["h1"][1:]
    assert found["h0"][0] != found["h1"][0]  # The mask may have more rows than the words.
    assert list(map(shapes.axis_name, found["m2"])) == ["batch", "seq", "seq"]


def test_only_input_axes_and_their_broadcasts_have_names():
    graph = """(float[n] x, float[n] u, float[m] v, float[k,k] w) => (float[?] y) { same = Add(x, u) mixed = Add(x, v)
        y = Concat<axis=0>(x, u) }"""
    shapes, found = inferred(graph)
    names = {name: shapes.axis_name(shape[0]) for name, shape in found.items()}
    assert names == {"x": "n", "u": "n", "v": "m", "w": None, "same": "n", "mixed": None, "y": None}


def test_a_size_that_only_a_later_node_settles_folds_an_earlier_one():
    graph = """(float[n,2,3] x, float[n] u) => (float[?,4] y) { rows = Shape(u) t = Concat<axis=0>(rows, rest)
        r = Reshape(x, t) y = MatMul(r, w) }"""
    result = folded(parse(graph, rest=[-1], w=(6, 4)), [{"x": floats(5, 2, 3), "u": floats(5)}])
    assert ops(result.model) == counts("Reshape MatMul")
