"""What most tests need: models from text, running them, and the checks that every fold must pass."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import tracefold

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "sample_models"
COMMAND = [sys.executable, "-m", "tracefold_cli"]
FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]> '  # what a function's text starts with


def parse(text, opset=18, ir_version=10, domains=(), **constants):
    """Build a model from ONNX text. Keywords add initializers; a tuple stands for random floats of that shape."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]> g {text}")
    for seed, (name, value) in enumerate(constants.items()):
        array = floats(*value, seed=seed) if isinstance(value, tuple) else np.asarray(value)
        if array.dtype == np.float64 and not hasattr(value, "dtype"):
            array = array.astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def floats(*shape, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), np.float32)


def save(model, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    onnx.save(copy, str(path), **options)
    return str(path)


def session(model, optimized=False, threads=1):
    options = ort.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = False
        options.add_session_config_entry("session.disable_prepacking", "1")  # It rounds differently.
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def run(model, feed=None, **options):
    return session(model, **options).run(None, feed or {})


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes_of(attribute.g)


def ops(model):
    bodies = (model.graph, *model.functions)
    return Counter(node.op_type for body in bodies for node in nodes_of(body) if node.op_type != "Constant")


def weights(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(str(model))
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def feeds_for(model, sizes=((2, 3, 4), (3, 7, 5), (1, 1, 1))):
    """Yield inputs at several sizes. Named axes take the sizes in the order of their first appearance."""
    stored = {tensor.name for tensor in model.graph.initializer}
    for seed, lengths in enumerate(sizes):
        rng, axes, feed = np.random.default_rng(seed), {}, {}
        for info in (info for info in model.graph.input if info.name not in stored):
            kind = info.type.tensor_type
            names = [dim.dim_param for dim in kind.shape.dim]
            keys = [name if name and names.count(name) == 1 else (info.name, axis) for axis, name in enumerate(names)]
            shape = [
                dim.dim_value
                if dim.HasField("dim_value") and dim.dim_value >= 0
                else axes.setdefault(key, lengths[len(axes) % len(lengths)])
                for dim, key in zip(kind.shape.dim, keys, strict=True)
            ]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            values = rng.standard_normal(shape) * 2 if dtype.kind == "f" else rng.integers(0, 2, shape)
            if dtype.kind == "b" and not shape:
                values = seed % 2 == 0
            feed[info.name] = np.asarray(values).astype(str if dtype.kind == "O" else dtype).astype(dtype)
        yield feed


def assert_same(want, got, rtol=0.0):
    if isinstance(want, list):
        assert len(want) == len(got)
        for a, b in zip(want, got, strict=True):
            assert_same(a, b, rtol)
    elif not isinstance(want, np.ndarray):
        assert want == got
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if rtol and want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol, rtol * np.abs(want[np.isfinite(want)]).max(initial=0))
        else:
            np.testing.assert_array_equal(got, want)


def asking_for_new_ops(model):
    """Return the options with which folding may write the ops of opset 23, if the model's opset has them."""
    opset = model.opset_import[0].version
    return {"opset": opset} if opset >= 23 else {}


def folded(model, feeds=None, rtol=0.0, **options):
    """Optimize, and check equal results, a valid model, the interface, no growth and no change on a second run."""
    before = model.SerializeToString()
    result = tracefold.optimize(model, verify=False, **options)
    new = result.model
    assert model.SerializeToString() == before
    if is_valid(model):
        onnx.checker.check_model(new)
    if model.ir_version >= 4:
        assert list(new.graph.input) == list(model.graph.input)
    assert list(new.graph.output) == list(model.graph.output)
    if "fold_policy" not in options and "max_growth" not in options:
        assert new.ByteSize() <= model.ByteSize() + 4096
    feeds = list(feeds_for(model) if feeds is None else feeds)
    if feeds:
        original, optimized = session(model), session(new)
        for feed in feeds:
            assert_same(original.run(None, feed), optimized.run(None, feed), rtol)
    again = tracefold.optimize(new, verify=False, **options)
    assert entry(again)["rules"] == {}
    assert again.model == new
    return result


def use_rules(monkeypatch, rules):
    """Make folding use another set of rules."""
    monkeypatch.setattr("tracefold.rules.STANDARD_RULES", rules)


def is_valid(model):
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError:
        return False
    return True


def entry(result):
    return result.report["models"][0]


def counts(text):
    """Read "Add Mul*2" as op counts."""
    return Counter({op: int(times or 1) for op, times in re.findall(r"(\w+)(?:\*(\d+))?", text)})


def shell(*arguments, **options):
    """Run the command in a process of its own."""
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False, **options)


def golden(name):
    return (ROOT / "tests" / "golden" / name).read_text(encoding="utf-8")


def product(a, b):
    """A model that multiplies two constants."""
    shape = f"{list(np.shape(a))}" if np.ndim(a) else ""
    return parse(f"() => (float{shape} product) {{ product = Mul(a, b) }}", a=np.float32(a), b=np.float32(b))


def layer(w=1.0, b=0.0, alpha=0.1, k=(-1, 2), size=3):
    """A model with one of everything that can change between runs."""
    graph = f"""(float[N,3] x) => (float[?,?] y) {{ m = Mul(x, w) a = Add(m, b) e = Exp(c) s = Sub(a, e)
        l = LeakyRelu<alpha={alpha}>(s) t = Concat<axis=1>(l, x) y = Reshape(t, k) }}"""
    return parse(graph, w=np.full(size, w, np.float32), b=np.float32(b), c=0.5, k=list(k))
