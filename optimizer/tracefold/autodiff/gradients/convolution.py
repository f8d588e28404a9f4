"""Gradients of Conv and ConvTranspose. A tap is one position in a kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.gradients.windows import WindowGeometry
from tracefold.autodiff.registry import gradient
from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.arguments import TO_THE_END, Window
from tracefold.shapes.facts import Op

_MOST_TAPS = 49  # for which the taps are sliced out one by one
_FEW_CHANNELS = 64  # Below this many input channels, the product for one tap is too narrow to be fast.
_MOST_OVERLAP = 16  # windows that hold one element


@gradient("Conv", (0, 1, 2))
def convolution(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 2:
        return b.sum_per_channel(g, op.rank(1))
    geometry = WindowGeometry(op, b)
    if i == 0:
        return geometry.spread(g, op[1])
    return _WeightGradient(geometry, op.dims(1)).build(large=op[0], small=g)


@gradient("ConvTranspose", (0, 1, 2))
def transposed_convolution(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 2:
        return b.sum_per_channel(g, op.rank(1))
    geometry = WindowGeometry(op, b)
    if i == 0:
        return geometry.convolve(g, op[1])
    return _WeightGradient(geometry, op.dims(1)).build(large=g, small=op[0])


class _WeightGradient:
    """Builds the gradient of a weight of the given shape, in the way that is fastest for its kernel."""

    def __init__(self, geometry: WindowGeometry, shape: tuple[int, ...]) -> None:
        self.geometry, self.shape = geometry, shape
        self.b, self.window, self.rank, self.groups = geometry.b, geometry.window, geometry.rank, geometry.groups

    def build(self, large: Value, small: Value) -> Value:
        b, taps = self.b, math.prod(self.window.kernel)
        large = self.geometry.padded(large)
        is_small_and_ungrouped = self.groups == 1 and taps <= _MOST_TAPS
        if is_small_and_ungrouped and self.shape[1] < _FEW_CHANNELS:
            result = self._by_one_product(large, small)
        elif is_small_and_ungrouped:
            result = self._by_product_per_tap(large, small)
        elif dims.static(b.shapes[small].shape) is not None:  # Compilers take no kernel of a dynamic size.
            result = self._by_convolution(large, small)
        elif _MOST_TAPS < taps <= _MOST_OVERLAP * math.prod(self.window.strides):
            result = self._by_gathered_windows(large, small)
        else:
            result = self._by_grouped_product_per_tap(large, small)
        return b.Reshape(result, list(self.shape))

    def _channels_first(self, value: Value) -> Value:
        return self.b.Transpose(value, perm=[1, 0, *range(2, self.rank)])

    def _by_one_product(self, large: Value, small: Value) -> Value:
        """Build one matrix product, with the taps of the kernel side by side."""
        b = self.b
        planes = [b.Unsqueeze(plane, [1]) for plane in _taps(b, self._channels_first(large), self.window, first_axis=2)]
        return b.Gemm(b.Flatten(self._channels_first(small)), b.Flatten(b.Concat(*planes, axis=1), axis=2), transB=1)

    def _by_product_per_tap(self, large: Value, small: Value) -> Value:
        """Build a product for each tap, with channels last. That is wide enough, and holds one tap at a time."""
        b = self.b
        large, small = (b.Transpose(value, perm=[0, *range(2, self.rank), 1]) for value in (large, small))
        rows = b.Flatten(small, axis=-1)
        taps = [b.Gemm(rows, b.Flatten(tap, axis=-1), transA=1) for tap in _taps(b, large, self.window, first_axis=1)]
        return b.Concat(*(b.Unsqueeze(tap, [2]) for tap in taps), axis=2)

    def _by_convolution(self, large: Value, small: Value) -> Value:
        """Build a convolution over the batch, with the small tensor as its kernel."""
        b, window, groups = self.b, self.window, self.groups
        sizes = b.Shape(large, start=2)
        by_group = b.Reshape(large, b.Concat([0, groups, self.shape[1]], sizes, axis=0))
        moved = b.Transpose(by_group, perm=[2, 1, 0, *range(3, self.rank + 1)])
        data = b.Reshape(moved, b.Concat([self.shape[1], -1], sizes, axis=0))
        kernel = self._channels_first(small)
        result = b.Conv(data, kernel, strides=window.dilations, dilations=window.strides, group=groups)
        return self._channels_first(result)

    def _by_gathered_windows(self, large: Value, small: Value) -> Value:
        """Build one product with a copy of every window, for large kernels that hardly overlap, as for patches."""
        b, window, count = self.b, self.window, self.rank - 2
        for index in reversed(range(count)):
            starts = b.Mul(b.arange(b.size(small, 2 + index)), window.strides[index])
            offsets = np.arange(window.kernel[index], dtype=np.int64) * window.dilations[index]
            large = b.Gather(large, b.Add(b.Unsqueeze(starts, [1]), offsets), axis=2 + index)
        places, taps = range(2, 2 + 2 * count, 2), range(3, 2 + 2 * count, 2)
        windows = self._grouped(b.Transpose(large, perm=[1, *taps, 0, *places]), math.prod(self.shape[1:]))
        return b.MatMul(self._output_rows(small), b.Transpose(windows, perm=[0, 2, 1]))

    def _by_grouped_product_per_tap(self, large: Value, small: Value) -> Value:
        b = self.b
        columns = b.Transpose(self._output_rows(small), perm=[0, 2, 1])
        planes = _taps(b, self._channels_first(large), self.window, first_axis=2)
        taps = [b.Unsqueeze(b.MatMul(self._grouped(plane, self.shape[1]), columns), [3]) for plane in planes]
        return b.Transpose(b.Concat(*taps, axis=3), perm=[0, 2, 1, 3])

    def _grouped(self, channels_first: Value, rows: int) -> Value:
        """Return a matrix for each group, with a column for each place in the batch."""
        return self.b.Reshape(channels_first, [self.groups, rows, -1])

    def _output_rows(self, small: Value) -> Value:
        return self._grouped(self._channels_first(small), self.shape[0] // self.groups)


def _taps(b: GradientBuilder, covered: Value, window: Window, first_axis: int) -> Iterator[Value]:
    """Yield what each position in the kernel sees of a tensor that the windows cover exactly."""
    for position in product(*map(range, window.kernel)):
        cuts = []
        for index, offset in enumerate(position):
            start = offset * window.dilations[index]
            left_over = window.spans[index] - 1 - start  # elements after this tap in the last window
            end = -left_over if left_over else TO_THE_END
            cuts.append((first_axis + index, start, end, window.strides[index]))
        yield b.slice(covered, cuts)
