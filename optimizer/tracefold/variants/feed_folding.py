"""Does once for each model the work that depends only on its feeds, so that the program need not do it in every run.

Models must still come to one program, so no rule that looks at values may see a fed one. Those rules run while the
feeds are inputs. Only the rules that compute new weights from any weights see them as constants.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tracefold.errors import present
from tracefold.events import Changed, Event, Note
from tracefold.fingerprint.hashing import Fingerprint
from tracefold.ir.edit import make_input
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_graphs
from tracefold.passes.folding import FoldOptions
from tracefold.passes.folding.rewriting import rewrite_of
from tracefold.program.program import Binding, Program
from tracefold.rewrite.disabled import DisabledRewrites
from tracefold.rewrite.folding import fold
from tracefold.rewrite.record import RewriteRecord
from tracefold.rewrite.rule import RuleSet
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.shapes.facts import PLAIN
from tracefold.shapes.fallback import read_type
from tracefold.weights.weight import Weight


class FeedsNotFolded(Note):
    template = "--fold-feeds was left out, as the models' feeds would fold into different graphs"


def fold_into_feeds(program: Program, rules: RuleSet, options: FoldOptions) -> Iterator[Event]:
    """Fold a copy of the graph with each variant's feeds. If all come to one graph, the program becomes that."""
    rules, rewrite = program.analysis(DisabledRewrites).rules_left(rules), rewrite_of(program, options)
    fold(rewrite, rules)
    start, names, count = program.snapshot(), _foldable_feeds(program), len(program.variants)
    digests, results = set(), []
    for index in range(count if count > 1 else 0):  # A lone variant has none to agree with.
        copy = ModelRewrite(start.decode(), rewrite.settings, record=RewriteRecord(count=rewrite.record.count))
        results.append(_fold_with(copy, rules, {name: program.bindings[name].values[index] for name in names}))
        digests.add(Fingerprint(copy.model).program_digest())
    if len(digests) > 1:
        yield FeedsNotFolded()
        return
    feeds = {name: program.bindings.pop(name).values[0] for name in names}
    results = [_fold_with(replace(rewrite), rules, feeds), *results[1:]]  # The program itself gets the first's.
    program.bindings |= {name: Binding([each[name] for each in results]) for name in results[0]}
    yield Changed("feeds folded", len(results[0].keys() - names))


def _foldable_feeds(program: Program) -> list[str]:
    """Return the feeds that may be replaced. Those without a fixed shape, such as the factors of --base, may not."""
    model, names = program.model, []
    for value in model.graph.inputs:
        binding = program.bindings.get(value.name)
        if binding is None or value.is_graph_output or binding.is_named:
            continue
        if read_type(model.declared[value].type).shape == binding.values[0].dims:
            names.append(value.name)
    return names


def _fold_with(rewrite: ModelRewrite, rules: RuleSet, feeds: Mapping[str, Weight]) -> dict[str, Weight]:
    """Bake feeds in, fold them, and make inputs of what they have become. Return the new feeds."""
    model = rewrite.model
    baked = _bake(model, {value: feeds[value.name] for value in model.graph.inputs if value.name in feeds})
    origins = rewrite.record.origins = {}
    fold(rewrite, rules.on_weights())
    rewrite.record.origins = None
    folded = {}
    for value, name in _results(model, baked, origins).items():
        folded[name] = present(value.weight)
        make_input(model, value)
        value.rename(name)
    return folded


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
        elif present(value.weight).dtype in PLAIN:
            results[value] = model.fresh_name(f"{baked[source_of[value]]}.folded")
    return results


def _closest(result: Value, operands: list[Value]) -> Value:
    """Of the weights that a new one was computed from, return the one that it takes the place of."""
    size = present(result.weight).size
    return min(operands, key=lambda operand: abs(present(operand.weight).size - size))
