"""The passes that make a training step of a copy of the optimized program: forward, loss, backward and update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tracefold.autodiff import flow
from tracefold.autodiff import gradients as gradient_rules  # noqa: F401 - importing them registers them
from tracefold.autodiff.advice import blocking_node, freezing_advice
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.engine import backpropagate
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.lower import lower
from tracefold.errors import TracefoldError, present
from tracefold.events import Event, Remark
from tracefold.ir.attributes import attr
from tracefold.ir.edit import make_input, remove_dead
from tracefold.ir.graph import Graph, Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.semantics import OpSemantics
from tracefold.ir.traits import PIECEWISE_CONSTANT, QUANTIZERS
from tracefold.options.training import TrainingOptions
from tracefold.passes.folding import FoldOptions
from tracefold.passes.folding.rewriting import chosen_rules
from tracefold.passes.opset.conversion import converted, inline_functions
from tracefold.program.passes import Check, Pass
from tracefold.program.program import Binding, Program
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Facts, UnknownError
from tracefold.training.plan import TrainingPlan
from tracefold.training.step.check import check_step
from tracefold.training.step.frozen_part import cut_at, frozen_results, rejoin
from tracefold.training.step.interface import StepInterface
from tracefold.training.step.logits import expose_logits
from tracefold.training.step.noise import Noise, feed_noise
from tracefold.training.step.padding import add_lookup_gradient, split_off_lookups
from tracefold.training.step.scan_outer_values import pass_outer_values_as_states
from tracefold.training.step.size_hiding import hide_misjudged_sizes
from tracefold.training.step.training_step import StepLayout
from tracefold.training.step.type_probing import settle_types
from tracefold.training.tuning.inference_mode import use_stored_statistics, uses_batch_statistics
from tracefold.training.tuning.statistics import use_batch_statistics

FORMAT_VERSION = 1
_LEAST_OPSET, _OPSET_WITH_GELU = 18, 20  # Gradients are written in the ops of the first.
_MOST_LOWERINGS = 8  # Bodies use other ops that have bodies, but not without end.


def step_passes(options: TrainingOptions, folding: FoldOptions, has_constant_rate: bool) -> Iterator[Pass]:
    """Yield the passes of the differentiate stage. One check covers them all."""
    yield _pass("ForwardPass", partial(_prepare_forward, options=options, folding=folding), check_step)
    yield _pass("BackwardPass", partial(_add_backward, has_constant_rate=has_constant_rate))
    yield _pass("PortabilityPass", _make_portable)
    yield _pass("StepInterfacePass", _finish)


def _pass(name: str, run: Callable[[Program], Iterable[Event]], check: Check | None = None) -> Pass:
    """Return a pass that explains a missing gradient or type in terms of the user's model."""

    def run_explained(program: Program) -> list[Event]:
        try:
            return list(run(program))
        except NoGradientError as error:
            raise _explained(error, program) from error
        except UnknownError as error:
            cause = "its training step needs a type or a shape that neither tracefold nor onnxruntime can infer"
            hint = "Declare the types of what its custom ops give, or export it with standard ops."
            raise TracefoldError(cause, file=program.model.label, hint=hint) from error

    return Pass(name, run_explained, check)


class _Forward:
    """The forward half of a step: the chosen output, computed from the state by ops that have gradient rules."""

    def __init__(self, program: Program, options: TrainingOptions, folding: FoldOptions) -> None:
        source = present(program.parent)
        plan = source.analysis(TrainingPlan)
        self.options, self.labels = options, _labels(source)
        self.output_name = plan.output(source.model).name
        self.state = {value.name: present(value.weight) for value in (*plan.parameters, *plan.statistics)}
        self.statistics = [value.name for value in plan.statistics]
        self.rules = source.analysis(DisabledRewrites).rules_left(chosen_rules(folding, for_gradients=True))
        self.rule_notes: list[str] = []

        _keep_forward_part(program.model, plan)
        self.output_kind = expose_logits(program.model, options.loss, options.class_axis)
        inline_functions(program.model)
        is_recent = program.model.opset >= _LEAST_OPSET
        if not is_recent:
            program.model = converted(program.model, _OPSET_WITH_GELU)
        self.model = program.model
        self.parameters = _parameter_inputs(program)

        is_own = options.for_own_loop
        self.noise = feed_noise(self.model, needs_switch=bool(self.statistics)) if is_own else Noise()
        self.statistic_inputs = self._use_batch_statistics()
        self.is_switched = is_own and not options.legacy_run and self._use_stored_statistics()
        self.shapes = self._make_differentiable(is_folded=folding.fold and is_recent)
        self.frozen = frozen_results(self.shapes, {*self.state, *self.noise.inputs}) if is_own else []
        self.stand_ins = cut_at(self.shapes, self.frozen)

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

    def _make_differentiable(self, is_folded: bool) -> ShapeAnalysis:
        """Make all types known, and lower the ops that have no gradient rule to those that do."""
        shapes = ShapeAnalysis(self.model).infer_all() if is_folded else self.fold()
        if settle_types(shapes, self.parameters, self.state):
            shapes = self.fold()
        for _ in range(_MOST_LOWERINGS):
            if not lower(shapes, self.parameters, self.labels):
                break
            shapes = self.fold()
        return shapes

    def fold(self) -> ShapeAnalysis:
        rewrite = ModelRewrite(self.model)
        shapes = fold(rewrite, self.rules)
        self.rule_notes += rewrite.record.notes
        return shapes


