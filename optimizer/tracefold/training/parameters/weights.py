"""Tells weights from the other float constants: masks, epsilons, scales, tables and statistics."""

from __future__ import annotations

import re

from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.shapes import families
from tracefold.shapes.facts import FLOATS, PLAIN
from tracefold.training.autodiff.flow import data_inputs
from tracefold.training.parameters.lookalikes import (
    is_mask,
    is_neutral_affine,
    is_open_mask,
    is_rotary_table,
    makes_angles,
    normalizes_input,
)
from tracefold.training.parameters.quantization import quantization_scales

_ANY = range(64)
# Inputs where a float constant is a weight, whatever it holds.
_WEIGHT_INPUTS = {
    **dict.fromkeys(["MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "DeformConv"], _ANY),
    **dict.fromkeys([*families.NORMALIZATIONS, "PRelu"], (1, 2)),
    **dict.fromkeys(["Gather", "GatherElements", "GatherND"], (0,)),
    **dict.fromkeys(["RNN", "GRU", "LSTM"], (1, 2, 3, 7)),
    "Attention": (0, 1, 2),
}
# Ops that take weights and other constants alike, so that a constant's name and contents have to decide.
_MIXED = families.names("Add Sub Mul Div Sum Mean Concat Loop Scan")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# Inputs that steer an op. No weight gets to its layer through them.
_STEERING_INPUTS = {
    **dict.fromkeys(["Pow", "Clip", "Pad", "Resize", "Upsample", "Dropout", "DequantizeLinear"], _ANY[1:]),
    **dict.fromkeys(["Sin", "Cos", "Range", "OneHot"], _ANY),
    "BatchNormalization": families.STATISTICS,
}
_WEIGHT_NAME = re.compile(r"(weight|bias|kernel|gamma|beta)(:\d+)?$", re.IGNORECASE)
_OTHER_NAME = re.compile(r"(^|[^a-z])(mean|std|var|variance|eps|epsilon|freqs?|cos|sin)([^a-z]|$)", re.IGNORECASE)
_MADE_UP_NAME = re.compile(r"val_\d+|.*running_(mean|var)")  # what PyTorch calls a stand-in, or merges it with
_TRAINABLE = FLOATS & PLAIN  # An .npz file has to hold them.


def float_constants(model: Model, output: Value) -> list[Value]:
    """Return the float constants whose contents reach `output`."""
    nodes = ancestors([output], inputs=data_inputs)
    operands = dict.fromkeys([*(value for node in all_nodes(nodes) for value in data_inputs(node)), output])
    return [
        value
        for value in operands
        if (weight := value.weight) and weight.dtype in _TRAINABLE and weight.size and value not in model.pinned
    ]


def weights_among(model: Model, candidates: list[Value]) -> list[Value]:
    """Return the candidates that are used as weights, directly or through nodes that only constants feed."""
    nodes = list(all_nodes(model.graph))
    from_data = {v for node in nodes for v in data_inputs(node) if v.is_graph_input and v.weight is None}
    for node in nodes:
        if not from_data.isdisjoint(data_inputs(node)):
            from_data.update(node.outputs)

    scales = quantization_scales(nodes)
    sure: set[Value] = set()  # values in a weight's place
    direct: set[Value] = set()  # those of them that no arithmetic lies behind
    maybe: set[Value] = set(model.graph.outputs)
    for node in reversed(nodes):
        op_type, is_layer = "" if node.domain else node.op_type, not from_data.isdisjoint(node.outputs)
        data = data_inputs(node)
        for index, value in enumerate(node.inputs):
            if value is None or value in from_data or value not in data or index in _STEERING_INPUTS.get(op_type, ()):
                continue
            if value in scales:
                continue
            if not is_layer:
                for kind in (sure, maybe, *[direct] * (op_type not in families.BROADCASTING)):
                    if not kind.isdisjoint(node.outputs):
                        kind.add(value)
            elif (index in _WEIGHT_INPUTS.get(op_type, ()) and not makes_angles(node)) or _is_bias(node, value):
                sure.add(value)
                direct.add(value)
            elif node.domain or (op_type in _MIXED and not normalizes_input(node) and not makes_angles(node)):
                maybe.add(value)

    # An exporter that stores weights as initializers uses Constant nodes for everything else.
    has_initializers = any(value.producer is None and value in sure for value in candidates)

    def is_weight(value: Value) -> bool:
        weight, name = value.weight, value.name
        assert weight is not None
        made_up = has_initializers if value.producer is not None else _MADE_UP_NAME.fullmatch(name)
        if made_up and is_neutral_affine(value, weight):
            return False
        if value in direct and (weight.dims or value.producer is None):
            return value.producer is None or weight.size > 1 or not has_initializers
        if value not in sure and value not in maybe:
            return False
        if _WEIGHT_NAME.search(name):
            return not is_mask(weight, name)
        if weight.size == 1 or _OTHER_NAME.search(name) or (has_initializers and value.producer is not None):
            return False
        return not (is_mask(weight, name) or is_open_mask(value, weight) or is_rotary_table(weight))

    return [value for value in candidates if is_weight(value)]


def _is_bias(node: Node, value: Value) -> bool:
    """A vector added to a product. With more axes it could be a mask on attention scores."""
    weight = value.weight
    if (
        node.op_type != "Add"
        or weight is None
        or len(weight.dims) != 1
        or weight.dtype not in _TRAINABLE
        or is_mask(weight, value.name)
    ):
        return False
    producers = (operand.producer for operand in node.inputs if operand is not None)
    follows_product = any(producer is not None and producer.op_type in _PRODUCTS for producer in producers)
    return follows_product and not _OTHER_NAME.search(value.name)
