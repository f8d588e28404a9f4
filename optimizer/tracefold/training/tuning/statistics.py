"""Makes BatchNormalization use each batch's statistics and update its stored ones, for --update-statistics."""

from __future__ import annotations

from collections.abc import Collection

from tracefold.autodiff.builder import GradientBuilder
from tracefold.errors import TracefoldError, present
from tracefold.events import Changed
from tracefold.ir import traits
from tracefold.ir.edit import add_initializer
from tracefold.ir.graph import Value
from tracefold.ir.order import ancestors
from tracefold.ir.query import before_identities
from tracefold.options.training import TrainingOptions
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op
from tracefold.training.plan import TrainingPlan
from tracefold.training.tuning.inference_mode import uses_batch_statistics


def pin_statistics(program: Program, options: TrainingOptions) -> list[Changed]:
    """Give each BatchNormalization that is to learn them a mean and a variance of its own, which nothing folds."""
    model, plan = program.model, program.analysis(TrainingPlan)
    for node in ancestors([plan.output(model)]):
        if node.op_id != ("", "BatchNormalization", "") or node.graph is not model.graph:
            continue
        if not options.update_statistics and (options.legacy_run or not uses_batch_statistics(node)):
            continue
        weights = [before_identities(present(node.inputs[index])).weight for index in traits.STATISTICS]
        if not all(weights):  # They are computed.
            continue
        for index, weight in zip(traits.STATISTICS, weights, strict=True):
            value = present(node.inputs[index])
            if value.use_count > 1 or not value.is_initializer or value in plan.parameters:
                value = Value(model.fresh_name(value.name), weight)
                add_initializer(model, model.graph, value)
                node.replace_input(index, value)
            plan.statistics.append(value)
    if options.update_statistics and not plan.statistics:
        hint = "The exporter may have merged them into the convolutions; export without its constant folding."
        raise TracefoldError("--update-statistics found no BatchNormalization", file=model.label, hint=hint)
    model.pinned.update(plan.statistics)
    return [Changed("statistics pinned", len(plan.statistics))] if plan.statistics else []


def use_batch_statistics(shapes: ShapeAnalysis, names: Collection[str], switch: Value | None) -> list[Value]:
    """Make the BatchNormalizations whose statistics have these names normalize by the batch, where `switch` is true.

    Return the statistics in the order in which their next values were added to the graph's outputs.
    """
    graph, statistics = shapes.model.graph, []
    for node in list(graph):
        op = shapes.op(node)
        if op is not None and op.type == "BatchNormalization" and op[3].name in names:
            b = GradientBuilder(shapes)
            result, following = _normalized_by_batch(op, b, switch)
            statistics += [op[3], op[4]]
            b.substitute(node, [result])
            for value in following:
                graph.add_output(b.model.declare(value, b.dtype(value), None))
    return statistics


def _normalized_by_batch(op: Op, b: GradientBuilder, switch: Value | None) -> tuple[Value, list[Value]]:
    """Return the normalized input and the next mean and variance. As in PyTorch, that variance is unbiased."""
    x, others, momentum = b.widened(op[0]), [0, *range(2, op.rank())], op.attr("momentum", 0.9)

    def by_channel(vector: Value) -> Value:
        return b.Reshape(b.cast(vector, x), [1, -1, *[1] * (op.rank() - 2)])

    def in_use(own: Value, stored: Value) -> Value:
        return own if switch is None else b.Where(switch, own, by_channel(stored))

    def following(stored: Value, own: Value) -> Value:
        return b.Add(b.Mul(stored, momentum), b.cast(b.Mul(b.Reshape(own, [-1]), 1 - momentum), stored))

    mean = b.ReduceMean(x, others)
    centered = b.Sub(x, in_use(mean, op[3]))
    variance = b.ReduceMean(b.Mul(centered, centered), others)
    factor = b.Div(by_channel(op[1]), b.Sqrt(b.Add(in_use(variance, op[4]), op.attr("epsilon", 1e-5))))
    result = b.cast(b.Add(b.Mul(centered, factor), by_channel(op[2])), op[0])
    count = b.cast(b.Div(b.Size(x), b.Size(mean)), x)
    unbiased = b.Mul(variance, b.Div(count, b.Max(b.Sub(count, 1), 1)))
    return result, [following(op[3], mean), following(op[4], unbiased)]
