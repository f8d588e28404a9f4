"""The pass that converts a model to float16, and its check."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx

from tracefold.events import Change, Changed, Event, Note, events_of
from tracefold.ir import traits
from tracefold.ir.edit import lift_constants
from tracefold.ir.functions import inline_all
from tracefold.ir.graph import Value
from tracefold.ir.model import Model, all_nodes, all_values
from tracefold.passes.float16 import KeptFloat32
from tracefold.passes.float16.blame import make_accurate
from tracefold.passes.float16.choice import Choice
from tracefold.passes.float16.conversion import Converter
from tracefold.passes.float16.growth import MEASURED, UNKNOWN
from tracefold.passes.float16.rehearsal import Rehearsal, budget_for
from tracefold.passes.keep_float32.selection import named_float32
from tracefold.program.program import Program
from tracefold.runtime.feeds import conform
from tracefold.runtime.sandbox import RunError
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import FLOATS
from tracefold.storage.arrays import load_feeds, written_array_names
from tracefold.storage.own_feeds import feeds_beside
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import flattened, verify_models
from tracefold.verify.options import VerifyOptions
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.request import Request, Requests
from tracefold.verify.verdict import PASSED, Verdict

_QUANTIZED = traits.QUANTIZATION | traits.INTEGER_PRODUCTS | traits.QLINEAR_PRODUCTS
_QUANTIZED |= traits.names(
    "DynamicQuantizeLSTM DynamicQuantizeMatMul GatherBlockQuantized MatMulNBits QAttention QGemm"
)
_MARGIN = 0.5  # The conversion aims at this share of the tolerance, which leaves room for other inputs.
_LEAST_SAVING = 0.1  # of the weights' bytes, below which the user is told


class OwnFeeds(Change):
    """The feeds file beside a model that was promoted earlier. Made-up weights would tell nothing."""

    path: Path
    template = "Measured with the feeds in {path.name}"


class AlreadyQuantized(Note):
    template = "--float16 left the model as it is, as it is quantized already"


class NotFinite(Note):
    weights: list[str]
    template = "--float16 left the weight {weights} as it is, as it holds NaN or infinity"


class Unmeasured(Note):
    cause: str
    template = "--float16 only stores the weights in float16, and all nodes compute in float32, as {cause}"


class UnknownRange(Note):
    layers: int
    total: int
    inputs: list[str]
    template = (
        "{layers} of {total} layers compute in float32, as the input {inputs} may be too large for float16; "
        "pass --inputs with real data to convert them too"
    )


class LittleSaved(Note):
    share: float
    cause: str
    template = "--float16 saves only {share:.0%} of the weights' size, as {cause}"


def convert_to_float16(
    program: Program, patterns: Sequence[str], skipped_ops: Collection[str], verification: VerifyOptions
) -> Iterator[Event]:
    """Convert what is safe. The model is run for that even if the result is not to be verified."""
    model = program.model
    source = program.variants[0].snapshot.decode() if program.variants else model
    if any(node.op_type in _QUANTIZED for root in source.roots() for node in all_nodes(root)):
        yield AlreadyQuantized()
        return
    _flatten(model)
    program.analyses.pop(ShapeAnalysis, None)
    graph = program.snapshot().file.lazy.proto.graph
    own_feeds = [OwnFeeds(path) for each in program.variants for path in feeds_beside(each.source)[:1]]
    yield from own_feeds
    request = Requests(verification).for_part_of_model(graph)
    fed = {*program.bindings, *(name for each in own_feeds for name in written_array_names(each.path) or ())}
    inputs = {
        value: _degree(program.shapes(), value, request)
        for value in model.graph.inputs
        if value.name not in fed and value.weight is None
    }
    request = replace(_with_feeds(request, own_feeds, graph), tolerance=_aim(verification))
    choice = Choice(program.shapes(), inputs)
    skipped = [node for node in all_nodes(model.graph) if node.op_type in skipped_ops]
    choice.keep_with_weights([*named_float32(program, patterns).nodes, *skipped], "named")
    converter, rehearsal = Converter(choice), Rehearsal(program, request)
    images = [value.name for value in inputs if _is_image(program.shapes(), value) and not _is_given(value, request)]
    try:
        peaks = rehearsal.measure({value.name for node in choice.halved for value in choice.operands(node)}, images)
    except (RunError, CannotGuessError) as error:
        choice.keep_what_does_not_fit({})
        yield Unmeasured(str(error))
    else:
        choice.keep_what_does_not_fit(peaks)
        make_accurate(choice, converter, rehearsal)
        if choice.halved and not rehearsal.loads_by_default(converter):
            choice.keep(list(choice.halved), "does not load")
    yield from _notes(choice, [value.name for value in choice.roles.floats(inputs) if not _is_given(value, request)])
    kept = [
        KeptFloat32(node.name or node.outputs[0].name, node.op_type, choice.kept[node])
        for node in all_nodes(model.graph)
        if node in choice.kept
    ]
    before = _weight_bytes(model)
    converter.halve(model)
    if (saving := 1 - _weight_bytes(model) / max(before, 1)) < _LEAST_SAVING or not before:
        is_inaccurate = "loses accuracy" in choice.kept.values()
        cause = (
            "rounding them changes the results too much"
            if is_inaccurate
            else "the rest are fed, small, named, or must stay exact"
        )
        yield LittleSaved(max(saving, 0) if before else 0, cause)
    yield Changed("nodes halved", len(choice.halved))
    yield Changed("weights halved", len(choice.stored))
    yield from kept


def _flatten(model: Model) -> None:
    """Inline the functions, and give each value a name that no other subgraph has, by which copies know it."""
    inline_all(model)
    lift_constants(model, model.graph)
    seen = {value.name for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in list(all_values(model.graph)):
        is_interface = value.graph is model.graph and (value.is_graph_input or value.is_graph_output)
        if value.name and value.name in seen and not is_interface:
            value.rename(model.fresh_name(value.name))
        seen.add(value.name)


def _aim(options: VerifyOptions) -> Tolerance:
    rtol = None if options.rtol is None else options.rtol * _MARGIN
    return Tolerance(rtol, options.atol * _MARGIN, slack=_MARGIN, in_float16=True)


def _with_feeds(request: Request, files: Sequence[OwnFeeds], graph: onnx.GraphProto) -> Request:
    """Return a request that runs the user's inputs with each feeds file."""
    names, given = {info.name for info in graph.input}, []
    for file in files:
        arrays = {name: array for name, array in load_feeds(file.path).items() if name in names}
        given += [conform(arrays, graph.input, (), file.path) | feed for feed in request.given or [{}]]
    return replace(request, given=given or request.given)


