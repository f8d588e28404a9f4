"""Does once for each model the work that depends only on its feeds, so that the program need not do it in every run.

Models must still come to one program, so no rule that looks at values may see a fed one. Those rules run while the
feeds are inputs. Only the rules that compute new weights from any weights see them as constants.
"""

from __future__ import annotations

from collections.abc import Mapping

from tracefold.dump.events import Changed
from tracefold.ir.edit import make_input
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_graphs
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.passes.fold import chosen_rules, fold, rewrite_of
from tracefold.shapes.facts import PLAIN, known
from tracefold.shapes.fallback import read_type
from tracefold.weights.weight import Weight


@compiler_pass("FeedFoldingPass", when=lambda options: options.fold_feeds)
def fold_feeds(context: PassContext) -> list[Changed]:
    model, rules = context.model, chosen_rules(context.options)
    rewrite = rewrite_of(context)
    fold(rewrite, rules)
    baked = _bake(model, _foldable_feeds(context))
    origins = context.rewrites.origins = {}
    fold(rewrite, rules.on_weights())
    context.rewrites.origins = None

    results = _results(model, baked, origins)
    for name in baked.values():
        del context.feeds[name]
    for value, name in results.items():
        weight = known(value.weight)
        make_input(model, value)
        value.rename(name)
        context.feeds[name] = weight
    return [Changed("feeds folded", len(results.keys() - baked.keys()))]


def _foldable_feeds(context: PassContext) -> dict[Value, Weight]:
    """Leave out those without a fixed shape, such as the factors of --base."""
    model = context.model
    foldable = {}
    for value in model.graph.inputs:
        weight = context.feeds.get(value.name)
        if weight is None or value.is_graph_output or value.name in context.kept_feeds:
            continue
        if read_type(model.declared[value].type).shape == weight.dims:
            foldable[value] = weight
    return foldable


def _bake(model: Model, feeds: Mapping[Value, Weight]) -> dict[Value, str]:
    """Make constants of these inputs, and return their names."""
    model.graph.set_inputs([value for value in model.graph.inputs if value not in feeds])
    for value, weight in feeds.items():
        value.weight = weight
        model.graph.add_initializer(value)
    return {value: value.name for value in feeds}


def _results(model: Model, baked: Mapping[Value, str], origins: Mapping[Value, list[Value]]) -> dict[Value, str]:
    """Return the constants that have to be fed, each named after the feed that it comes from.

    Inner names would not do, as they may differ between the models of one program.
    """
    source_of = {value: value for value in baked}
    for value, operands in origins.items():
        if fed := [operand for operand in operands if operand in source_of]:
            source_of[value] = source_of[_closest(value, fed)]
    stored = {value for graph in all_graphs(model.graph) for value in graph.initializers.values()}
    place = {value: index for index, value in enumerate(baked)}
    results = {}
    for value in sorted(filter(stored.__contains__, source_of), key=lambda each: place[source_of[each]]):
        if value in baked or value.is_graph_output:
            results[value] = value.name
        elif known(value.weight).dtype in PLAIN:
            results[value] = model.fresh_name(f"{baked[source_of[value]]}.folded")
    return results


def _closest(result: Value, operands: list[Value]) -> Value:
    """Of the weights that a new one was computed from, return the one that it takes the place of."""
    size = known(result.weight).size
    return min(operands, key=lambda operand: abs(known(operand.weight).size - size))
