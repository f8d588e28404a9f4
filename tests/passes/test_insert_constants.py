import pytest

import tracefold
from support import SAMPLES, counts, entry, ops, parse, weights

SHARED = "(float[N,2] x) => (float[N,2] y) { a = Add(x, b) c = Add(a, b) y = Add(c, b) }"


def operands(model):
    return [node.input[-1] for node in model.graph.node]


def trained(model, **options):
    return tracefold.optimize(model, train=True, step=False, **options)


def test_inference_copies_nothing_unless_asked():
    model = parse(SHARED, b=(2,))
    assert operands(tracefold.optimize(model).model) == ["b"] * 3
    result = tracefold.optimize(model, insert_constants=True)
    assert operands(result.model) == ["b.copy_1", "b.copy", "b"]
    assert entry(result)["inserted"] == ["b.copy", "b.copy_1"]
    assert "for (infer/NCHW)" in result.log[1]


@pytest.mark.parametrize("options", [{"keep_tied": "b*"}, {"insert_constants": False}])
def test_ties_can_be_kept(options):
    result = trained(SAMPLES / "shared_bias.onnx", **options)
    assert (entry(result)["inserted"], len(result.report["training"]["parameters"])) == ([], 12)


def test_a_weight_shared_through_identity_gets_its_own_name():
    graph = "(float[N,2] x) => (float[N,2] y) { second = Identity(first) a = Add(x, first) y = Mul(a, second) }"
    result = trained(parse(graph, first=(2,)))
    assert operands(result.model) == result.report["training"]["parameters"] == ["first", "second"]
    assert trained(parse(graph, first=(2,)), freeze="first").report["training"]["parameters"] == ["second"]
    assert trained(parse(graph, first=(2,)), trainable="first").report["training"]["parameters"] == ["first"]
    assert operands(trained(parse(graph, first=(2,)), keep_tied="second").model) == ["first", "first"]


def test_freezing_a_shared_weight_freezes_its_copies():
    result = trained(SAMPLES / "shared_bias.onnx", freeze="bias[012]")
    assert [name for name in result.report["training"]["parameters"] if "bias" in name] == ["bias3", "bias3.copy"]


def test_shape_readers_and_separate_slices_do_not_share():
    graph = """(float[N,2] x) => (float[?,?] y) { p = Slice(w, i0, i2) q = Slice(w, start, end) s = Shape(w)
        l = CastLike(x, w) a = Mul(l, p) c = Add(a, q) t = Concat<axis=0>(i2, s) o = ConstantOfShape(t)
        y = MatMul(c, o) }"""
    constants = {"w": (4,), "i0": [0], "i2": [2]}
    assert entry(trained(parse(graph, start=[2], end=[4], **constants), insert_constants=True))["inserted"] == []
    assert entry(trained(parse(graph, start=[1], end=[3], **constants), insert_constants=True))["inserted"] == [
        "w.copy"
    ]


def test_nothing_folds_through_a_parameter_or_merges_two():
    graph = """(float[N,2,3,3] x) => (float[?,?,?,?] y) { t = Transpose<perm=[1,0,2,3]>(w) a = Conv(x, t, zeros)
        n = BatchNormalization(a, ones, zeros2, m, v) y = Mul(n, ones2) }"""
    constants = {"w": (2, 2, 1, 1), "zeros": [0.0, 0], "zeros2": [0.0, 0], "ones": [1.0, 1], "ones2": [1.0, 1, 1]}
    result = trained(parse(graph, m=[0.0, 0], v=[1.0, 1], **constants))
    assert ops(result.model) == counts("Transpose Conv BatchNormalization Mul")
    assert set(result.report["training"]["parameters"]) == constants.keys() < weights(result.model).keys()
