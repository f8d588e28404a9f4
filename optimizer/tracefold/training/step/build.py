"""Builds one training step as a model of its own: forward, loss, backward and update."""

from __future__ import annotations

from tracefold.errors import TracefoldError
from tracefold.ir.edit import make_input, remove_dead
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.semantics import OpSemantics
from tracefold.ir.traits import PIECEWISE_CONSTANT, QUANTIZERS
from tracefold.passes.contract import PassContext, TrainingPlan
from tracefold.passes.fold import chosen_rules, fold
from tracefold.passes.opset.conversion import converted, inline_functions
from tracefold.promotion.fingerprint import Fingerprint
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Facts, UnknownError, known
from tracefold.storage.decode import decode
from tracefold.storage.encode import encode
from tracefold.training.autodiff import flow
from tracefold.training.autodiff import gradients as gradient_rules  # noqa: F401 - importing them registers them
from tracefold.training.autodiff.advice import blocking_node, freezing_advice
from tracefold.training.autodiff.builder import GradientBuilder
from tracefold.training.autodiff.engine import backpropagate
from tracefold.training.autodiff.errors import NoGradientError
from tracefold.training.autodiff.lower import lower
from tracefold.training.step.frozen_part import cut_at, frozen_results
from tracefold.training.step.interface import StepInterface
from tracefold.training.step.logits import expose_logits
from tracefold.training.step.noise import Noise, feed_noise
from tracefold.training.step.padding import add_lookup_gradient, split_off_lookups
from tracefold.training.step.scan_outer_values import pass_outer_values_as_states
from tracefold.training.step.size_hiding import hide_misjudged_sizes
from tracefold.training.step.training_step import Step
from tracefold.training.step.type_probing import settle_types
from tracefold.training.tuning.inference_mode import use_stored_statistics, uses_batch_statistics
from tracefold.training.tuning.statistics import use_batch_statistics
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight

FORMAT_VERSION = 1
_LEAST_OPSET, _OPSET_WITH_GELU = 18, 20  # Gradients are written in the ops of the first.
_MOST_LOWERINGS = 8  # Bodies use other ops that have bodies, but not without end.


def build_step(context: PassContext, repeatable: bool) -> Step:
    """In a `repeatable` step, random nodes read their randomness from further inputs."""
    assert context.plan is not None
    try:
        return _StepBuilder(context, context.plan, repeatable).build()
    except UnknownError as error:
        cause = "its training step needs a type or a shape that neither tracefold nor onnxruntime can infer"
        hint = "Declare the types of what its custom ops give, or export it with standard ops."
        raise TracefoldError(cause, file=context.model.label, hint=hint) from error