class _Backward(NamedTuple):
    """What is known of a step once it has its loss, its gradients and its update."""

    interface: StepInterface
    output: Value  # of the model
    is_smooth: bool
    padding_rows: dict[str, int]
    held_frozen: list[int]  # These two are the outputs that hold on to values while the step is folded.
    held_logits: list[int]


def _prepare_forward(program: Program, options: TrainingOptions, folding: FoldOptions) -> list[Event]:
    program.keep(_Forward(program, options, folding))
    return []


def _add_backward(program: Program, has_constant_rate: bool) -> list[Event]:
    """Add the loss, its gradients and the update, and hold on to the values that `train` reads."""
    forward, graph = program.analysis(_Forward), program.model.graph
    interface = StepInterface(forward.shapes, forward.options, forward.state)
    output, *next_statistics = graph.outputs
    graph.set_outputs([])
    loss = interface.loss(output)
    interface.b.move_into(graph)
    is_smooth = _is_smooth(forward.shapes, graph, forward.parameters)
    gradients, padding_rows = _gradients(interface.b, forward, loss)
    statistics = dict(zip(forward.statistic_inputs, next_statistics, strict=True))
    interface.finish(loss, gradients, statistics, has_constant_rate)
    frozen = [interface.hold(value, "frozen") for value in forward.frozen]
    is_scored = forward.options.for_own_loop and forward.options.loss in ("cross-entropy", "bce")
    logits = [interface.hold(output, "scored")] if is_scored else []
    interface.b.move_into(graph)
    program.keep(_Backward(interface, output, is_smooth, padding_rows, frozen, logits))
    return []


def _make_portable(program: Program) -> list[Remark]:
    """Fold the step, and avoid what onnxruntime or OpenVINO would refuse to load."""
    forward = program.analysis(_Forward)
    shapes = forward.fold()
    hide_misjudged_sizes(shapes, forward.parameters[0])
    pass_outer_values_as_states(shapes)
    return list(map(Remark, forward.rule_notes))


def _finish(program: Program) -> Iterator[Event]:
    """Put the frozen start back, bind the state, and tell what the step's names mean."""
    model, forward, backward = program.model, program.analysis(_Forward), program.analysis(_Backward)
    interface = backward.interface
    frozen = list(map(interface.held, backward.held_frozen))
    rejoin(model.graph, forward.stand_ins, frozen)
    logits = [model.graph.outputs[index] for index in backward.held_logits]
    gradient_names = interface.release_gradients(kept=logits)
    for stand_in, value in zip(forward.stand_ins, frozen, strict=True):
        model.declared[value] = model.declared.pop(stand_in)
    for name, weight in forward.state.items():
        program.bindings[name] = Binding([weight] * len(program.variants), "state")
    yield interface.names
    yield StepLayout(
        names=interface.names,
        options=forward.options,
        output=forward.output_name,
        output_kind=forward.output_kind,
        noise=forward.noise,
        output_shape=_static_sizes(forward.shapes[backward.output]),
        gradients=gradient_names,
        is_smooth=backward.is_smooth,
        statistics=forward.statistics,
        normalizes_otherwise=bool(forward.statistics) or forward.is_switched,
        moments=interface.moments,
        step_count=interface.step_count,
        logits=next((value.name for value in logits), None),
        mask=interface.mask,
        class_weights=interface.class_weights,
        padding_rows=backward.padding_rows,
        frozen_results=list(dict.fromkeys(value.name for value in frozen if value.use_count)),
    )


