"""Puts two low-rank factors beside each matrix and kernel for --lora, and merges them into it after training."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracefold.errors import TracefoldError, present
from tracefold.events import Changed, Event, Note
from tracefold.ir.attributes import attr
from tracefold.ir.edit import remove_dead, remove_node, take_over
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_graphs, all_nodes
from tracefold.ir.numbering import Numbering
from tracefold.ir.query import before_identities, matches, require_matches
from tracefold.ir.semantics import OpSemantics
from tracefold.options import listed
from tracefold.options.training import TrainingOptions
from tracefold.passes.ties import TieOptions
from tracefold.passes.ties.insertion import copied_events, each_alone, insert_constants
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import FLOATS, PLAIN
from tracefold.training.parameters.duplicates import find_duplicates, is_table, merge_duplicates
from tracefold.training.parameters.names import WeightNames
from tracefold.training.parameters.ties import tied_readers
from tracefold.training.parameters.weights import weights_among
from tracefold.training.tuning import head
from tracefold.training.tuning.layers import scaled_product
from tracefold.variants.base.products import (
    Product,
    add_beside,
    add_factors,
    is_matrix_or_kernel,
    matrix_dims,
    products,
)
from tracefold.weights.weight import Weight

FIRST, SECOND = ".lora_a", ".lora_b"


class QuantizedFactorsKept(Note):
    matrices: list[str]
    template = "the factors of {matrices} stay beside those matrices, which are quantized"


class _Layer(NamedTuple):
    """A stored matrix or kernel, with the shape in which it is multiplied by."""

    matrix: Value
    dims: tuple[int, ...]
    products: list[Product]


def add_adapters(program: Program, options: TrainingOptions, ties: TieOptions) -> list[Event]:
    model, tied = program.model, listed(ties.keep_tied)
    tables = set() if options.legacy_run else _merge_duplicates(model, tied if ties.insert_constants else ["*"])
    events: list[Event] = []
    if ties.insert_constants is not False:  # Each copy of a matrix gets factors of its own.
        numbering, grouping = Numbering(model), each_alone if ties.insert_constants else tied_readers
        shared = [value for value in _float_matrices(model) if not value.is_graph_input and value not in tables]
        copies = insert_constants(ShapeAnalysis(model).infer_all(), numbering, shared, tied, grouping)
        events += copied_events(copies, numbering, "train")
    b = Builder(ShapeAnalysis(model).infer_all())
    layers = _targeted([layer for layer in _layers(model) if layer.matrix not in tables], options, model.label)
    for layer in layers:
        if layer.matrix.name + FIRST not in model.graph.initializers:  # Those of an earlier run go on training.
            _add_factors(b, layer, options)
    return [*events, Changed("matrices given factors", len(layers))]


def _merge_duplicates(model: Model, patterns: Sequence[str]) -> set[Value]:
    """Merge the matching duplicate matrices, so that they share factors. Return those of tables, which stay."""
    tables: set[Value] = set()
    for duplicates in find_duplicates(model, _float_matrices(model)):
        if not any(matches(value.name, patterns) for value in duplicates.values):
            continue
        if is_table(duplicates.original):
            tables.update(map(before_identities, duplicates.values))
        else:
            merge_duplicates(model, duplicates)
            remove_dead(model, OpSemantics(model), model.graph)
    return tables


def _stored_tensors(model: Model) -> list[Value]:
    stored = [value for graph in all_graphs(model.graph) for value in graph.initializers.values()]
    stored += [node.outputs[0] for node in all_nodes(model.graph) if node.op_type == "Constant"]
    return [value for value in stored if value.weight and len(value.weight.dims) > 1 and not is_factor(value)]


def _float_matrices(model: Model) -> list[Value]:
    floats = [value for value in _stored_tensors(model) if present(value.weight).dtype in FLOATS & PLAIN]
    weights = weights_among(model, floats)
    return [value for value in weights if is_matrix_or_kernel(present(value.weight).dims, _float_products(value))]


def _layers(model: Model) -> Iterator[_Layer]:
    """Yield the matrices that can get factors. A tied embedding is left out, as a merge would change its table."""
    weights = set(_float_matrices(model))
    for matrix in _stored_tensors(model):
        dims = present(matrix.weight).dims
        found = _float_products(matrix) if matrix in weights else _quantized_products(matrix)
        if not found or matrix.name == head.WEIGHT:
            continue
        node = found[0].node
        if node.op_type == "MatMulNBits":
            yield _Layer(matrix, (attr(node, "K"), attr(node, "N")), found)
        elif is_matrix_or_kernel(dims, found) and len({each.is_transposed for each in found}) == 1:
            yield _Layer(matrix, matrix_dims(dims)[:: -1 if found[0].is_transposed else 1], found)


def _float_products(matrix: Value) -> list[Product]:
    found = products(matrix, may_be_input=True) or []
    return [] if any(each.node.op_type == "Gather" for each in found) else found


def _quantized_products(matrix: Value) -> list[Product]:
    found = []
    for node, index in matrix.uses():
        use = (node.op_type, index)
        if use == ("DequantizeLinear", 0):
            found += _float_products(node.outputs[0])
        elif use == ("MatMulNBits", 1) or (use == ("MatMulInteger", 1) and _floats_around(node)):
            found.append(Product(node, 1, is_transposed=False))
    return found


def _floats_around(node: Node) -> tuple[Value, Value] | None:
    """Return the input and the result of a dynamically quantized MatMul."""
    quantizer, result = present(node.inputs[0]).producer, scaled_product(node)
    if quantizer is None or quantizer.op_type != "DynamicQuantizeLinear" or result is None:
        return None
    return present(quantizer.inputs[0]), result


def _targeted(layers: list[_Layer], options: TrainingOptions, label: str) -> list[_Layer]:
    if not layers:
        hint = "Train it without --lora; --trainable can narrow what is trained."
        raise TracefoldError("--lora found no weight that only products or convolutions read", file=label, hint=hint)
    patterns = listed(options.lora_target)
    if not patterns:
        return layers
    paths = WeightNames(layer.matrix for layer in layers)
    names = [_names_of(layer, paths) for layer in layers]
    require_matches("--lora-target", patterns, [name for each in names for name in each], "matrix", label)
    return [layer for layer, each in zip(layers, names, strict=True) if any(matches(name, patterns) for name in each)]


def _names_of(layer: _Layer, paths: WeightNames) -> list[str]:
    """Return a layer's names for --lora-target. As in PEFT, the last parts of a path, such as `query`, count too."""
    operands = [present(each.node.inputs[each.side]) for each in layer.products]
    names = [layer.matrix.name]
    for value in dict.fromkeys([layer.matrix, *operands]):
        names += paths.of(value, layer.matrix.name)
    modules = [name.removesuffix(".weight").split(".") for name in names if name.endswith(".weight")]
    return [*names, *(".".join(parts[start:]) for parts in modules for start in range(len(parts)))]


