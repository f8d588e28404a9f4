"""A model at a glance: its opsets, its interface, its ops, and where its bytes are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tracefold.errors import printable
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_values
from tracefold.shapes.text import type_text
from tracefold.storage.annotations import annotation_bytes
from tracefold.storage.contents import op_counts
from tracefold.storage.encode import encode
from tracefold.weights.weight import Weight

_MOST_WEIGHTS, _MOST_DEFAULTS = 5, 8


def summary(model: Model) -> Iterator[str]:
    header, graph = model.header, model.graph
    yield printable(model.label)
    yield printable(f"  producer: {header.producer_name or 'unknown'} {header.producer_version}".rstrip())
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opsets.items())
    yield printable(f"  opsets: {opsets} (IR version {header.ir_version})")
    defaults = [value for value in graph.inputs if value.is_initializer]
    yield from _section("inputs", _interface(model, [value for value in graph.inputs if not value.is_initializer]))
    yield from _section(f"inputs with a default ({len(defaults):,})", _interface(model, defaults[:_MOST_DEFAULTS]))
    yield from _section("outputs", _interface(model, graph.outputs))
    counts = Counter(op_counts(encode(model)))
    yield from _section(f"ops ({counts.total():,})", [(op, f"{count:,}") for op, count in counts.most_common()])
    yield from _bytes(model)


def _interface(model: Model, values: Sequence[Value]) -> list[tuple[str, str]]:
    return [(value.name, type_text(model.declared[value].type)) for value in values]


def weights_by_size(model: Model) -> list[tuple[str, Weight]]:
    weights = [(value.name, value.weight) for root in model.roots() for value in all_values(root) if value.weight]
    return sorted(weights, key=lambda each: -each[1].stored_bytes)


def byte_parts(model: Model) -> Counter[str]:
    """Return how many of a model's bytes are weights of each type, annotations, and the graph."""
    lazy, parts = encode(model), Counter[str]()
    for _, weight in weights_by_size(model):
        parts[f"{weight.dtype.name.lower()} weights"] += weight.stored_bytes
    parts["doc strings and metadata"] = annotation_bytes(lazy.proto)
    parts["graph"] = lazy.size() - parts.total()
    return parts


def _bytes(model: Model) -> Iterator[str]:
    parts = byte_parts(model)
    total = parts.total()
    rows = [(part, f"{size:,} ({size / total:.0%})") for part, size in parts.most_common() if size > 0]
    yield from _section(f"bytes ({total:,})", rows)
    largest = weights_by_size(model)[:_MOST_WEIGHTS]
    rows = [(name, f"{weight.stored_bytes:,} {list(weight.dims)}") for name, weight in largest]
    yield from _section("largest weights", rows)


def _section(title: str, rows: Sequence[tuple[str, str]]) -> Iterator[str]:
    if rows:
        yield f"  {title}:"
    width = max((len(printable(name)) for name, _ in rows), default=0)
    for name, text in rows:
        yield f"    {printable(name):<{width}}  {printable(text)}"