class _StepBuilder:
    def __init__(self, context: PassContext, plan: TrainingPlan, repeatable: bool) -> None:
        self.context, self.plan, self.options = context, plan, context.options
        self.state: dict[str, Array | Weight] = {
            value.name: known(value.weight) for value in (*plan.parameters, *plan.statistics)
        }
        self.labels = {
            value.name: context.numbering.label(node) for node in context.model.graph for value in node.outputs
        }
        forward = _forward(context.model, plan)
        self.output_kind = expose_logits(forward, self.options.loss, self.options.class_axis)
        inline_functions(forward)
        self.model = forward if forward.opset >= _LEAST_OPSET else converted(forward, _OPSET_WITH_GELU)
        self.statistics = [value.name for value in plan.statistics]
        trained = self.state.keys() - set(self.statistics)
        self.parameters = [value for value in self.model.graph.inputs if value.name in trained]
        self.repeatable = repeatable
        self.padding_rows: dict[str, int] = {}
        self.noise = feed_noise(self.model, needs_switch=bool(self.statistics)) if repeatable else Noise()

    def build(self) -> Step:
        graph = self.model.graph
        try:
            statistics = self._use_batch_statistics()
            is_switched = self.repeatable and not self.options.legacy_run and self._use_stored_statistics()
            shapes = self._differentiable_graph()
            frozen = frozen_results(shapes, {*self.state, *self.noise.inputs}) if self.repeatable else []
            stand_ins = cut_at(shapes, frozen)
            interface = StepInterface(shapes, self.options, self.state)
            output, *next_statistics = graph.outputs
            graph.set_outputs([])
            loss = interface.loss(output)
            interface.b.move_into(graph)
            is_smooth = _is_smooth(shapes, self.parameters)
            gradients = self._gradients(interface.b, loss)
        except NoGradientError as error:
            raise self._explained(error) from error
        interface.finish(loss, gradients, dict(zip(statistics, next_statistics, strict=True)))
        held = [interface.hold(value, "frozen") for value in frozen]
        is_scored = self.repeatable and self.options.loss in ("cross-entropy", "bce")
        logits_index = interface.hold(output, "scored") if is_scored else None
        interface.b.move_into(graph)
        self._make_portable(self._fold())
        frozen = list(map(interface.held, held))
        self._rejoin(stand_ins, frozen)
        logits = [] if logits_index is None else [graph.outputs[logits_index]]
        gradient_names = interface.release_gradients(kept=logits)
        for stand_in, value in zip(stand_ins, frozen, strict=True):
            self.model.declared[value] = self.model.declared.pop(stand_in)
        return Step(
            lazy=encode(self.model),
            digest=Fingerprint(self.model).program_digest(),
            state=self.state,
            names=interface.names,
            options=self.options,
            output=self.plan.output(self.context.model).name,
            output_kind=self.output_kind,
            noise=self.noise,
            output_shape=_static_sizes(shapes[output]),
            gradients=gradient_names,
            is_smooth=is_smooth,
            statistics=self.statistics,
            normalizes_otherwise=bool(self.statistics) or is_switched,
            moments=interface.moments,
            step_count=interface.step_count,
            logits=next((value.name for value in logits), None),
            mask=interface.mask,
            padding_rows=self.padding_rows,
            frozen_results=list(dict.fromkeys(value.name for value in frozen if value.use_count)),
        )

    def _use_batch_statistics(self) -> list[Value]:
        if not self.statistics:
            return []
        switch = next((value for value in self.model.graph.inputs if value.name == self.noise.training_switch), None)
        return use_batch_statistics(ShapeAnalysis(self.model).infer_all(), self.statistics, switch)

    def _use_stored_statistics(self) -> bool:
        """Make the layers whose statistics cannot be learned work as in the tuned model. Return whether any did not."""
        nodes = list(filter(uses_batch_statistics, all_nodes(self.model.graph)))
        for node in nodes:
            use_stored_statistics(node)
        return bool(nodes)

    def _rejoin(self, stand_ins: list[Value], frozen: list[Value]) -> None:
        """Undo `cut_at`."""
        graph = self.model.graph
        for stand_in, value in zip(stand_ins, frozen, strict=True):
            stand_in.redirect_to(value)
        graph.set_inputs([value for value in graph.inputs if value not in stand_ins])
        if frozen:
            graph.extend(ancestors(graph.outputs))  # This puts the nodes in order again.

    def _fold(self) -> ShapeAnalysis:
        rewrite = ModelRewrite(self.model)
        shapes = fold(rewrite, chosen_rules(self.options))
        self.context.notes += [note for note in rewrite.record.notes if note not in self.context.notes]
        return shapes

    def _differentiable_graph(self) -> ShapeAnalysis:
        """Make all types known, and spell out the ops that have no gradient rule in those that do."""
        is_folded = self.model.opset == self.context.model.opset and self.options.fold
        shapes = ShapeAnalysis(self.model).infer_all() if is_folded else self._fold()
        if settle_types(shapes, self.parameters, self.state):
            shapes = self._fold()
        for _ in range(_MOST_LOWERINGS):
            if not lower(shapes, self.parameters, self.labels):
                break
            shapes = self._fold()
        return shapes

    def _gradients(self, b: GradientBuilder, loss: Value) -> dict[Value, Value]:
        stored = {value.name: known(value.weight) for value in self.plan.parameters}
        weights = {} if self.options.learn_padding else {value: stored[value.name] for value in self.parameters}
        padded = split_off_lookups(b.shapes, weights)
        sources = [*self.parameters, *(each.stand_in for each in padded)]
        try:
            found = backpropagate(b, list(self.model.graph), [(loss, b.like(loss, 1))], sources, self._label)
        finally:  # An error's advice follows the graph back to the parameters.
            for each in padded:
                each.stand_in.redirect_to(each.table)
        for each in padded:
            add_lookup_gradient(b, each, found)
            self.padding_rows[each.table.name] = each.row
        missing = [parameter for parameter in self.parameters if parameter not in found]
        if not missing:
            return {parameter: found[parameter] for parameter in self.parameters}
        node = blocking_node(b.shapes, missing[0], loss)
        if node is not None:
            raise NoGradientError("its result does not vary smoothly", node)
        flags = " ".join(f"--freeze {value.name!r}" for value in missing)
        cause = "a parameter has no effect on the loss"
        raise TracefoldError(cause, file=self.model.label, hint=f"Leave it out with {flags}.")

    def _make_portable(self, shapes: ShapeAnalysis) -> None:
        """Avoid what onnxruntime or OpenVINO would refuse to load."""
        hide_misjudged_sizes(shapes, self.parameters[0])
        pass_outer_values_as_states(shapes)

    def _label(self, node: Node) -> str:
        """Return the label in the log of the node that a node of the step came from."""
        return next((self.labels[value.name] for value in node.outputs if value.name in self.labels), node.op_type)

    def _explained(self, error: NoGradientError) -> TracefoldError:
        node = known(error.node)
        described = self._label(node)
        if node.name:
            described += f" ({node.name!r})"
        cause = f"{described} lies on the way to the loss and has no gradient: {error}"
        spellings = {value.name: self.plan.spellings[value] for value in self.plan.parameters}
        return TracefoldError(cause, file=self.model.label, hint=freezing_advice(node, self.parameters, spellings))


