"""A root graph under rewriting: the queue of nodes to visit, and the one way to change the graph."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

import onnx_ir as ir

from tracefold.graph.clone import inherit_notes
from tracefold.graph.edit import add_initializer, is_unused, redirect, remove_node, take_over
from tracefold.graph.numbering import Numbering
from tracefold.graph.query import name_of, reads, use_count
from tracefold.graph.schemas import QUANTIZERS
from tracefold.graph.shapes.facts import FLOATS, DataType
from tracefold.graph.shapes.infer import Shapes
from tracefold.passes import runnable
from tracefold.passes.float16 import Float16Change
from tracefold.passes.ledger import Ledger, Released, constant_bytes, name_bytes, released, respelling_bytes
from tracefold.passes.rewrite import Rewrite
from tracefold.storage.model import Model, all_graphs, all_nodes, subgraphs

# Positions sort in execution order. A node put before (5, inf) gets (5, n, inf), so none ever has to move.
Position = tuple[float, ...]
_FEW_READERS, _WIDE = 8, 64


@dataclass
class Settings:
    pool: bool = False
    max_growth: int = 4096
    skip_ops: frozenset[str] = frozenset()
    skip_rules: frozenset[str] = frozenset()


@dataclass
class Tally:
    hits: Counter[str] = field(default_factory=Counter)
    left: dict[ir.Node, str] = field(default_factory=dict)  # constant nodes that were not folded, and why


class Workspace:
    def __init__(
        self,
        model: Model,
        root: ir.Graph,
        settings: Settings,
        ledger: Ledger,
        tally: Tally,
        numbering: Numbering | None,
    ) -> None:
        self.model, self.root, self.settings = model, root, settings
        self.ledger, self.tally, self.numbering = ledger, tally, numbering
        self.shapes = Shapes(model, root, settings.skip_ops)
        self.standard = self.shapes.standard
        self.build = Rewrite(self.shapes, settings.skip_ops, settings.pool)
        self.position: dict[ir.Node, Position] = {node: (i, math.inf) for i, node in enumerate(all_nodes(root))}
        self.new_constants = [value for graph in all_graphs(root) for value in graph.initializers.values()]
        self._unseen = [(position, node) for node, position in reversed(self.position.items())]  # the first last
        self._heap: list[tuple[Position, ir.Node]] = []  # of nodes that were queued again, or are new
        self._queued = dict.fromkeys(self.position, True)
        self._serial = count()
        self.held_back: dict[ir.Node, None] = {}  # nodes kept for their float16 neighbours' sake, which may yet change
        self.refusal = ""  # why `replace` last refused a change
        quantizers = [position for node, position in self.position.items() if node.op_type in QUANTIZERS]
        self._last_quantizer = max(quantizers, default=())
        output_types = {self.shapes.declared(value).dtype for value in model.graph.outputs}
        self._widest_output = max((dtype.bitwidth for dtype in output_types & FLOATS), default=0)

    def enabled(self, rule: str) -> bool:
        return rule not in self.settings.skip_rules

    def pop(self) -> tuple[ir.Node, bool] | None:
        """Return the earliest queued node that is still in the graph, and whether anything near it has changed."""
        heap, unseen = self._heap, self._unseen
        while heap or unseen:
            _, node = heapq.heappop(heap) if heap and (not unseen or heap[0] < unseen[-1]) else unseen.pop()
            if node in self._queued:
                return node, self._queued.pop(node)
        return None

    def push(self, node: ir.Node, disturbed: bool = True) -> None:
        if node in self._queued:
            self._queued[node] |= disturbed
        elif node in self.position:
            self._queued[node] = disturbed
            # A wide node waits for all the others, or each change to one of its inputs would cost a visit.
            position = self.position[node]
            heapq.heappush(self._heap, ((math.inf, *position) if len(node.inputs) > _WIDE else position, node))

    def push_readers(self, value: ir.Value, levels: int = 1) -> None:
        """Queue the nodes that read a value and, with more levels, their readers."""
        if value.is_graph_output() and value.graph in self.shapes.owners:
            self.push(self.shapes.owners[value.graph])
        for node, _ in value.uses():
            self.push(node)
            graph = node.graph
            while graph is not value.graph and graph in self.shapes.owners:
                self.push(self.shapes.owners[graph])
                graph = self.shapes.owners[graph].graph
            for output in node.outputs if levels > 1 else ():
                if use_count(output) <= _FEW_READERS:
                    self.push_readers(output, levels - 1)

    def encloses(self, outer: ir.Graph | None, graph: ir.Graph | None) -> bool:
        while graph is not outer and graph in self.shapes.owners:
            graph = self.shapes.owners[graph].graph
        return graph is outer

    def holds(self, constant: ir.Value) -> bool:
        """Return whether a constant is still stored, and not in a subgraph that has gone."""
        return constant.is_initializer() and self.encloses(self.root, constant.graph)

    def precedes(self, first: ir.Node, second: ir.Node) -> bool:
        """Return whether `second` can read what `first` gives."""
        return self.position[first] < self.position[second] and self.encloses(first.graph, second.graph)

    def may_round(self, node: ir.Node, dtype: ir.DataType) -> bool:
        """A quantizer turns one last bit into a whole step, and a wider output would show it as an error."""
        if dtype not in FLOATS or dtype.bitwidth < self._widest_output:
            return False
        return self.position[node] > self._last_quantizer

    def replace(self, rule: str, replacements: Mapping[ir.Value, ir.Value], must_shrink: bool = False) -> bool:
        """Put what `build` holds into the graph in place of some values, unless that would do harm."""
        build = self.build
        fresh = {*build.constants, *(value for node in build.nodes for value in node.outputs)}
        plan, renamed = self._with_outputs_kept(replacements, fresh)
        going = released(self.standard, plan, set(plan.values()))
        if not plan or (must_shrink and _weight(build.nodes) >= _weight(going.nodes)):
            build.discard()
            return False
        growth = self.ledger.cost(build.nodes, build.constants) - going.bytes
        for old, new in plan.items():
            if old in renamed:
                growth += respelling_bytes(new, old) + name_bytes(old) - name_bytes(new)
            else:
                growth += respelling_bytes(old, new)
        self.refusal = self._objection(plan, going, growth)
        if self.refusal:
            build.discard()
            return False
        self.ledger.growth += growth
        self.tally.hits[rule] += 1
        self._insert(plan)
        for old, new in plan.items():
            self.push_readers(old, levels=2)
            redirect(old, new)
            if old in renamed:
                take_over(self.model, old, new)
            if self.numbering is not None:
                self.numbering.hand_over(old, new)
            if use_count(new) <= _FEW_READERS:  # Its readers have new company.
                self.push_readers(new)
        self.remove(going)
        return True

    def _objection(self, plan: Mapping[ir.Value, ir.Value], going: Released, growth: int) -> str:
        """Return why a change may not be made, or nothing."""
        build, shapes = self.build, self.shapes
        if not self.ledger.affords(growth):
            return "it would grow the file past the limit"
        for node in build.nodes:
            if node not in build.copies and not runnable.can_run(shapes, node, going.nodes):
                return f"onnxruntime could not run the {node.op_type} that it needs"
        for old, new in plan.items():
            weight = shapes.constant(new)
            if weight is not None and runnable.fails_as_constant(shapes, old, weight):
                return "onnxruntime would not load a node that reads the result"
        if self._keeps_float16(going) and Float16Change(shapes, going.nodes, set(build.nodes)).may_move_rounding():
            self.held_back.update(going.nodes)
            return "it would round to float16 where onnxruntime does not"
        return ""

    def _keeps_float16(self, going: Released) -> bool:
        """Return whether float16 values must be rounded in the same places after some nodes go."""
        if any(node.op_type == "If" for node in going.nodes):
            return False  # The branch that is never taken may not load once the sizes around it are folded.
        return not all(self.may_round(node, DataType.FLOAT16) for node in going.nodes)

    def merge(self, rule: str, old: ir.Value, new: ir.Value) -> None:
        """`replace` for one constant that is no output. Exporters write small ones by the thousand."""
        growth = respelling_bytes(old, new) - constant_bytes(old)
        if self.ledger.affords(growth) and old.graph is not None:
            self.ledger.growth += growth
            self.tally.hits[rule] += 1
            if len(self._queued) < len(self.position):
                self.push_readers(old, levels=2)
            redirect(old, new)
            del old.graph.initializers[name_of(old)]

    def _with_outputs_kept(
        self, replacements: Mapping[ir.Value, ir.Value], fresh: set[ir.Value]
    ) -> tuple[dict[ir.Value, ir.Value], set[ir.Value]]:
        """Return the replacements as they can be made, and the old values whose names pass to the new."""
        plan: dict[ir.Value, ir.Value] = {}
        renamed, named = set(), set()
        for old, new in replacements.items():
            free = new not in named and not (new.is_graph_output() or new.is_graph_input())
            free = free and new not in self.model.pinned and new not in self.model.sparse
            if old.is_graph_output() and not (free and (new in fresh or new.graph is old.graph)):
                producer = old.producer()
                if producer is not None and producer.op_type == "Identity" and producer.inputs[0] is new:
                    continue
                new = self.build.Identity(new)
            elif not old.is_graph_output() and not (free and new in fresh):
                plan[old] = new
                continue
            plan[old] = new
            renamed.add(old)
            named.add(new)
        return plan, renamed

    def _insert(self, plan: Mapping[ir.Value, ir.Value]) -> None:
        build = self.build
        producers = [node for old in plan if (node := old.producer()) is not None]
        if not producers:
            return
        anchor = min(producers, key=self.position.__getitem__)
        assert anchor.graph is not None
        for old, new in plan.items():
            home = old.graph if new in build.constants else None
            if home is not None and not new.is_initializer():
                add_initializer(self.model, home, new)
        for value in build.constants:
            if not value.is_initializer():
                add_initializer(self.model, anchor.graph, value)
        self.new_constants += build.constants
        if build.nodes:
            anchor.graph.insert_before(anchor, build.nodes)
            if not build.nodes[-1].name and build.nodes[-1] not in self.model.node_protos:
                build.nodes[-1].name = anchor.name
                inherit_notes(self.model, self.model.node_protos.get(anchor), build.nodes[-1])
        for node in all_nodes(build.nodes):
            self.position[node] = (*self.position[anchor][:-1], next(self._serial), math.inf)
            self.shapes.adopt(node)
            self.new_constants += [value for graph in subgraphs(node) for value in graph.initializers.values()]
            self.push(node)
        build.nodes, build.constants = [], []

    def forget(self, node: ir.Node) -> None:
        self.position.pop(node, None)
        self._queued.pop(node, None)
        self.build.derived.pop(node, None)

    def remove(self, going: Released) -> None:
        operands = dict.fromkeys(value for node in going.nodes for value in reads(node))
        for node in going.nodes:
            for inner in all_nodes([node]):
                self.forget(inner)
            remove_node(node)
        for value in going.constants:
            if value.graph is not None and value.is_initializer():
                del value.graph.initializers[name_of(value)]
        for value in operands:
            if 0 < use_count(value) <= 2:  # A rule may have been waiting for its node to be the only reader.
                self.push_readers(value, levels=2)
            if use_count(value) == 0 and (producer := value.producer()) is not None:
                self.push(producer)

    def remove_if_dead(self, node: ir.Node) -> bool:
        if not (is_unused(self.model, node) and self.enabled("dead_code") and self.standard.is_removable(node)):
            return False
        self.drop(node.outputs)
        self.tally.hits["dead_code"] += node not in self.position
        return node not in self.position

    def drop(self, unused: Iterable[ir.Value]) -> None:
        going = released(self.standard, unused)
        if self._keeps_float16(going) and Float16Change(self.shapes, going.nodes, ()).may_affect_neighbours():
            self.held_back.update(going.nodes)
            return
        self.ledger.growth -= going.bytes
        self.remove(going)


def _weight(nodes: Iterable[ir.Node]) -> tuple[int, int]:
    counts = [len(node.inputs) for node in nodes]
    return len(counts), sum(counts)
