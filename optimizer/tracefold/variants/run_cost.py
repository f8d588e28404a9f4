"""Tells when promotion will slow each run, and which flag would help."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from tracefold.errors import counted
from tracefold.events import Event, Note, Suggestion
from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.ir.query import constant
from tracefold.limits import KIB
from tracefold.program.program import Program
from tracefold.weights.weight import Weight

# The input of each op that a backend packs once, if it is a constant.
_WEIGHT_INPUTS = {
    **dict.fromkeys(traits.PRODUCTS | {"MatMulNBits"}, (1,)),
    **dict.fromkeys(traits.RECURRENT, (1, 2)),
    **dict.fromkeys(traits.QLINEAR_PRODUCTS, (3,)),
}
_ON_THE_WAY = traits.KEEPS_ELEMENTS | {"Cast", "DequantizeLinear"}
_NEVER_FOLDED = traits.QUANTIZATION | traits.RANDOM | {"ConstantOfShape", "Expand", "Tile"}
_LEAST_SLOWING = 8 * KIB  # Fewer bytes of weights are packed in no time.


class MostWeightsFed(Note):
    has_base: bool

    def __str__(self) -> str:
        text = (
            "most of the weights became inputs, which a backend cannot pack in advance, so each run may take 1.3 to "
            "1.6 times as long. If each model runs more than a few dozen times, optimize it without promotion"
        )
        return text if self.has_base else f"{text}, or pass --base for LoRA fine-tunes"


class ScalesFed(Note):
    names: list[str]
    template = (
        "quantization parameters became inputs ({names}), so onnxruntime may lose its int8 kernels there, and each run "
        "may take several times as long. Optimize each model without promotion, or quantize with "
        "QuantFormat.QOperator, whose ops take their scales as inputs"
    )


class FoldFeeds(Suggestion):
    nodes: int
    option = "fold_feeds"

    def __str__(self) -> str:
        return f"--fold-feeds would spare each run about {counted(self.nodes, 'node')}"


def is_multiplied(weight: Value) -> bool:
    """Return whether a value is the weight of a matrix product, a convolution or the like."""
    pending = [weight]
    for value in pending:
        for node, index in value.uses():
            if index in _WEIGHT_INPUTS.get(node.op_type, ()):
                return True
            if index == 0 and node.op_type in _ON_THE_WAY:
                pending.append(node.outputs[0])
    return False


def costs_of_promotion(program: Program, has_base: bool) -> Iterator[Event]:
    """Yield a warning for each way in which the feeds will slow a run, and the flag that would help."""
    model, bindings = program.model, program.bindings
    fed = {value: bindings[value.name].values[0] for value in model.graph.inputs if value.name in bindings}
    if scales := [value.name for value in fed if _is_quantization_parameter(value)]:
        yield ScalesFed(scales)
    if _is_most_of_the_weights(model, fed):
        yield MostWeightsFed(has_base)
    foldable = [value for value in fed if not bindings[value.name].is_named and _has_fixed_shape(model, value)]
    if count := _foldable_nodes(model, foldable):
        yield FoldFeeds(count)


def _has_fixed_shape(model: Model, value: Value) -> bool:
    return all(dim.HasField("dim_value") for dim in model.declared[value].type.tensor_type.shape.dim)


def _is_most_of_the_weights(model: Model, fed: Mapping[Value, Weight]) -> bool:
    """Return whether most multiplied weights are fed. The factors of --base, whose rank is dynamic, do not count."""
    promoted = sum(fed[value].nbytes for value in fed if is_multiplied(value) and _has_fixed_shape(model, value))
    if promoted <= _LEAST_SLOWING:
        return False
    stored = ((value, value.weight) for value in all_values(model.graph))
    return promoted > sum(weight.nbytes for value, weight in stored if weight and is_multiplied(value))


def _is_quantization_parameter(value: Value) -> bool:
    """Return whether it is a scale or a zero point that a backend needs as a constant to choose int8 kernels."""
    dequantizers = [node for node, index in value.uses() if index > 0 and node.op_type == "DequantizeLinear"]
    return any(_stands_for_int8_op(reader) for node in dequantizers for reader in node.outputs[0].readers())


def _stands_for_int8_op(node: Node) -> bool:
    """Return whether a backend would run the reader of a dequantized value as an int8 kernel."""
    readers = (reader for output in node.outputs for reader in output.readers())
    return node.op_type in _WEIGHT_INPUTS or any(reader.op_type == "QuantizeLinear" for reader in readers)


def _foldable_nodes(model: Model, fed: Collection[Value]) -> int:
    """Count the nodes that --fold-feeds is likely to remove."""
    decided, count = set(fed), 0

    def are_decided(values: Iterable[Value | None]) -> bool:
        given = [value for value in values if value is not None]
        return not decided.isdisjoint(given) and all(value in decided or constant(model, value) for value in given)

    for node in all_nodes(model.graph):
        if node.domain or node.subgraphs or node.op_type in _NEVER_FOLDED:
            continue
        if are_decided(node.inputs):
            decided.update(node.outputs)
            count += 1
        elif (layer := _layer_before(node)) and are_decided([*layer.inputs[1:], *node.inputs[1:]]):
            count += 1
    return count


def _layer_before(node: Node) -> Node | None:
    """Return the layer that a BatchNormalization could become part of."""
    source = node.inputs[0] if node.op_type == "BatchNormalization" and node.inputs else None
    if source is None or source.use_count != 1 or source.producer is None:
        return None
    return source.producer if source.producer.op_type in ("Conv", "ConvTranspose", "Gemm") else None
