"""The check that a result compiles on a backend, and gives there what onnxruntime gave before it was legalized."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tracefold.backends import BackendName, backend_class
from tracefold.backends.child import ChildError, in_child
from tracefold.errors import TracefoldError, counted
from tracefold.ir.attributes import attr
from tracefold.ir.model import all_nodes, all_values
from tracefold.runtime.feeds import Feed, required
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.runtime.tolerance import compare
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.reader import ModelFile
from tracefold.verify.comparison import Comparison
from tracefold.verify.models import WHOLE_MODEL_BUDGET, flattened, not_guessable
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.maker import Probe, ProbeMaker
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.seeding import may_be_random
from tracefold.verify.tally import Tally
from tracefold.verify.trial import Trial, circumstances
from tracefold.verify.verdict import FAILED, NOT_VERIFIED, PASSED, Verdict
from tracefold.weights.datatypes import DataType

Outputs = dict[str, Any]
_RTOL_WITH_BLOCKS = 0.05  # Kernels for blocks of integer weights may round their activations to 8 bits.


class BackendCheck:
    """Checks one variant after another. Those of one program share its compile."""

    def __init__(self, name: BackendName) -> None:
        self._name, self._backend = name, backend_class(name)()
        self._saved: tuple[ModelFile, Path] | None = None
        self._remove_saved: Callable[[], object] = lambda: None

    def __call__(self, comparison: Comparison) -> Verdict:
        try:
            return self._compare(comparison, self._compiled(comparison.after))
        except TracefoldError as error:
            return Verdict(FAILED, error.cause)
        except ChildError as error:
            return Verdict(FAILED, f"on {self._backend.title}, the result does not run: {error}")
        except CannotGuessError as error:
            return not_guessable(error)
        except RunError as error:
            return Verdict(NOT_VERIFIED, f"{self._backend.title} compiles it, but there is no reference: {error}")

    def _compiled(self, model: ModelFile) -> Path:
        if self._saved is None or self._saved[0] is not model:
            self._remove_saved()
            self._saved, folder = None, Path(tempfile.mkdtemp(prefix="tracefold-"))
            self._remove_saved = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._backend.save(model, folder)
            self._saved = (model, folder)
        return self._saved[1]

    def _compare(self, comparison: Comparison, folder: Path) -> Verdict:
        state = {name: weight.numpy() for name, weight in comparison.state.items()}
        shapes = ShapeAnalysis(flattened(comparison.before)).infer_all()
        trial = Trial(ProbeMaker(Clues(shapes), left_out=state), comparison.request_for(comparison.before))
        has_blocks = any(attr(node, "block_size") for node in all_nodes(shapes.model.graph))
        expected = _expected(comparison, trial, state, optimized=has_blocks and self._name == "onnxruntime")
        if not expected:
            raise RunError(trial.why_none_ran())
        run = partial(_run_all, self._name, folder, comparison.arrays() | state, [probe.feed for probe, _ in expected])
        results = in_child(run, comparison.after.size())
        has_float16 = any(shapes[value].dtype == DataType.FLOAT16 for value in all_values(shapes.model.graph))
        tolerance = replace(comparison.request.tolerance, in_float16=has_float16)
        if has_blocks and not tolerance.is_explicit:
            tolerance = replace(tolerance, rtol=_RTOL_WITH_BLOCKS)
        tally = Tally(tolerance)
        random = _random_outputs(comparison, expected[0], state)
        for (probe, outputs), got in zip(expected, results, strict=True):
            for name, want in outputs.items():
                tally.add(name, want, got[name], probe, values=name not in random)
        where = f"on {self._backend.title}"
        for fault in tally.finish():
            return Verdict(FAILED, f"{where}, output {fault.name!r} {fault.problem}{circumstances(fault.probe)}")
        detail = f"{where}, {counted(len(expected), 'run')} agree with onnxruntime within {tally.max_error:.2g}"
        if random:
            detail += " (random outputs only in type and rank)"
        return trial.passed(Verdict(PASSED, detail, max_error=tally.max_error))


def _expected(comparison: Comparison, trial: Trial, state: Feed, optimized: bool) -> list[tuple[Probe, Outputs]]:
    """Return onnxruntime's outputs on the probes that backends must agree on: usual values, and defaults left alone."""
    names = {info.name for info in required(comparison.before.lazy.proto.graph)}
    expected: list[tuple[Probe, Outputs]] = []

    def run(probe: Probe) -> Outputs:
        outputs = session.run(state | probe.feed)
        if probe.is_given or (not probe.style.is_extreme and probe.feed.keys() <= names):
            expected.append((probe, outputs))
        return outputs

    with opened(comparison.before, Setup(custom_ops=comparison.request.custom_ops, optimized=optimized)) as session:
        trial.explore(WHOLE_MODEL_BUDGET, run)
    return expected


def _random_outputs(comparison: Comparison, first: tuple[Probe, Outputs], state: Feed) -> set[str]:
    """Return the outputs that onnxruntime does not repeat. Each backend has a generator of its own."""
    if not may_be_random(comparison.before.lazy.proto):
        return set()
    (probe, outputs), tolerance = first, comparison.request.tolerance
    with opened(comparison.before, Setup(seed=2, custom_ops=comparison.request.custom_ops)) as session:
        runs = [session.run(state | probe.feed) for _ in range(2)]
    return {name for again in runs for name in outputs if compare(outputs[name], again[name], tolerance).problem}


def _run_all(name: BackendName, folder: Path, held: Feed, feeds: Sequence[Feed]) -> list[Outputs]:
    executable = backend_class(name)().load(folder)
    return [
        executable.run({key: executable.upload(key, array) for key, array in (held | feed).items()}) for feed in feeds
    ]
