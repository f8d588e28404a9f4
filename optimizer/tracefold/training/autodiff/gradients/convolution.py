"""Gradients of convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from tracefold.ir.attributes import attrs
from tracefold.ir.graph import Value
from tracefold.shapes import dims, families
from tracefold.shapes.facts import Op, known
from tracefold.shapes.families import Window
from tracefold.training.autodiff.builder import GradientBuilder, gradient
from tracefold.training.autodiff.gradients.reductions import norm_gradient

_MOST_TAPS, _NARROW = 49, 64
_MOST_OVERLAP = 16  # windows that hold one element
_END = 2**63 - 1


class _Geometry:
    """How windows over a large tensor give a small one: a Conv's input and output, or a ConvTranspose's reverse.

    With `before` and `after` added, or taken away where negative, the windows cover the large tensor exactly.
    """

    def __init__(self, op: Op, b: GradientBuilder) -> None:
        self.b = b
        self.window = window = families.window(op)
        self.rank = len(window.kernel) + 2
        large, small = (op.out, op[0]) if op.type == "ConvTranspose" else (op[0], op.out)
        covered = b.Add(b.Mul(b.Sub(b.Shape(small, start=2), 1), list(window.strides)), window.spans)
        excess = b.Sub(covered, b.Shape(large, start=2))
        self.before = b.const(window.before, np.int64)
        if window.auto_pad.startswith("SAME") and op.type.endswith("Pool"):
            self.before = _same_pool_padding(b, window, large)[0]
        elif window.auto_pad.startswith("SAME") or op.attr("output_shape"):
            total = b.Max(b.Add(excess, list(op.attr("output_padding") or [0])), 0)
            self.before = b.Div(total if window.auto_pad == "SAME_UPPER" else b.Add(total, 1), 2)
        self.after = b.Sub(excess, self.before)
        self.settings = {"strides": window.strides, "dilations": window.dilations, "group": op.attr("group")}

    def _pads(self, sign: int) -> Value:
        return self.b.Mul(self.b.Concat([0, 0], self.before, [0, 0], self.after, axis=0), sign)

    def padded(self, large: Value) -> Value:
        return self.b.Pad(large, self._pads(1))

    def cropped(self, covered: Value) -> Value:
        return self.b.Pad(covered, self._pads(-1))

    def gather(self, large: Value, weight: Value) -> Value:
        return self.b.Conv(self.padded(large), weight, **self.settings)

    def spread(self, small: Value, weight: Value) -> Value:
        """The adjoint of `gather`."""
        b, window = self.b, self.window
        before, after = (dims.static(b.shapes[side].values) for side in (self.before, self.after))
        if before is None or after is None or any(-a >= s for a, s in zip(after, window.strides, strict=True)):
            return self.cropped(b.ConvTranspose(small, weight, **self.settings))
        pads = [span - 1 - pad for span, pad in zip(window.spans * 2, before + after, strict=True)]
        if set(window.strides) == {1} and min(pads) >= 0:  # A plain Conv is faster.
            return b.Conv(small, self._flipped(weight), pads=pads, **self.settings)
        pads, extra = [*before, *(max(pad, 0) for pad in after)], [max(-pad, 0) for pad in after]
        return b.ConvTranspose(small, weight, pads=pads, output_padding=extra, **self.settings)

    def _flipped(self, weight: Value) -> Value:
        """Reverse the kernel, and swap its input and output channels within each group."""
        b, groups = self.b, self.settings["group"] or 1
        outputs, inputs, *kernel = known(dims.static(b.shape(weight)))
        taps = b.Reshape(weight, [groups, outputs // groups, inputs, math.prod(kernel)])
        reverse = b.Gather(taps, list(reversed(range(math.prod(kernel)))), axis=3)
        return b.Reshape(b.Transpose(reverse, perm=[0, 2, 1, 3]), [groups * inputs, outputs // groups, *kernel])

    def weight_gradient(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        b, window, groups = self.b, self.window, self.settings["group"] or 1
        large, taps = self.padded(large), math.prod(window.kernel)
        if groups == 1 and taps <= _MOST_TAPS:
            method = self._by_one_product if shape[1] < _NARROW else self._by_product_per_tap
        elif dims.static(b.shapes[small].shape) is not None:  # Compilers take no kernel of a dynamic size.
            method = self._by_convolution
        elif taps > _MOST_TAPS and taps <= _MOST_OVERLAP * math.prod(window.strides):
            method = self._by_gathered_windows
        else:
            method = self._by_grouped_product_per_tap
        return b.Reshape(method(large, small, shape), list(shape))

    def _channels_first(self, value: Value) -> Value:
        return self.b.Transpose(value, perm=[1, 0, *range(2, self.rank)])

    def _by_one_product(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        """One matrix product, with the taps of the kernel side by side."""
        b = self.b
        planes = [b.Unsqueeze(plane, [1]) for plane in _taps(b, self._channels_first(large), self.window, first_axis=2)]
        return b.Gemm(b.Flatten(self._channels_first(small)), b.Flatten(b.Concat(*planes, axis=1), axis=2), transB=1)

    def _by_product_per_tap(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        """A product for each tap, with channels last. That is wide enough already, and holds one tap at a time."""
        b = self.b
        large, small = (b.Transpose(value, perm=[0, *range(2, self.rank), 1]) for value in (large, small))
        rows = b.Flatten(small, axis=-1)
        taps = [b.Gemm(rows, b.Flatten(tap, axis=-1), transA=1) for tap in _taps(b, large, self.window, first_axis=1)]
        return b.Concat(*(b.Unsqueeze(tap, [2]) for tap in taps), axis=2)

    def _by_convolution(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        """A convolution over the batch, with the small tensor as its kernel."""
        b, window, groups = self.b, self.window, self.settings["group"] or 1
        sizes = b.Shape(large, start=2)
        parted = b.Reshape(large, b.Concat([0, groups, shape[1]], sizes, axis=0))
        moved = b.Transpose(parted, perm=[2, 1, 0, *range(3, self.rank + 1)])
        data = b.Reshape(moved, b.Concat([shape[1], -1], sizes, axis=0))
        kernel = self._channels_first(small)
        result = b.Conv(data, kernel, strides=window.dilations, dilations=window.strides, group=groups)
        return self._channels_first(result)

    def _by_gathered_windows(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        """One product with a copy of every window, for large kernels that hardly overlap, such as image patches."""
        b, window, count = self.b, self.window, self.rank - 2
        for index in reversed(range(count)):
            starts = b.Mul(b.count(b.size(small, 2 + index)), window.strides[index])
            offsets = np.arange(window.kernel[index], dtype=np.int64) * window.dilations[index]
            large = b.Gather(large, b.Add(b.Unsqueeze(starts, [1]), offsets), axis=2 + index)
        places, taps = range(2, 2 + 2 * count, 2), range(3, 2 + 2 * count, 2)
        windows = self._grouped(b.Transpose(large, perm=[1, *taps, 0, *places]), math.prod(shape[1:]))
        return b.MatMul(self._output_rows(small, shape), b.Transpose(windows, perm=[0, 2, 1]))

    def _by_grouped_product_per_tap(self, large: Value, small: Value, shape: tuple[int, ...]) -> Value:
        b = self.b
        columns = b.Transpose(self._output_rows(small, shape), perm=[0, 2, 1])
        planes = _taps(b, self._channels_first(large), self.window, first_axis=2)
        taps = [b.Unsqueeze(b.MatMul(self._grouped(plane, shape[1]), columns), [3]) for plane in planes]
        return b.Transpose(b.Concat(*taps, axis=3), perm=[0, 2, 1, 3])

    def _grouped(self, channels_first: Value, rows: int) -> Value:
        """Return a matrix for each group, with a column for each place in the batch."""
        return self.b.Reshape(channels_first, [self.settings["group"] or 1, rows, -1])

    def _output_rows(self, small: Value, shape: tuple[int, ...]) -> Value:
        return self._grouped(self._channels_first(small), shape[0] // (self.settings["group"] or 1))


def _same_pool_padding(b: GradientBuilder, window: Window, x: Value) -> tuple[Value, Value]:
    """Return what onnxruntime pads before and after for a SAME pool. It leaves dilations out, unlike the standard."""
    sizes, strides = b.Shape(x, start=2), list(window.strides)
    last_start = b.Mul(b.Div(b.Sub(sizes, 1), strides), strides)
    total = b.Sub(b.Add(last_start, list(window.kernel)), sizes)
    before = b.Div(total if window.auto_pad == "SAME_UPPER" else b.Add(total, 1), 2)
    return before, b.Sub(total, before)


def _taps(b: GradientBuilder, covered: Value, window: Window, first_axis: int) -> Iterator[Value]:
    """Yield what each position in the kernel sees of a tensor that the windows cover exactly."""
    for position in product(*map(range, window.kernel)):
        axes = enumerate(zip(position, window.dilations, window.spans, window.strides, strict=True), first_axis)
        yield b.slice(covered, [(a, at * d, at * d + 1 - span or _END, step) for a, (at, d, span, step) in axes])


@gradient("Conv ConvTranspose", (0, 1, 2))
def convolution(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 2:
        return b.sum(b.sum(g, range(2, op.rank(1)), keep=False), [0], keep=False)
    geometry = _Geometry(op, b)
    if i == 0:
        return geometry.spread(g, op[1]) if op.type == "Conv" else geometry.gather(g, op[1])
    large, small = (op[0], g) if op.type == "Conv" else (g, op[0])
    return geometry.weight_gradient(large, small, op.dims(1))


def _tiles(op: Op) -> bool:
    """Return whether a pool's windows lie side by side, wholly inside its input."""
    window = families.window(op)
    plain = not any(window.before + window.after) and set(window.dilations) == {1} and not op.attr("ceil_mode")
    return plain and window.kernel == window.strides and not window.auto_pad.startswith("SAME")


