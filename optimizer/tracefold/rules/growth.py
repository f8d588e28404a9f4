"""Keeps a fusion from leaving more nodes than it found."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile, islice

import numpy as np

from tracefold.ir.attributes import attribute_key
from tracefold.ir.edit import detach
from tracefold.ir.graph import Node, Value
from tracefold.rewrite.budget import released
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import require
from tracefold.shapes.dims import InvalidNodeError, static
from tracefold.shapes.facts import Op, UnknownError, known

Replacement = dict[Value, Value]
_MOST_LAYERS = 12  # that are tried with one layer, so that the work grows linearly


def without_growth(op: Op, b: Rewrite, fuse: Callable[[Op, Rewrite], Replacement]) -> Replacement:
    """Return a fusion's replacement, and decline if it adds more nodes than it removes.

    The first layer adds what all will share, such as a padded mask. So it is fused in one rewrite with as many later
    layers as make up for that.
    """
    replacement = _with_shared_nodes(b, fuse(op, b))
    growth, others = _growth(b, replacement), _later_layers(op, b)
    while growth > 0:
        other, built = known(next(others, None)), len(b.nodes)
        with suppress(UnknownError, InvalidNodeError):
            more = fuse(other, b)
            require(b.queue.precedes(_producers(b, replacement)[-1], _producers(b, more)[0]))
            both = _with_shared_nodes(b, replacement | more)
            if (less := _growth(b, both)) < growth:
                replacement, growth, built = both, less, len(b.nodes)
        b.discard(keep=built)
    return replacement


def _growth(b: Rewrite, replacement: Replacement) -> int:
    return len(b.nodes) - len(released(b.shapes.semantics, replacement, set(replacement.values())).nodes)


def _later_layers(op: Op, b: Rewrite) -> Iterator[Op]:
    nodes = dropwhile(lambda node: node is not op.node, known(op.node.graph))
    alike = (node for node in nodes if node.op_type == op.type)
    yield from filter(None, map(b.view, islice(alike, 1, 1 + _MOST_LAYERS)))


def _producers(b: Rewrite, replacement: Replacement) -> list[Node]:
    return sorted((known(old.producer) for old in replacement), key=b.queue.position.__getitem__)


def _with_shared_nodes(b: Rewrite, replacement: Replacement) -> Replacement:
    """Take back each new node whose results can be had without it."""
    first = _producers(b, replacement)[0]
    kept: dict[Hashable, Node] = {}
    for node in b.nodes:
        key = b.size_vectors.key_of(node) or _computation(b, node)
        stand_ins = kept[key].outputs if key in kept else _known_results(b, node, key, first)
        if not stand_ins:
            kept[key] = node
            continue
        for ours, theirs in zip(node.outputs, stand_ins, strict=True):
            ours.redirect_to(theirs)
            replacement = {old: theirs if new is ours else new for old, new in replacement.items()}
        detach(node)
    b.nodes = list(kept.values())
    return replacement


def _known_results(b: Rewrite, node: Node, key: Hashable, first: Node) -> Sequence[Value]:
    """Return a constant if a node gives static sizes, or the outputs of a node before `first` that does the same."""
    facts = b.shapes[node.outputs[0]]
    if (sizes := static(facts.values)) is not None:
        return [b.const(np.reshape(sizes, known(static(facts.shape))), facts.dtype.numpy())]
    readers = (each for value in node.inputs if value and value.weight is None for each in value.readers())
    earlier = (each for each in readers if each in b.queue.position and b.queue.precedes(each, first))
    twin = b.size_vectors.visible(key, first) or next((each for each in earlier if _computation(b, each) == key), None)
    return twin.outputs if twin else ()


def _computation(b: Rewrite, node: Node) -> Hashable:
    """Return a key that is equal for nodes that compute the same, even from two copies of a small constant."""
    weights = [b.shapes.constant(value) if value else None for value in node.inputs]
    inputs = (w.sample() if w and w.is_own_sample else value for w, value in zip(weights, node.inputs, strict=True))
    return node.op_type, node.domain, len(node.outputs), attribute_key(node), *inputs
