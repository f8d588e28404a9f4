"""Keeps what belongs to one variant alone out of a program that several share."""

from __future__ import annotations

import onnx

from tracefold.events import Event
from tracefold.ir.model import all_graphs
from tracefold.program.program import Program
from tracefold.storage.contents import describe, description


def keep_only_what_is_shared(program: Program) -> list[Event]:
    """Describe the program as all its variants do, and drop the weights that nothing reads, which may differ."""
    model = program.model
    if len(program.variants) == 1 and program.variants[0].unmerged is None:
        return []
    shared = description([variant.source.lazy for variant in program.variants if not variant.is_default])
    header = onnx.GraphProto()
    header.CopyFrom(model.graph_headers[model.graph])
    describe(model.header, [shared])
    describe(header, [shared.graph])
    header.name = header.name or "main"
    model.graph_headers[model.graph] = header
    for graph in all_graphs(model.graph):
        for value in list(graph.initializers.values()):
            if not value.use_count and not value.is_graph_input and value not in model.pinned:
                graph.remove_initializer(value)
    return []
