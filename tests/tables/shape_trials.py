"""Compares what is inferred of a model with what onnxruntime computes, and varies models to find where they part."""

import math
import warnings
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from support import parse
from tracefold.runtime import sandbox
from tracefold.shapes import dims
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.reader import read_model

MOST_ARGUMENTS = 10  # An input of up to this many elements may be a list of axes, sizes or scales.
MOST_BYTES = 2**22


@dataclass(frozen=True)
class Trial:
    """Nodes, and an array for each of their inputs."""

    nodes: tuple
    opset: int
    arrays: dict
    constants: frozenset = frozenset()

    def __str__(self):
        given = [f"{name}={array.tolist()}" for name, array in self.arrays.items() if name in self.constants]
        fed = [f"{name}{list(array.shape)}" for name, array in self.arrays.items() if name not in self.constants]
        nodes = " ".join(helper.printable_node(node) for node in self.nodes[:4])
        return f"opset {self.opset}: {nodes} with {' '.join(fed + given)}"

    def model(self, is_static):
        """`is_static()` decides each axis. Dynamic axes of different inputs share their names, to no effect."""
        inputs, initializers = [], []
        for name, array in self.arrays.items():
            if name in self.constants:
                initializers.append(numpy_helper.from_array(array, name))
            else:
                shape = [size if is_static() else f"axis{axis}" for axis, size in enumerate(array.shape)]
                inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))
        outputs = [onnx.ValueInfoProto(name=name) for node in self.nodes for name in node.output if name]
        graph = helper.make_graph(self.nodes, "trial", inputs, outputs, initializers)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def run(self):
        """Return every value by name, or None if onnxruntime refuses."""
        data = self.model(lambda: False).SerializeToString()
        feed = {name: array for name, array in self.arrays.items() if name not in self.constants}
        try:
            with sandbox.session(data, len(data), threads=1) as session:
                return feed | session.run(feed, MOST_BYTES)
        except sandbox.RunError:
            return None


def written(nodes, opset=19, **inputs):
    """Make a trial from ONNX text. A tuple stands for a float input of that shape, and the rest are constants."""
    arrays = {}
    for name, value in inputs.items():
        arrays[name] = np.ones(value, np.float32) if isinstance(value, tuple) else np.asarray(value)
    constants = frozenset(name for name, value in inputs.items() if not isinstance(value, tuple))
    return Trial(tuple(parse(f"() => () {{ {nodes} }}").graph.node), opset, arrays, constants)


def number(size, bound):
    """Return the value of a size, given those of its unknowns. KeyError means that one is not bound."""
    if isinstance(size, int):
        return size
    return sum(f * math.prod(_atom_number(atom, bound) for atom in term) for term, f in size.terms.items())


def _atom_number(atom, bound):
    if not atom.args:
        return bound[atom]
    arguments = [number(argument, bound) for argument in atom.args]
    if atom.kind == "floor":
        return arguments[0] // arguments[1]
    if atom.kind == "broadcast":
        return next((argument for argument in arguments if argument != 1), 1)
    return {"min": min, "max": max}[atom.kind](arguments)


def disagreements(model, real):
    """Yield each thing that is inferred for a model and is not so in a run that gave the values `real`."""
    decoded = decode(read_model(model).lazy)
    shapes = ShapeAnalysis(decoded).infer_all()
    if conflict := shapes.find_conflict():
        yield f"it runs, though {conflict.reason}"
    claims = []
    for value in [*decoded.graph.inputs, *(output for node in decoded.graph for output in node.outputs)]:
        array, facts = real.get(value.name), shapes[value]
        if not isinstance(array, np.ndarray):
            continue
        if facts.dtype and array.dtype.kind in "biuf" and facts.dtype.numpy() != array.dtype:
            yield f"{value.name} is {array.dtype}, not {facts.dtype}"
        if facts.shape is not None and len(facts.shape) != array.ndim:
            yield f"{value.name} has the shape {array.shape}, not {facts.shape}"
        elif facts.shape is not None:
            claims.append((f"{value.name} has the shape", array.shape, facts.shape))
        if facts.values is not None:
            claims.append((f"{value.name} holds", array.ravel().tolist(), facts.values))
    yield from _false_claims(claims)


def _false_claims(claims):
    """An unknown takes the value that it has where it first stands alone, and must have it everywhere."""
    bound = {}
    for _, actual, claimed in claims:
        for want, size in zip(actual, claimed, strict=False):
            if size is not None and (atom := dims.lone_atom(size)) and not atom.args:
                bound.setdefault(atom, want)
    for what, actual, claimed in claims:
        pairs = zip(actual, claimed, strict=False)
        if len(actual) != len(claimed) or not all(_holds(size, want, bound) for want, size in pairs):
            yield f"{what} {actual}, not {claimed}"


def _holds(size, want, bound):
    if size is None:
        return True
    try:
        return dims.low(size) <= want <= dims.high(size) and number(size, bound) == want
    except KeyError:
        return True


def check(trials, rng):
    """Return the faults, and the trials that onnxruntime ran. Each is inferred with static, dynamic and mixed axes."""
    faults, ran = [], []
    for trial in trials:
        real = trial.run()
        if real is None or _leaves_memory_unwritten(trial, real) or _reshapes_with_two_zeros(trial):
            continue
        ran.append(trial)
        for is_static in (lambda: True, lambda: False, lambda: rng.random() < 0.5):
            faults += [f"{trial}: {fault}" for fault in disagreements(trial.model(is_static), real)][:1]
    return faults, ran


def _leaves_memory_unwritten(trial, real):
    """onnxruntime's Concat makes room for an empty input that does not fit the others. That is no result."""
    values = trial.arrays | real
    for node in trial.nodes:
        if node.op_type == "Concat":
            sizes = [np.size(values[name]) for name in node.input]
            if sum(sizes) != np.size(values[node.output[0]]):
                return True
    return False