def _repeated(b: GradientBuilder, small: Value, window: Window) -> Value:
    scales = np.array([1, 1, *window.kernel], np.float32)
    return b.Resize(small, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@gradient("AveragePool")
def average_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    geometry = _Geometry(op, b)
    window = geometry.window
    if _tiles(op):
        return geometry.cropped(_repeated(b, b.Div(g, math.prod(window.kernel)), window))
    # Pooling ones shows what each window was divided by, whatever the rules at the edges are.
    ones = b.Expand(b.like(g, 1), b.Concat([1, 1], b.Shape(op[0], start=2), axis=0))
    may_skip = window.auto_pad.startswith("SAME") and max(window.dilations) > 1
    if may_skip:  # The padding may be negative, and then onnxruntime leaves out the last elements.
        cut = b.Concat([0] * (geometry.rank + 2), b.Min(_same_pool_padding(b, window, op[0])[1], 0), axis=0)
        ones = b.Pad(b.Pad(ones, cut), b.Neg(cut))
    kernel = b.like(g, np.ones((1, 1, *window.kernel)))
    g = b.Mul(g, b.Div(b.again(op, ones), b.Max(geometry.gather(ones, kernel), 1)))
    result = _spread_over_windows(op, b, geometry, g)
    return b.Mul(result, ones) if may_skip else result


def _spread_over_windows(op: Op, b: GradientBuilder, geometry: _Geometry, g: Value) -> Value:
    """Give each element of a pool's input the sum of g over the windows that hold it."""
    planes = b.Reshape(g, b.Concat([-1, 1], b.Shape(op.out, start=2), axis=0))
    kernel = b.like(g, np.ones((1, 1, *geometry.window.kernel)))
    return b.reshape_like(geometry.spread(planes, kernel), op[0])


@gradient("MaxPool")
def max_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    """MaxUnpool is no use here: it overwrites where windows overlap."""
    if _tiles(op):  # Equal winners share the gradient. Asking for indices would slow the pool tenfold.
        geometry = _Geometry(op, b)
        window = geometry.window
        won = b.Equal(geometry.padded(op[0]), _repeated(b, op.out, window))
        share = b.AveragePool(b.cast(won, g), kernel_shape=window.kernel, strides=window.strides)
        g = b.Div(g, b.Mul(share, math.prod(window.kernel)))
        producer = op[0].producer
        rectified = producer is not None and producer.op_type == "Relu"
        if rectified:  # Its gate costs a quarter as much on this side of the pool.
            g = b.gate(g, b.Greater(op.out, 0))
        result = geometry.cropped(b.gate(_repeated(b, g, window), won))
        if rectified:
            b.rectified.add((result, op[0]))
        return result
    if op.attr("storage_order"):
        indices = b.multi("MaxPool", 2, op[0], **(attrs(op.node) | {"storage_order": None}))[1]
    else:
        indices = b.extra_output(op.node, 1)
    flat = b.scatter_add(b.Reshape(op[0], [-1]), b.Reshape(indices, [-1]), b.Reshape(g, [-1]), 0)
    return b.reshape_like(flat, op[0])


@gradient("LpPool")
def norm_pool(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    return norm_gradient(op, b, g, partial(_spread_over_windows, op, b, _Geometry(op, b)))
