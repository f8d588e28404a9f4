"""Infers facts node by node, starting from the model's inputs. Shapes declared further in are never trusted.

The onnx-shape-inference package does this with sympy, and takes as long for one pass over a large graph
as a whole run of tracefold does.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from tracefold.ir.attributes import attribute_key
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.query import constant
from tracefold.ir.semantics import OpSemantics, OpSignature
from tracefold.shapes import dims
from tracefold.shapes.contrib import contrib_rule
from tracefold.shapes.control_flow import CONTROL_FLOW, body_input_sizes, control_flow_outputs
from tracefold.shapes.demands import DEMANDS, equal_sizes, unmet_demand
from tracefold.shapes.dims import Dim, MismatchError, Sym
from tracefold.shapes.equalities import Equalities
from tracefold.shapes.facts import TRACKED, Facts, Op, UnknownError, facts_of_weight, known
from tracefold.shapes.fallback import Declared, OutputType, fits, infer_with_onnx, read_type
from tracefold.shapes.rules import RULES
from tracefold.shapes.text import dtype_text, facts_text
from tracefold.shapes.values import infer_values
from tracefold.weights.datatypes import DataType
from tracefold.weights.weight import Weight

Sizes = Sequence[Dim | None] | None
_NOTHING = Facts()
_MOST_AXES = 32
MOST_ROUNDS = 4  # of learning equal sizes. Each may make the next possible, and costs a pass over the graph.


class Conflict(NamedTuple):
    """A node that every run reaches, and that cannot take the sizes that it gets."""

    node: Node
    reason: str


class ShapeAnalysis:
    """The facts of one root graph and its subgraphs. The elements that the `opaque` ops give count as unknown."""

    def __init__(self, model: Model, root: Graph | None = None, opaque: Collection[str] = ()) -> None:
        self.model = model
        self.opaque = opaque
        self.root = model.graph if root is None else root
        self.semantics = OpSemantics(model, self.root)
        self.opset = self.semantics.opset
        self.owners: dict[Graph, Node] = {}
        self._axis_names: dict[Dim, str] = {}
        self._equalities = Equalities()
        self._mismatches: dict[Node, str] = {}
        self._facts: dict[Value, Facts] = {}
        self._unknowns: dict[tuple[Value, int], Sym] = {}
        self._invalid: set[Node] = set()
        self._nonzero: dict[Graph | None, set[Dim]] = {}
        self._cache: dict[Hashable, list[Facts]] = {}
        for node in all_nodes(self.root):
            self.adopt(node)

    def adopt(self, node: Node) -> None:
        """Note a node as the owner of its subgraphs."""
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
        self._cache.clear()
        changed = []
        for value, facts in self._facts.items():
            simplified = self._simplified(facts)
            if simplified != facts:
                self._facts[value] = simplified
                changed.append(value)
        return changed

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

    def contrib_op(self, node: Node) -> Op | None:
        """Return a view of a node if it is one of the ops of onnxruntime whose outputs are known."""
        if contrib_rule(node) is None or node.op_id in self.model.functions:
            return None
        return Op(node, self.opset, self.__getitem__, self.constant)

    def declared(self, value: Value) -> Declared:
        info = self.model.declared.get(value)
        if info is None:
            return Declared()
        return read_type(info.type)

    def axis_name(self, size: Dim) -> str | None:
        """Return the declared name of an input axis, or of a broadcast of input axes that all bear one name."""
        names = {self._axis_names.get(part) for part in dims.broadcast_parts(size)}
        if len(names) != 1:
            return None
        return names.pop()

    def as_declared(self, shape: dims.Shape | None) -> list[int | str | None] | None:
        """Return a shape as a model can declare it. A dynamic axis gets a name only if it is that of an input."""
        if shape is None:
            return None
        return [size if isinstance(size, int) else self.axis_name(size) for size in shape]

    def text(self, value: Value) -> str:
        """Return a value's type and shape for a reader, as far as they have been inferred. It infers nothing."""
        facts = self._facts.get(value, _NOTHING)
        if facts.container is not None or facts.shape is None:
            return facts_text(facts).removeprefix("?")
        sizes = ("?" if size is None else str(size) for size in self.as_declared(facts.shape) or ())
        return f"{dtype_text(facts.dtype)}[{','.join(sizes)}]"

    def _leaf(self, value: Value) -> Facts:
        """Return the facts of a value that is not inferred from others."""
        if value.is_graph_input:
            return self._input(value)
        if value in self.model.sparse:
            sparse = self.model.sparse[value]
            return Facts(DataType(sparse.values.data_type), tuple(sparse.dims))
        if value.weight is None:
            return _NOTHING
        return facts_of_weight(value.weight, value not in self.model.pinned)

    def _input(self, value: Value) -> Facts:
        declared = self.declared(value)
        if value.graph is self.model.graph:
            sizes = self._model_input(value, declared)
        elif value.graph in self.owners:
            sizes = self._body_input(value, value.graph, declared)
        else:
            return _NOTHING  # A function may be called with any types.
        return self._complete(value, declared.dtype, sizes, declared.container)

    def _model_input(self, value: Value, declared: Declared) -> Sizes:
        if declared.shape is None:
            return None
        if value.weight is not None and not fits(value.weight.dims, declared.shape):
            return None  # Its default contradicts its declaration.
        return [self._axis(size, declared.shape) for size in declared.shape]

    def _axis(self, size: int | str | None, shape: Sequence[int | str | None]) -> Dim | None:
        """Return the size of an input's axis.

        Nothing makes axes of one name equal when a model runs, so each is an unknown of its own.
        """
        if not isinstance(size, str):
            return size
        if shape.count(size) > 1:
            return None
        axis = dims.unknown(size)
        self._axis_names[axis] = size
        return axis

    def _body_input(self, value: Value, body: Graph, declared: Declared) -> Sizes:
        owner = self.op(self.owners[body])
        if owner is None:
            return None
        return body_input_sizes(owner, list(body.inputs).index(value), declared)

    def _complete(self, value: Value, dtype: DataType, sizes: Sizes, container: bytes | None = None) -> Facts:
        """Give each unknown size a symbol, the same one whenever the value is inferred again."""
        if sizes is None or len(sizes) > _MOST_AXES:
            return Facts(dtype, None, None, container)
        shape: list[Dim] = []
        for axis, size in enumerate(sizes):
            if isinstance(size, int) and 0 <= size < 2**63:
                shape.append(size)
                continue
            if not isinstance(size, Sym) or not dims.is_tractable(size):
                size = self._unknown(value, axis)
            shape.append(self._equalities.simplify(size))
        return Facts(dtype, tuple(shape), None, container)

    def _unknown(self, value: Value, axis: int) -> Sym:
        if (value, axis) not in self._unknowns:
            self._unknowns[value, axis] = dims.unknown()
        return self._unknowns[value, axis]

    def infer(self, node: Node) -> bool:
        """Infer a node's outputs from its inputs. Return whether anything about them changed."""
        results = self._outputs(node)
        if node.op_type == "Reshape" and node.graph in self._nonzero and (op := self.op(node)):
            results = [self._with_nonzero_targets(op, facts) for facts in results]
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
        if node.op_type == "Reshape" and node.graph is not None and (op := self.op(node)):
            self._note_nonzero(op)
        return changed

    def _with_nonzero_targets(self, reshape: Op, facts: Facts) -> Facts:
        """Give a Reshape's result the sizes that it asks for, where those cannot be the 0 that copies a size."""
        target = self[reshape[1]].values if reshape.get(1) else None
        if target is None or facts.shape is None or len(target) != len(facts.shape):
            return facts
        nonzero, shape = self._nonzero[reshape.node.graph], list(facts.shape)
        for axis, asked in enumerate(target):
            if isinstance(asked, Sym) and asked in nonzero:
                shape[axis] = asked
        return facts._replace(shape=tuple(shape))

    def _note_nonzero(self, reshape: Op) -> None:
        """Record the sizes beside a Reshape's -1, which cannot be worked out if one of them is 0."""
        target, shape = self[reshape[1]].values if reshape.get(1) else None, self[reshape.out].shape
        if target and shape and -1 in target and not reshape.attr("allowzero"):
            sizes = (size for size, asked in zip(shape, target, strict=False) if asked != -1)
            self._nonzero.setdefault(reshape.node.graph, set()).update(sizes)

    def inherit_nonzero(self, branch: Graph, graph: Graph) -> None:
        """Note that a graph always takes a branch, and so fails at the sizes where that does."""
        self._nonzero.setdefault(graph, set()).update(self._nonzero.get(branch, ()))

    def nonzero_sizes(self, graph: Graph) -> set[Dim]:
        """Return sizes for which a graph fails at 0, or did so before it was rewritten."""
        return set(map(self._equalities.simplify, self._nonzero.get(graph, ())))

    def _outputs(self, node: Node) -> list[Facts]:
        signature = self.semantics.signature(node)
        if signature is None:
            return self._from_contrib_rule(node)
        if node.op_type == "Constant":
            return [self._leaf(node.outputs[0])]
        if node.op_type == "Identity":
            assert node.inputs[0] is not None
            return [self[node.inputs[0]]]
        if node.domain or node.op_type not in RULES:
            op = Op(node, self.opset, self.__getitem__, self.constant)
            if node.op_type in CONTROL_FLOW:
                return self._completed(node, control_flow_outputs(op))
            return self._from_onnx(op)
        # Layers repeat, and nodes are visited again, so most nodes are like one that was inferred before.
        operands = [None if value is None else self[value] for value in node.inputs]
        key = (node.op_type, len(node.outputs), attribute_key(node), *operands)
        results = self._cache.get(key)
        if results is None:
            results, is_reusable = self._from_rule(node, signature)
            if is_reusable:
                self._cache[key] = results
        return results

    def _from_rule(self, node: Node, signature: OpSignature) -> tuple[list[Facts], bool]:
        """Return the outputs' facts by the op's shape rule, and whether they may be cached.

        They may if they rest on the inputs' facts alone: no constant was read, and no unknown is new.
        """
        constants_read: list[Value] = []

        def constant_of(value: Value) -> Weight | None:
            constants_read.append(value)
            return self.constant(value)

        op = Op(node, self.opset, self.__getitem__, constant_of)
        try:
            shapes = self._shapes_by_rule(op)
        except NotImplementedError:
            return self._from_onnx(op), False
        results = []
        has_new_unknown = False
        for index, value in enumerate(node.outputs):
            sizes = shapes[index] if index < len(shapes) else None
            facts = self._complete(value, _output_dtype(op, signature, index), sizes)
            if sizes is not None and facts.shape != tuple(sizes):
                has_new_unknown = True
            results.append(facts)
        dtype, shape, _, _ = results[0]
        if dtype in TRACKED and len(results) == 1 and shape is not None:
            results = [Facts(dtype, shape, infer_values(op, dtype, shape))]
        return results, not (constants_read or has_new_unknown or node in self._invalid)

    def _shapes_by_rule(self, op: Op) -> Sequence[Sizes]:
        """Return the output shapes, or none if the rule cannot tell. Note a node that the rule finds invalid."""
        try:
            return RULES[op.type](op)
        except UnknownError:
            pass
        except MismatchError as error:
            self._invalid.add(op.node)
            self._mismatches[op.node] = str(error)
        except (ValueError, IndexError):  # Rules index and zip their arguments as a valid node has them.
            self._invalid.add(op.node)
        return ()

    def _from_onnx(self, op: Op) -> list[Facts]:
        if op.node.subgraphs:
            return []
        return self._completed(op.node, infer_with_onnx(op, self.semantics.opsets[op.node.domain]))

    def _from_contrib_rule(self, node: Node) -> list[Facts]:
        op = self.contrib_op(node)
        if op is None:
            return []
        try:
            outputs = known(contrib_rule(node))(op)
        except (UnknownError, ValueError, IndexError, TypeError):  # No schema has checked the node.
            return []
        return self._completed(node, [OutputType(*output) for output in outputs])

    def _completed(self, node: Node, outputs: Sequence[OutputType]) -> list[Facts]:
        return [self._complete(value, *output) for value, output in zip(node.outputs, outputs, strict=False)]


def _output_dtype(op: Op, signature: OpSignature, index: int) -> DataType:
    if op.type == "Cast":
        return DataType.of(op.attr("to"))
    if op.type == "ConstantOfShape":
        return DataType(op.attr("value").dtype) if op.attr("value") else DataType.FLOAT
    source = signature.output_type(index)
    if isinstance(source, DataType):
        return source
    if source is not None and (value := op.get(source)) is not None:
        return op.facts_of(value).dtype
    return DataType.UNDEFINED
