"""The graph keeps producers, readers and owners true through any edits."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import parse
from tracefold.ir.edit import remove_node, take_over
from tracefold.ir.graph import AttributeType, Graph, Node, Value
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.datatypes import DataType

PLACES = st.integers(0, 99)
EDITS = st.lists(st.tuples(st.sampled_from(["insert", "remove", "redirect", "replace", "move"]), PLACES, PLACES))


@given(EDITS)
def test_edits_agree_with_a_plain_list(edits):
    values = [Value("x")]
    graph, nodes = Graph(values), []
    for edit, i, j in edits:
        a, b = values[i % len(values)], values[j % len(values)]
        if edit == "insert" or not nodes:
            place, node = i % (len(nodes) + 1), Node("Sum", [a, b, a], [Value()])
            graph.insert_before([*nodes, None][place], [node])
            nodes.insert(place, node)
            values += node.outputs
        elif edit == "remove":
            remove_node(nodes.pop(i % len(nodes)))
        elif edit == "redirect":
            a.redirect_to(b)
        elif edit == "replace":
            nodes[i % len(nodes)].replace_input(j % 3, b)
        else:
            nodes.append(nodes.pop(i % len(nodes)))
            graph.extend(nodes[-1:])
    assert (list(graph), list(reversed(graph)), len(graph)) == (nodes, nodes[::-1], len(nodes))
    for value in values:
        uses = {(node, index) for node in nodes for index, read in enumerate(node.inputs) if read is value}
        assert (set(value.uses()), value.use_count) == (uses, len(uses))
        assert set(value.readers()) == {node for node, _ in uses}


def test_nodes_may_be_removed_while_the_graph_is_walked():
    nodes = [Node("Neg", [], [Value()]) for _ in range(5)]
    graph, seen = Graph(nodes=nodes), []
    for node in graph:
        seen.append(node)
        if node is nodes[1]:
            remove_node(node)
            remove_node(nodes[2])
    assert seen == [*nodes[:2], *nodes[3:]]


def test_a_value_takes_over_every_place_of_an_output():
    model = decode(LazyProto(parse("(float[2] x) => (float[2] y, float[2] y) { y = Neg(c) }", c=(2,))))
    old, new = model.graph.outputs[0], model.graph.initializers["c"]
    take_over(model, old, new)
    assert (model.graph.outputs, model.graph.initializers) == ([new, new], {"y": new})
    assert (old.is_graph_output, new.is_graph_output) == (False, True)


@pytest.mark.parametrize(
    ("ours", "theirs"), [(DataType, onnx.TensorProto.DataType), (AttributeType, onnx.AttributeProto.AttributeType)]
)
def test_the_enums_are_those_of_onnx(ours, theirs):
    assert dict(theirs.items()).items() <= {member.name: member.value for member in ours}.items()


@pytest.mark.parametrize("number", onnx.helper.get_all_tensor_dtypes())
def test_each_type_has_the_numpy_type_that_onnx_gives_it(number):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
    assert (DataType(number).numpy(), DataType.from_numpy(dtype)) == (dtype, number)


@pytest.mark.parametrize("dtype", sorted(set(DataType) - {DataType.UNDEFINED, DataType.STRING}), ids=str)
def test_each_type_has_the_width_that_onnx_stores_it_in(dtype):
    eight = onnx.numpy_helper.from_array(np.zeros(8, dtype.numpy()))
    assert dtype.bitwidth == len(eight.raw_data)
