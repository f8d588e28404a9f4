"""Runs each changed region alone, at the sizes that it has for each probe."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from tracefold.errors import counted
from tracefold.ir import traits
from tracefold.ir.attributes import attr, attribute_key
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.runtime import sandbox
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.facts import FLOATS
from tracefold.verify.diff import Diff
from tracefold.verify.isolated import UnprovedError
from tracefold.verify.isolated.magnitudes import Magnitude, estimate
from tracefold.verify.isolated.memo import Tensor, Tensors
from tracefold.verify.isolated.outline import Outline, Region
from tracefold.verify.isolated.tracing import Tracer, feed_of, piece, runs_for_shape
from tracefold.verify.probes.cost import CostModel
from tracefold.verify.probes.explorer import Budget
from tracefold.verify.probes.maker import Probe
from tracefold.verify.regions import RegionFindings, RegionRuns, least_scale
from tracefold.verify.request import Request
from tracefold.verify.tally import EXTREME_SLACK, tolerance_for

_LEAST_WORK, _WORK_PER_BYTE, _MOST_WORK = 2e9, 40, 2e10  # The last also bounds the memory.
_COPIES = 12  # A value that is really computed is also sent, hashed and kept.
# These treat all rows or pixels alike, and use every weight for each of them.
_AFFINE = traits.names("Add BatchNormalization Conv Div MatMul Mul Sub")
_SELECTING = traits.names("Gather Slice Split Where")
_THRESHOLDS = traits.names("Clip Max Min")


class IsolatedRegions(RegionRuns):
    """The comparison of regions that run alone. It changes neither graph, and raises `UnprovedError` if in doubt.

    Each region runs with its own weights on values of several magnitudes. For further probes, one region stands for
    all that have its structure, its sizes and its really computed inputs.
    """

    def __init__(self, model: Model, result: Model, diff: Diff, request: Request) -> None:
        self._outline, self._memo = Outline(model, result, diff), request.memo
        super().__init__(model, result, diff, request, set(filter(self._outline.only_changes_opset, diff.pairs)))
        distinct = {(each.structure, self._shapes[each.pair.original].shape): each for each in self._outline.regions}
        own = [step for step in self._outline.steps.values() if not step.is_changed]
        nodes = [step.node for step in own if not step.is_skipped or runs_for_shape(step.node)]
        nodes = _COPIES * list({(node.op_type, self._shapes[node.outputs[0]].shape): node for node in nodes}.values())
        for region in distinct.values():
            if not _is_affine(region):  # The changed nodes should cost what those do that they replace.
                nodes += 2 * [step.node for step in region.steps if not step.is_changed]
        self._weight_bytes = self._maker.costs.weight_bytes
        self._maker.costs = CostModel(self._shapes, nodes)
        self._models: dict[Hashable, list[bytes | None]] = {}
        self._magnitudes: dict[Value, Magnitude] | None = None
        self._untried = set(range(len(self._outline.regions)))  # those that have not run with their own weights

    def run(self) -> RegionFindings:
        with sandbox.pieces(self._weight_bytes) as self._pieces:
            self._tracer = Tracer(self._outline, self._pieces, self._memo)
            work = min(_LEAST_WORK + _WORK_PER_BYTE * self._weight_bytes, _MOST_WORK)
            self.trial.explore(Budget(base=work, per_byte=0, first_runs=1), self._run_probe)
            self.trial.explore_empty()
        if self.trial.has_left_out_requests:
            raise UnprovedError("it was not traced at a size that the user named")
        if self.tally.finish() or self._magnitudes is None or self._untried:
            raise UnprovedError("its regions did not all agree alone")
        return self.findings

    def _run_probe(self, probe: Probe) -> dict[str, Any]:
        tensors = self._tracer.trace(probe.feed)
        outputs = {name: tensors[value] for name, value in self._outline.outputs.items()}
        if self._magnitudes is None:
            self._magnitudes = estimate(self._outline, tensors, self._memo)
            stored = (each for each in outputs.values() if each.content and each.dtype in FLOATS)
            if any(0 in each.shape for each in outputs.values()) or any(
                np.isnan(each.array()).any() for each in stored
            ):
                raise UnprovedError("an output is empty or NaN")
        for old, new in self._outline.pairs:
            want, got = tensors[old], tensors[new]
            if want.blank is not got.blank:
                raise UnprovedError(f"the value {old.name!r} has another type or shape")
            if want is not got and not (self._outline.is_skipped(old) or self._outline.is_skipped(new)):
                self.tally.add(old.name, want.array(), got.array(), probe)
        for number, region in enumerate(self._outline.regions):
            is_first = number in self._untried and 0 not in tensors[region.pair.original].shape
            self.tally.add_error(self._error(region, tensors, probe, is_first), probe)
            if is_first:
                self._untried.remove(number)
        self.findings.outputs.append((probe, {name: np.broadcast_to(0, each.shape) for name, each in outputs.items()}))
        return {name: each.array() if each.content else None for name, each in outputs.items()}

    def _error(self, region: Region, tensors: Tensors, probe: Probe, is_first: bool) -> float:
        """Return a region's largest error, from an equal run if there was one."""
        border = {value: tensors[value] for value in region.border}
        scales = self._scales(region) if is_first else (1.0,)
        tolerance, errors = tolerance_for(probe, Tolerance()), self._memo.errors
        sized = self._shrunk(region, border) if _is_affine(region) else border
        key: Hashable = (region.structure, scales, tolerance, *sized.values())
        alike = (region.structure, *(each.blank if _is_weight(value, probe) else each for value, each in sized.items()))
        uses_all_weights = all(step.node.op_type not in _SELECTING for step in region.steps)
        if not is_first and uses_all_weights and alike in errors:
            key = alike
        if key not in errors:
            try:
                errors[key] = self._compare(region, sized, tensors, scales, tolerance)
            except sandbox.RunError:
                if sized is border:
                    raise
                errors[key] = self._compare(region, border, tensors, scales, tolerance)
            errors[alike] = errors[key]
        return errors[key]

    def _scales(self, region: Region) -> tuple[float, ...]:
        """Return the magnitudes to try. Small values show a wrong bias, and large ones a wrong weight or bound."""
        assert self._magnitudes is not None
        ops = region.ops
        sizes = [self._magnitudes[value].size for value in region.border if value in self._magnitudes]
        if ops <= traits.MOVES_DATA or not sizes:
            return (1.0,)
        if ops & {"Attention", "Softmax"} and ops & {"Attention", "MatMul"} and ops.isdisjoint(_THRESHOLDS):
            return (1.0,) if "Attention" in ops else (1.0, 0.1)  # Large scores would amplify rounding.
        largest = 10.0 ** np.ceil(np.log10(max(100, *sizes)) + 1)
        return (
            (1.0, 1e-3, largest) if ops <= _AFFINE | traits.MOVES_DATA | {"Gemm"} else (1.0, 0.0, 1e-3, 10.0, largest)
        )

    def _shrunk(self, region: Region, border: dict[Value, Tensor]) -> dict[Value, Tensor]:
        """Return the border of an affine region with few rows, or with an image just larger than its kernels."""
        made_up = [value for value, each in border.items() if each.content is None]
        convolutions = [step for step in region.steps if step.node.op_type == "Conv"]
        if len(made_up) != 1 or len({attribute_key(step.node) for step in convolutions}) > 1 or len(convolutions) > 2:
            return border
        dtype, shape = border[made_up[0]].dtype, border[made_up[0]].shape
        most = [*(2 + axis for axis in range(len(shape) - 1)), *shape[-1:]]
        if convolutions:
            node, kernel = convolutions[0].node, border.get(convolutions[0].inputs[1] or made_up[0])
            if kernel is None or kernel.content is None:
                return border
            dilation, stride = (max(attr(node, name) or [1]) for name in ("dilations", "strides"))
            most = [1, shape[1], *((size - 1) * dilation + stride + 1 for size in kernel.shape[2:])]
        return border | {made_up[0]: self._memo.tensor(dtype, tuple(map(min, shape, most)))}

    def _compare(
        self,
        region: Region,
        border: dict[Value, Tensor],
        tensors: Tensors,
        scales: tuple[float, ...],
        tolerance: Tolerance,
    ) -> float:
        """Run a region. Raise `RunError` if the original's side of it does not run."""
        inner = [value for step in region.steps for value in step.node.outputs if value.name]
        names = {value: f"v{index}" for index, value in enumerate([*border, *inner])}
        form = region.structure, *(each.dtype for each in border.values())
        if form not in self._models:
            self._models[form] = list(self._sides(region, tensors, names))
        trials = [(scale, tolerance if scale == 1 else Tolerance(slack=EXTREME_SLACK)) for scale in scales]
        feed, pair = feed_of(border, names), (names[region.pair.original], names[region.pair.result])
        try:
            error = self._pieces.compare(self._models[form], feed, pair, trials, least_scale(region.pair))
        except sandbox.RunError as failure:
            if not (failure.fatal or failure.limit):
                raise
            error = None
        if error is None:
            raise UnprovedError(f"the region of {region.pair.original.name!r} did not agree alone")
        return error

    def _sides(self, region: Region, tensors: Tensors, names: dict[Value, str]) -> Iterator[bytes | None]:
        """Yield a model of the original's nodes in a region, and one of the changed nodes, which may read those."""
        old, new = ([step for step in region.steps if step.is_changed is side] for side in (False, True))
        wanted = {*region.pair, *(value for step in new for value in step.inputs)}
        for steps, model in ((old, self._outline.original), (new, self._outline.result)):
            made = [value for step in steps for value in step.node.outputs]
            inputs = {value: tensors[value] for step in steps for value in step.inputs if value and value not in made}
            outputs = [value for value in made if value in (region.pair if steps is new else wanted)]
            yield piece(steps, inputs, outputs, names, model.opset) if steps else None

    def what_was_compared(self) -> str:
        regions, identical = (
            counted(len(self._diff.pairs), "changed region"),
            counted(self._diff.identical_nodes, "node"),
        )
        if not self._diff.pairs:
            return f"{regions}; {identical} identical and not run"
        return f"{regions} compared alone, on made-up activations; {identical} identical and not run"


def _is_affine(region: Region) -> bool:
    """Return whether a region is one layer with weights, on activations that are made up."""
    activations = [value for value in region.border if value.weight is None]
    is_one_layer = region.ops <= _AFFINE and len(region.ops & traits.PRODUCTS) == 1
    return is_one_layer and len(activations) == 1 and not activations[0].is_graph_input


def _is_weight(value: Value, probe: Probe) -> bool:
    weight = value.weight
    return weight is not None and weight.dtype in FLOATS and weight.size > 1 and value.name not in probe.feed
