"""Shapes of convolutions and pools."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.shapes import arguments, dims
from tracefold.shapes.arguments import Window
from tracefold.shapes.dims import Dim, InvalidNodeError, MismatchError, low
from tracefold.shapes.facts import Op
from tracefold.shapes.rules.table import Sizes, shape_rule, sizes_at_rank


@shape_rule("Conv ConvInteger")
@shape_rule(traits.POOLS)
def convolve(op: Op) -> list[Sizes]:
    window = arguments.window(op)
    batch, channels, *spatial = sizes_at_rank(op, 0, 2 + len(window.kernel))
    if op.type not in traits.POOLS:
        channels = op.shape(1)[0]
    sizes = [batch, channels, *(_window_count(op, window, axis, size) for axis, size in enumerate(spatial))]
    return [sizes, sizes]  # A MaxPool may give its indices too.


def _window_count(op: Op, window: Window, axis: int, size: Dim | None) -> Dim | None:
    """Return how many places a window takes along one spatial axis."""
    if size is None:
        return None
    span, stride, ceil_mode = window.spans[axis], window.strides[axis], op.attr("ceil_mode")
    if window.auto_pad.startswith("SAME"):
        if ceil_mode or max(window.dilations) > 1:
            return None
        return dims.floor_divide(size + (stride - 1), stride)
    room = size + (window.before[axis] + window.after[axis] - span)  # how far the window can move
    is_pool = op.type in traits.POOLS
    # The result of a pool may be empty, and that of a convolution may not.
    too_short = -2 * stride if is_pool else -stride
    if dims.high(room) <= too_short:
        raise MismatchError(f"an axis of size {size} is too short for a window of {span}")
    # Runtimes differ where the last window hangs over the edge, or the only one does.
    if ceil_mode and (dims.divide(room, stride) is None or window.after[axis] >= span):
        return None
    if dims.high(room) < 0 or (is_pool and stride > 1 and low(room) < 0):
        return None
    return dims.floor_divide(room, stride) + 1


@shape_rule("ConvTranspose")
def conv_transpose(op: Op) -> list[Sizes]:
    window, given = arguments.window(op), op.shape()
    count = len(window.kernel)
    sizes: list[Dim | None] = [given[0], op.shape(1)[1] * op.attr("group", 1)]
    if op.attr("output_shape") or window.auto_pad.startswith("SAME"):
        return [sizes + [None] * count]
    output_padding = op.attr("output_padding") or [0] * count
    if len(given) != 2 + count or len(output_padding) != count:
        raise InvalidNodeError("the window does not fit the rank")
    for axis, size in enumerate(given[2:]):
        margin = window.spans[axis] + output_padding[axis] - window.before[axis] - window.after[axis]
        sizes.append((size - 1) * window.strides[axis] + margin)
    return [sizes]
