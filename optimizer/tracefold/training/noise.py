"""Makes random nodes read their randomness from inputs.

onnxruntime keeps a generator's state in its session, where no checkpoint can reach it.
"""

from __future__ import annotations

import numpy as np

from tracefold.graph.shapes.facts import DataType, Op
from tracefold.graph.shapes.infer import Shapes
from tracefold.storage.model import Model
from tracefold.training.tape import Tape, Value

PERIOD = 65521  # A larger tensor repeats its noise. A prime does not line up with its rows.


def feed_noise(model: Model) -> dict[str, str]:
    """Rewrite the main graph's random nodes. Return each new input's distribution: `normal` or `uniform`."""
    shapes = Shapes(model)
    nodes = [node for node in model.graph if shapes.standard.is_random(node) and node.op_type != "Multinomial"]
    inputs = {}
    for op in filter(None, map(shapes.infer_all().op, nodes) if nodes else ()):
        b = Tape(shapes)
        pool = model.declare(Value(name=model.fresh_name("noise")), DataType.FLOAT, [PERIOD])
        model.graph.inputs.append(pool)
        inputs[pool.name or ""] = "normal" if "Normal" in op.type else "uniform"
        shape = b.Shape(op[0]) if op.inputs else b.const(op.attr("shape"), np.int64)
        size = b.ReduceProd(b.Concat(shape, [1], axis=0))
        repeated = b.Slice(b.Tile(pool, b.Add(b.Div(size, PERIOD), 1)), [0], size)
        b.substitute(op.node, _outputs(op, b, b.Reshape(repeated, shape, allowzero=1)))
    return inputs


def _outputs(op: Op, b: Tape, noise: Value) -> list[Value]:
    if op.type == "Dropout":
        ratio = b.gate(b.like(noise, 0.5) if op.get(1) is None else b.cast(op[1], noise), op[2])
        kept = b.GreaterOrEqual(noise, ratio)
        return [b.Mul(op[0], b.cast(b.gate(b.Reciprocal(b.Sub(1, ratio)), kept), op[0])), kept]
    if op.type == "Bernoulli":
        drawn = b.Less(noise, b.cast(op[0], noise))
    elif "Normal" in op.type:
        drawn = b.Add(b.Mul(noise, op.attr("scale", 1.0)), op.attr("mean", 0.0))
    else:
        low = op.attr("low", 0.0)
        drawn = b.Add(b.Mul(noise, op.attr("high", 1.0) - low), low)
    return [b.cast(drawn, op.out)]
