"""Constant scales and shifts that the weights of a neighbouring layer take in."""

from __future__ import annotations

import numpy as np

from tracefold.ir import traits
from tracefold.ir.graph import Value
from tracefold.rewrite.budget import SLACK
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.patterns import unscaled, with_constant
from tracefold.shapes import arguments, dims
from tracefold.shapes.facts import FLOATS, Op
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

_LARGEST_SHIFT = 16  # A larger one is likely to centre its input, and the sum would then cancel its own digits.
_MOST_FOLLOWED = 32


def _own_array(op: Op, value: Value) -> Array:
    """Return a weight that may be replaced without the file holding it twice."""
    weight = op.weight(value)
    require(weight.dtype in (DataType.FLOAT, DataType.DOUBLE) and weight.size > 0)
    require(value.use_count == 1 or weight.nbytes <= SLACK)
    return weight.numpy()


def _times(array: Array, scale: Array) -> Array:
    """Return an array times a scale. Decline if a product overflows, or if a normal number vanishes."""
    with np.errstate(all="ignore"):
        product: Array = array * scale.astype(array.dtype)
    vanishes = (product == 0) & (np.abs(array) >= np.finfo(array.dtype).smallest_normal)
    require(np.isfinite(product).all() and not vanishes.any())
    return product


def _numbers(op: Op, constant: Value) -> Array:
    """Return a constant of floats as a float64 vector."""
    weight = op.weight(constant)
    require(weight.dtype in (DataType.FLOAT, DataType.DOUBLE))
    return weight.numpy().astype(np.float64).ravel()


def _factor(op: Op, constant: Value) -> Array:
    numbers = _numbers(op, constant)
    require(numbers.all())
    return numbers if op.type == "Mul" else 1 / numbers


def _ends_gelu(b: Rewrite, op: Op) -> bool:
    """Return whether an op halves x * (1 + Erf or Tanh). A backend fuses those nodes into one only with that half."""
    product, scale = unscaled(b, op.out)
    gated = b.find(product, "Mul")
    if gated is None or scale != 0.5:
        return False
    gates = [gate for factor in gated.inputs if (gate := b.find(factor, "Add"))]
    return any(b.find(term, ("Erf", "Tanh")) for gate in gates for term in gate.inputs)


def _may_reach_step(b: Rewrite, value: Value) -> bool:
    """Return whether a value may be rounded or compared before the next layer, as a size or a position is.

    Such values often lie exactly on a step, where the last bit decides.
    """
    reached = [value]
    for each in reached:
        leaves_subgraph = each.is_graph_output and each.graph is not b.model.graph
        if leaves_subgraph or b.shapes[each].dtype not in FLOATS or len(reached) > _MOST_FOLLOWED:
            return True
        for node in each.readers():
            if node.op_type in traits.SENSITIVE or node.subgraphs:
                return True
            if node.op_type not in traits.PRODUCTS | traits.NORMALIZATIONS | {"Shape"}:
                reached += [output for output in node.outputs if output not in reached]
    return False


