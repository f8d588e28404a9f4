"""Folds a model with a set of rules."""

from __future__ import annotations

import onnx

from tracefold.rewrite.driver import apply_rules
from tracefold.rewrite.rule import RuleSet
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type


def fold(rewrite: ModelRewrite, rules: RuleSet) -> ShapeAnalysis:
    """Fold a model in place, and return the facts of its main graph."""
    shapes = apply_rules(rewrite, rules)
    _forget_stale_shapes(shapes)
    return shapes


def _forget_stale_shapes(shapes: ShapeAnalysis) -> None:
    """Declare inner values as inferred where their sizes do not follow from the inputs. IREE needs the ranks."""
    model = shapes.model
    for value, info in list(model.declared.items()):
        inferred = shapes[value].shape
        if inferred is None or value.is_graph_input or value.is_graph_output:
            continue
        declared = read_type(info.type).shape
        if declared is None:
            if value.is_initializer:  # onnx's inference would trust this declaration over the tensor's own shape.
                del model.declared[value]
            continue
        pairs = zip(declared, inferred, strict=False)
        if len(declared) != len(inferred) or any(isinstance(size, int) and size != real for size, real in pairs):
            proven = onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, shapes.as_declared(inferred))
            model.edit_declaration(value).type.CopyFrom(proven)
