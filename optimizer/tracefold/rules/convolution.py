"""Convolutions and Gemms that take a per-channel scale and shift into their weights, or a Pad into their pads."""

from __future__ import annotations

from copy import copy

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.linear import GEMM_TYPES
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import FLOATS, Op, UnknownError, known
from tracefold.weights.blocks import Array

_LAYERS = ("Conv", "ConvTranspose", "Gemm")


def _channels(layer: Op) -> int:
    """Return the number of channels that a layer gives, going by its weight."""
    shape = layer.dims(1)
    if layer.type == "Gemm":
        require(len(shape) == 2)
        if layer.attr("transB"):
            return shape[0]
        return shape[1]
    require(len(shape) >= 3)
    if layer.type == "Conv":
        return shape[0]
    groups = int(layer.attr("group", 1))
    require(groups > 0 and shape[0] % groups == 0)
    return shape[1] * groups


def _as_float64(op: Op, b: Rewrite, index: int) -> Array:
    """Return the numbers of an input that is a constant, or the one number of a fill."""
    require(op.dtype(index) in FLOATS)
    if op.constant_of(op[index]) is None:
        return known(b.fill(op[index])).astype(np.float64)
    return op.weight(index).numpy().astype(np.float64)


def _bias(layer: Op, b: Rewrite) -> Array:
    """Return what a layer adds to each channel."""
    count = _channels(layer)
    if layer.get(2) is None:
        return np.zeros(count)
    require(layer.rank(2) < 2 or layer.shape(2)[0] == 1)
    bias = _as_float64(layer, b, 2).ravel()
    require(len(bias) in (1, count))
    return np.broadcast_to(bias * float(layer.attr("beta", 1)), count)


def _by_channel(layer: Op, weight: Array) -> Array:
    """Return a view of a layer's weight as [group, input, channel of the group, position]."""
    if layer.type == "ConvTranspose":
        return weight.reshape(layer.attr("group", 1), -1, weight.shape[1], weight[0, 0].size)
    if layer.type == "Gemm" and not layer.attr("transB"):
        return weight.reshape(1, *weight.shape, 1)
    return weight.reshape(1, 1, len(weight), -1)


def _channel_sums(weight: Array) -> Array:
    return np.asarray(np.abs(weight).sum(axis=(1, 3), dtype=np.float64)).ravel()


def _scaled_weight(layer: Op, scale: Array) -> Array:
    """Return the weight times a scale for each channel, as `_by_channel` views it, if its type can hold that."""
    stored = layer.weight(1)
    require(layer[1].use_count == 1 or stored.nbytes <= SLACK)  # Otherwise the file would hold it twice.
    weight = _by_channel(layer, stored.numpy())
    scale = scale.reshape(len(weight), 1, -1, 1)
    working_type = np.promote_types(weight.dtype, np.float32)
    try:
        with np.errstate(under="raise"):
            scaled = (weight * scale.astype(working_type)).astype(weight.dtype, copy=False)
    except FloatingPointError:
        exact = weight * scale
        scaled = exact.astype(weight.dtype)
        require(_underflow_is_harmless(weight, exact, scaled))
    require(np.isfinite(scaled).all())
    return np.asarray(scaled)


def _underflow_is_harmless(weight: Array, exact: Array, scaled: Array) -> bool:
    """Return whether denormal weights leave each channel no further off than ordinary rounding could.

    A normal weight may not vanish even so, as the input that it meets may be as large as it is small.
    """
    limits = np.finfo(weight.dtype)
    if weight.dtype == exact.dtype:  # There is no wider type to measure the error in.
        return False
    if ((scaled == 0) & (exact != 0) & (np.abs(weight) >= limits.smallest_normal)).any():
        return False
    return bool((_channel_sums(scaled - exact) <= limits.eps * _channel_sums(exact)).all())


def _fused(layer: Op, b: Rewrite, scale: Array | None, shift: Array | None) -> Value:
    """Return `layer` * scale + shift as one node, unless its weight or bias would overflow or underflow."""
    require(layer.dtype(1) in GEMM_TYPES and 0 not in layer.dims(1))
    dtype = layer.dtype(1).numpy()
    with np.errstate(all="ignore"):
        exact = _bias(layer, b)
        if scale is not None:
            exact = exact * scale
        if shift is not None:
            exact = exact + shift
        bias = exact.astype(dtype)
        require(np.isfinite(bias).all())
        weight: Value | Array = layer[1]
        if scale is not None:
            scaled = _scaled_weight(layer, scale)
            # A bias may underflow only by less than its channel's weights are rounded.
            excess = np.abs(bias - exact) / np.finfo(dtype).eps - np.abs(exact)
            require((excess <= 0).all() or (excess <= _channel_sums(scaled)).all())
            weight = scaled.reshape(layer.dims(1))
    if layer.get(2) is None and shift is None:
        return b.again(layer, layer[0], weight, beta=None)
    return b.again(layer, layer[0], weight, bias, beta=None)


