"""Sliding windows and their padding, for the gradients of convolutions and pools."""

from __future__ import annotations

import math

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.graph import Value
from tracefold.shapes import arguments, dims
from tracefold.shapes.arguments import Window
from tracefold.shapes.facts import Op, known


class WindowGeometry:
    """How windows slide over a large tensor to give a small one.

    The large tensor is the input of a Conv or a pool, and the output of a ConvTranspose. Once it is padded by `before`
    and `after`, or cropped where those are negative, the windows cover it exactly.
    """

    def __init__(self, op: Op, b: GradientBuilder) -> None:
        self.b = b
        self.window = window = arguments.window(op)
        self.rank = len(window.kernel) + 2
        self.groups: int = op.attr("group") or 1
        large, small = op[0], op.out
        if op.type == "ConvTranspose":
            large, small = small, large
        covered = b.Add(b.Mul(b.Sub(b.Shape(small, start=2), 1), list(window.strides)), window.spans)
        excess = b.Sub(covered, b.Shape(large, start=2))
        self.before = b.const(window.before, np.int64)
        if window.auto_pad.startswith("SAME") and op.type.endswith("Pool"):
            self.before, _ = same_pool_padding(b, window, large)
        elif window.auto_pad.startswith("SAME") or op.attr("output_shape"):
            total = b.Max(b.Add(excess, list(op.attr("output_padding") or [0])), 0)
            self.before = _padding_before(b, window, total)
        self.after = b.Sub(excess, self.before)
        self.settings = {"strides": window.strides, "dilations": window.dilations, "group": op.attr("group")}

    def _pads(self, sign: int) -> Value:
        return self.b.Mul(self.b.Concat([0, 0], self.before, [0, 0], self.after, axis=0), sign)

    def padded(self, large: Value) -> Value:
        return self.b.Pad(large, self._pads(1))

    def cropped(self, covered: Value) -> Value:
        return self.b.Pad(covered, self._pads(-1))

    def convolve(self, large: Value, weight: Value) -> Value:
        return self.b.Conv(self.padded(large), weight, **self.settings)

    def spread(self, small: Value, weight: Value) -> Value:
        """Spread each element of the small tensor over its window. This is the adjoint of `convolve`."""
        b, window = self.b, self.window
        before, after = (dims.static(b.shapes[side].values) for side in (self.before, self.after))
        if before is None or after is None or not self._fits_output_padding(after):
            return self.cropped(b.ConvTranspose(small, weight, **self.settings))
        pads = [span - 1 - pad for span, pad in zip(window.spans * 2, before + after, strict=True)]
        if set(window.strides) == {1} and min(pads) >= 0:  # A plain Conv is faster.
            return b.Conv(small, self._flipped(weight), pads=pads, **self.settings)
        pads = [*before, *(max(pad, 0) for pad in after)]
        output_padding = [max(-pad, 0) for pad in after]
        return b.ConvTranspose(small, weight, pads=pads, output_padding=output_padding, **self.settings)

    def _fits_output_padding(self, after: tuple[int, ...]) -> bool:
        """Return whether negative padding can be a ConvTranspose's `output_padding`, which must be below the stride."""
        return all(-pad < stride for pad, stride in zip(after, self.window.strides, strict=True))

    def _flipped(self, weight: Value) -> Value:
        """Reverse the kernel, and swap its input and output channels within each group."""
        b, groups = self.b, self.groups
        outputs, inputs, *kernel = known(dims.static(b.shape(weight)))
        taps = b.Reshape(weight, [groups, outputs // groups, inputs, math.prod(kernel)])
        reverse = b.Gather(taps, list(reversed(range(math.prod(kernel)))), axis=3)
        return b.Reshape(b.Transpose(reverse, perm=[0, 2, 1, 3]), [groups * inputs, outputs // groups, *kernel])


def same_pool_padding(b: GradientBuilder, window: Window, x: Value) -> tuple[Value, Value]:
    """Return what onnxruntime pads before and after for a SAME pool. It leaves dilations out, unlike the standard."""
    sizes, strides = b.Shape(x, start=2), list(window.strides)
    last_start = b.Mul(b.Div(b.Sub(sizes, 1), strides), strides)
    total = b.Sub(b.Add(last_start, list(window.kernel)), sizes)
    before = _padding_before(b, window, total)
    return before, b.Sub(total, before)


def _padding_before(b: GradientBuilder, window: Window, total: Value) -> Value:
    """Return half of the total padding. An odd element goes after the data for SAME_UPPER, and otherwise before."""
    if window.auto_pad == "SAME_UPPER":
        return b.Div(total, 2)
    return b.Div(b.Add(total, 1), 2)
