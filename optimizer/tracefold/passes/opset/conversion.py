"""Converts a model to another opset, for --opset and for training.

onnx's version converter does most of it. Nodes that it does not know, or whose meaning it changes, are set aside in
a domain that it skips, and go through `translations` afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx.version_converter

from tracefold.errors import TracefoldError, brief
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Node
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.query import describe
from tracefold.ir.semantics import OLDEST_OPSET
from tracefold.passes.opset.older_forms import put_into_older_form
from tracefold.passes.opset.translations import Translation, translation_of
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.editor import Editor
from tracefold.shapes.facts import Op, UnknownError
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights import markers

TRANSLATED_FROM = 18  # the opset that translations are written in
_ASIDE = "tracefold.aside"


def converted(model: Model, target: int) -> Model:
    """Return the model at another opset. The given model is changed, and must not be used again."""
    inline_functions(model)
    if model.functions:
        raise _refusal(model, target, "its functions are too large or too deeply nested")
    _set_aside(model, [node for node in all_nodes(model.graph) if _is_beyond_standard(node, model.opset)])
    if model.opset < OLDEST_OPSET:
        model = _by_onnx(model, OLDEST_OPSET)
    opset = model.opset
    standard = [node for node in all_nodes(model.graph) if not node.domain]
    if opset < TRANSLATED_FROM <= target:
        _set_aside(model, [node for node in standard if translation_of(node, opset)])
    elif target < opset:
        for node in standard:
            _require_op(model, node, target)
        shapes = ShapeAnalysis(model).infer_all()
        _set_aside(model, [node for node in standard if put_into_older_form(shapes, node, target)])
    model = _by_onnx(model, target)
    _take_back(model, opset if opset < TRANSLATED_FROM <= target else None)
    return model


def _refusal(model: Model, target: int, reason: str) -> TracefoldError:
    cause = f"cannot be converted from opset {model.opset} to {target}: {reason}"
    return TracefoldError(cause, file=model.label, hint=f"Export it at opset {target}.")


def _require_op(model: Model, node: Node, target: int) -> None:
    if not onnx.defs.has(node.op_type, target):
        raise _refusal(model, target, f"that has no {node.op_type}, which {describe(node)} needs")


def inline_functions(model: Model) -> None:
    """Inline all functions at the model's opset. onnxruntime reads a body at that, whichever the function names."""
    for function in model.functions.values():
        function.graph.opset_imports[""] = model.opset
    inline_all(model)


def _is_beyond_standard(node: Node, opset: int) -> bool:
    """Return whether a node is onnxruntime's own op in the default domain, such as SimplifiedLayerNormalization."""
    return not node.domain and not onnx.defs.has(node.op_type, opset)


def _set_aside(model: Model, nodes: list[Node]) -> None:
    """Move nodes into a domain that onnx's converter skips."""
    model.opsets[_ASIDE] = 1
    for node in nodes:
        node.domain = _ASIDE
        node.proto = None


def _take_back(model: Model, opset: int | None) -> None:
    """Return the nodes that were set aside to the default domain, with the meaning that they had at `opset`.

    Without one, they stay as they are.
    """
    del model.opsets[_ASIDE]
    imports = model.header.opset_import
    del imports[[entry.domain for entry in imports].index(_ASIDE)]
    nodes = list(all_nodes(model.graph))
    aside = {node for node in nodes if node.domain == _ASIDE}
    if not aside:
        return
    for node in aside:
        node.domain = ""
        node.proto = None
    if opset is None:
        return
    shapes = ShapeAnalysis(model)
    for node in nodes:
        translation = translation_of(node, opset)
        if node in aside and translation is not None:
            _translate(shapes, Op(node, opset, shapes.__getitem__, shapes.constant), translation)
        else:
            shapes.infer(node)


def _translate(shapes: ShapeAnalysis, op: Op, translation: Translation) -> None:
    b = Editor(shapes)
    try:
        results = translation(op, b)
        if results is None:
            shapes.infer(op.node)
        else:
            b.substitute(op.node, results)
    except (UnknownError, ValueError, IndexError) as error:
        cause = f"the {op.type} that gives {op.out.name!r} cannot be converted from opset {op.opset}"
        raise TracefoldError(cause, file=shapes.model.label, hint=f"Export it at opset {shapes.opset}.") from error


