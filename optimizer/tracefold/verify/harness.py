"""Runs a graph that was put together for a check, with any of its values as outputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tracefold.ir.edit import make_input
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model
from tracefold.ir.order import ancestors
from tracefold.ir.query import reads
from tracefold.runtime import sandbox
from tracefold.shapes.facts import PLAIN
from tracefold.storage.encode import Encoder
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile, on_disk
from tracefold.weights.weight import Weight


class Harness:
    """A model with any of its values as outputs, ready to run. It takes over the model's graph.

    Large weights become inputs, which spares writing them out and parsing them again.
    """

    def __init__(self, model: Model, outputs: Iterable[Value]) -> None:
        graph = model.graph
        computed = {value: _computed(model, value) for value in dict.fromkeys(outputs)}
        graph.set_outputs(computed.values())
        live = set(ancestors(graph.outputs, lambda node: node.graph is graph))
        read = {*graph.outputs, *(value for node in live for value in reads(node))}
        for node in graph:
            if node not in live:
                graph.unlink(node)
        fed = _feed_large_weights(model, read)
        model.header.ir_version = max(model.header.ir_version, 4)  # Before it, every weight had to be an input.
        encoder = Encoder(model)
        proto = encoder.header()
        encoder.graph(graph, proto.graph)
        self.names = {value: encoder.names[output] for value, output in computed.items()}
        self._weights = {encoder.names[value]: weight for value, weight in fed.items()}
        self._file = ModelFile(LazyProto(proto, encoder.payloads), model.label)

    @contextmanager
    def opened(self, setup: sandbox.Setup) -> Iterator[sandbox.Session]:
        size = self._file.size() + sum(weight.nbytes for weight in self._weights.values())
        with on_disk(self._file) as path, sandbox.session(path, size, setup) as session:
            session.hold(self._weights)
            yield session


def _computed(model: Model, value: Value) -> Value:
    """Return a value that can be an output. An input or a constant needs an Identity for that."""
    if value.producer is not None or value.is_graph_output:
        return value
    copy = Value(model.fresh_name("copy"))
    model.graph.extend([Node("Identity", [value], [copy])])
    return copy


def _feed_large_weights(model: Model, read: set[Value]) -> dict[Value, Weight]:
    fed = {}
    for value in list(model.graph.initializers.values()):
        weight = value.weight
        if value.is_graph_input:
            continue
        if value not in read:
            model.graph.remove_initializer(value)
        elif weight is not None and weight.dtype in PLAIN and weight.nbytes >= sandbox.LEAST_FED:
            fed[value] = weight
            make_input(model, value)
    return fed
