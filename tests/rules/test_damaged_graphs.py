"""A rule declines a node that makes no sense. It never raises: under TRACEFOLD_DEBUG that would fail these tests."""

import random

import numpy as np
import onnx
import pytest

from rule_cases import ROWS
from support import nodes_of, parse
from tracefold.errors import TracefoldError
from tracefold.rewrite.driver import apply_rules
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STANDARD_RULES
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto

INTEGERS = [0, 1, -1, 2, 3, -2, 5, -7, 2**31 - 1, 2**63 - 1, -(2**63)]
FLOATS = [0.0, 1.0, -1.0, 1e30, float("inf"), float("nan")]
TYPES = [np.float16, np.float32, np.float64, np.int32, np.int64, np.uint8, np.bool_, np.complex64]
ATTRIBUTES = {
    "Conv": {"group": 2, "kernel_shape": [3], "pads": [1, 1]},
    "ConvTranspose": {"group": 3, "kernel_shape": [3, 3]},
    "Gemm": {"transA": 1, "transB": 1},
    "Shape": {"start": 1, "end": 0},
}


def damaged_array(array, rng):
    """Return an array with another element, shape or type."""
    kind = rng.choice(["element", "shape", "shape", "type", "strings"])
    if kind == "element" and array.size and array.dtype in (np.int64, np.float32):
        array = array.copy()
        array.flat[rng.randrange(array.size)] = rng.choice(INTEGERS if array.dtype == np.int64 else FLOATS)
        return array
    if kind == "type" and array.dtype != object:
        with np.errstate(all="ignore"):
            return array.real.astype(rng.choice(TYPES))
    if kind == "strings":
        return np.full(array.shape, "text", object)
    shapes = [
        (),
        (0,),
        (1,),
        (array.size + 1,),
        array.shape[1:],
        array.shape[:-1],
        (*array.shape, 1),
        (2, *array.shape),
    ]
    return np.resize(array, rng.choice(shapes)) if array.size else array


def damage_constant(model, rng):
    if model.graph.initializer:
        tensor = rng.choice(model.graph.initializer)
        array = damaged_array(onnx.numpy_helper.to_array(tensor), rng)
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def damage_attribute(model, rng):
    attributes = [attribute for node in nodes_of(model.graph) for attribute in node.attribute]
    if not attributes:
        return
    attribute = rng.choice(attributes)
    if attribute.type == attribute.INT:
        attribute.i = rng.choice(INTEGERS)
    elif attribute.type == attribute.FLOAT:
        attribute.f = rng.choice(FLOATS)
    elif attribute.type == attribute.INTS:
        items, number = list(attribute.ints), rng.choice(INTEGERS)
        attribute.ints[:] = rng.choice([[], items[1:], [*items, number], [number, *items[1:]]])
    elif attribute.type == attribute.TENSOR:
        array = damaged_array(onnx.numpy_helper.to_array(attribute.t), rng)
        attribute.t.CopyFrom(onnx.numpy_helper.from_array(array))


def add_attribute(model, rng):
    node = rng.choice(model.graph.node)
    present = {attribute.name for attribute in node.attribute}
    missing = [(name, value) for name, value in ATTRIBUTES.get(node.op_type, {}).items() if name not in present]
    if missing:
        node.attribute.append(onnx.helper.make_attribute(*rng.choice(missing)))


def damage_input(model, rng):
    """Without a known shape, shape analysis cannot find the node invalid before a rule sees it."""
    if not model.graph.input or not model.graph.input[0].type.HasField("tensor_type"):
        return
    tensor = model.graph.input[0].type.tensor_type
    kind = rng.choice(["no rank", "no rank", "scalar", "more axes", "empty"])
    if kind == "no rank":
        tensor.ClearField("shape")
    elif kind == "scalar":
        del tensor.shape.dim[:]
    elif kind == "more axes":
        tensor.shape.dim.add(dim_value=2)
    elif tensor.shape.dim:
        rng.choice(tensor.shape.dim).dim_value = 0


def fold(model):
    """Return the names of the rules that applied. Constant folding would spend the time in onnxruntime."""
    rewrite = ModelRewrite(decode(LazyProto(model)))
    apply_rules(rewrite, STANDARD_RULES.without({"constant_folding"}))
    return set(rewrite.record.hits)


def fold_damaged(graph, arguments, seed):
    rng = random.Random(seed)
    model = parse(graph, **arguments)
    for _ in range(rng.randint(1, 3)):
        rng.choice([damage_constant, damage_constant, damage_attribute, add_attribute, damage_input])(model, rng)
    try:
        return fold(model)
    except TracefoldError:  # The model is refused as a whole.
        return set()


@pytest.mark.parametrize("seed", range(8))
def test_no_rule_raises_on_damaged_rule_cases(seed):
    applied = set()
    for index, (_, _, graph, arguments) in enumerate(ROWS):
        applied |= fold_damaged(graph, arguments, seed * len(ROWS) + index)
    assert len(applied) > len(STANDARD_RULES.names()) // 2, "the damage keeps the graphs from reaching the rules"


X = "(float[] x) => (float[] y)"
CONV = X + "{ c = Conv(x, w, bias) y = Mul(c, k) }"


@pytest.mark.parametrize(
    ("rule", "graph", "arguments"),
    [
        ("fuse_channelwise", CONV, {"w": (4, 4, 1, 1), "bias": (3,), "k": 2.0}),
        ("fuse_channelwise", X + "{ c = Conv<kernel_shape=[1]>(x, w) y = Mul(c, k) }", {"w": (4,), "k": 2.0}),
        ("fuse_channelwise", X + "{ c = ConvTranspose<group=3>(x, w) y = Mul(c, k) }", {"w": (4, 4, 1, 1), "k": 2.0}),
        ("concat_constants", X + "{ y = Concat<axis=0>(x, a, b) }", {"a": (2, 3), "b": (0, 5)}),
        ("concat_constants", X + "{ y = Concat<axis=4>(x, a, b) }", {"a": (2, 3), "b": (2, 3)}),
        ("idle_transpose", "(float x) => (float[] y) { y = Transpose<perm=[1,0]>(x) }", {}),
    ],
)
def test_a_rule_declines_what_shape_analysis_lets_through(rule, graph, arguments):
    assert rule not in fold(parse(graph, **arguments))