def _by_onnx(model: Model, target: int) -> Model:
    lazy = encode(model)
    proto, graph = lazy.proto, lazy.proto.graph
    withheld = _withhold_from_converter(lazy)
    # onnxruntime's tools may leave its domain out of the imports, which the converter does not allow.
    opsets = {node.domain: 1 for node in all_nodes(model.graph)} | model.opsets
    try:
        graph.CopyFrom(_converted_graph(graph, opsets, target))
    except Exception as error:  # C++ exceptions of many classes
        raise _refusal(model, target, brief(str(error).rpartition("failed: ")[2])) from error
    for name in ("input", "output", "value_info"):  # The converter writes shapes that may be wrong.
        graph.ClearField(name)
    graph.MergeFrom(withheld)
    proto.ir_version = max(proto.ir_version, _ir_version_for(target))
    del proto.opset_import[:]
    proto.opset_import.extend(_imports(model.opsets | {"": target}))
    return decode(LazyProto(proto, lazy.payloads, lazy.external), model.label)


def _withhold_from_converter(lazy: LazyProto) -> onnx.GraphProto:
    """Turn large and sparse weights into inputs, so that the converter does not read them.

    Return those weights and the graph's original declarations, to be merged back afterwards.
    """
    graph = lazy.proto.graph
    withheld = onnx.GraphProto(
        sparse_initializer=graph.sparse_initializer, input=graph.input, output=graph.output, value_info=graph.value_info
    )
    small: list[onnx.TensorProto] = []
    for tensor in graph.initializer:
        if markers.is_marker(tensor.raw_data):
            withheld.initializer.append(tensor)
        else:
            small.append(tensor)
    inputs = {info.name for info in graph.input}
    graph.input.extend(info for info in _weight_declarations(withheld) if info.name not in inputs)
    for name in ("initializer", "sparse_initializer", "value_info"):
        graph.ClearField(name)
    graph.initializer.extend(small)
    return withheld


def _weight_declarations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    for tensor in graph.initializer:
        yield onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
    for sparse in graph.sparse_initializer:
        yield onnx.helper.make_tensor_value_info(sparse.values.name, sparse.values.data_type, sparse.dims)


def _ir_version_for(opset: int) -> int:
    """Return the IR version that an opset needs, and at least 4, before which every weight had to be an input."""
    return max(onnx.helper.find_min_ir_version_for(_imports({"": opset}), ignore_unknown=True), 4)


def _imports(opsets: dict[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]


def _converted_graph(graph: onnx.GraphProto, opsets: dict[str, int], target: int) -> onnx.GraphProto:
    """Return a graph as onnx's converter gives it. A subgraph gets the outer values that it reads as inputs."""
    proto = onnx.ModelProto(
        ir_version=max(_ir_version_for(target), _ir_version_for(opsets[""])), opset_import=_imports(opsets), graph=graph
    )
    proto.graph.input.extend(onnx.ValueInfoProto(name=name) for name in _outer_names(graph))
    converted = onnx.version_converter.convert_version(proto, target).graph
    del converted.input[len(graph.input) :]
    _convert_skipped_subgraphs(converted, opsets, target)
    return converted


def _convert_skipped_subgraphs(graph: onnx.GraphProto, opsets: dict[str, int], target: int) -> None:
    """Convert the subgraphs of nodes in other domains, which onnx's converter does not look into."""
    for node in graph.node:
        for inner in _subgraphs(node):
            if node.domain in ("", "ai.onnx"):
                _convert_skipped_subgraphs(inner, opsets, target)
            else:
                inner.CopyFrom(_converted_graph(inner, opsets, target))


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _outer_names(graph: onnx.GraphProto) -> list[str]:
    own = {"", *(info.name for info in graph.input), *(tensor.name for tensor in graph.initializer)}
    read: set[str] = set()
    for node in graph.node:
        own.update(node.output)
        read.update(node.input, *map(_outer_names, _subgraphs(node)))
    return sorted(read - own)
