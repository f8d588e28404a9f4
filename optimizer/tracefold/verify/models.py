"""Checks two models against each other without knowing how one was made from the other."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from typing import Any

from tracefold.errors import some
from tracefold.ir.edit import lift_constants
from tracefold.ir.functions import expands_too_far, inline_all
from tracefold.ir.model import Model, all_nodes
from tracefold.runtime.feeds import Feed, check_passable
from tracefold.runtime.sandbox import RunError, Session, Setup, opened
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.verify.branches import BranchWatch, find_ifs
from tracefold.verify.decisions import Decisions
from tracefold.verify.harness import Harness
from tracefold.verify.interface import interface_fault, misdeclared_output, narrow_inputs
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.ladder import generate
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.request import Request
from tracefold.verify.sampling import first_run
from tracefold.verify.stand_ins import is_custom
from tracefold.verify.trial import Trial
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.verify.whole import Expected, ModelPair

WHOLE_MODEL_BUDGET = Budget(base=2e10, per_byte=600, first_runs=8)


def flattened(file: ModelFile) -> Model:
    """Return a model's graph with its functions inlined, and with initializers for its Constant nodes."""
    model = decode(file.lazy, file.label)
    inline_all(model)
    lift_constants(model, model.graph)
    return model


def cannot_be_checked(original: ModelFile, model: Model) -> Verdict | None:
    if expands_too_far(model):
        return Verdict(NOT_VERIFIED, "its functions expand without end, or nearly")
    try:
        check_passable(original.lazy.proto.graph)
    except RunError as error:
        return Verdict(NOT_VERIFIED, f"onnxruntime cannot run the original: {error}")
    return None


def not_guessable(error: CannotGuessError) -> Verdict:
    return Verdict(NOT_VERIFIED, f"its inputs cannot be generated: {error}; pass --inputs")


def verify_models(
    original: ModelFile,
    result: ModelFile,
    request: Request,
    feeds: Feed,
    may_narrow: bool,
    budget: Budget = WHOLE_MODEL_BUDGET,
) -> Verdict:
    """Return the verdict on two models that are run whole.

    `feeds` holds the inputs that only `result` has. If it `may_narrow` an input, only those sizes are tried.
    """
    first, second = flattened(original), flattened(result)
    if fault := interface_fault(first, second, feeds, may_narrow):
        return Verdict(FAILED, fault, may_be_rounding=False)
    if verdict := cannot_be_checked(original, first):
        return verdict
    narrowed = narrow_inputs(first, second)
    ours, theirs = ShapeAnalysis(first).infer_all(), ShapeAnalysis(second).infer_all()
    clues = Clues(ours)
    clues.add_those_of(theirs)
    trial = Trial(ProbeMaker(clues, left_out=feeds), request)
    pair = ModelPair(original, result, feeds, request.tolerance, Setup(custom_ops=request.custom_ops))
    if request.tolerance.in_float16:
        pair.judge_by(Decisions(ours, theirs), flattened(pair.original), flattened(pair.result))
    try:
        expected, notes = _explore(pair, trial, budget)
    except CannotGuessError as error:
        return not_guessable(error)
    except RunError as error:
        lacks_library = request.custom_ops is None and any(map(is_custom, all_nodes(first.graph)))
        advice = " without its custom ops (pass --custom-ops)" if lacks_library else ""
        return Verdict(NOT_VERIFIED, f"onnxruntime cannot load the original{advice}: {error}")
    if not expected:
        return _when_none_ran(pair, trial, narrowed)
    return _compare(pair, trial, expected, [*trial.notes(), *notes])


def _explore(pair: ModelPair, trial: Trial, budget: Budget) -> tuple[Expected, list[str]]:
    """Return the original's outputs on each probe, and notes on the branches that none of them took."""
    model = flattened(pair.original)
    outputs = {value.name: value for value in model.graph.outputs}
    names = {value: name for name, value in outputs.items()}
    has_ifs = any(find_ifs(model.graph))
    watch = BranchWatch(model, list(model.graph))
    opening: AbstractContextManager[Session] = opened(pair.original, pair.setup)
    if has_ifs or not pair.original.runnable:  # A harness spares a copy of the weights.
        harness = Harness(model, [*outputs.values(), *watch.counters.values()])
        opening, names = harness.opened(pair.setup), harness.names
    expected: list[tuple[Probe, dict[str, Any]]] = []

    def run(probe: Probe) -> dict[str, Any]:
        results = session.run(probe.feed)
        watch.observe(results, names)
        expected.append((probe, {name: results[names[value]] for name, value in outputs.items()}))
        return expected[-1][1]

    with opening as session:
        trial.explore(budget, run)
        trial.explore_empty()
    if pair.is_seeded and trial.errors:  # A run that failed has drawn numbers that the result will not draw.
        return pair.run_original(trial.probes), watch.notes()
    return expected, watch.notes()


def _compare(pair: ModelPair, trial: Trial, expected: Expected, notes: list[str]) -> Verdict:
    agreement = pair.compare(expected, locate=True)
    if agreement.fault is not None:
        return Verdict(FAILED, agreement.fault, may_be_rounding=agreement.has_run)
    for _, outputs in expected:
        if fault := misdeclared_output(pair.original.lazy.proto.graph, pair.result.lazy.proto.graph, outputs):
            return Verdict(FAILED, fault, may_be_rounding=False)
    remarks = [trial.what_was_tried(), f"largest error {agreement.max_error:.2g}", trial.what_was_left_out()]
    if random := sorted(agreement.random_outputs):
        remarks.append(f"only type and rank compared for {some(random)}, which is random")
    elif pair.is_seeded:
        remarks.append("random nodes seeded alike")
    probe, outputs = expected[0]
    run = None if pair.setup.custom_ops else (probe.feed, outputs)
    steady = not pair.is_seeded and not random
    return trial.passed(Verdict(PASSED, "; ".join(filter(None, remarks)), run, steady, notes, agreement.max_error))


def _when_none_ran(pair: ModelPair, trial: Trial, narrowed: list[str]) -> Verdict:
    """Return the verdict if no probe ran: a failure if the original runs, but not at the result's fixed sizes."""
    is_refusal = bool(trial.errors) and not any(error.limit for error in trial.errors)
    if not (narrowed and is_refusal and trial.is_generated and _runs_at_some_size(pair)):
        return Verdict(NOT_VERIFIED, trial.why_none_ran())
    reason = str(trial.errors[0]).rstrip(".")
    detail = (
        f"the original runs at other sizes, but not with {', '.join(narrowed[:3])}: {reason}. "
        "Choose other sizes for --input-shape or --dim, or pass --inputs if it needs particular values at these"
    )
    return Verdict(FAILED, detail, may_be_rounding=False)


def _runs_at_some_size(pair: ModelPair) -> bool:
    with suppress(CannotGuessError, RunError), opened(pair.original, pair.setup) as session:
        return first_run(session, generate(pair.original.lazy)) is not None
    return False
