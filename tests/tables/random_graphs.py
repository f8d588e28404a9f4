"""Seeded random graphs with dynamic axes, subgraphs and awkward values.

A graph grows by proposals. One is kept only if onnxruntime runs it at every size.
"""

import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from support import session

SIZES = [(2, 3), (3, 5), (1, 1), (4, 4), (1, 6)]
EMPTY_SIZES = [(0, 3), (2, 0)]
AWKWARD = [0.0, 1.0, -1.0, 1e-12, 1 + 1e-7, 0.5, 2.0, -3.5, 1e30, np.inf, -np.inf, np.nan]
FLOAT, INT = np.dtype(np.float32), np.dtype(np.int64)
TYPES = [FLOAT, INT, *map(np.dtype, (np.float64, np.int32, np.bool_, np.uint8, np.int8))]
END = 2**63 - 1
FAMILIES = [
    ["unary", "clip", "binary", "where"],
    ["cast"],
    ["reshape", "view"],
    ["reshape", "view", "transpose", "gather", "expand"],
    ["transpose", "unary"],
    ["slice", "halves", "concat", "view"],
    ["measure", "binary", "expand", "gather", "concat", "cast"],
    ["constant", "binary", "pad", "reduce", "window", "measure"],
    ["if", "loop", "reshape"],
]