@rule("BatchNormalization", exact=False, on_weights=True)
def fuse_batch_norm(op: Op, b: Rewrite) -> Result:
    """BatchNormalization(Conv(x)) -> Conv(x), and likewise after ConvTranspose, Gemm and a matrix MatMul"""
    require(len(op.node.outputs) == 1 and not op.attr("training_mode") and op.attr("spatial", 1))
    layer = b.source(op[0], (*_LAYERS, "MatMul"), reader=op)
    if layer.type == "MatMul":
        require(layer.rank(0) == layer.rank(1) == 2)
        layer = copy(layer)
        layer.type = "Gemm"
    count = _channels(layer)
    require(all(op.shape(index) == (count,) for index in range(1, 5)))
    gain, offset, mean, variance = (np.broadcast_to(_as_float64(op, b, index), count) for index in range(1, 5))
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + op.attr("epsilon", np.float32(1e-5)))
        return _fused(layer, b, scale, offset - mean * scale)


def _layer_and_constant(op: Op, b: Rewrite) -> tuple[Op, int]:
    """Return the layer that gives one operand, and the index of the other operand, which is a constant."""
    orders = [(0, 1)]
    if op.type in traits.COMMUTATIVE:
        orders.append((1, 0))
    for layer_index, constant_index in orders:
        layer = b.find(op[layer_index], _LAYERS, reader=op)
        if layer is not None and op.constant_of(op[constant_index]) is not None:
            return layer, constant_index
    raise UnknownError("the operands are not a layer and a constant")


@rule("Add Sub Mul Div", exact=False, on_weights=True)
def fuse_channelwise(op: Op, b: Rewrite) -> Result:
    """Mul or Add of Conv(x) and a constant for each channel -> Conv(x), and likewise ConvTranspose and Gemm"""
    layer, index = _layer_and_constant(op, b)
    count, rank = _channels(layer), layer.rank(1)
    shape = dims.padded(op.shape(index), rank)
    require(len(shape) == rank and shape[1] in (1, count) and dims.product(shape) == shape[1])
    vector = np.broadcast_to(_as_float64(op, b, index).ravel(), count)
    if op.type == "Add":
        return _fused(layer, b, None, vector)
    if op.type == "Sub":
        return _fused(layer, b, None, -vector)
    require(vector.all())
    if op.type == "Mul":
        return _fused(layer, b, vector, None)
    return _fused(layer, b, 1 / vector, None)


def pads_with(op: Op, pad: Op) -> list[int]:
    """Return the pads of a convolution or a pool that takes in a Pad of zeros."""
    window = arguments.window(op)
    require(pad.attr("mode", "constant") == "constant" and window.auto_pad in ("NOTSET", "VALID"))
    if pad.get(2) is None:
        require(pad.attr("value", 0) == 0)
    else:
        require(pad.scalar(2) == 0)
    paddings = arguments.paddings(pad)
    require(len(paddings) == 2 + len(window.kernel))
    before = known(dims.static(start for start, _ in paddings))
    after = known(dims.static(end for _, end in paddings))
    require(not any(before[:2] + after[:2]) and min(before + after) >= 0)
    return [old + new for old, new in zip(window.before + window.after, before[2:] + after[2:], strict=True)]


@rule("Conv", exact=False)  # onnxruntime chooses its algorithm by the pads.
def fuse_pad(op: Op, b: Rewrite) -> Result:
    """Conv(Pad(x)) with zeros on the spatial axes -> Conv(x) with larger pads"""
    pad = b.source(op[0], "Pad")
    return b.again(op, pad[0], *op.node.inputs[1:], pads=pads_with(op, pad), auto_pad=None)


@rule("Conv ConvTranspose Gemm")
def zero_bias(op: Op, b: Rewrite) -> Result:
    """Conv(x, w, zeros) -> Conv(x, w), and likewise ConvTranspose and Gemm"""
    require(known(b.fill(op[2])) == 0)
    if op.type == "Gemm":
        require(op.opset >= 11 and np.isfinite(op.attr("beta", 1)))
    return b.again(op, op[0], op[1], beta=None)