def _gradients(b: GradientBuilder, forward: _Forward, loss: Value) -> tuple[dict[Value, Value], dict[str, int]]:
    """Return each parameter's gradient, and the padding row of each table that has one."""
    parameters, label = forward.parameters, partial(_label, forward.labels)
    weights = {} if forward.options.learn_padding else {value: forward.state[value.name] for value in parameters}
    padded = split_off_lookups(b.shapes, weights)
    sources = [*parameters, *(each.stand_in for each in padded)]
    try:
        found = backpropagate(b, list(b.model.graph), [(loss, b.like(loss, 1))], sources, label)
    finally:  # An error's advice follows the graph back to the parameters.
        for each in padded:
            each.stand_in.redirect_to(each.table)
    for each in padded:
        add_lookup_gradient(b, each, found)
    missing = [parameter for parameter in parameters if parameter not in found]
    if not missing:
        return {parameter: found[parameter] for parameter in parameters}, {each.table.name: each.row for each in padded}
    node = blocking_node(b.shapes, missing[0], loss)
    if node is not None:
        raise NoGradientError("its result does not vary smoothly", node)
    flags = " ".join(f"--freeze {value.name!r}" for value in missing)
    raise TracefoldError(
        "a parameter has no effect on the loss", file=b.model.label, hint=f"Leave it out with {flags}."
    )


def _parameter_inputs(step: Program) -> list[Value]:
    names = {value.name for value in present(step.parent).analysis(TrainingPlan).parameters}
    return [value for value in step.model.graph.inputs if value.name in names]


def _labels(source: Program) -> dict[str, str]:
    """Return the log's label of the node that gives each value, by the value's name."""
    return {value.name: source.numbering.label(node) for node in source.model.graph for value in node.outputs}


def _label(labels: dict[str, str], node: Node) -> str:
    """Return the label of the node that a node of the step came from."""
    return next((labels[value.name] for value in node.outputs if value.name in labels), node.op_type)


def _explained(error: NoGradientError, step: Program) -> TracefoldError:
    source, node = present(step.parent), present(error.node)
    plan, described = source.analysis(TrainingPlan), _label(_labels(source), node)
    if node.name:
        described += f" ({node.name!r})"
    cause = f"{described} lies on the way to the loss and has no gradient: {error}"
    names = {value.name: plan.names[value] for value in plan.parameters}
    return TracefoldError(cause, file=step.model.label, hint=freezing_advice(node, _parameter_inputs(step), names))


def _static_sizes(facts: Facts) -> tuple[int | None, ...] | None:
    if facts.shape is None:
        return None
    return tuple(size if isinstance(size, int) else None for size in facts.shape)


def _is_smooth(shapes: ShapeAnalysis, graph: Graph, sources: list[Value]) -> bool:
    """Return whether no value that depends on the parameters is rounded, compared or picked by rank."""
    nodes = list(graph)
    varying = flow.varying_values(shapes, nodes, sources)
    for node in nodes:
        if not varying.isdisjoint(flow.data_inputs(node)):
            rounds = node.op_type in PIECEWISE_CONSTANT or node.op_type in QUANTIZERS or node.op_type == "Mod"
            rounds |= node.op_type == "MatMulNBits" and attr(node, "accuracy_level", 0) > 1  # its input
            if rounds or any(value.use_count and value not in varying for value in node.outputs):
                return False
            if not all(_is_smooth(shapes, sub, flow.varying_on_entry(shapes, sub, varying)) for sub in node.subgraphs):
                return False
    return True


def _keep_forward_part(model: Model, plan: TrainingPlan) -> None:
    """Make a model compute only the chosen output, with its parameters as inputs."""
    graph = model.graph
    graph.set_outputs([graph.outputs[plan.output_index]])
    _set_step_header(model)
    model.pinned.clear()
    for parameter in (*plan.parameters, *plan.statistics):
        value = graph.initializers[parameter.name]
        weight = present(value.weight)
        make_input(model, value)
        model.declare(value, weight.dtype, weight.dims)
    remove_dead(model, OpSemantics(model), graph)
    _forget_declared_shapes(model)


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
