"""Cuts out the part of a step that computes some of its values."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tracefold.ir.edit import remove_dead, replace_with_input
from tracefold.ir.model import all_values
from tracefold.ir.semantics import OpSemantics
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto


def part_of(
    step: LazyProto, outputs: Iterable[str], given: Collection[str] = (), keeps: Collection[str] | None = None
) -> LazyProto:
    """Return the part of a step that computes `outputs`. The `given` values become inputs, and must be declared.

    With `keeps`, inputs that nothing reads any more are dropped, but for those.
    """
    model = decode(step)
    graph = model.graph
    values = {value.name: value for value in all_values(graph) if value.graph is graph}
    graph.set_outputs([values[name] for name in dict.fromkeys(outputs)])
    for name in given:
        replace_with_input(model, values[name])
    remove_dead(model, OpSemantics(model), graph)
    if keeps is not None:
        graph.set_inputs([value for value in graph.inputs if value.use_count or value.name in keeps])
    return encode(model)