class Grower:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rng = np.random.default_rng(seed)
        self.opset = self.random.choice([11, 13, 15, 18, 21])
        self.inputs = {"x": ["B", "T", 4], "y": ["B", 4], "z": ["T", 1], "s": [2, 3, 4], "image": ["B", 2, 5, "T"]}
        chosen = [*SIZES, *EMPTY_SIZES[seed % 4 :][:1]]
        self.feeds = [self._feed(dict(zip("BT", sizes, strict=True)), i) for i, sizes in enumerate(chosen)]
        self.arrays = {name: [feed[name] for feed in self.feeds] for name in self.feeds[0]}
        self.nodes, self.constants, self.count, self.family = [], {}, 0, FAMILIES[0]

    def _feed(self, sizes, index):
        feed = {"flag": np.array(index % 2 == 0)}
        for name, shape in self.inputs.items():
            feed[name] = self.rng.standard_normal([sizes.get(size, size) for size in shape]).astype(FLOAT) * 3
        if index == 1:
            feed["y"].flat[:3] = [np.nan, np.inf, -np.inf]
        return feed

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def const(self, value, dtype=None):
        name, array = self.name(), np.asarray(value, dtype)
        if self.random.random() < 0.3:
            self.nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        else:
            self.constants[name] = array
        return name

    def ints(self, values):
        return self.const(values, INT)

    def node(self, op, *inputs, outputs=1, **attributes):
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def with_axes(self, op, x, axes, **attributes):
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.node(op, x, self.ints(axes), **attributes)
        return self.node(op, x, axes=axes, **attributes)

    def pick(self, like=None):
        names = [n for n, a in self.arrays.items() if like is None or a[0].dtype == self.arrays[like][0].dtype]
        return self.random.choice(names[-3:] if self.random.random() < 0.55 else names)

    def example(self, x):
        return self.arrays[x][0]

    def axis(self, x, extra=0):
        rank = self.example(x).ndim + extra
        return self.random.randrange(-rank, rank)

    def filled(self, x, shape):
        dtype = self.example(x).dtype
        if self.random.random() < 0.3:
            return self.const(self.rng.standard_normal(shape) * 3 + 4 * (dtype.kind != "f"), dtype)
        choices = AWKWARD if dtype.kind == "f" else [0, 1, 1, 2, 7, 100]
        return self.const(np.full(shape, self.random.choice(choices)), dtype)

    def size(self, x, axis):
        """One size of x as a vector, in one of the ways that exporters write it."""
        shape, way = self.node("Shape", x), self.random.randrange(4)
        if way == 0:
            return self.with_axes("Unsqueeze", self.node("Gather", shape, self.ints(axis)), [0])
        if way == 1:
            return self.node("Slice", shape, self.ints([axis]), self.ints([axis + 1 or END]))
        if way == 2:
            narrow = self.node("Gather", self.node("Cast", shape, to=TensorProto.INT32), self.ints([axis]))
            return self.node("Cast", narrow, to=TensorProto.INT64)
        return self.node("Gather", shape, self.ints([axis]))

    def some_size(self):
        other = self.pick()
        size = self.size(other, self.axis(other))
        if self.random.random() < 0.4:
            op = self.random.choice(["Add", "Sub", "Mul", "Div", "Mod", *["Min", "Max"] * (self.opset > 12)])
            return self.node(op, size, self.ints([self.random.randint(1, 3)]))
        return size

    def propose_unary(self, x):
        return self.node(self.random.choice(["Relu", "Neg", "Abs", "Identity", "Floor", "Sqrt", "Not", "Sign"]), x)

    def propose_binary(self, x):
        shape = self.example(x).shape
        kind = self.random.randrange(4)
        other = (
            self.pick(x) if kind == 0 else self.filled(x, [(), shape[-1:], (1,) * self.random.randint(1, 4)][kind - 1])
        )
        if self.random.random() < 0.25:
            other = self.node("Expand", other, self.node("Shape", self.random.choice([x, self.pick()])))
        ops = ["Add", "Sub", "Mul", "Max", "Min", "Equal", "Less", "And", "Or"]
        op = self.random.choice(ops + ["Div", "Pow"] * (self.example(x).dtype.kind == "f"))
        return self.node(op, *self.random.sample([x, other], 2))

    def propose_cast(self, x):
        assert all((np.abs(array, dtype=float) < 1e9).all() for array in self.arrays[x])  # Beyond, it is undefined.
        for dtype in self.random.sample([*TYPES, self.example(x).dtype], self.random.randint(1, 3)):
            x = self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        return x

    def propose_clip(self, x):
        bounds = [self.filled(x, ()) if self.random.random() < 0.7 else "" for _ in range(2)]
        return self.node("Clip", x, *bounds)

    def propose_where(self, x):
        test = self.random.choice(["flag", self.const(self.random.random() < 0.5), self.pick("flag")])
        return self.node("Where", test, x, self.random.choice([x, self.pick(x), self.filled(x, ())]))

    def propose_reshape(self, x):
        sizes = [self.size(x, axis) for axis in range(self.example(x).ndim)]
        for _ in range(self.random.randint(0, 2)):
            at, change = self.random.randrange(len(sizes)), self.random.randrange(6)
            if change == 0 and at:
                sizes[at - 1 : at + 1] = [self.node("Mul", sizes[at - 1], sizes[at])]
            elif change == 1:
                sizes[at : at + 1] = [self.node("Div", sizes[at], self.ints([2])), self.ints([2])]
            elif change == 2:
                self.random.shuffle(sizes)
            elif change == 3:
                sizes.insert(at, self.ints([1]))
            else:
                sizes[at] = self.ints([-1 if change == 4 else 0])
        zero = {"allowzero": 1} if self.opset >= 14 and self.random.random() < 0.3 else {}
        return self.node("Reshape", x, self.node("Concat", *sizes, axis=0), **zero)

    def propose_view(self, x):
        way = self.random.randrange(4)
        if way == 0:
            return self.node("Flatten", x, axis=self.axis(x))
        if way == 1:
            return self.node("Reshape", x, self.ints(self.random.choice([[-1], [0, -1], [-1, 2], [0, 0, -1], [1, -1]])))
        return self.with_axes(*(("Squeeze", x, [self.axis(x)]) if way == 2 else ("Unsqueeze", x, [self.axis(x, 1)])))

    def propose_transpose(self, x):
        rank = self.example(x).ndim
        return self.node("Transpose", x, **({"perm": self.random.sample(range(rank), rank)} if rank > 2 else {}))

    def propose_slice(self, x):
        def bound():
            choices = [0, 0, 1, 2, -1, -2, 4, 100, -100, END, -END]
            return self.some_size() if self.random.random() < 0.3 else self.ints([self.random.choice(choices)])

        step = self.ints([self.random.choice([1, 1, 1, 2, -1])])
        return self.node("Slice", x, bound(), bound(), self.ints([self.axis(x)]), step)

    def propose_halves(self, x):
        axis, cut = self.axis(x), self.random.randint(0, 2)
        ends = [(0, cut), (cut, END)]
        parts = [self.node("Slice", x, self.ints([a]), self.ints([b]), self.ints([axis])) for a, b in ends]
        if self.random.random() < 0.5:
            parts[0] = self.node("Neg", parts[0])
        return self.node("Concat", *self.random.sample(parts, 2), axis=axis)

    def propose_concat(self, x):
        axis, parts = (
            self.axis(x),
            [x, *(self.random.choice([x, self.pick(x)]) for _ in range(self.random.randint(0, 2)))],
        )
        for index in range(len(self.feeds)):  # onnxruntime lets misfits through if they are empty.
            np.concatenate([self.arrays[name][index] for name in parts], axis)
        return self.node("Concat", *parts, axis=axis)

    def propose_gather(self, x):
        return self.node(
            "Gather", x, self.ints(self.random.choice([0, -1, [0], [0, 1], [1, 0], [[0]]])), axis=self.axis(x)
        )

    def propose_expand(self, x):
        sizes = [
            self.some_size() if self.random.random() < 0.5 else self.ints([1]) for _ in range(self.random.randint(1, 3))
        ]
        return self.node("Expand", x, self.node("Concat", *sizes, axis=0))

    def propose_pad(self, x):
        pads = [self.random.choice([0, 0, 0, 1]) for _ in range(2 * self.example(x).ndim)]
        return self.node("Pad", x, self.ints(pads), mode=self.random.choice(["constant", "edge"]))

    def propose_reduce(self, x):
        return self.with_axes("ReduceMax", x, [self.axis(x)], keepdims=self.random.randint(0, 1))

    def propose_measure(self, x):
        way = self.random.randrange(5)
        if way == 0:
            return self.node(self.random.choice(["Shape", "Size"]), x)
        if way == 1:
            return self.node(
                "Range",
                self.ints(self.random.randint(-1, 1)),
                self.with_axes("Squeeze", self.some_size(), [0]),
                self.ints(1),
            )
        if way == 2:
            value = numpy_helper.from_array(np.array([self.random.choice(AWKWARD)], FLOAT))
            return self.node("ConstantOfShape", self.node("Shape", x), value=value)
        return self.node(self.random.choice(["Sub", "Equal", "Less", "Mul"]), self.some_size(), self.some_size())

    def propose_constant(self, x):
        op = self.random.choice(["Exp", "Neg", "Transpose", "Softmax", "NonZero"])
        return self.node(op, self.filled("x", self.random.choice([(4,), (2, 4), (1, 4), (20, 4)])))

    def propose_window(self, x):
        pads, strides = [self.random.randint(0, 1) for _ in range(4)], [self.random.randint(1, 2) for _ in range(2)]
        kernel = [self.random.randint(2, 3), self.random.randint(2, 3)]
        ceil = self.random.randint(0, 1)
        return self.node("MaxPool", "image", kernel_shape=kernel, pads=pads, strides=strides, ceil_mode=ceil)

    def body(self, inputs, build):
        outer, self.nodes = self.nodes, []
        try:
            results = [self.node("Identity", name) for name in build()]
        finally:
            nodes, self.nodes = self.nodes, outer
        return helper.make_graph(nodes, self.name(), inputs, [onnx.ValueInfoProto(name=name) for name in results])

    def propose_if(self, x):
        ways = [self.propose_unary, self.propose_reshape, self.propose_slice, self.propose_binary, self.propose_view]
        branches = [self.body([], lambda: [self.random.choice(ways)(x)]) for _ in range(2)]
        by_size = self.node("Equal", self.some_size(), self.ints([self.random.randint(1, 4)]))
        test = self.random.choice(["flag", by_size, self.const(True)])
        return self.node("If", test, then_branch=branches[0], else_branch=branches[1])

    def propose_loop(self, x):
        trip, going, carried = self.name(), self.name(), self.name()
        kinds = [
            (TensorProto.INT64, []),
            (TensorProto.BOOL, []),
            (helper.np_dtype_to_tensor_dtype(self.example(x).dtype), None),
        ]
        inputs = [
            helper.make_tensor_value_info(n, *kind) for n, kind in zip((trip, going, carried), kinds, strict=True)
        ]
        self.arrays[carried] = self.arrays[x]
        try:
            step = self.random.choice([self.propose_concat, self.propose_unary, self.propose_slice])
            body = self.body(inputs, lambda: [going, step(carried)])
        finally:
            del self.arrays[carried]
        return self.node("Loop", self.ints(self.random.randint(1, 3)), self.const(True), x, body=body)

    def model(self, nodes, inputs, outputs):
        used = {name for node in nodes for name in _reads(node)}
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items() if name in used]
        graph = helper.make_graph(nodes, "random", inputs, outputs, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def info(self, name, shape=None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(self.example(name).dtype), shape)

    def grow(self):
        start = len(self.nodes)
        try:
            if self.random.random() < 0.45:  # Rules want chains of one family.
                result = getattr(self, f"propose_{self.random.choice(self.family)}")(list(self.arrays)[-1])
            else:
                self.family = self.random.choice(FAMILIES)
                result = getattr(self, f"propose_{self.random.choice(self.family)}")(self.pick())
            given = sorted({name for node in self.nodes[start:] for name in _reads(node)} & self.arrays.keys())
            trial = self.model(self.nodes[start:], list(map(self.info, given)), [onnx.ValueInfoProto(name=result)])
            runner = session(trial)
            arrays = [
                runner.run(None, {name: self.arrays[name][i] for name in given})[0] for i in range(len(self.feeds))
            ]
        except Exception:
            arrays = []
        if len({array.ndim for array in arrays}) == 1 and all(a.size <= 5000 and a.ndim < 7 for a in arrays):
            self.arrays[result] = arrays
        else:
            del self.nodes[start:]


def _reads(node):
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


def random_graph(seed):
    """Return a model and its feeds."""
    grower = Grower(seed)
    for _ in range(grower.random.randint(10, 45)):
        grower.grow()
    read = {name for node in grower.nodes for name in _reads(node)}
    results = [name for name in grower.arrays if name.startswith("v")]
    shown = [name for name in results if grower.random.random() < (0.1 if name in read else 0.9)] or ["x"]
    inputs = [grower.info(name, grower.inputs.get(name, [])) for name in grower.feeds[0]]
    outputs = [grower.info(name, [None] * grower.example(name).ndim) for name in shown]
    return grower.model(grower.nodes, inputs, outputs), grower.feeds
