"""A default result has only forms that TVM, IREE and OpenVINO load wherever they load the original."""

import onnx
import pytest

from rule_cases import ATTEND, RMS
from support import counts, folded, ops, parse

LENGTH = """(float[N,T,4] x) => (float[?,?,?] y) {
    s = Shape(x) t = Gather(s, axis) end = Unsqueeze(t, zero) p = Slice(table, zero, end, one) y = Add(x, p) }"""


@pytest.mark.parametrize("axis", [1, -2])
@pytest.mark.parametrize("opset", [11, 14])
def test_a_size_is_sliced_from_its_shape(opset, axis):
    text = LENGTH if opset >= 13 else LENGTH.replace("Unsqueeze(t, zero)", "Unsqueeze<axes=[0]>(t)")
    model = parse(text, opset, axis=axis, zero=[0], one=[1], table=(1, 64, 4))
    assert ops(folded(model).model) == counts("Shape Slice*2 Add")


@pytest.mark.parametrize(
    ("opset", "order", "left"),
    [
        (11, "a, b", "Shape Slice"),
        (11, "b, a", "Shape Slice*2 Concat"),
        (9, "a, b", "Shape Gather*2 Unsqueeze*2 Concat"),
    ],
)
def test_sizes_are_never_gathered_by_a_list(opset, order, left):
    text = f"""(float[N,T,4] x) => (float[?,?] y) {{ s = Shape(x) n = Gather(s, i) t = Gather(s, j)
        a = Unsqueeze<axes=[0]>(n) b = Unsqueeze<axes=[0]>(t) v = Concat<axis=0>({order}) y = ConstantOfShape(v) }}"""
    assert ops(folded(parse(text, opset, i=0, j=1)).model) == counts(f"{left} ConstantOfShape")


def inferred_by_onnx(model):
    infos = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {info.name: onnx.helper.printable_type(info.type) for info in infos}


def test_a_value_whose_declared_sizes_are_unproven_keeps_its_rank():
    text = """(float[N,T,4] x, int64[3] s) => (float[?,?,?] y) <float[N,T,4] a, float[1,T,4] b> {
        a = Reshape(x, s) b = Tanh(x) y = Add(a, b) }"""
    declared = inferred_by_onnx(folded(parse(text), []).model)
    assert declared["b"] == "FLOAT, NxTx4"
    assert declared["a"].count("x") == 2
    assert not declared["a"].endswith("x4")


def test_a_constant_declared_without_a_shape_does_not_blind_shape_inference():
    text = """(float[N,T] x) => (float[?,?,?] y) <int64[] c> {
        c = Constant<value_ints=[3]>() s = Shape(x) v = Concat<axis=0>(s, c) y = ConstantOfShape(v) }"""
    assert inferred_by_onnx(folded(parse(text)).model)["v"] == "INT64, 3"


def test_ops_of_opset_23_are_written_only_if_asked_for_or_already_needed():
    attention, norm = ATTEND.replace("[N,", "[2,") % 3, {"last": [-1], "eps": 1e-6, "one": 1.0, "g": (4,)}
    assert ops(folded(parse(attention, 23)).model) == counts("Transpose MatMul*2 Softmax")
    assert "RMSNormalization" not in ops(folded(parse(RMS, 23, **norm), rtol=1e-5).model)
    assert ops(folded(parse(attention, 23), rtol=1e-5, opset=23).model) == counts("Attention")
    twice = attention.replace("y = MatMul(p, x)", "o = MatMul(p, x) y = Attention(o, o, o)")
    assert ops(folded(parse(twice, 23), rtol=1e-5).model) == counts("Attention*2")


@pytest.mark.parametrize(("declared", "left"), [("2", ""), ("?", "Identity")])
@pytest.mark.parametrize("nodes", ["y = Shape(x)", "y = Neg(c)", "n = Neg(c) y = Identity(n)"])
def test_no_initializer_is_an_output_of_a_dynamic_size(nodes, declared, left):
    model = parse(f"(float[3,4] x) => (int64[{declared}] y) {{ {nodes} }}", c=[5, 6])
    assert ops(folded(model).model) == counts(left)
