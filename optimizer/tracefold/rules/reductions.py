"""Reductions and pools that take in a neighbour."""

from __future__ import annotations

from tracefold.ir import traits
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, require, rule
from tracefold.rules.convolution import pads_with
from tracefold.shapes import arguments
from tracefold.shapes.dims import low
from tracefold.shapes.facts import Op, known, normal_axes


@rule("Unsqueeze Squeeze")
def reduction_keepdims(op: Op, b: Rewrite) -> Result:
    """Unsqueeze(ReduceMean(x)) or Squeeze(ReduceMean(x)) of the reduced axes -> ReduceMean(x), and other reductions"""
    inner = b.source(op[0], traits.REDUCTIONS | {"ArgMax", "ArgMin"}, reader=op)
    reduced = arguments.reduced_axes(inner) if inner.type in traits.REDUCTIONS else [inner.axis()]
    keeps = inner.flag("keepdims", default=True)
    require(keeps == (op.type == "Squeeze"))
    require(sorted(normal_axes(known(op.ints(1, "axes")), inner.rank())) == sorted(reduced))
    return b.again(inner, *inner.node.inputs, keepdims=int(not keeps))


@rule("AveragePool", exact=False)
def pad_into_pool(op: Op, b: Rewrite) -> Result:
    """AveragePool(Pad(x)) with zeros on the spatial axes -> AveragePool(x) with pads that count"""
    pad, window = b.source(op[0], "Pad", reader=op), arguments.window(op)
    require(op.attr("count_include_pad") or not any(window.before + window.after))
    pads = pads_with(op, pad)
    for size, padded in zip(pad.shape(), op.shape(), strict=True):
        require(size == padded or low(size) > 0)  # onnxruntime cannot pool an empty axis, whatever its pads.
    require(
        not op.flag("ceil_mode") and all(size < kernel for size, kernel in zip(pads, window.kernel * 2, strict=True))
    )
    return b.again(op, pad[0], pads=pads, auto_pad=None, count_include_pad=1)