def _add_factors(b: Builder, layer: _Layer, options: TrainingOptions) -> None:
    """Add a layer's factors. The input's is drawn as in PEFT; the other is zero, so the model starts as it was."""
    (rows, columns), rank, name = layer.dims, present(options.lora), layer.matrix.name
    rng = np.random.default_rng([options.seed, *name.encode()])
    arrays = [np.zeros((rows, rank)), np.zeros((rank, columns))]
    drawn = 0 if layer.products[0].side == 1 else 1
    arrays[drawn] = rng.uniform(-1, 1, arrays[drawn].shape) / layer.dims[drawn] ** 0.5
    first_node = layer.products[0].node
    like = present(_floats_around(first_node))[0] if first_node.op_type == "MatMulInteger" else first_node.outputs[0]
    dtype = b.shapes[like].dtype.numpy() if b.shapes[like].dtype else np.float32
    first, second = (b.const(array, dtype) for array in arrays)
    first.name, second.name = b.model.fresh_name(name + FIRST), b.model.fresh_name(name + SECOND)
    b.move_into(b.model.graph)  # There every subgraph can read them.
    for product in layer.products:
        scaled = second if options.lora_scale == 1 else b.Mul(second, options.lora_scale)
        if product.node.op_type == "MatMulInteger":
            given, result = present(_floats_around(product.node))
            add_beside(b, result, b.MatMul(b.MatMul(given, first), scaled))
        else:
            add_factors(b, product, first, scaled, present(layer.matrix.weight).dims)


def is_factor(value: Value) -> bool:
    return value.name.endswith((FIRST, SECOND))


def merge_adapters(model: Model, scale: float) -> list[Note]:
    """Add the product of its factors to each float matrix. Return notes on those that stay."""
    stored = {value.name: value for node in all_nodes(model.graph) for value in node.inputs if value and value.weight}
    stored |= model.graph.initializers
    kept = []
    for name in [name.removesuffix(FIRST) for name in stored if name.endswith(FIRST)]:
        matrix, first, second = stored.get(name), stored[name + FIRST], stored[name + SECOND]
        found = _float_products(matrix) if matrix and present(matrix.weight).dtype in FLOATS else []
        if matrix is None or not found:
            kept.append(name)
            continue
        change = scale * (present(first.weight).numpy().astype(np.float64) @ present(second.weight).numpy())
        old = present(matrix.weight).numpy()
        merged = old + (change.T if found[0].is_transposed else change).reshape(old.shape)
        matrix.weight = Weight.from_array(merged.astype(old.dtype), model.spill)
        for product in found:
            _remove_sum(model, product.node.outputs[0])
    remove_dead(model, OpSemantics(model), model.graph)
    return [QuantizedFactorsKept(kept)] if kept else []


def _remove_sum(model: Model, result: Value) -> None:
    [add] = result.readers()
    add.outputs[0].redirect_to(result)
    take_over(model, add.outputs[0], result)
    remove_node(add)
