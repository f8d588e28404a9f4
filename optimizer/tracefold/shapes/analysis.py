"""Infers facts node by node, starting from the model's inputs. Shapes declared further in are never trusted.

The onnx-shape-inference package does this with sympy, and takes as long for one pass over a large graph
as a whole run of tracefold does.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tracefold.ir.attributes import attr, attribute_key
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.query import constant
from tracefold.ir.semantics import OpSemantics, OpSignature
from tracefold.shapes import dims
from tracefold.shapes.demands import DEMANDS, equal_sizes, unmet_demand
from tracefold.shapes.dims import Dim, MismatchError, Sym
from tracefold.shapes.equalities import Equalities
from tracefold.shapes.facts import TRACKED, Facts, Op, UnknownError, facts_of_weight, normal_axis
from tracefold.shapes.fallback import Declared, infer_with_onnx, read_type
from tracefold.shapes.rules import RULES, Rule
from tracefold.shapes.values import infer_values
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

Sizes = Sequence[Dim | None] | None
_NOTHING = Facts()
_MOST_AXES = 32
_WITH_BODIES = ("If", "Loop", "Scan")
MOST_ROUNDS = 4  # of learning equal sizes. Each may make the next possible, and costs a pass over the graph.


class Conflict(NamedTuple):
    """A node that every run reaches, and that cannot take the sizes that it gets."""

    node: Node
    reason: str


class ShapeAnalysis:
    """The facts of one root graph and its subgraphs."""

    def __init__(self, model: Model, root: Graph | None = None, opaque: Collection[str] = ()) -> None:
        """The contents of what the `opaque` ops give are taken to be unknown."""
        self.model = model
        self.opaque = opaque
        self.root = model.graph if root is None else root
        self.semantics = OpSemantics(model, self.root)
        self.opset = self.semantics.opset
        self.owners: dict[Graph, Node] = {}
        self._names: dict[Dim, str] = {}
        self._equalities = Equalities()
        self._mismatches: dict[Node, str] = {}
        self._facts: dict[Value, Facts] = {}
        self._unknowns: dict[tuple[Value, int], Sym] = {}
        self._invalid: set[Node] = set()
        self._answers: dict[Hashable, list[Facts]] = {}
        for node in all_nodes(self.root):
            self.adopt(node)

    def adopt(self, node: Node) -> None:
        for graph in node.subgraphs:
            self.owners[graph] = node

    def infer_all(self) -> ShapeAnalysis:
        self._infer_each()
        for _ in range(MOST_ROUNDS):
            if not self.learn_equalities():
                break
            self._infer_each()
        return self

    def _infer_each(self) -> None:
        for node in all_nodes(self.root):
            self.infer(node)

    def _always_run(self) -> list[Node]:
        """Return the nodes that no run can avoid: not those in subgraphs or functions, nor dead ones."""
        if self.root is not self.model.graph:
            return []
        if all(any(value.use_count for value in node.outputs) for node in self.root):
            return list(self.root)
        live = set(ancestors(self.root.outputs))
        return [node for node in self.root if node in live]

    def learn_equalities(self) -> list[Value]:
        """Equate the sizes that the model cannot run without being equal. Return the values whose facts changed."""
        before = len(self._equalities)
        for node in self._always_run():
            if node.op_type in DEMANDS and (op := self.op(node)):
                for a, b in equal_sizes(op):
                    self._equalities.equate(a, b)
        if len(self._equalities) == before:
            return []
        self._answers.clear()
        changed = {value: new for value, old in self._facts.items() if (new := self._simplified(old)) != old}
        self._facts.update(changed)
        return list(changed)

    def _simplified(self, facts: Facts) -> Facts:
        simplify = self._equalities.simplify
        if facts.shape is not None:
            facts = facts._replace(shape=tuple(map(simplify, facts.shape)))
        if facts.values is not None:
            facts = facts._replace(values=tuple(None if item is None else simplify(item) for item in facts.values))
        return facts

    def find_conflict(self) -> Conflict | None:
        """Return the first node at which the model is sure to fail, going by what has been inferred."""
        for node in self._always_run():
            reason = self._mismatches.get(node)
            if reason is None and node.op_type in DEMANDS and (op := self.op(node)):
                reason = unmet_demand(op)
            if reason is not None:
                return Conflict(node, reason)
        return None

    def __getitem__(self, value: Value) -> Facts:
        facts = self._facts.get(value)
        if facts is None:
            facts = self._facts[value] = self._leaf(value)
        return facts

    def __setitem__(self, value: Value, facts: Facts) -> None:
        self._facts[value] = facts

    def constant(self, value: Value) -> Weight | None:
        return constant(self.model, value)

    def op(self, node: Node | None) -> Op | None:
        """Return a view of a node if it is a valid op of the default domain."""
        if node is None or node.domain or node in self._invalid or self.semantics.signature(node) is None:
            return None
        return Op(node, self.opset, self.__getitem__, self.constant)

    def declared(self, value: Value) -> Declared:
        info = self.model.declared.get(value)
        return Declared() if info is None else read_type(info.type)

    def axis_name(self, size: Dim) -> str | None:
        """Return the declared name of an input axis, or of a broadcast of input axes that all bear one name."""
        names = {self._names.get(part) for part in dims.broadcast_parts(size)}
        return names.pop() if len(names) == 1 else None

    def _leaf(self, value: Value) -> Facts:
        weight = value.weight
        if not value.is_graph_input:
            if value in self.model.sparse:
                sparse = self.model.sparse[value]
                return Facts(DataType(sparse.values.data_type), tuple(sparse.dims))
            return _NOTHING if weight is None else facts_of_weight(weight, value not in self.model.pinned)
        declared = self.declared(value)
        sizes: Sizes = None
        if value.graph is self.model.graph and declared.shape is not None:
            sizes = [self._axis(size, declared.shape) for size in declared.shape]
            if weight is not None and not _fits(weight.dims, declared.shape):
                sizes = None
        elif value.graph in self.owners:
            sizes = self._body_input(value, self.owners[value.graph], declared)
        elif value.graph is not self.model.graph:
            return _NOTHING  # A function may be called with any types.
        return self._complete(value, declared.dtype, sizes, declared.container)

    def _axis(self, size: int | str | None, shape: Sequence[int | str | None]) -> Dim | None:
        """Nothing makes axes of one name equal when a model runs, so each is an unknown of its own."""
        if not isinstance(size, str):
            return size
        if shape.count(size) > 1:
            return None
        axis = dims.unknown(size)
        self._names[axis] = size
        return axis

    def _body_input(self, value: Value, owner: Node, declared: Declared) -> Sizes:
        assert value.graph is not None
        index, op = list(value.graph.inputs).index(value), self.op(owner)
        if op is not None and op.type == "Loop" and index == 0 and declared.shape == ():
            return ()
        if op is None or op.type != "Scan" or self.opset < 9:
            return None  # What a Loop carries may change shape on every trip.
        try:
            sizes, scanned = list(op.shape(index)), index - (len(owner.inputs) - op.attr("num_scan_inputs"))
            if scanned >= 0:
                axes = op.attr("scan_input_axes")
                del sizes[normal_axis(axes[scanned] if axes else 0, len(sizes))]
        except (UnknownError, ValueError, IndexError):
            return None
        return sizes

    def _complete(self, value: Value, dtype: DataType, sizes: Sizes, container: bytes | None = None) -> Facts:
        """Give each unknown size a symbol, the same one whenever the value is inferred again."""
        if sizes is None or len(sizes) > _MOST_AXES:
            return Facts(dtype, None, None, container)
        shape = []
        for axis, size in enumerate(sizes):
            if size is None or not (0 <= size < 2**63 if isinstance(size, int) else dims.is_tractable(size)):
                size = self._unknowns.get((value, axis)) or self._unknowns.setdefault((value, axis), dims.unknown())
            shape.append(self._equalities.simplify(size))
        return Facts(dtype, tuple(shape), None, container)

    def infer(self, node: Node) -> bool:
        """Infer a node's outputs from its inputs. Return whether anything about them changed."""
        results = self._outputs(node)
        changed = False
        for index, value in enumerate(node.outputs):
            facts = results[index] if index < len(results) else _NOTHING
            if facts.dtype == DataType.UNDEFINED and facts.container is None and self.root is self.model.graph:
                declared = self.declared(value)  # Types, unlike shapes, are checked when a model loads.
                facts = Facts(declared.dtype, facts.shape, None, declared.container)
            if node.op_type in self.opaque:
                facts = facts._replace(values=None)
            if facts != self._facts.get(value):
                self._facts[value] = facts
                changed = True
        return changed

    def _outputs(self, node: Node) -> list[Facts]:
        found = self.semantics.signature(node)
        if found is None:
            return []
        if node.op_type == "Constant":
            return [self._leaf(node.outputs[0])]
        if node.op_type == "Identity":
            assert node.inputs[0] is not None
            return [self[node.inputs[0]]]
        if node.op_type in _WITH_BODIES:
            return self._control_flow(node)
        rule = None if node.domain else RULES.get(node.op_type)
        if rule is None:
            op = Op(node, self.opset, self.__getitem__, self.constant)
            return [] if node.subgraphs else self._from_onnx(op)
        # Layers repeat, and nodes are visited again, so most questions have been asked before.
        operands = [None if value is None else self[value] for value in node.inputs]
        question = (node.op_type, len(node.outputs), attribute_key(node), *operands)
        results = self._answers.get(question)
        if results is None:
            results, is_general = self._by_rule(node, rule, found)
            if is_general:
                self._answers[question] = results
        return results

    def _by_rule(self, node: Node, rule: Rule, found: OpSignature) -> tuple[list[Facts], bool]:
        """Also return whether the answer rests on the inputs' facts alone: no constant read, and no size made up."""
        looked_up: list[Value] = []

        def constant_of(value: Value) -> Weight | None:
            looked_up.append(value)
            return self.constant(value)

        op = Op(node, self.opset, self.__getitem__, constant_of)
        try:
            shapes: Sequence[Sizes] = rule(op)
        except NotImplementedError:
            return self._from_onnx(op), False
        except UnknownError:
            shapes = ()
        except (ValueError, IndexError) as error:
            self._invalid.add(node)
            if isinstance(error, MismatchError):
                self._mismatches[node] = str(error)
            shapes = ()
        results = [
            self._complete(value, self._dtype(op, found, index), shapes[index] if index < len(shapes) else None)
            for index, value in enumerate(node.outputs)
        ]
        dtype, shape, _, _ = results[0]
        if dtype in TRACKED and len(results) == 1 and shape is not None:
            results = [Facts(dtype, shape, infer_values(op, dtype, shape))]
        made_up = any(facts.shape != tuple(sizes or ()) for facts, sizes in zip(results, shapes, strict=False))
        return results, not (looked_up or made_up or node in self._invalid)

    def _dtype(self, op: Op, found: OpSignature, index: int) -> DataType:
        if op.type == "Cast":
            return DataType(op.attr("to")) if 0 <= op.attr("to") <= max(DataType) else DataType.UNDEFINED
        if op.type == "ConstantOfShape":
            return DataType.FLOAT if op.attr("value") is None else DataType(op.attr("value").dtype)
        source = found.output_types[min(index, len(found.output_types) - 1)]
        if isinstance(source, DataType):
            return source
        value = None if source is None else op.get(source)
        return DataType.UNDEFINED if value is None else self[value].dtype

    def _from_onnx(self, op: Op) -> list[Facts]:
        results = infer_with_onnx(op, self.semantics.opsets[op.node.domain])
        return [
            self._complete(value, declared.dtype, sizes, declared.container)
            for value, (declared, sizes) in zip(op.node.outputs, results, strict=False)
        ]

    def _control_flow(self, node: Node) -> list[Facts]:
        if node.op_type == "If":
            pairs = zip(node.outputs, *(graph.outputs for graph in node.subgraphs), strict=False)
            return [self._either(value, self[a], self[b]) for value, a, b in pairs]
        results = attr(node, "body").outputs[node.op_type == "Loop" :]
        facts = [Facts(self[value].dtype, container=self[value].container) for value in results]
        op = self.op(node)
        if op is not None and op.type == "Scan" and self.opset >= 9 and not op.attr("scan_output_axes"):
            states = len(node.inputs) - op.attr("num_scan_inputs")
            for index, (value, inner) in enumerate(zip(node.outputs, results, strict=False)):
                try:
                    steps = op.shape(states)[(op.attr("scan_input_axes") or [0])[0]]
                    sizes = op.shape(index) if index < states else (steps, *op.shape(inner))
                except (UnknownError, IndexError):
                    continue
                # Sizes that arise inside the body mean nothing outside it.
                outer = {size for given in op.inputs for size in self[given].shape or ()}
                kept = [size if isinstance(size, int) or size in outer else None for size in sizes]
                facts[index] = self._complete(value, facts[index].dtype, kept)
        return facts

    def _either(self, value: Value, a: Facts, b: Facts) -> Facts:
        sizes: Sizes = None
        if a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape):
            sizes = [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]
        if a.container != b.container:
            return _NOTHING
        return self._complete(value, a.dtype, sizes, a.container)


def _fits(sizes: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(sizes) == len(declared) and all(
        not isinstance(want, int) or want == size for size, want in zip(sizes, declared, strict=True)
    )
