"""Converts a model to another opset, for --opset and for training.

Each node goes through the versions of its op, one change of the standard at a time. A change is a known extension, or
has a translation. Failing both, the node is spelled out in other ops, and failing that the model is refused.
"""

from __future__ import annotations

from tracefold.errors import TracefoldError
from tracefold.ir.clone import inherit_notes
from tracefold.ir.edit import lift_constant, remove_dead, remove_node, take_over
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Node
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.query import describe, is_constant_node
from tracefold.ir.semantics import OpSemantics, OpSignature, standard_signature
from tracefold.passes.opset import decompositions, downgrades, resampling, upgrades  # noqa: F401  They fill the tables.
from tracefold.passes.opset.extensions import EXTENSIONS, drop_unused_additions
from tracefold.passes.opset.ir_version import ir_version_for
from tracefold.passes.opset.translator import (
    DECOMPOSITIONS,
    DOWNGRADES,
    UPGRADES,
    InexpressibleError,
    Results,
    Translation,
    Translator,
    read_at,
)
from tracefold.passes.opset.widening import in_wider_types
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.bodies import build_body, function_body
from tracefold.shapes.conformance import wrong_types
from tracefold.shapes.facts import Op, UnknownError, known


def converted(model: Model, target: int) -> Model:
    """Convert a model to another opset in place, and return it."""
    source = model.opset

    def refusal(reason: str) -> TracefoldError:
        cause = f"cannot be converted from opset {source} to {target}: {reason}"
        return TracefoldError(cause, file=model.label, hint="Choose an opset nearer to the model's own.")

    inline_functions(model)
    if model.functions:
        raise refusal("its functions are too large or too deeply nested")
    conversion = _Conversion(model, target)
    for node in list(all_nodes(model.graph)):
        try:
            conversion.convert(node, source)
        except InexpressibleError as error:
            raise refusal(f"{describe(node)} does not fit that opset, as {error}") from error
    model.opsets[""] = target
    model.header.ir_version = max(model.header.ir_version, ir_version_for({"": target}))
    if target < source:  # Inputs have become attributes.
        remove_dead(model, OpSemantics(model), model.graph)
    return model


def inline_functions(model: Model) -> None:
    """Inline all functions at the model's opset. onnxruntime reads a body at that, whichever the function names."""
    for function in model.functions.values():
        function.graph.opset_imports[""] = model.opset
    inline_all(model)


