"""Recognizes linear layers as exporters and quantizers write them."""

from __future__ import annotations

from tracefold.autodiff.flow import data_inputs
from tracefold.errors import present
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.order import ancestors
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS

_PASSING = traits.KEEPS_ORDER | traits.QUANTIZATION | {"Cast", "Dropout"}
_ACTIVATIONS = traits.names("Softmax LogSoftmax Sigmoid Log ArgMax ZipMap")
_PRODUCTS = traits.MATRIX_PRODUCTS | traits.names("MatMulInteger QLinearMatMul QGemm MatMulNBits DynamicQuantizeMatMul")


def is_stored(value: Value | None) -> bool:
    """Return whether constants alone decide a value."""
    if value is None:
        return True
    leaves = [value, *(operand for node in ancestors([value], inputs=data_inputs) for operand in data_inputs(node))]
    return all(leaf.producer is not None or leaf.weight is not None for leaf in leaves)


def behind_final_layer(shapes: ShapeAnalysis, output: Value) -> Value | None:
    """Return what the linear layer reads that gives an output, perhaps through a Softmax."""
    node = output.producer
    while node is not None and node.inputs:
        if _is_linear(shapes, node):
            return _before_quantization(shapes, node.inputs[0])
        operand = _passed_operand(node)
        node = operand.producer if operand else None
    return None


def _passed_operand(node: Node) -> Value | None:
    if node.op_type == "ArrayFeatureExtractor" and is_stored(node.inputs[0]):  # It looks up the name of a class.
        return node.inputs[1]
    if sigmoid := sigmoid_of_two_classes(node):
        return sigmoid.inputs[0]
    if node.op_type in _PASSING | _ACTIVATIONS:
        return node.inputs[0]
    computed = [value for value in node.inputs if not is_stored(value)] if node.op_type in ("Add", "Mul") else []
    if node.op_type == "Mul":  # Only the scaling of a product of integers counts.
        return next((value for value in computed if value and _is_integer_product(value)), None)
    return computed[0] if len(computed) == 1 else None


def sigmoid_of_two_classes(node: Node | None) -> Node | None:
    """Return the Sigmoid that gives p, if a node is the Concat of 1 - p and p that ends a binary classifier."""
    if node is None or node.op_type != "Concat" or len(node.inputs) != 2:
        return None
    rest, sigmoid = (present(value).producer for value in node.inputs)
    if rest is None or sigmoid is None or (rest.op_type, sigmoid.op_type) != ("Sub", "Sigmoid"):
        return None
    one = present(rest.inputs[0]).weight
    is_rest = rest.inputs[1] is node.inputs[1] and one is not None and one.size == 1 and one.numpy() == 1
    return sigmoid if is_rest else None


def _is_integer_product(value: Value) -> bool:
    cast = value.producer
    source = cast.inputs[0] if cast is not None and cast.op_type == "Cast" else None
    return source is not None and source.producer is not None and source.producer.op_type == "MatMulInteger"


def _is_linear(shapes: ShapeAnalysis, node: Node) -> bool:
    if node.op_type == "Conv":  # over a map of one pixel
        sizes = shapes[node.inputs[0]].shape if node.inputs[0] else None
        return sizes is not None and set(sizes[2:]) == {1} and is_stored(node.inputs[1])
    matrix = 3 if node.op_type in ("QLinearMatMul", "QGemm") else 1
    return node.op_type in _PRODUCTS and not is_stored(node.inputs[0]) and is_stored(node.inputs[matrix])


def _before_quantization(shapes: ShapeAnalysis, value: Value | None) -> Value | None:
    while value is not None and value.producer is not None and shapes[value].dtype not in FLOATS:
        if value.producer.op_type not in traits.QUANTIZATION:
            return None
        value = value.producer.inputs[0]
    return value


def scaled_product(node: Node) -> Value | None:
    """Return the floats that a MatMulInteger's result is cast and scaled to."""
    value = node.outputs[0]
    for op_type in ("Cast", "Mul"):
        readers = value.readers()
        if value.use_count != 1 or [reader.op_type for reader in readers] != [op_type]:
            return None
        value = readers[0].outputs[0]
    return value
