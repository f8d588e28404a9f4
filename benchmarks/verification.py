"""How many wrong models, rules and writers verification catches, and how many right models it rejects.

Usage: verification.py

Each fault is first shown to be real, in plain onnxruntime on an input that comes with it.
"""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort

import tracefold
from base_models import BASES, Array, Feeds, Source
from measure import table
from sabotage import WRONG_RULES, WRONG_WRITERS, WrongRule, WrongWriter
from tracefold.api.verify import compare_files
from tracefold.verify.options import VerifyOptions
from wrong_models import Mutant, mutants

LEVELS = ort.GraphOptimizationLevel
RTOL, ATOL = 1e-4, 1e-5  # Rounding stays well within these in such small models.


class Finding(NamedTuple):
    name: str
    failure: str | None = None  # what the checker did, if that was not the right thing


def save(source: Source, parent: Path, external: bool = False) -> Path:
    """Write a model into a new folder."""
    path = Path(tempfile.mkdtemp(dir=parent)) / "model.onnx"
    onnx.save(source.build(), path, save_as_external_data=external, location="model.data")
    return path


def load(path: Path, level: object = LEVELS.ORT_DISABLE_ALL, optimized: Path | None = None) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    if optimized is not None:
        options.optimized_model_filepath = str(optimized)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def is_close(expected: Array, actual: Array) -> bool:
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    return np.allclose(actual, expected, RTOL, ATOL)


def agree(base: Path, other: Path, witness: Feeds) -> bool:
    """Both models must load, and the base must run."""
    first, second = load(base), load(other)
    expected = first.run(None, witness)
    if not all(np.isfinite(array).all() for array in expected):
        raise SystemExit("A base model gives numbers that are not finite.")
    if [info.name for info in first.get_outputs()] != [info.name for info in second.get_outputs()]:
        return False
    promoted = other.with_suffix(".feeds.npz")
    if promoted.exists():
        witness = witness | tracefold.load_feeds(promoted)
    try:
        actual = second.run(None, witness)
    except Exception:  # onnxruntime's errors have no base class of their own.
        return False
    return all(map(is_close, expected, actual))


def prove_wrong(name: str, base: Path, other: Path, witness: Feeds) -> None:
    if agree(base, other, witness):
        raise SystemExit(f"{name}: its witness shows no difference from the base model.")


def judge_mutant(mutant: Mutant, folder: Path) -> Finding:
    base, wrong = save(mutant.base, folder), save(mutant.wrong, folder)
    prove_wrong(mutant.name, base, wrong, mutant.witness)
    try:
        status = compare_files(base, wrong, None, VerifyOptions()).status
    except tracefold.TracefoldError as error:
        return Finding(mutant.name, "refused as bad input: " + re.sub(r"\S+/", "", str(error)))
    if status != "failed":
        return Finding(mutant.name, status)
    return Finding(mutant.name)


def judge_rule(wrong: WrongRule, folder: Path) -> Finding:
    """The rule must be named, and the result must be right without it."""
    name, base = wrong.rule.name, save(wrong.base, folder)
    unchecked, checked = base.with_name("unchecked.onnx"), base.with_name("checked.onnx")
    with wrong.installed():
        tracefold.optimize(base, unchecked, verify=False)
        prove_wrong(name, base, unchecked, wrong.witness)
        try:
            [entry] = tracefold.optimize(base, checked).report["models"]
        except tracefold.CheckError as error:
            return Finding(name, f"caught, but not undone: {error}")
    if not agree(base, checked, wrong.witness):
        return Finding(name, "a wrong model was written")
    if not any(f"the rule {name} failed verification at " in note for note in entry["notes"]):
        return Finding(name, f"undone, but not named: {entry['notes']}")
    return Finding(name)


def judge_writer(wrong: WrongWriter, folder: Path) -> Finding:
    base = save(wrong.base, folder, wrong.external)
    sound, unchecked, checked = (base.with_name(f"{stem}.onnx") for stem in ("sound", "unchecked", "checked"))
    tracefold.optimize(base, sound, **wrong.options)
    if not agree(base, sound, wrong.witness):
        raise SystemExit(f"{wrong.name}: the result is wrong even without the sabotage.")
    with wrong.installed():
        tracefold.optimize(base, unchecked, verify=False, **wrong.options)
        prove_wrong(wrong.name, base, unchecked, wrong.witness)
        try:
            tracefold.optimize(base, checked, **wrong.options)
        except tracefold.CheckError:
            return Finding(wrong.name)
    return Finding(wrong.name, "a wrong model was written")


def judge_right_model(name: str, base: Path, other: Path) -> Finding:
    status = compare_files(base, other, None, VerifyOptions()).status
    if status != "passed":
        return Finding(name, status)
    return Finding(name)


def judge_own_result(name: str, base: Path) -> Finding:
    """A rewrite that `optimize` undoes is a false alarm too."""
    result = base.with_name("tracefold.onnx")
    try:
        [entry] = tracefold.optimize(base, result).report["models"]
    except tracefold.CheckError as error:
        return Finding(name, str(error))
    for note in entry["notes"]:
        if "failed verification" in note:
            return Finding(name, note)
    return judge_right_model(name, base, result)


def judge_right_models(folder: Path) -> Iterator[Finding]:
    for name, source in BASES.items():
        base = save(source, folder)
        yield judge_own_result(f"{name} after tracefold", base)
        for label, level in (("basic", LEVELS.ORT_ENABLE_BASIC), ("extended", LEVELS.ORT_ENABLE_EXTENDED)):
            optimized = base.with_name(f"{label}.onnx")
            load(base, level, optimized)
            yield judge_right_model(f"{name} after onnxruntime's {label} level", base, optimized)


def failures(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.failure is not None]


def show_failures(heading: str, findings: list[Finding]) -> None:
    failed = failures(findings)
    print(f"\n{heading}: {len(failed)} of {len(findings)}")
    for finding in failed:
        print(f"- {finding.name} ({finding.failure})")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kinds = {kind: [judge_mutant(mutant, folder) for mutant in group] for kind, group in mutants().items()}
        models = [finding for findings in kinds.values() for finding in findings]
        rules = [judge_rule(wrong, folder) for wrong in WRONG_RULES]
        writers = [judge_writer(wrong, folder) for wrong in WRONG_WRITERS]
        right = list(judge_right_models(folder))
    kinds |= {"all of these": models, "sabotaged rules, named and undone": rules, "sabotaged writers": writers}
    rows = [(kind, len(findings), len(findings) - len(failures(findings))) for kind, findings in kinds.items()]
    table(["kind", "wrong models", "caught"], rows)
    show_failures("Missed", models + rules + writers)
    show_failures("False alarms", right)


if __name__ == "__main__":
    main()