def _degree(shapes: ShapeAnalysis, value: Value, request: Request) -> float:
    """Return an input's degree (see `growth`). The range of an image, of bytes and of a mask is known."""
    dtype = shapes[value].dtype
    if dtype not in FLOATS and "mask" in value.name.lower():
        return 0
    is_known = _is_given(value, request) or _is_image(shapes, value) or dtype.name in ("BOOL", "INT8", "UINT8")
    return MEASURED if is_known else UNKNOWN


def _is_given(value: Value, request: Request) -> bool:
    return any(value.name in feed for feed in request.given)


def _is_image(shapes: ShapeAnalysis, value: Value) -> bool:
    """Return whether an input is like float[batch, 3, height, width], or that with the channels last."""
    shape = shapes[value].shape or ()
    return shapes[value].dtype in FLOATS and len(shape) == 4 and 3 in (shape[1], shape[3])


def _weight_bytes(model: Model) -> int:
    return sum(value.weight.nbytes for value in all_values(model.graph) if value.weight)


def _notes(choice: Choice, unknown_inputs: list[str]) -> Iterator[Note]:
    not_finite = [value for value, contents in choice.contents.items() if not math.isfinite(contents.peak)]
    if names := [value.name for value in not_finite if value.weight and value.weight.size > 1]:  # The rest are masks.
        yield NotFinite(names)
    layers = [node for node in choice.roles.layers if node.op_type in traits.FLOAT_PRODUCTS]
    at_risk = [node for node in layers if choice.degrees[node.outputs[0]] and "overflow" in choice.kept.get(node, "")]
    if unknown_inputs and len(at_risk) > len(layers) / 2:
        yield UnknownRange(len(at_risk), len(layers), unknown_inputs)


def check_float16(comparison: Comparison) -> Verdict:
    """Run both models whole, as every node has changed."""
    before = comparison.before
    request = _with_feeds(comparison.request, events_of(OwnFeeds, comparison.records), before.lazy.proto.graph)
    request = replace(request, tolerance=replace(request.tolerance, in_float16=True))
    verdict = verify_models(
        before, comparison.after, request, comparison.arrays(), False, budget_for(flattened(before))
    )
    if verdict.status == PASSED:
        return replace(verdict, detail=f"in float16, largest error {verdict.max_error:.2g}")
    return replace(verdict, detail=f"in float16, {verdict.detail}")
