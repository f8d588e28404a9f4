"""Compares two models, and gives the verdict."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from threadpoolctl import threadpool_limits

from tracefold.diffing.records import ChangeEntry, DiffReport, DiffVerdict, ValueChange
from tracefold.diffing.side import Side
from tracefold.diffing.values import measure
from tracefold.fingerprint import reasons
from tracefold.fingerprint.differences import Finding, find_differences, is_promotable
from tracefold.fingerprint.outline import SHAPE
from tracefold.ir.attributes import attr
from tracefold.ir.traits import REDUCTIONS
from tracefold.storage.contents import metadata
from tracefold.storage.reader import ModelFile
from tracefold.variants.attribute_weights import WEIGHT_ATTRIBUTES
from tracefold.weights import spans

_THREADS = 2
_AXES_PORTS = dict.fromkeys(REDUCTIONS | {"CumSum", "Squeeze", "Unsqueeze"}, "input 1") | {"Slice": "input 3"}
_ANYTHING_ELSE = "a node's optional outputs, its subgraph or function, the order of side effects, or an annotation"


def compare(first: ModelFile, second: ModelFile) -> DiffReport:
    pool = ThreadPoolExecutor(_THREADS)
    try:
        with threadpool_limits(1, "blas"):
            list(pool.map(_hash, (first, second)))
            old, new = Side(first), Side(second)
            findings = _findings(old, new)
            values = pool.map(partial(_value_change, old, new), findings)
            changes = [_entry(old, new, *pair) for pair in zip(findings, values, strict=True)]
    finally:
        pool.shutdown(cancel_futures=True)
    return DiffReport(first.label, second.label, _verdict(old, new, findings), changes, list(_notes(first, second)))


def _hash(file: ModelFile) -> None:
    for payload in file.lazy.payloads:
        spans.digest(payload)


def _findings(old: Side, new: Side) -> list[Finding]:
    """Return the differences. The fingerprints have the last word on whether there are any but in constants."""
    findings = find_differences(old.outline, new.outline)
    if old.outline.structure != new.outline.structure and all(is_promotable(each.reason) for each in findings):
        return [Finding(reasons.PartChanged(_ANYTHING_ELSE)), *findings]
    return findings


def _value_change(old: Side, new: Side, finding: Finding) -> ValueChange | None:
    if finding.slots is None or not isinstance(finding.reason, reasons.ConstantChanged):
        return None
    return measure(old.fingerprint.weights[finding.slots[0]], new.fingerprint.weights[finding.slots[1]])


def _entry(old: Side, new: Side, finding: Finding, values: ValueChange | None) -> ChangeEntry:
    sketches = None
    if finding.old_nodes or finding.new_nodes or finding.borders:
        before = old.sketch(finding.old_nodes, [(border.old, border.port) for border in finding.borders])
        sketches = before, new.sketch(finding.new_nodes, [(border.new, border.port) for border in finding.borders])
    nodes = list(map(old.describe, finding.old_nodes)), list(map(new.describe, finding.new_nodes))
    return ChangeEntry(finding.reason, *nodes, values, sketches)


def _verdict(old: Side, new: Side, findings: Sequence[Finding]) -> DiffVerdict:
    if not findings:
        return "identical"
    rest = [each for each in findings if not is_promotable(each.reason) and not _is_attribute_weight(old, new, each)]
    if not rest:
        return "constants"
    axes = {vertex.constants.get(_AXES_PORTS[vertex.op]) for vertex in new.outline.vertices if vertex.op in _AXES_PORTS}
    # An exporter stores equal sizes once, so other sizes may be shared in another way.
    rest = [each for each in rest if not isinstance(each.reason, reasons.SharingChanged)]
    return "sizes" if rest and all(_is_size(each, axes) for each in rest) else "structure"


def _is_attribute_weight(old: Side, new: Side, finding: Finding) -> bool:
    """Return whether it is new values for the weights of an `ai.onnx.ml` op, which promotion feeds too."""
    if not isinstance(finding.reason, reasons.AttributeChanged):
        return False
    before, after = old.fingerprint.nodes[finding.old_nodes[0]], new.fingerprint.nodes[finding.new_nodes[0]]
    name = finding.reason.name
    return name in WEIGHT_ATTRIBUTES.get(after.op_type, ()) and len(attr(before, name, ())) == len(
        attr(after, name, ())
    )


def _is_size(finding: Finding, axes: set[int | None]) -> bool:
    match finding.reason:
        case reasons.ConstantChanged(role=role):
            return role == SHAPE and finding.slots is not None and finding.slots[1] not in axes
        case reasons.ConstantReshaped(aspect=aspect):
            return aspect == "shape"
        case reasons.InterfaceChanged(before=before, after=after):
            return before.partition("[")[0] == after.partition("[")[0]
    return False


def _notes(first: ModelFile, second: ModelFile) -> Iterator[str]:
    ours, theirs = first.lazy.proto, second.lazy.proto
    producers = [f"{proto.producer_name} {proto.producer_version}".strip() or "unknown" for proto in (ours, theirs)]
    if producers[0] != producers[1]:
        yield f"the producer changed from {producers[0]} to {producers[1]}"
    if ours.ir_version != theirs.ir_version:
        yield f"the IR version changed from {ours.ir_version} to {theirs.ir_version}"
    before, after = metadata(first.lazy), metadata(second.lazy)
    yield from (f"the metadata {key!r} changed" for key in before | after if before.get(key) != after.get(key))
