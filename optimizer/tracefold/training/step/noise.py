"""Makes random nodes read their randomness from inputs.

onnxruntime keeps a generator's state in its session, where no checkpoint can reach it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import Model, all_nodes
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.facts import Op
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

PERIOD = 65521  # A larger tensor repeats its noise. A prime does not line up with its rows.


@dataclass
class Noise:
    """The inputs from which a step's random nodes read."""

    distributions: dict[str, str] = field(default_factory=dict)  # input -> `normal` or `uniform`
    training_switch: str | None = None  # the boolean input that is false for validation: no Dropout, stored statistics

    @property
    def inputs(self) -> list[str]:
        names = list(self.distributions)
        if self.training_switch is not None:
            names.append(self.training_switch)
        return names

    def draw(self, seed: Sequence[int], training: bool) -> dict[str, Array]:
        feed: dict[str, Array] = {}
        for index, (name, distribution) in enumerate(self.distributions.items()):
            rng = np.random.default_rng([*seed, index + 1])
            if distribution == "normal":
                feed[name] = rng.standard_normal(PERIOD, np.float32)
            else:
                feed[name] = rng.random(PERIOD, np.float32)
        if self.training_switch is not None:
            feed[self.training_switch] = np.array(training)
        return feed


def feed_noise(model: Model, needs_switch: bool) -> Noise:
    """Rewrite the main graph's random nodes, and put all Dropouts under one switch."""
    shapes = ShapeAnalysis(model)
    random = [node for node in all_nodes(model.graph) if shapes.semantics.is_random(node)]
    dropouts = [node for node in random if node.op_type == "Dropout"]
    noise = Noise(training_switch=_add_switch(model, dropouts) if dropouts or needs_switch else None)
    nodes = [node for node in random if node.graph is model.graph and node.op_type != "Multinomial"]
    if not nodes:
        return noise
    shapes.infer_all()
    for node in nodes:
        op = shapes.op(node)
        if op is not None:
            name = _read_noise_from_input(op, GradientBuilder(shapes))
            noise.distributions[name] = "normal" if "Normal" in op.type else "uniform"
    return noise


def _read_noise_from_input(op: Op, b: GradientBuilder) -> str:
    """Replace a random node by nodes that read a new input of `PERIOD` samples. Return that input's name."""
    samples = b.model.declare(Value(b.model.fresh_name("noise")), DataType.FLOAT, [PERIOD])
    b.model.graph.add_input(samples)
    shape = b.Shape(op[0]) if op.inputs else b.const(op.attr("shape"), np.int64)
    size = b.ReduceProd(b.Concat(shape, [1], axis=0))
    repeated = b.Slice(b.Tile(samples, b.Add(b.Div(size, PERIOD), 1)), [0], size)
    b.substitute(op.node, _outputs(op, b, b.Reshape(repeated, shape, allowzero=1)))
    return samples.name


def _add_switch(model: Model, dropouts: list[Node]) -> str:
    switch = model.declare(Value(model.fresh_name("training")), DataType.BOOL, [])
    model.graph.add_input(switch)
    for node in dropouts:
        assert node.graph is not None
        mode = Value(model.fresh_name("training_mode"))
        node.graph.insert_before(node, [Node("And", [node.inputs[2], switch], [mode])])
        node.replace_input(2, mode)
    return switch.name


def _outputs(op: Op, b: GradientBuilder, noise: Value) -> list[Value]:
    """Compute what a random op gives from standard normal or uniform noise of the same shape."""
    if op.type == "Dropout":
        ratio = b.like(noise, 0.5) if op.get(1) is None else b.cast(op[1], noise)
        ratio = b.masked(ratio, op[2])  # Outside training mode nothing is dropped.
        kept = b.GreaterOrEqual(noise, ratio)
        factors = b.masked(b.Reciprocal(b.Sub(1, ratio)), kept)
        return [b.Mul(op[0], b.cast(factors, op[0])), kept]
    if op.type == "Bernoulli":
        drawn = b.Less(noise, b.cast(op[0], noise))
    elif "Normal" in op.type:
        drawn = b.Add(b.Mul(noise, op.attr("scale", 1.0)), op.attr("mean", 0.0))
    else:
        low = op.attr("low", 0.0)
        drawn = b.Add(b.Mul(noise, op.attr("high", 1.0) - low), low)
    return [b.cast(drawn, op.out)]
