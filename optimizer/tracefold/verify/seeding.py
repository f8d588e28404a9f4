"""Gives the random nodes of two models equal seeds, in copies."""

from __future__ import annotations

import onnx

from tracefold.ir.attributes import make_attribute
from tracefold.ir.edit import remove_dead
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Node
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import OpSemantics
from tracefold.ir.traits import RANDOM
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import LazyProto


def may_be_random(model: onnx.ModelProto) -> bool:
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for nodes in bodies:
        for node in nodes:
            if node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2):
                return True
            bodies += [attribute.g.node for attribute in node.attribute if attribute.HasField("g")]
    return False


def seed_alike(first: LazyProto, second: LazyProto) -> tuple[LazyProto, LazyProto] | None:
    """Return seeded copies, or None if nothing needs a seed. Nodes that cannot be paired stay unseeded."""
    a, b = decode(first), decode(second)
    ours, theirs = _unseeded(a), _unseeded(b)
    if not ours and not theirs:
        return None
    pairs = pair_nodes(ours, theirs)
    if pairs is not None:
        seeds = {node: index + 1 for index, node in enumerate(ours)}  # Distinct, so that a merge would show.
        for node, seed in seeds.items():
            _set_seed(node, seed)
        for node, counterpart in pairs.items():
            _set_seed(node, seeds[counterpart])
    return encode(a), encode(b)


def _unseeded(model: Model) -> list[Node]:
    inline_all(model)
    semantics = OpSemantics(model)
    remove_dead(model, semantics, model.graph)
    nodes = (node for root in model.roots() for node in all_nodes(root))
    return [node for node in nodes if semantics.is_random(node) and "seed" not in node.attributes]


def pair_nodes(ours: list[Node], theirs: list[Node]) -> dict[Node, Node] | None:
    """Return our node for each of theirs: by the output's name, the node's name, or order. None if some lack one."""
    pairs: dict[Node, Node] = {}
    for by_output in (True, False):
        groups: dict[tuple[str, object], tuple[list[Node], list[Node]]] = {}
        paired = {*pairs, *pairs.values()}
        for side, nodes in enumerate((ours, theirs)):
            for node in nodes:
                if node not in paired and (name := node.outputs[0].name if by_output else node.name):
                    groups.setdefault((node.op_type, name), ([], []))[side].append(node)
        pairs |= {new[0]: old[0] for old, new in groups.values() if len(old) == len(new) == 1}
    paired = {*pairs, *pairs.values()}
    old, new = ([node for node in nodes if node not in paired] for nodes in (ours, theirs))
    if [node.op_type for node in old] == [node.op_type for node in new]:
        return pairs | dict(zip(new, old, strict=True))
    return None if new else pairs


def _set_seed(node: Node, seed: int) -> None:
    node.set_attribute(make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
