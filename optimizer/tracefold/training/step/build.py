"""The passes that make a training step of a copy of the optimized program: forward, loss, backward and update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from tracefold.autodiff import flow
from tracefold.autodiff import gradients as gradient_rules  # noqa: F401 - importing them registers them
from tracefold.autodiff.advice import blocking_node, freezing_advice
from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.engine import backpropagate
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.lower import lower
from tracefold.errors import TracefoldError, present
from tracefold.events import Event, Remark
from tracefold.ir.edit import make_input, remove_dead
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.ir.order import ancestors
from tracefold.ir.semantics import OpSemantics
from tracefold.ir.traits import PIECEWISE_CONSTANT, QUANTIZERS
from tracefold.options.training import TrainingOptions
from tracefold.passes.folding import FoldOptions
from tracefold.passes.folding.rewriting import chosen_rules
from tracefold.passes.opset.conversion import converted, inline_functions
from tracefold.program.passes import Pass
from tracefold.program.program import Binding, Program
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.folding import fold
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Facts, UnknownError
from tracefold.training.plan import TrainingPlan
from tracefold.training.step.check import check_step
from tracefold.training.step.frozen_part import cut_at, frozen_results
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
    yield Pass("ForwardPass", partial(_start, options=options, folding=folding), check_step)
    stages: dict[str, Callable[[_Draft], Iterable[Event]]] = {
        "LoweringPass": _Draft.lower,
        "GradientPass": _Draft.differentiate,
        "UpdatePass": partial(_Draft.update, has_constant_rate=has_constant_rate),
        "PortabilityPass": _Draft.make_portable,
        "StepInterfacePass": _Draft.finish,
    }
    for name, stage in stages.items():
        yield Pass(name, partial(_run_stage, stage=stage), check=None)


def _start(program: Program, options: TrainingOptions, folding: FoldOptions) -> list[Event]:
    with _errors_explained(program):
        program.keep(_Draft(program, options, folding))
    return []


def _run_stage(program: Program, stage: Callable[[_Draft], Iterable[Event]]) -> list[Event]:
    with _errors_explained(program):
        return list(stage(program.analysis(_Draft)))


@contextmanager
def _errors_explained(program: Program) -> Iterator[None]:
    try:
        yield
    except NoGradientError as error:
        raise program.analysis(_Draft).explained(error) from error
    except UnknownError as error:
        cause = "its training step needs a type or a shape that neither tracefold nor onnxruntime can infer"
        hint = "Declare the types of what its custom ops give, or export it with standard ops."
        raise TracefoldError(cause, file=program.model.label, hint=hint) from error


class _Draft:
    """A step as it is being built. Each public method is one pass, and leaves in the draft what the next ones need."""

    def __init__(self, program: Program, options: TrainingOptions, folding: FoldOptions) -> None:
        """Keep only the chosen output, with the parameters as inputs."""
        source = program.parent
        assert source is not None
        self.program, self.options, self.plan = program, options, source.analysis(TrainingPlan)
        self.rules = source.analysis(DisabledRewrites).rules_left(chosen_rules(folding, for_gradients=True))
        self.state = {value.name: present(value.weight) for value in (*self.plan.parameters, *self.plan.statistics)}
        self.labels = {
            value.name: source.numbering.label(node) for node in source.model.graph for value in node.outputs
        }
        self.output_name = self.plan.output(source.model).name
        forward = program.model
        _keep_forward_part(forward, self.plan)
        self.output_kind = expose_logits(forward, options.loss, options.class_axis)
        inline_functions(forward)
        self.is_folded = folding.fold and forward.opset >= _LEAST_OPSET
        self.model = program.model = forward if forward.opset >= _LEAST_OPSET else converted(forward, _OPSET_WITH_GELU)
        self.statistics = [value.name for value in self.plan.statistics]
        trained = self.state.keys() - set(self.statistics)
        self.parameters = [value for value in self.model.graph.inputs if value.name in trained]
        self.noise = feed_noise(self.model, needs_switch=bool(self.statistics)) if options.for_own_loop else Noise()
        self.padding_rows: dict[str, int] = {}
        self.bugs: list[str] = []  # of rules

    def lower(self) -> list[Event]:
        """Spell out what has no gradient rule, and cut off the frozen start."""
        is_own = self.options.for_own_loop
        self.statistic_inputs = self._use_batch_statistics()
        self.is_switched = is_own and not self.options.legacy_run and self._use_stored_statistics()
        self.shapes = self._differentiable_graph()
        self.frozen = frozen_results(self.shapes, {*self.state, *self.noise.inputs}) if is_own else []
        self.stand_ins = cut_at(self.shapes, self.frozen)
        return []

    def differentiate(self) -> list[Event]:
        """Add the loss and its gradients."""
        graph, self.interface = self.model.graph, StepInterface(self.shapes, self.options, self.state)
        self.output, *self.next_statistics = graph.outputs
        graph.set_outputs([])
        self.loss = self.interface.loss(self.output)
        self.interface.b.move_into(graph)
        self.is_smooth = _is_smooth(self.shapes, self.parameters)
        self.gradients = self._gradients(self.interface.b, self.loss)
        return []

    def update(self, has_constant_rate: bool) -> list[Event]:
        """Add the optimizer, and hold on to the values that `train` reads."""
        interface, statistics = self.interface, dict(zip(self.statistic_inputs, self.next_statistics, strict=True))
        interface.finish(self.loss, self.gradients, statistics, has_constant_rate)
        self.held = [interface.hold(value, "frozen") for value in self.frozen]
        is_scored = self.options.for_own_loop and self.options.loss in ("cross-entropy", "bce")
        self.scored = [interface.hold(self.output, "scored")] if is_scored else []
        interface.b.move_into(self.model.graph)
        return []

    def make_portable(self) -> list[Remark]:
        """Fold the step, and avoid what onnxruntime or OpenVINO would refuse to load."""
        shapes = self._fold()
        hide_misjudged_sizes(shapes, self.parameters[0])
        pass_outer_values_as_states(shapes)
        return list(map(Remark, self.bugs))

    def finish(self) -> Iterator[Event]:
        """Put the frozen start back, bind the state, and tell what the step's names mean."""
        interface, frozen = self.interface, list(map(self.interface.held, self.held))
        self._rejoin(self.stand_ins, frozen)
        logits = [self.model.graph.outputs[index] for index in self.scored]
        gradient_names = interface.release_gradients(kept=logits)
        for stand_in, value in zip(self.stand_ins, frozen, strict=True):
            self.model.declared[value] = self.model.declared.pop(stand_in)
        for name, weight in self.state.items():
            self.program.bindings[name] = Binding([weight] * len(self.program.variants), "state")
        yield interface.names
        yield StepLayout(
            names=interface.names,
            options=self.options,
            output=self.output_name,
            output_kind=self.output_kind,
            noise=self.noise,
            output_shape=_static_sizes(self.shapes[self.output]),
            gradients=gradient_names,
            is_smooth=self.is_smooth,
            statistics=self.statistics,
            normalizes_otherwise=bool(self.statistics) or self.is_switched,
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
        shapes = fold(rewrite, self.rules)
        self.bugs += rewrite.record.notes
        return shapes

    def _differentiable_graph(self) -> ShapeAnalysis:
        """Make all types known, and spell out the ops that have no gradient rule in those that do."""
        shapes = ShapeAnalysis(self.model).infer_all() if self.is_folded else self._fold()
        if settle_types(shapes, self.parameters, self.state):
            shapes = self._fold()
        for _ in range(_MOST_LOWERINGS):
            if not lower(shapes, self.parameters, self.labels):
                break
            shapes = self._fold()
        return shapes

    def _gradients(self, b: GradientBuilder, loss: Value) -> dict[Value, Value]:
        stored = {value.name: present(value.weight) for value in self.plan.parameters}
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

    def _label(self, node: Node) -> str:
        """Return the label in the log of the node that a node of the step came from."""
        return next((self.labels[value.name] for value in node.outputs if value.name in self.labels), node.op_type)

    def explained(self, error: NoGradientError) -> TracefoldError:
        node = present(error.node)
        described = self._label(node)
        if node.name:
            described += f" ({node.name!r})"
        cause = f"{described} lies on the way to the loss and has no gradient: {error}"
        all_names = {value.name: self.plan.names[value] for value in self.plan.parameters}
        return TracefoldError(cause, file=self.model.label, hint=freezing_advice(node, self.parameters, all_names))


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
