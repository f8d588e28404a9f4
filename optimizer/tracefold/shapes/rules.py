"""Output shapes of the ops that shape arithmetic passes through. A size of None is unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tracefold.shapes import dims, families
from tracefold.shapes.dims import Dim, InvalidNodeError, MismatchError, Shape, broadcast_shapes, low, product, static
from tracefold.shapes.einsum import einsum_shape
from tracefold.shapes.facts import Op, UnknownError, known, normal_axes, normal_axis
from tracefold.shapes.families import Cut, names

Sizes = Sequence[Dim | None]
Rule = Callable[[Op], list[Sizes]]
RULES: dict[str, Rule] = {}
ENDLESS = 2**31 - 1  # Exporters write this or more for "to the end"; no dynamic axis is taken to be as long.


def shape_rule(ops: str | Iterable[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names(ops), rule))
        return rule

    return register


@shape_rule(families.UNARY)
@shape_rule("BatchNormalization CastLike Clip CumSum Hardmax Identity InstanceNormalization LogSoftmax Softmax")
@shape_rule("LayerNormalization RMSNormalization GroupNormalization Scatter ScatterElements ScatterND Trilu LRN")
def same_as_first(op: Op) -> list[Sizes]:
    if len(op.node.outputs) > 1:
        raise NotImplementedError
    return [op.shape()]


@shape_rule("Dropout")
def dropout(op: Op) -> list[Sizes]:
    return [op.shape(), op.shape()]


@shape_rule(families.BROADCASTING)
@shape_rule("PRelu")  # onnxruntime lets the slope stretch the input too.
def broadcast(op: Op) -> list[Sizes]:
    return [broadcast_shapes(*map(op.shape, op.inputs))]


def selected_axes(op: Op) -> slice:
    """Return the axes that a Shape node gives."""
    return slice(op.attr("start", 0), op.attr("end"))


@shape_rule("Shape")
def shape(op: Op) -> list[Sizes]:
    given = op.facts_of(op[0]).shape
    return [[None if given is None else len(given[selected_axes(op)])]]


@shape_rule("Size")
def size(op: Op) -> list[Sizes]:
    return [()]


def _listed(op: Op, index: int) -> list[Dim | None]:
    sizes = list(known(op.vector(index)))
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise MismatchError("a size is negative")
    return sizes


@shape_rule("ConstantOfShape")
def constant_of_shape(op: Op) -> list[Sizes]:
    return [_listed(op, 0)]


@shape_rule("Expand")
def expand(op: Op) -> list[Sizes]:
    given, target = op.shape(), _listed(op, 1)
    rank = max(len(given), len(target))
    pairs = zip(dims.padded(given, rank), [1] * (rank - len(target)) + target, strict=True)
    return [[(a if low(a) > 1 else None) if b is None else dims.broadcast(a, b) for a, b in pairs]]


@shape_rule("Tile")
def tile(op: Op) -> list[Sizes]:
    return [[None if n is None else size * n for size, n in zip(op.shape(), _listed(op, 1), strict=True)]]


def _zero_means_zero(index: int, target: Sizes, given: dims.Shape | None) -> bool:
    """A computed size that turns out to be 0 copies the input's size. Return whether that cannot show.

    It cannot where the copied size is then 0 too, or where the Reshape must fail. This weighs one empty axis at
    a time: two unrelated sizes are taken not to be 0 together.
    """
    size = known(target[index])
    if low(size) > 0:
        return True
    if given is None or -1 in target or None in target:
        return given is not None and index < len(given) and dims.vanishes_with(given[index], size)
    for zero in dims.factors(size):
        if index >= len(given) or dims.vanishes_with(given[index], zero):
            continue
        asked = [known(entry) for entry in target]
        actual = [given[i] if i < len(given) and dims.vanishes_with(s, zero) else s for i, s in enumerate(asked)]
        if not dims.vanishes_with(product(given), zero) or any(dims.may_vanish_with(s, zero) for s in actual):
            return False
    return True


@shape_rule("Reshape")
def reshape(op: Op) -> list[Sizes]:
    given = op.facts_of(op[0]).shape
    target = known(op.vector(1))
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise InvalidNodeError("the target is not a shape")
    sizes: list[Dim | None] = []
    for index, size in enumerate(target):
        if size == 0 and not op.flag("allowzero"):
            size = None if given is None else given[index]
        elif size is not None and low(size) < 0:
            size = None  # It is -1, or it could be.
        elif isinstance(size, dims.Sym) and not op.flag("allowzero") and not _zero_means_zero(index, target, given):
            size = None
        sizes.append(size)
    if given is not None and sizes.count(None) <= 1:
        total, rest = product(given), product(size for size in sizes if size is not None)
        if None in sizes and (-1 in target or low(rest) > 0):
            sizes[sizes.index(None)] = missing = dims.divide(total, rest)
            if missing is None and isinstance(total, int) and isinstance(rest, int) and (total or rest):
                raise MismatchError(f"{total} elements cannot be divided by {rest}")
        elif None not in sizes and isinstance(total, int) and isinstance(rest, int) and total != rest:
            raise MismatchError(f"{total} elements cannot take the shape {sizes}")
    return [sizes]


@shape_rule("Flatten")
def flatten(op: Op) -> list[Sizes]:
    given, axis = op.shape(), op.attr("axis", 1)
    if abs(axis) > len(given):
        raise InvalidNodeError("the axis is out of range")
    return [[product(given[:axis]), product(given[axis:])]]


@shape_rule("Squeeze")
def squeeze(op: Op) -> list[Sizes]:
    axes = op.ints(1, "axes")
    if axes is None:
        return [[size for size in op.dims() if size != 1]]
    if not axes:
        raise UnknownError  # Runtimes disagree on an empty list.
    given, gone = op.shape(), normal_axes(axes, op.rank())
    if any(isinstance(given[axis], int) and given[axis] != 1 for axis in gone):
        raise MismatchError(f"an axis that is squeezed out of {list(given)} is not 1")
    return [[size for axis, size in enumerate(given) if axis not in gone]]


@shape_rule("Unsqueeze")
def unsqueeze(op: Op) -> list[Sizes]:
    sizes, axes = list(op.shape()), known(op.ints(1, "axes"))
    for axis in sorted(normal_axes(axes, len(sizes) + len(axes))):
        sizes.insert(axis, 1)
    return [sizes]


@shape_rule("Transpose")
def transpose(op: Op) -> list[Sizes]:
    perm = families.permutation(op)
    given: Sizes = op.facts_of(op[0]).shape or [None] * len(perm)
    if len(given) != len(perm):
        raise InvalidNodeError("perm does not fit the rank")
    return [[given[axis] for axis in perm]]


@shape_rule("Concat")
def concat(op: Op) -> list[Sizes]:
    shapes, axis = list(map(op.shape, op.inputs)), op.axis()
    sizes: list[Dim | None] = []
    for index, column in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            sizes.append(sum(column))
        elif len(set(column)) == 1:
            sizes.append(column[0])
        else:
            sizes.append(_joined_size(shapes, axis, index))
    return [sizes]


def _joined_size(shapes: Sequence[Shape], axis: int, index: int) -> Dim | None:
    """Return a Concat's size on another axis than its own, where the inputs' sizes are not known to be equal."""
    binding = binding_sizes(shapes, axis, index)
    fixed = sorted({size for size in binding if isinstance(size, int)})
    if len(fixed) > 1:
        raise MismatchError(f"the sizes {fixed[0]} and {fixed[1]} differ on axis {index}")
    if binding:
        return (fixed or binding)[0]
    return shapes[0][index] if low(shapes[0][axis]) > 0 else None


def binding_sizes(shapes: Sequence[Shape], axis: int, index: int) -> list[Dim]:
    """Return the sizes on axis `index` that the result of a Concat along `axis` is sure to have.

    onnxruntime lets an empty input have any sizes. That goes unpunished if the input has no length along `axis`, or
    if the result is empty too. Otherwise it leaves a part of the result unwritten, which counts as failing.
    """
    others = (size for shape in shapes for place, size in enumerate(shape) if place not in (axis, index))
    if any(low(size) <= 0 for size in others):
        return []
    return [shape[index] for shape in shapes if low(shape[axis]) > 0]


@shape_rule("Split")
def split(op: Op) -> list[Sizes]:
    given, axis, count = op.shape(), op.axis(), len(op.node.outputs)
    whole, parts = given[axis], op.vector(1, "split")
    if not parts and isinstance(whole, int):
        part = -(-whole // count) if op.attr("num_outputs") else whole // count
        parts = [part] * (count - 1) + [whole - part * (count - 1) if op.attr("num_outputs") else part]
    parts = parts or [dims.divide(whole, count)] * count
    fixed = static(parts)
    if len(parts) != count or (fixed and isinstance(whole, int) and (min(fixed) < 0 or sum(fixed) != whole)):
        raise MismatchError(f"the size {whole} cannot be split into {list(parts)}")
    return [[*given[:axis], part, *given[axis + 1 :]] for part in parts]


def bound(position: Dim | None, size: Dim) -> Dim | None:
    """Return the index in 0..size that one end of a forward Slice stands for."""
    if position is None:
        return None
    if isinstance(position, int) and isinstance(size, dims.Sym) and abs(position) >= ENDLESS:
        return size if position > 0 else 0
    if low(position) >= 0:
        return dims.minimum(position, size)
    return dims.maximum(position + size, 0) if dims.high(position) < 0 else None


def _sliced(cut: Cut, size: Dim) -> Dim | None:
    if isinstance(cut.start, int) and isinstance(cut.end, int):
        if isinstance(size, int):
            return len(families.clamp(cut.start, cut.end, cut.step, size))
        if cut.step == -1 and (cut.start == -1 or cut.start >= ENDLESS) and cut.end <= -ENDLESS:
            return size
    start, end = bound(cut.start, size), bound(cut.end, size)
    if cut.step < 0 or start is None or end is None:
        return None
    length = dims.maximum(end - start, 0)
    return None if length is None else dims.floor_divide(length + (cut.step - 1), cut.step)


@shape_rule("Slice")
def slice_(op: Op) -> list[Sizes]:
    given = op.shape()
    try:
        changed = {cut.axis: _sliced(cut, given[cut.axis]) for cut in families.cuts(op)}
    except UnknownError:
        return [[None] * len(given)]
    return [[changed.get(axis, size) for axis, size in enumerate(given)]]


@shape_rule("Pad")
def pad(op: Op) -> list[Sizes]:
    given = op.shape()
    try:
        pairs = zip(given, families.paddings(op), strict=True)
    except UnknownError:
        return [[None] * len(given)]
    return [[None if a is None or b is None else size + a + b for size, (a, b) in pairs]]


@shape_rule("Gather")
def gather(op: Op) -> list[Sizes]:
    given, axis = op.shape(), op.axis()
    length = given[axis]
    for index in op.facts_of(op[1]).values or ():
        if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
            raise MismatchError(f"the index {index} is outside an axis of size {length}")
    return [[*given[:axis], *op.shape(1), *given[axis + 1 :]]]


@shape_rule("GatherElements")
def gather_elements(op: Op) -> list[Sizes]:
    return [op.shape(1)]


@shape_rule("Range")
def range_(op: Op) -> list[Sizes]:
    if op.facts_of(op[0]).values is None and all(map(op.constant_of, op.inputs)):
        return [[_rounded_count(op.scalar(0), op.scalar(1), op.scalar(2))]]
    start, end, step = ((op.facts_of(op[index]).values or [None])[0] for index in range(3))
    if start is None or end is None or not isinstance(step, int) or not step:
        return [[None]]
    length = dims.maximum(end - start if step > 0 else start - end, 0)
    return [[None if length is None else dims.floor_divide(length + (abs(step) - 1), abs(step))]]


def _rounded_count(start: Any, end: Any, step: Any) -> int | None:
    """Return the length of a Range of floats, unless it depends on the precision in which it is worked out."""
    with np.errstate(all="ignore"):
        narrow, wide = end - start, np.float64(end) - np.float64(start)
        counts = np.ceil([narrow / step, narrow / np.float64(step), wide / np.float64(step)], dtype=np.float64)
    if not np.isfinite(counts).all() or len(set(counts)) > 1:
        return None
    return max(int(counts[0]), 0)


@shape_rule("MatMul MatMulInteger")
def matmul(op: Op) -> list[Sizes]:
    a, b = op.shape(0), op.shape(1)
    return [[*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]]


@shape_rule("Einsum")
def einsum(op: Op) -> list[Sizes]:
    return [einsum_shape(op.attr("equation"), list(map(op.shape, op.inputs)))]


@shape_rule("Attention")
def attention(op: Op) -> list[Sizes]:
    """The onnx package takes some dynamic sizes to be 0, so it is asked only about static ones."""
    if op.opset > 24:  # onnxruntime then runs the op's definition, in which a mask may stretch the result.
        return [[None] * op.rank()]
    if all(static(op.facts_of(value).shape) is not None for value in op.inputs):
        raise NotImplementedError
    query, value = op.shape(0), op.shape(2)
    width: Dim | None = value[-1]
    if len(query) == 3:  # The heads lie side by side on the last axis.
        head = dims.divide(value[-1], known(op.attr("kv_num_heads")))
        width = None if head is None else head * known(op.attr("q_num_heads"))
    per_head = [query[0], None, None, None]
    return [[*query[:-1], width], per_head, per_head, per_head]


@shape_rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def classification_loss(op: Op) -> list[Sizes]:
    """onnxruntime takes fewer labels than there are scores, and gives a loss for each label."""
    return [op.shape(1) if op.attr("reduction") == "none" else (), op.shape(0)]


@shape_rule("Gemm")
def gemm(op: Op) -> list[Sizes]:
    a, b = (op.facts_of(op[index]).shape or (None, None) for index in (0, 1))
    return [[a[bool(op.attr("transA"))], b[not op.attr("transB")]]]


@shape_rule(families.REDUCTIONS)
def reduce(op: Op) -> list[Sizes]:
    axes, keep = families.reduced_axes(op), op.flag("keepdims", True)
    return [[1 if axis in axes else size for axis, size in enumerate(op.shape()) if keep or axis not in axes]]


@shape_rule("Conv ConvInteger MaxPool AveragePool LpPool")
def convolve(op: Op) -> list[Sizes]:
    window = families.window(op)
    given: Sizes = op.facts_of(op[0]).shape or [None] * (len(window.kernel) + 2)
    sizes = [given[0], op.shape(1)[0] if op.type.startswith("Conv") else given[1]]
    for size, span, stride, before, after in zip(
        given[2:], window.spans, window.strides, window.before, window.after, strict=True
    ):
        if size is None or (window.auto_pad.startswith("SAME") and max(window.dilations) > 1):
            sizes.append(None)
        elif window.auto_pad.startswith("SAME"):
            sizes.append(None if op.attr("ceil_mode") else dims.floor_divide(size + (stride - 1), stride))
        else:
            room = size + (before + after - span)
            # The result of a pool may be empty, and that of a convolution may not.
            if dims.high(room) <= -stride * (1 if op.type.startswith("Conv") else 2):
                raise MismatchError(f"an axis of size {size} is too short for a window of {span}")
            # Runtimes differ where the last window hangs over the edge, or the only one does.
            unclear = (op.attr("ceil_mode") and dims.divide(room, stride) is None) or dims.high(room) < 0
            unclear = unclear or (op.attr("ceil_mode") and after >= span)
            overhang = not op.type.startswith("Conv") and stride > 1 and low(room) < 0
            sizes.append(None if unclear or overhang else dims.floor_divide(room, stride) + 1)
    return [sizes, sizes]


@shape_rule("ConvTranspose")
def conv_transpose(op: Op) -> list[Sizes]:
    window, given = families.window(op), op.shape()
    sizes: list[Dim | None] = [given[0], op.shape(1)[1] * op.attr("group", 1)]
    if op.attr("output_shape") or window.auto_pad.startswith("SAME"):
        return [sizes + [None] * len(window.kernel)]
    extras = op.attr("output_padding") or [0] * len(window.kernel)
    axes = zip(given[2:], window.strides, window.spans, extras, window.before, window.after, strict=True)
    return [sizes + [(size - 1) * stride + (span + extra - a - b) for size, stride, span, extra, a, b in axes]]


@shape_rule("Resize Upsample")
def resize(op: Op) -> list[Sizes]:
    given = op.shape()
    axes = [normal_axis(axis, len(given)) for axis in op.attr("axes") or range(len(given))]
    new: Sizes = [None] * len(axes)
    if op.get(3) is not None and op.facts_of(op[3]).shape == (len(axes),):
        if op.attr("keep_aspect_ratio_policy", "stretch") == "stretch":
            new = _listed(op, 3)
    elif op.attr("coordinate_transformation_mode") != "tf_crop_and_resize":
        value = op.get(2 if op.type == "Resize" and op.opset > 10 else 1)
        weight = None if value is None else op.constant_of(value)
        scales = op.attr("scales") if weight is None else weight.numpy().ravel().tolist()
        if scales:  # Fractional scales round differently in float32 and float64.
            new = [given[a] * int(s) if float(s).is_integer() else None for a, s in zip(axes, scales, strict=True)]
    changed = dict(zip(axes, new, strict=True))
    return [[changed.get(axis, size) for axis, size in enumerate(given)]]