@rule("Conv", exact=False, on_weights=True, late=True)
def fuse_into_next_conv(op: Op, b: Rewrite) -> Result:
    """Conv(x * c) or, without padding, Conv(x + c), with a constant for each channel -> Conv(x)"""
    before = b.source(op[0], ("Add", "Sub", "Mul", "Div"), reader=op)
    x, constant = with_constant(before)
    groups, (count, per_group, *kernel) = op.attr("group", 1), op.dims(1)
    shape = dims.padded(op.shape(constant), op.rank(1))
    require(op.shape(x) == op.shape() and dims.product(shape) == shape[1] and groups > 0 and count % groups == 0)
    require(op.shape()[1] == groups * per_group)

    def by_input(numbers: Array) -> Array:
        rows = np.broadcast_to(numbers, groups * per_group).reshape(groups, per_group)
        return np.repeat(rows, count // groups, axis=0).reshape(count, per_group, *[1] * len(kernel))

    if before.type in ("Mul", "Div"):
        require(not _ends_gelu(b, before))
        return b.again(op, x, _times(_own_array(op, op[1]), by_input(_factor(before, constant))), op.get(2))
    window, weight = arguments.window(op), op.weight(1)
    require(window.auto_pad in ("NOTSET", "VALID") and not any(window.before + window.after))
    shift = _numbers(op, constant) * (1 if before.type == "Add" else -1)
    require(weight.dtype in (DataType.FLOAT, DataType.DOUBLE) and np.abs(shift).max() <= _LARGEST_SHIFT)
    bias = (weight.numpy() * by_input(shift)).reshape(count, -1).sum(1)
    if op.get(2) is not None:
        require(op.shape(2) == (count,))
        bias += op.weight(2).numpy()
    return b.again(op, x, op[1], bias.astype(weight.dtype.numpy()))


@rule("Mul Div", exact=False, on_weights=True)
def scaled_matmul(op: Op, b: Rewrite) -> Result:
    """(MatMul(x, w) + bias) * c, with a constant for each column -> MatMul(x, w) + bias; the bias may be missing"""
    operand, constant = with_constant(op)
    add, bias = b.find(operand, "Add", reader=op), None
    if add is not None:
        operand, bias = with_constant(add)
    product = b.source(operand, "MatMul", reader=add or op)
    require(product.rank(1) == 2 and op.shape(op.out) == op.shape(operand))
    require(dims.product(op.shape(constant)[:-1]) == 1)
    scale = _factor(op, constant)
    result = b.MatMul(product[0], _times(_own_array(op, product[1]), scale))
    return result if bias is None else b.Add(result, _times(_own_array(op, bias), scale))


@rule("Mul Div", exact=False)
def scale_chain(op: Op, b: Rewrite) -> Result:
    """(x * c) * d, with constants -> x * (c * d), and likewise for Div"""
    operand, second = with_constant(op)
    inner = b.source(operand, ("Mul", "Div"), reader=op)
    x, first = with_constant(inner)
    require(op.dtype() in (DataType.FLOAT, DataType.DOUBLE) and not _ends_gelu(b, inner) and not _ends_gelu(b, op))
    require(dims.broadcast_shapes(op.shape(first), op.shape(second)) in (op.shape(first), op.shape(second)))
    require(max(op.weight(first).nbytes, op.weight(second).nbytes) <= SLACK and not _may_reach_step(b, op.out))
    factors = [_factor(each, value).reshape(op.dims(value)) for each, value in ((inner, first), (op, second))]
    with np.errstate(all="ignore"):
        product = np.asarray(factors[0] * factors[1], op.dtype().numpy())
    require(np.isfinite(product).all() and (np.abs(product) >= np.finfo(product.dtype).smallest_normal).all())
    return b.Mul(x, product)


@rule("Add Sub Mul Div", exact=False, on_weights=True)
def scaled_batch_norm(op: Op, b: Rewrite) -> Result:
    """BatchNormalization(x) * c or + c, with a constant for each channel -> BatchNormalization(x)"""
    operand, constant = with_constant(op)
    norm = b.source(operand, "BatchNormalization", reader=op)
    require(len(norm.node.outputs) == 1 and not norm.attr("training_mode") and op.shape(op.out) == norm.shape())
    shape = dims.padded(op.shape(constant), norm.rank())
    require(norm.rank() > 1 and norm.rank(1) == 1 and dims.product(shape) == shape[1])
    scale, bias = _own_array(op, norm[1]), _own_array(op, norm[2])
    if op.type in ("Mul", "Div"):
        factor = _factor(op, constant)
        return b.again(norm, norm[0], _times(scale, factor), _times(bias, factor), norm[3], norm[4])
    shift = _numbers(op, constant).astype(bias.dtype)
    require(np.isfinite(shift).all())
    return b.again(norm, norm[0], norm[1], bias + shift if op.type == "Add" else bias - shift, norm[3], norm[4])
