"""Runs two models in onnxruntime, one after the other, and compares their outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import onnx

from tracefold.dump.text import type_text
from tracefold.ir.functions import expands_too_far
from tracefold.ir.semantics import RANDOM
from tracefold.runtime.feeds import Feed, required
from tracefold.runtime.sandbox import RunError, opened
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.verify.comparison import Tolerance, difference
from tracefold.verify.inputs import CannotGuessError, generate
from tracefold.verify.seeding import seed_alike
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Run, Verdict

_RUNS = 2


def verify_models(
    original: ModelFile,
    result: ModelFile,
    tolerance: Tolerance,
    given: Feed | None = None,
    feeds: Mapping[str, Any] | None = None,
) -> Verdict:
    """`given` replaces generated inputs; `feeds` holds the inputs that only `result` has."""
    feeds = feeds or {}
    if problem := _interface_difference(original.lazy.proto.graph, result.lazy.proto.graph):
        return Verdict(FAILED, problem)
    if original.lazy.proto.functions and expands_too_far(decode(original.lazy)):
        return Verdict(NOT_VERIFIED, "its functions expand without end, or nearly")
    seeded = None
    if _may_be_random(original.lazy.proto) or _may_be_random(result.lazy.proto):
        seeded = seed_alike(original.lazy, result.lazy)
    if seeded is not None:
        original, result = ModelFile(seeded[0], original.label), ModelFile(seeded[1], result.label)

    own = {info.name for info in original.lazy.proto.graph.input}
    extra = {info.name for info in required(result.lazy.proto.graph)} - own
    candidates = [given] if given is not None else generate(result.lazy.proto.graph, {*feeds, *extra})
    try:
        runs, remark = _expected(original, candidates)
    except CannotGuessError as error:
        return Verdict(NOT_VERIFIED, f"its inputs cannot be generated: {error}; pass --inputs")
    except RunError as error:
        if refusal := _refusal_of_fixed_sizes(original, result, {*feeds, *extra}):
            return Verdict(FAILED, refusal)
        return Verdict(NOT_VERIFIED, str(error))

    try:
        with opened(result, seed=2) as session:
            actual = [session.run({**feeds, **feed}) for feed, _ in runs]
    except RunError as error:
        return Verdict(FAILED, f"the result does not run: {error}")
    faults = _faults(runs, actual, tolerance)
    unsteady = _unsteady_outputs(original, runs, tolerance) if faults else set()
    faults = _faults(runs, actual, tolerance, unsteady.__contains__) if unsteady else faults
    if faults:
        return Verdict(FAILED, "; ".join(list(faults.values())[:3]))
    remarks = ["on the given inputs" if given is not None else f"on {_described(runs)}", remark]
    remarks += ["random nodes seeded alike"] if seeded and not unsteady else []
    if unsteady:
        remarks.append(f"only type and rank compared for {', '.join(map(repr, sorted(unsteady)))}, which is random")
    return Verdict(PASSED, "; ".join(filter(None, remarks)), runs, not seeded and not unsteady)


def _interface_difference(original: onnx.GraphProto, result: onnx.GraphProto) -> str | None:
    before, after = ([info.name for info in graph.output] for graph in (original, result))
    if before != after:
        return f"the outputs are {after}, expected {before}"
    taken = {info.name for info in result.input}
    lost = [info for info in required(original) if info.name not in taken]
    return f"the input {lost[0].name!r} ({type_text(lost[0].type)}) is missing" if lost else None


def _may_be_random(model: onnx.ModelProto) -> bool:
    bodies = [model.graph.node, *(function.node for function in model.functions)]
    for nodes in bodies:
        for node in nodes:
            if node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2):
                return True
            bodies += [attribute.g.node for attribute in node.attribute if attribute.HasField("g")]
    return False


def _expected(original: ModelFile, candidates: Iterable[Feed]) -> tuple[list[Run], str]:
    """Run the original until two sets of inputs have worked."""
    runs: list[Run] = []
    errors: list[RunError] = []
    loaded = False
    try:
        with opened(original) as session:
            loaded = True
            for feed in candidates:
                try:
                    runs.append((feed, session.run(feed)))
                except RunError as error:
                    errors.append(error)
                if len(runs) == _RUNS or (runs and not feed) or (errors and (errors[-1].fatal or not feed)):
                    break
    except CannotGuessError:
        if not runs and not errors:
            raise
    except RunError as error:
        raise RunError(f"onnxruntime cannot {'run' if loaded else 'load'} the original: {error}") from error
    if not runs:
        generated = not isinstance(candidates, list) and feed
        advice = " on generated inputs (pass --inputs)" if generated else ""
        raise RunError(f"the original does not run{advice}: {errors[0]}")
    return runs, "the original ran on no other" if errors and len(runs) < _RUNS else ""


def _refusal_of_fixed_sizes(original: ModelFile, result: ModelFile, left_out: Collection[str]) -> str | None:
    """Return what is wrong if the original runs, but not at the sizes that are fixed in the result."""
    before, after = original.lazy.proto.graph, result.lazy.proto.graph
    types = {info.name: type_text(info.type) for info in after.input}
    fixed = [info.name for info in required(before) if types[info.name] != type_text(info.type)]
    if not fixed:
        return None
    try:
        error = _first_refusal(original, generate(after, left_out))
        if error is None or error.limit or _first_refusal(original, generate(before)):
            return None
    except (CannotGuessError, RunError):
        return None
    shown = ", ".join(f"{name!r} as {types[name]}" for name in fixed[:3])
    return (
        f"the original runs at other sizes, but not with {shown}: {str(error).rstrip('.')}. Choose other sizes for "
        "--input-shape or --dim, or pass --inputs if it needs particular values at these"
    )


def _first_refusal(original: ModelFile, candidates: Iterable[Feed]) -> RunError | None:
    """Return why the original fails on the first inputs, or None if it runs on any."""
    errors: list[RunError] = []
    with opened(original) as session:
        for feed in candidates:
            try:
                session.run(feed)
            except RunError as error:
                errors.append(error)
            else:
                return None
            if errors[-1].fatal or errors[-1].limit:
                return errors[-1]
    return errors[0]


def _faults(
    runs: list[Run],
    actual: list[dict[str, Any]],
    tolerance: Tolerance,
    is_random: Callable[[str], bool] = lambda name: False,
) -> dict[str, str]:
    faults: dict[str, str] = {}
    for (_, expected), got in zip(runs, actual, strict=True):
        for name, want in expected.items():
            if fault := difference(want, got[name], tolerance, values=not is_random(name)):
                faults.setdefault(name, f"output {name!r} {fault}")
    return faults


def _unsteady_outputs(original: ModelFile, runs: list[Run], tolerance: Tolerance) -> set[str]:
    """Return the outputs on which the original disagrees with itself under another global seed."""
    try:
        with opened(original, seed=3) as session:
            return set(_faults(runs, [session.run(feed) for feed, _ in runs], tolerance))
    except RunError:
        return set()


def _described(runs: list[Run]) -> str:
    if not runs[0][0]:
        return "constants alone"
    shapes = {tuple(getattr(value, "shape", None) for value in feed.values()) for feed, _ in runs}
    return "generated inputs" + (" at two sizes" if len(shapes) > 1 else "")
