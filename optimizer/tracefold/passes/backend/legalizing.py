"""The passes that keep a program within a backend's dialect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import onnx.inliner

from tracefold.backends import Dialect
from tracefold.errors import TracefoldError, brief
from tracefold.events import Changed, Event
from tracefold.ir.model import Model, all_nodes
from tracefold.passes.cleanup.shapes import declare_as_inferred, declare_inner_values
from tracefold.passes.folding.portability import disable_rules_for
from tracefold.passes.opset.conversion import converted, inline_functions
from tracefold.program.passes import Pass
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import read_type
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode


def legalize_for(program: Program, dialect: Dialect, fold: Pass | None) -> Iterator[Event]:
    """Raise the opset, spell out the ops that the backend lacks, and declare shapes, as far as a dialect asks."""
    if 0 < program.model.opset < dialect.oldest_opset:
        _replace_model(program, converted(program.model, dialect.oldest_opset))
        yield Changed("opset", dialect.oldest_opset)
    if dialect.lacks and program.model.functions:
        inline_functions(program.model)
        _replace_model(program, program.model)
    if lacking := [
        node for node in all_nodes(program.model.graph) if not node.domain and node.op_type in dialect.lacks
    ]:
        for value in {value for node in lacking for value in (*node.inputs, *node.outputs) if value and value.name}:
            if not value.is_graph_input and not value.is_graph_output:  # An op's body depends on these types.
                declare_as_inferred(program.shapes(), value)
        _replace_model(program, _spelled_out(program.model, {node.op_type for node in lacking}))
        yield Changed("ops spelled out", len(lacking))
        if fold is not None:
            disable_rules_for(program, dialect.lacks)
            yield from fold.run(program)
    if dialect.needs_shapes:
        yield from declare_inner_values(program)
        for value in program.model.graph.outputs:
            if read_type(program.model.declared[value].type).shape is None:
                declare_as_inferred(program.shapes(), value)


def _replace_model(program: Program, model: Model) -> None:
    program.model = model
    program.analyses.pop(ShapeAnalysis, None)


def _spelled_out(model: Model, ops: set[str]) -> Model:
    """Return a model with the bodies that the standard defines in place of some ops."""
    lazy = encode(model)
    try:
        proto = onnx.inliner.inline_selected_functions(
            lazy.proto, [("", op) for op in ops], inline_schema_functions=True
        )
    except Exception as error:  # C++ exceptions of many classes
        cause = f"the backend lacks {', '.join(sorted(ops))}, which cannot be spelled out: {brief(error)}"
        raise TracefoldError(cause, file=model.label) from error
    return decode(replace(lazy, proto=proto), model.label)
