"""A model under rewriting, and the one way in which rules change its graphs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tracefold.ir.clone import inherit_notes
from tracefold.ir.edit import add_initializer, lift_constant, remove_node, take_over
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_graphs, all_nodes
from tracefold.ir.numbering import Numbering
from tracefold.ir.order import ancestors
from tracefold.ir.query import is_constant_node, reads
from tracefold.ir.traits import QUANTIZERS
from tracefold.rewrite import runnable
from tracefold.rewrite.budget import (
    Released,
    SizeBudget,
    constant_bytes,
    name_bytes,
    node_bytes,
    redirect_bytes,
    released,
)
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.duplicates import NodeIndex, WeightIndex, size_vector_key
from tracefold.rewrite.record import RewriteRecord, Site
from tracefold.rewrite.rounding import RoundingCheck
from tracefold.rewrite.worklist import FEW_READERS, Worklist
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS
from tracefold.weights.datatypes import DataType


@dataclass(frozen=True)
class Settings:
    """The options that rules and the driver obey."""

    pool: bool = False  # whether fills and broadcasts are stored
    max_growth: int = 4096
    skip_ops: frozenset[str] = frozenset()
    disabled: DisabledRewrites = field(default_factory=DisabledRewrites)


@dataclass
class ModelRewrite:
    """The state that all graphs of a model share while rules run on them."""

    model: Model
    settings: Settings = field(default_factory=Settings)
    numbering: Numbering | None = None  # A value that stands for another takes over its number.
    record: RewriteRecord = field(default_factory=RewriteRecord)
    budget: SizeBudget = field(init=False)

    def __post_init__(self) -> None:
        self.budget = SizeBudget(self.model, self.settings.max_growth)
        self.model.reserve_names()  # The verifier pairs values by their names.


class Workspace:
    """One root graph and its subgraphs under rewriting, with their facts and their worklist."""

    def __init__(self, rewrite: ModelRewrite, root: Graph) -> None:
        self.model, self.root, self.settings = rewrite.model, root, rewrite.settings
        self.budget, self.record, self._numbering = rewrite.budget, rewrite.record, rewrite.numbering
        self.shapes = ShapeAnalysis(self.model, root, self.settings.skip_ops)
        self.semantics = self.shapes.semantics
        self.queue = Worklist(root, self.shapes.owners)
        self.size_vectors = NodeIndex(self.queue, partial(size_vector_key, self.shapes))
        self.weights: WeightIndex = {}
        self.build = Rewrite(self.shapes, self.size_vectors, self.settings.skip_ops, self.settings.pool)
        self.new_constants = [value for graph in all_graphs(root) for value in graph.initializers.values()]
        self.held_back: dict[Node, None] = {}  # nodes kept for their float16 neighbours' sake, which may yet change
        self.refusal = ""  # why `replace` last refused a change
        self.is_editing = False
        quantizers = [position for node, position in self.queue.position.items() if node.op_type in QUANTIZERS]
        self._last_quantizer = max(quantizers, default=())
        output_types = {self.shapes.declared(value).dtype for value in self.model.graph.outputs}
        self._widest_output = max((dtype.bitwidth for dtype in output_types & FLOATS), default=0)

    def holds(self, constant: Value) -> bool:
        """Return whether a constant is still stored, and not in a subgraph that has gone."""
        return constant.is_initializer and self.queue.encloses(self.root, constant.graph)

    def may_round(self, node: Node, dtype: DataType) -> bool:
        """Return whether a rewrite may change how a node's result is rounded.

        It may not before a quantizer, which turns one last bit into a whole step, or where a wider output would show it
        as an error.
        """
        if dtype not in FLOATS or dtype.bitwidth < self._widest_output:
            return False
        return self.queue.position[node] > self._last_quantizer

    def constant_nodes(self) -> list[Node]:
        """Return the Constant nodes that give a dense tensor and may be changed."""
        nodes = (node for node in self.queue.position if is_constant_node(node) and node.outputs)
        return [node for node in nodes if node.outputs[0].weight and node.outputs[0] not in self.model.pinned]

    def lift_constant_nodes(self) -> None:
        """Turn Constant nodes into initializers, so that rules meet one kind of constant."""
        for node in filter(self.build.view, self.constant_nodes()):
            value = node.outputs[0]
            self.budget.growth -= node_bytes(node)
            self._forget(node)
            lift_constant(self.model, value)
            self.new_constants.append(value)
            self.budget.growth += self.budget.cost([], [value])

    def replace(self, rule: str, replacements: Mapping[Value, Value], must_shrink: bool = False) -> bool:
        """Put what `build` holds into the graph in place of some values, unless that would do harm."""
        build = self.build
        plan, renamed = self._with_outputs_kept(replacements)
        going = released(self.semantics, plan, set(plan.values()))
        if not plan or (must_shrink and _complexity(build.nodes) >= _complexity(going.nodes)):
            build.discard()
            return False
        growth = self.budget.cost(build.nodes, build.constants) - going.bytes + _renaming_bytes(plan, renamed)
        site = Site.of(rule, next(iter(plan)))
        self.refusal = self._objection(plan, going, growth) if self._allows(site) else "it failed verification"
        if self.refusal:
            build.discard()
            return False
        self.budget.growth += growth
        self.record.add(site)
        self.record.add_region(site, going.nodes, build.nodes, plan, self.shapes.text)
        if self.record.origins is not None:
            self.record.origins |= self._origins(plan, going)
        self.is_editing, made = True, build.constants
        self._insert(plan)
        self._redirect(plan, renamed)
        self._remove(going)
        self.record.computed.update((value.name, rule) for value in made)
        self.is_editing = False
        return True

    def _origins(self, plan: Mapping[Value, Value], going: Released) -> dict[Value, list[Value]]:
        """Return, for each constant that was built, those that the nodes it stands for have read."""
        replaced = {new: [old] for old, new in plan.items()}
        origins = {}
        for new in self.build.constants:
            nodes = ancestors(replaced.get(new, plan), lambda node: node in going.nodes or node in self.build.derived)
            origins[new] = [value for node in nodes for value in reads(node) if value.weight is not None]
        return origins

    def merge_constant(self, rule: str, old: Value, new: Value) -> None:
        """Replace a constant that is no output, faster than `replace`. Exporters write small ones by the thousand."""
        node, graph = old.producer, old.graph
        growth = redirect_bytes(old, new) - (node_bytes(node) if node else constant_bytes(old))
        site = Site.of(rule, old)
        if graph is None or not self.budget.affords(growth) or not self._allows(site):
            return
        self.budget.growth += growth
        if old.use_count:
            self.record.add(site)
        if self.queue.has_started:
            self.queue.push_readers(old, levels=2)
        old.redirect_to(new)
        if node is None:
            graph.remove_initializer(old)
        else:
            self._forget(node)
            remove_node(node)

    def drop(self, unused: Iterable[Value], rule: str | None = None) -> bool:
        """Remove values that nothing reads, and all that only they need. Return whether a node went."""
        going = released(self.semantics, unused)
        if self._keeps_float16(going) and RoundingCheck(self.shapes, going.nodes, ()).may_affect_neighbours():
            self.held_back.update(going.nodes)
            return False
        self.budget.growth -= going.bytes
        if rule is not None and going.nodes:
            site = Site.of(rule, next(iter(going.nodes)).outputs[0])
            self.record.add(site)
            self.record.add_region(site, going.nodes, (), {}, self.shapes.text)
        self._remove(going)
        return bool(going.nodes)

    def _allows(self, site: Site) -> bool:
        disabled = self.settings.disabled
        if self.record.count >= disabled.most_rewrites:
            return False
        return site not in disabled.sites

    def _objection(self, plan: Mapping[Value, Value], going: Released, growth: int) -> str:
        """Return why a change may not be made, or nothing."""
        build, shapes = self.build, self.shapes
        if not self.budget.affords(growth):
            return "it would grow the file past the limit"
        for node in build.nodes:
            if node not in build.copies and not runnable.can_run(shapes, node, going.nodes):
                if runnable.is_unlisted(node, going.nodes):
                    self.record.report_bug(f"a rule built a {node.op_type}, which has no row in KERNEL_TYPES")
                return f"onnxruntime could not run the {node.op_type} that it needs"
        for old, new in plan.items():
            weight = shapes.constant(new)
            if weight is not None and runnable.fails_as_constant(shapes, old, weight):
                return "onnxruntime would not load a node that reads the result"
        if self._keeps_float16(going) and RoundingCheck(shapes, going.nodes, set(build.nodes)).may_move_rounding():
            self.held_back.update(going.nodes)
            return "it would round to float16 where onnxruntime does not"
        return ""

    def _keeps_float16(self, going: Released) -> bool:
        """Return whether float16 values must be rounded in the same places after some nodes go."""
        if any(node.op_type == "If" for node in going.nodes):
            return False  # The branch that is never taken may not load once the sizes around it are folded.
        return not all(self.may_round(node, DataType.FLOAT16) for node in going.nodes)

    def _with_outputs_kept(self, replacements: Mapping[Value, Value]) -> tuple[dict[Value, Value], set[Value]]:
        """Return the replacements as they can be made, and the old values whose names pass to the new."""
        fresh = {*self.build.constants, *(value for node in self.build.nodes for value in node.outputs)}
        plan: dict[Value, Value] = {}
        renamed: set[Value] = set()
        named: set[Value] = set()
        for old, new in replacements.items():
            may_be_renamed = new not in named and not self._must_keep_name(new)
            if new.weight is not None and self._is_dynamic_output(old):  # IREE refuses an initializer for it.
                if (op := self.shapes.op(old.producer)) and op.type == "Identity" and op.constant_of(op[0]) is not None:
                    continue
                may_be_renamed = False
            if not old.is_graph_output and not (may_be_renamed and new in fresh):
                plan[old] = new
                continue
            if old.is_graph_output and not (may_be_renamed and (new in fresh or new.graph is old.graph)):
                if old.producer is not None and old.producer.op_type == "Identity" and old.producer.inputs[0] is new:
                    continue
                new = self.build.Identity(new)
            plan[old] = new
            renamed.add(old)
            named.add(new)
        return plan, renamed

    def _is_dynamic_output(self, value: Value) -> bool:
        """Return whether a value is only an output of the model, and is declared with a dynamic axis."""
        if not value.is_graph_output or value.graph is not self.model.graph or value.readers():
            return False
        return not all(isinstance(size, int) for size in self.shapes.declared(value).shape or ())

    def _must_keep_name(self, value: Value) -> bool:
        return value.is_graph_output or value.is_graph_input or value in self.model.pinned or value in self.model.sparse

    def _insert(self, plan: Mapping[Value, Value]) -> None:
        """Put each new node, in order, before the first node that is replaced and that comes after its operands."""
        build = self.build
        producers = [old.producer for old in plan if old.producer is not None]
        if not producers:
            return
        position = self.queue.position
        producers.sort(key=position.__getitem__)
        groups: dict[Node, list[Node]] = {}
        anchor = producers[0]
        for node in build.nodes:
            operands = (value.producer for value in node.inputs if value)
            ready = max((position[each] for each in operands if each in position), default=())
            if ready >= position[anchor]:
                anchor = next((each for each in producers if position[each] > ready), anchor)
            groups.setdefault(anchor, []).append(node)
        graph = anchor.graph
        assert graph is not None
        self._store_constants(plan, graph)
        if any(each.graph is not graph for each in groups):
            groups = {anchor: build.nodes}
        for anchor, nodes in groups.items():
            graph.insert_before(anchor, nodes)
            if not nodes[-1].name and nodes[-1].proto is None:
                nodes[-1].name = anchor.name
                inherit_notes(anchor, nodes[-1])
            for node in all_nodes(nodes):
                self.shapes.adopt(node)
                self.queue.add_before(anchor, node)
                self.new_constants += [value for inner in node.subgraphs for value in inner.initializers.values()]
        build.nodes, build.constants = [], []

    def _store_constants(self, plan: Mapping[Value, Value], graph: Graph) -> None:
        """Add each new constant to the graph of the value that it replaces, or else to that of the new nodes."""
        constants = self.build.constants
        for old, new in plan.items():
            if new in constants and not new.is_initializer and old.graph is not None:
                add_initializer(self.model, old.graph, new)
        for value in constants:
            if not value.is_initializer:
                add_initializer(self.model, graph, value)
        self.new_constants += constants

    def _redirect(self, plan: Mapping[Value, Value], renamed: set[Value]) -> None:
        for old, new in plan.items():
            self.queue.push_readers(old, levels=2)
            old.redirect_to(new)
            if old in renamed:
                take_over(self.model, old, new)
            if self._numbering is not None:
                self._numbering.hand_over(old, new)
            if new.use_count <= FEW_READERS:  # Its readers have new company.
                self.queue.push_readers(new)

    def _remove(self, going: Released) -> None:
        operands = dict.fromkeys(value for node in going.nodes for value in reads(node))
        for node in going.nodes:
            for inner in all_nodes([node]):
                self._forget(inner)
            remove_node(node)
        for value in going.constants:
            if value.graph is not None and value.is_initializer:
                value.graph.remove_initializer(value)
        for value in operands:
            if 0 < value.use_count <= 2:  # A rule may have been waiting for its node to be the only reader.
                self.queue.push_readers(value, levels=2)
            if value.use_count == 0 and value.producer is not None:
                self.queue.push(value.producer)

    def _forget(self, node: Node) -> None:
        self.queue.forget(node)
        self.build.derived.pop(node, None)


def _complexity(nodes: Iterable[Node]) -> tuple[int, int]:
    """Count nodes, then their inputs."""
    counts = [len(node.inputs) for node in nodes]
    return len(counts), sum(counts)


def _renaming_bytes(plan: Mapping[Value, Value], renamed: set[Value]) -> int:
    """Return how much the file grows by the names that change, since every reader spells a name out."""
    growth = 0
    for old, new in plan.items():
        if old in renamed:
            growth += redirect_bytes(new, old) + name_bytes(old) - name_bytes(new)
        else:
            growth += redirect_bytes(old, new)
    return growth