def _static_sizes(facts: Facts) -> tuple[int | None, ...] | None:
    if facts.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in facts.shape)


def _is_smooth(shapes: ShapeAnalysis, parameters: list[Value]) -> bool:
    """Return whether no value that depends on the parameters is rounded, compared or picked by rank."""
    nodes = list(shapes.model.graph)
    varying = flow.varying_values(shapes, nodes, parameters)
    for node in nodes:
        if not varying.isdisjoint(flow.data_inputs(node)):
            rounds = node.op_type in PIECEWISE_CONSTANT or node.op_type in QUANTIZERS or node.op_type == "Mod"
            if rounds or any(value.use_count and value not in varying for value in node.outputs):
                return False
    return True


def _forward(original: Model, plan: TrainingPlan) -> Model:
    """Return a copy of the model that computes only the chosen output, with its parameters as inputs."""
    model = decode(encode(original), original.label)
    graph = model.graph
    graph.set_outputs([graph.outputs[plan.output_index]])
    _set_step_header(model)
    model.pinned.clear()
    for parameter in (*plan.parameters, *plan.statistics):
        value = graph.initializers[parameter.name]
        weight = known(value.weight)
        make_input(model, value)
        model.declare(value, weight.dtype, weight.dims)
    remove_dead(model, OpSemantics(model), graph)
    _forget_declared_shapes(model)
    return model


def _set_step_header(model: Model) -> None:
    """Drop what describes the original model, and mark this one as a step."""
    header = model.header
    header.ir_version = max(header.ir_version, 4)
    for name in ("training_info", "metadata_props", "doc_string"):
        header.ClearField(name)
    header.metadata_props.add(key="tracefold.step", value=str(FORMAT_VERSION))
    model.graph_headers.pop(model.graph)


def _forget_declared_shapes(model: Model) -> None:
    """Keep only the types of all values but the inputs. A stale shape would mislead onnxruntime's planning."""
    shapes = ShapeAnalysis(model)
    values = [value for value in model.declared if value.graph is model.graph and not value.is_graph_input]
    for value in values:
        dtype = shapes.declared(value).dtype
        if dtype:
            model.declare(value, dtype, None)