class _Conversion:
    """The conversion of one model's nodes. Values keep their facts, so shapes are inferred only once."""

    def __init__(self, model: Model, target: int) -> None:
        self.model, self.target = model, target
        self.shapes = ShapeAnalysis(model).infer_all()
        self._translator = Translator(self.shapes)

    def convert(self, node: Node, opset: int) -> None:
        """Convert a node that is written in `opset`, without the nodes of its subgraphs."""
        if node.domain:
            return
        if is_constant_node(node) and opset > self.target and node.outputs[0].weight is not None:
            lift_constant(self.model, node.outputs[0])  # An initializer has no versions.
            return
        read_at(self.shapes, opset)
        if not all(self.shapes[value].dtype for value in node.outputs):  # An op before it was not understood.
            self.shapes.infer(node)
        op = Op(node, opset, self.shapes.__getitem__, self.shapes.constant)
        own = standard_signature(op.type, "", opset)
        if own is None:  # It is onnxruntime's own op.
            if op.type in DECOMPOSITIONS:
                self._apply(DECOMPOSITIONS[op.type], op)
            return
        if len(node.inputs) > own.most_inputs or len(node.outputs) > own.schema.max_output:
            raise InexpressibleError(f"the node has too many inputs or outputs even for opset {opset}")
        try:
            self._translate(op)
        except InexpressibleError:
            if node.graph is None or not self._spell_out(op):
                raise

    def _translate(self, op: Op) -> None:
        """Take a node through the changes of its op. `op.opset` follows it."""
        final = standard_signature(op.type, "", self.target)
        if final is None and op.type not in downgrades.RENAMED:
            raise InexpressibleError(f"it has no {op.type}")
        while (opset := self._next_version(op)) is not None:
            change = (op.type, max(opset, _signature(op).schema.since_version))
            translation = (UPGRADES if opset > op.opset else DOWNGRADES).get(change)
            if translation is None and change not in EXTENSIONS:
                raise InexpressibleError(f"it has another {op.type}, which changed in opset {change[1]}")
            if translation is not None and self._apply(translation, op, {op.type: opset}):
                return
            drop_unused_additions(op.node, _signature(op), known(standard_signature(op.type, "", opset)))
            op.opset = opset
        wrong = wrong_types(op, _signature(op))
        if wrong and not self._apply(in_wider_types, op, {op.type: self.target}):
            raise InexpressibleError(f"its {op.type} does not take {' with '.join(sorted(wrong))}")

    def _next_version(self, op: Op) -> int | None:
        """Return the nearest opset on the way to the target in which an op is different, if there is one."""
        since = _signature(op).schema.since_version
        if self.target < since:
            return since - 1
        later = range(op.opset + 1, self.target + 1)
        return next((opset for opset in later if _signature(op, opset).schema.since_version > since), None)

    def _spell_out(self, op: Op) -> bool:
        """Replace a node by other ops. Return whether that is possible."""
        if op.type in DECOMPOSITIONS and self._apply(DECOMPOSITIONS[op.type], op):
            return True
        return self._apply(_from_function_body, op)

    def _apply(self, translation: Translation, op: Op, versions: dict[str, int] | None = None) -> bool:
        """Replace a node by its translation, and convert that. Return False if the translation leaves it."""
        b = self._translator.fork(versions)
        try:
            results = translation(op, b)
            if results is None:
                return False
            new_nodes = self._substitute(op.node, b, results)
        except (UnknownError, ValueError, IndexError) as error:
            raise InexpressibleError(f"its {op.type} needs shapes, types or constants that are not known") from error
        finally:
            b.discard()
        for node in new_nodes:
            if node in b.opsets:
                self.convert(node, b.opsets.pop(node))
        return True

    def _substitute(self, node: Node, b: Translator, results: Results) -> list[Node]:
        """Put what was built in the place of a node, whose names and notes it takes. Return the new nodes."""
        fresh = {value for each in b.nodes for value in each.outputs}
        pairs = []
        for old, result in zip(node.outputs, known(results), strict=False):
            if old.use_count or old in self.model.pinned:
                pairs.append((old, known(result) if result in fresh else b.Identity(known(result))))
                fresh.discard(known(result))
        for each in b.nodes:
            inherit_notes(node, each)
        if b.nodes:
            next((each for each in b.nodes if each.op_type == node.op_type), b.nodes[-1]).name = node.name
        new_nodes = list(all_nodes(b.nodes))
        b.move_before(node)
        for old, new in pairs:
            old.redirect_to(new)
            take_over(self.model, old, new)
            if old in self.model.pinned:
                self.model.pinned ^= {old, new}
            if self.shapes[old].shape is not None:
                self.shapes[new] = self.shapes[old]
        remove_node(node)
        return new_nodes


def _signature(op: Op, opset: int | None = None) -> OpSignature:
    return known(standard_signature(op.type, "", opset or op.opset))


def _from_function_body(op: Op, b: Translator) -> Results:
    """Spell out an op by the function that the standard defines it by, if there is one."""
    body = None if op.node.subgraphs else function_body(op)
    if body is None or any(node.op_type == op.type for node in body.node):
        return None
    read_at(b.shapes, op.opset)
    results = build_body(op, b, body)
    for node in all_nodes(b.nodes):
        b.opsets[node] = op.opset
        for value in node.outputs:
            value.name = value.name and b.model.fresh_name(value.name)
    return results