def _reshapes_with_two_zeros(trial):
    """The manual's assumption: two unrelated sizes are not both 0 at a Reshape with a computed target."""
    computed = any(node.op_type == "Reshape" and node.input[1] not in trial.arrays for node in trial.nodes)
    return computed and sum(array.shape.count(0) for array in trial.arrays.values()) > 1


@cache
def operator_trials():
    """Return the onnx package's operator tests that take only tensors, at an opset that onnxruntime has."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = sorted(collect_testcases(None), key=lambda case: case.name)
    trials = []
    for case in cases:
        graph, opsets = case.model.graph, {entry.domain: entry.version for entry in case.model.opset_import}
        if opsets.keys() != {""} or not all(info.type.HasField("tensor_type") for info in graph.input):
            continue
        arrays = {info.name: _as_array(value) for info, value in zip(graph.input, case.data_sets[0][0], strict=True)}
        arrays |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        small = frozenset(name for name, array in arrays.items() if array.ndim < 2 and array.size <= MOST_ARGUMENTS)
        trials.append(Trial(tuple(graph.node), min(opsets[""], _newest_opset()), arrays, small))
    return trials


def at_working_opset(trial):
    """onnxruntime may lack the newest version of an op. Return the trial at a version that runs, or None."""
    attempts = (replace(trial, opset=opset) for opset in (trial.opset, 21, 18) if opset <= trial.opset)
    return next((attempt for attempt in attempts if attempt.run() is not None), None)


def _as_array(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


@cache
def _newest_opset():
    opsets = range(onnx.defs.onnx_opset_version(), 0, -1)
    return next(opset for opset in opsets if written("y = Neg(x)", opset, x=(1,)).run())


def varied(trial, rng):
    """Return a trial that differs in one to three of its sizes, attributes, arguments and opset."""
    changes = [_resize_all, _resize_all, _resize_one, _change_attribute, _change_argument, _change_opset, _feed_one]
    for _ in range(rng.randint(1, 3)):
        trial = rng.choice(changes)(trial, rng)
    return trial


def _resized(array, shape):
    if math.prod(shape) * array.itemsize > MOST_BYTES or (array.dtype == object and not array.size):
        return array
    return np.resize(array, shape)


def _other_size(size, rng):
    return rng.choice([0, 1, 1, 2, 3, size + 1, size * 2, 10])


def _resize_all(trial, rng):
    """Change one size wherever it occurs, so that the inputs may still fit together."""
    fed = {name: array for name, array in trial.arrays.items() if name not in trial.constants or rng.random() < 0.3}
    sizes = [size for array in fed.values() for size in array.shape]
    if not sizes:
        return trial
    old = rng.choice(sizes)
    new = _other_size(old, rng)
    changed = {name: _resized(array, [new if s == old else s for s in array.shape]) for name, array in fed.items()}
    return replace(trial, arrays=trial.arrays | changed)


def _resize_one(trial, rng):
    """Change, drop or add one axis of one input."""
    if not trial.arrays:
        return trial
    name = rng.choice(list(trial.arrays))
    shape = list(trial.arrays[name].shape)
    if not shape or rng.random() < 0.1:
        shape.insert(0, rng.choice([1, 2]))
    elif rng.random() < 0.1:
        del shape[0]
    else:
        axis = rng.randrange(len(shape))
        shape[axis] = _other_size(shape[axis], rng)
    return replace(trial, arrays=trial.arrays | {name: _resized(trial.arrays[name], shape)})


def _other_integer(value, rng):
    return rng.choice([0, 1, 2, -1, value + 1, value - 1]) if abs(value) < 2**31 else 1


def _change_attribute(trial, rng):
    """Change an integer attribute, which the node need not have had."""
    index = rng.randrange(len(trial.nodes))
    node = onnx.NodeProto()
    node.CopyFrom(trial.nodes[index])
    if not onnx.defs.has(node.op_type, trial.opset):
        return trial
    formal = onnx.defs.get_schema(node.op_type, trial.opset).attributes
    given = {attribute.name: attribute for attribute in node.attribute}
    names = [name for name in sorted(formal) if formal[name].type == onnx.defs.OpSchema.AttrType.INT]
    names += [name for name, attribute in given.items() if attribute.ints]
    if not names:
        return trial
    name = rng.choice(names)
    if name not in given:
        node.attribute.append(helper.make_attribute(name, _other_integer(0, rng)))
    elif given[name].ints:
        place = rng.randrange(len(given[name].ints))
        given[name].ints[place] = _other_integer(given[name].ints[place], rng)
    else:
        given[name].i = _other_integer(given[name].i, rng)
    return replace(trial, nodes=(*trial.nodes[:index], node, *trial.nodes[index + 1 :]))


def _change_argument(trial, rng):
    names = [name for name, array in trial.arrays.items() if name in trial.constants and array.size]
    names = [name for name in names if trial.arrays[name].dtype in (np.int32, np.int64, np.float32)]
    if not names:
        return trial
    name = rng.choice(names)
    array = trial.arrays[name].copy()
    place = rng.randrange(array.size)
    if array.dtype == np.float32:
        array.flat[place] = rng.choice([0.1, 0.3, 0.7, 1, 1.1, 2.5, 3, -1])
    else:
        array.flat[place] = _other_integer(int(array.flat[place]), rng)
    return replace(trial, arrays=trial.arrays | {name: array})


def _change_opset(trial, rng):
    return replace(trial, opset=rng.randint(7, _newest_opset()))


def _feed_one(trial, rng):
    if not trial.constants:
        return trial
    return replace(trial, constants=trial.constants - {rng.choice(sorted(trial.constants))})
