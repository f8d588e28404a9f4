"""The pass that slices the logits, and its check. Folding then moves the Slice before the product that gives them."""

from __future__ import annotations

from collections.abc import Iterator

from tracefold.errors import TracefoldError, some
from tracefold.ir.edit import take_over
from tracefold.ir.graph import Graph, Value
from tracefold.ir.model import Model
from tracefold.passes.last_token import KeptLastToken
from tracefold.program.program import Program
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.shapes.facts import FLOATS, UnknownError, known
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import flattened
from tracefold.verify.structure import ValueNumbers
from tracefold.verify.verdict import FAILED, PASSED, Verdict

_LAST_POSITION = (1, -1, 2**63 - 1, 1)  # axis, start, end and step


def keep_last_token(program: Program) -> Iterator[KeptLastToken]:
    """Cut the logits from [batch, length, vocabulary] to [batch, 1, vocabulary]."""
    model = program.model
    index = _index_of_logits(model)
    for graph, logits in _sources(model.graph, index):
        b = Builder(ShapeAnalysis(model))
        last = b.slice(logits, [_LAST_POSITION])
        b.move_into(graph)
        take_over(model, logits, last)
        logits.rename(model.fresh_name(f"{last.name}.all"))
        _declare_one_position(model, last)
    _declare_one_position(model, model.graph.outputs[index])
    yield KeptLastToken(model.graph.outputs[index].name)


def _index_of_logits(model: Model) -> int:
    """Return the place of the output that is named logits, or else of the only one that is shaped like logits."""
    shapes, outputs = ShapeAnalysis(model), list(model.graph.outputs)
    named = [value for value in outputs if value.name == "logits"] or outputs
    if any(shapes.declared(value).shape is None for value in named):
        shapes.infer_all()
    floats = [value for value in named if value.producer and shapes.declared(value).dtype in FLOATS]
    found = [value for value in floats if len(shapes.declared(value).shape or shapes[value].shape or ()) == 3]
    if len(found) == 1:
        return outputs.index(found[0])
    cause = f"--last-token needs one output of shape [batch, length, vocabulary], and finds {len(found) or 'none'}"
    hint = "Choose one with --keep-output." if found else f"It looked at {some([value.name for value in named])}."
    raise TracefoldError(cause, file=model.label, hint=hint)


def _sources(graph: Graph, index: int) -> list[tuple[Graph, Value]]:
    """Return a graph with one of its outputs, or, if an If gives that and nothing else reads it, its branches."""
    value = graph.outputs[index]
    node = value.producer
    if node is None or node.op_id != ("", "If", "") or value.use_count > 1:
        return [(graph, value)]
    place = node.outputs.index(value)
    results = [branch.outputs[place] for branch in node.subgraphs]
    if any(result.producer is None or result.use_count > 1 for result in results):
        return [(graph, value)]
    return [source for branch in node.subgraphs for source in _sources(branch, place)]


def _declare_one_position(model: Model, value: Value) -> None:
    if value in model.declared and len(sizes := model.edit_declaration(value).type.tensor_type.shape.dim) == 3:
        sizes[1].dim_value = 1


def check_last_token(comparison: Comparison) -> Verdict:
    """Prove that the logits are a Slice of the last position, and that the model without it is the original."""
    before, after, numbers = flattened(comparison.before), flattened(comparison.after), ValueNumbers()
    names, index = [value.name for value in before.graph.outputs], _index_of_logits(before)
    if names != [value.name for value in after.graph.outputs]:
        return Verdict(FAILED, "with --last-token, the outputs have other names")
    shapes = ShapeAnalysis(after)
    for graph, last in _sources(after.graph, index):
        if not _takes_last_position(shapes, last):
            return Verdict(FAILED, f"with --last-token, {names[index]!r} is not the last position")
        graph.replace_output(last, known(known(last.producer).inputs[0]))
    old, new = numbers.of_model(before), numbers.of_model(after)
    for name, ours, theirs in zip(names, before.graph.outputs, after.graph.outputs, strict=True):
        if old[ours] != new[theirs]:
            return Verdict(FAILED, f"with --last-token, {name!r} is not computed as in the original")
    return Verdict(PASSED, "the logits are the original's last")


def _takes_last_position(shapes: ShapeAnalysis, value: Value) -> bool:
    try:
        op = known(shapes.op(value.producer))
        cut = op.ints(3, "axes"), op.ints(1, "starts"), op.ints(2, "ends"), op.ints(4) or (1,)
    except UnknownError:
        return False
    return op.type == "Slice" and cut == ((1,), (-1,), (2**63 - 1,), (1,))
