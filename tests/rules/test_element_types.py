"""Wherever onnxruntime runs a rule's case, in any element type and opset, it runs the result, and to the same bits."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tracefold
from random_graphs import random_graph
from rule_cases import ROWS
from support import asking_for_new_ops, counts, entry, feeds_for, folded, nodes_of, ops, parse, session
from tracefold.ir.semantics import signature
from tracefold.rewrite.runnable import KERNEL_TYPES
from tracefold.rules import STANDARD_RULES
from tracefold.weights.datatypes import DataType

NAMES = [
    "FLOAT",
    "BFLOAT16",
    "FLOAT16",
    "DOUBLE",
    "INT8",
    "UINT8",
    "INT16",
    "UINT16",
    "INT32",
    "UINT32",
    "INT64",
    "UINT64",
    "BOOL",
    "STRING",
    "FLOAT8E4M3FN",
    "INT4",
]
OPSETS = [7, 9, 11, 13, 14, 18, 19, 21, 24]
# These cannot be fed from numpy, so a Cast on either side stands between them and float.
CAST_AT_THE_EDGES = {TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.INT4}


def converted(array, element):
    if element == TensorProto.STRING:
        return array.astype(str).astype(object)
    with np.errstate(all="ignore"):
        return array.astype(helper.tensor_dtype_to_np_dtype(element))


def retype(graph, element):
    """Put another element type wherever a graph has float."""
    tensors = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                tensors.append(attribute.t)
            elif attribute.HasField("g"):
                retype(attribute.g, element)
            elif attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = element
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, "f"))))
            tensors.append(node.attribute[0].t)
        if node.op_type == "SequenceEmpty":
            node.attribute.append(helper.make_attribute("dtype", element))
    for tensor in tensors:
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(converted(numpy_helper.to_array(tensor), element), tensor.name))
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type == TensorProto.FLOAT:
            info.type.tensor_type.elem_type = element


def surround(model, element, op_type, **attributes):
    """Pass the inputs and outputs of one element type through an op, and make them float."""
    graph, before, after = model.graph, [], []
    for info in graph.input:
        if info.type.tensor_type.elem_type == element:
            before.append(helper.make_node("Cast", [f"{info.name}.in"], [f"{info.name}.cast"], to=element))
            before.append(helper.make_node(op_type, [f"{info.name}.cast"], [info.name], **attributes))
            info.name += ".in"
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    for info in graph.output:
        if info.type.tensor_type.elem_type == element:
            after.append(helper.make_node(op_type, [info.name], [f"{info.name}.last"], **attributes))
            after.append(helper.make_node("Cast", [f"{info.name}.last"], [f"{info.name}.out"], to=TensorProto.FLOAT))
            info.name += ".out"
            info.type.tensor_type.elem_type = TensorProto.FLOAT
    nodes = [*before, *graph.node, *after]
    del graph.node[:]
    graph.node.extend(nodes)


def variant(graph, arguments, element, opset):
    """Return a case in another type and opset. The functions that only pad it out would not run in most types."""
    model = parse(graph, **(arguments | {"opset": opset}))
    if element not in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE):
        for node in nodes_of(model.graph):
            if node.op_type in ("Tanh", "Sin", "Cos"):
                node.op_type = "Identity"
    retype(model.graph, element)
    if element in CAST_AT_THE_EDGES:
        surround(model, element, "Cast", to=element)
    return model


def awkward(array):
    """Put the extremes of its type into an array."""
    if array.dtype.kind == "f":
        limits = np.finfo(array.dtype)
        values = [np.nan, np.inf, -np.inf, limits.max, limits.min, limits.smallest_subnormal, -limits.tiny / 3]
    elif array.dtype.kind in "iu":
        limits = np.iinfo(array.dtype)
        values = [limits.max, limits.min + 1, limits.max // 3, limits.max // 1000 + 1]
    else:
        return array
    array = array.copy()
    array.flat[: min(len(values), array.size)] = np.array(values, array.dtype)[: array.size]
    return array


def runs_of(model):
    """Return the feeds that a model runs on, each with its results."""
    feeds = list(feeds_for(model, [(3, 7, 5), (5, 3, 2)]))
    feeds[1] = {name: awkward(array) if array.ndim else array for name, array in feeds[1].items()}
    try:
        original = session(model)
        return [(feed, original.run(None, feed)) for feed in feeds]
    except Exception:  # The opset or onnxruntime lacks an op in this type, or the op meant something else then.
        return []


def check(model):
    """Return the rules that applied, having checked their result."""
    runs = runs_of(model)
    if not runs:
        return set()
    result = tracefold.optimize(model, verify=False, **asking_for_new_ops(model))
    applied, optimized = set(entry(result)["rules"]), session(result.model)
    output_types = {info.type.tensor_type.elem_type for info in model.graph.output}
    # Where the outputs are float16, a change may move the places at which onnxruntime rounds.
    if applied & STANDARD_RULES.inexact_names() or output_types == {TensorProto.FLOAT16}:
        feed, expected = runs[0]
        for want, got in zip(expected, optimized.run(None, feed), strict=True):
            scale = np.abs(want[np.isfinite(want)]).max(initial=0)
            epsilon = np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, rtol=0, atol=scale * 50 * epsilon, strict=True)
        return applied
    for feed, expected in runs:
        for want, got in zip(expected, optimized.run(None, feed), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)
    return applied


def sweep(build, opsets, rows=ROWS):
    """Check every case that a rule rewrites. Return the rules that applied, and what went wrong."""
    applied, faults = set(), []
    for rule, left, graph, arguments in rows:
        if left is None:
            continue
        for opset in {arguments.get("opset", 18), *opsets}:
            try:
                applied |= check(build(graph, arguments, opset))
            except Exception as error:
                faults.append(f"{rule} at opset {opset}: {graph}: {str(error)[:300]}")
    return applied, faults


@pytest.mark.parametrize(
    "opsets", [pytest.param([24], id="new"), pytest.param(OPSETS, id="all", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", NAMES)
def test_rules_hold_in_every_element_type(name, opsets):
    element = getattr(TensorProto, name)
    applied, faults = sweep(lambda graph, arguments, opset: variant(graph, arguments, element, opset), opsets)
    assert not faults, "\n".join(faults)
    assert len(applied) >= (25 if DataType(element) in KERNEL_TYPES["Concat"] else 2)


def test_rules_hold_in_old_opsets():
    applied, faults = sweep(lambda graph, arguments, opset: parse(graph, **(arguments | {"opset": opset})), [7, 9, 11])
    assert not faults, "\n".join(faults)
    assert len(applied) >= 50


@pytest.mark.parametrize("op_type", ["Softsign", "Identity"])
def test_float16_is_rounded_in_the_same_places_where_an_output_is_wider(op_type):
    def build(graph, arguments, opset):
        model = variant(graph, arguments, TensorProto.FLOAT16, opset)
        surround(model, TensorProto.FLOAT16, op_type)
        return model

    applied, faults = sweep(build, [], [row for row in ROWS if row[0] != "known_branch"])  # the manual's exception
    assert not faults, "\n".join(faults)
    assert len(applied) >= 10


@pytest.mark.parametrize("seed", [*range(10), 93, 157, 191])
def test_random_float16_graphs_keep_their_float_outputs(seed):
    with np.errstate(all="ignore"):
        model, feeds = random_graph(seed)
    retype(model.graph, TensorProto.FLOAT16)
    surround(model, TensorProto.FLOAT16, "Softsign")
    feed = dict(zip((info.name for info in model.graph.input), feeds[0].values(), strict=True))
    folded(model, [feed])


# For each op in the table, a graph that takes x to y.
USES = {
    **{op: f"y = {op}(x, x)" for op in ("Add", "MatMul", "Max", "Mul", "Sub")},
    **{op: f"y = {op}(x)" for op in ("Clip", "HardSigmoid", "HardSwish", "ReduceMax", "Transpose")},
    "Attention": "r = Unsqueeze(x, zero) q = Unsqueeze(r, zero) y = Attention(q, q, q)",
    "RotaryEmbedding": "c = Unsqueeze(x, zero) r = Concat<axis=2>(c, c) y = RotaryEmbedding<num_heads=1>(r, c, c)",
    "Slice": "y = Slice{cut}",
    "Pad": "y = Pad{pads}",
    "Cast": "y = Cast<to={type}>(x)",
    "Concat": "y = Concat<axis=0>(x, x)",
    "Expand": "y = Expand(x, shape)",
    "Gather": "y = Gather(x, zero)",
    "Gelu": "y = Gelu(x)",
    "Gemm": "y = Gemm(x, x, x)",
    "Identity": "y = Identity(x)",
    "LayerNormalization": "y = LayerNormalization<axis=0>(x, x)",
    "RMSNormalization": "y = RMSNormalization<axis=0>(x, x)",
    "Reshape": "y = Reshape(x, shape)",
    "SequenceConstruct": "s = SequenceConstruct(x) y = ConcatFromSequence<axis=0>(s)",
    "Shape": "s = Shape(x) y = Identity(x)",
    "Split": "y, z = Split{parts}(x)",
    "Squeeze": "y = Squeeze(x)",
    "Unsqueeze": "y = Unsqueeze{axes}",
}


@pytest.mark.parametrize("op_type", KERNEL_TYPES)
def test_onnxruntime_runs_all_that_the_table_lists(op_type):
    tried = set()
    for opset in OPSETS:
        found = signature(op_type, "", opset)
        if found is None:
            continue
        for dtype in KERNEL_TYPES[op_type]:
            if not found.accepts(0, dtype):
                continue
            body = USES[op_type].format(
                type=dtype.value,
                parts="<num_outputs=2>" if opset >= 18 else "",
                cut="(x, two_zeros, shape)" if opset >= 10 else "<starts=[0], ends=[1]>(x)",
                pads="(x, pads)" if opset >= 11 else "<pads=[0, 0, 0, 1]>(x)",
                axes="(x, zero)" if opset >= 13 else "<axes=[0]>(x)",
            )
            x = converted(np.ones((2, 2), np.float32), dtype.value)
            last = "Identity(y)" if dtype == DataType.STRING else "Cast<to=1>(y)"
            sizes = {"shape": [2, 2], "zero": [0], "two_zeros": [0, 0], "pads": [0, 0, 0, 1]}
            model = parse(f"() => (out) {{ {body} out = {last} }}", opset, x=x, **sizes)
            assert session(model).run(None, {})[0].size
            tried.add(dtype)
    assert tried == KERNEL_TYPES[op_type]


def test_a_bfloat16_fill_does_not_become_an_expand():
    graph = """() => (float[64,64] y) { f = ConstantOfShape<value=bfloat16[1] {16256}>(flat)
        r = Reshape(f, square) t = Concat<axis=0>(r, empty) y = Cast<to=1>(t) }"""
    model = parse(graph, 23, flat=[4096], square=[64, 64], empty=converted(np.ones((0, 64)), TensorProto.BFLOAT16))
    assert check(model)
    assert ops(tracefold.optimize(model).model) == counts("ConstantOfShape Reshape Cast")


def test_no_identity_is_written_for_a_sequence_before_its_schema_takes_one():
    graph = """(float[2] x) => (seq(float[2]) y, seq(float[2]) z) {
        y = SequenceConstruct(x, x) z = SequenceConstruct(x, x) }"""
    for opset, left in ((13, "SequenceConstruct*2"), (14, "SequenceConstruct Identity")):
        new = tracefold.optimize(parse(graph, opset)).model
        onnx.checker.check_model(new, full_check=True)
        assert ops(new) == counts(left)
