"""Stack traces and source paths reach no file, unless the user asks for them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import tracefold
from support import FUNCTION, floats, nodes_of, parse, save
from tracefold.storage.lazy_proto import tensors

TRACE = 'File "/home/jdoe/net.py", line 7, in forward\n    return self.out(x)'
SCOPES = "['', 'encoder.out', 'linear']"
DATA = {"x": floats(4, 3, 4), "target": floats(4, 3, 4)}


def annotated(model):
    """Put a trace wherever a model has room for one."""
    nodes = [*nodes_of(model.graph), *(node for function in model.functions for node in function.node)]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes if attribute.HasField("g"))]
    values = [info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)]
    for part in (*nodes, *graphs, *values, *model.functions, *tensors(model)):
        part.doc_string = TRACE
        part.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=TRACE)
    for attribute in attributes:
        attribute.doc_string = TRACE
    for node in nodes:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=SCOPES)
    return model


def trainable():
    text = f"""(float[N,3,4] x) => (float[N,3,4] y) <float[N,3,4] m> {{
        m = MatMul(x, val_0) k = Constant<value=float[4] {{1, 2, 3, 4}}>() s = Mul(m, k) y = local.F(s) }}
        {FUNCTION} F (u) => (r) {{ c = Constant<value=float {{3}}>() e = Elu<alpha=0.5>(u) r = Add(e, c) }}"""
    return annotated(parse(text, domains=["local"], val_0=(4, 4)))


def branching():
    text = """(float[2] x, bool p) => (float[2] y) { y = If(p) <
        then_branch = a () => (float[2] s) <float[2] w = {1, 2}> { s = Mul(x, w) },
        else_branch = b () => (float[2] d) { n = Shape(x) d = ConstantOfShape<value=float[1] {2}>(n) }> }"""
    model = parse(text)
    model.training_info.add().algorithm.doc_string = TRACE
    return annotated(model)


def leaks():
    return sorted(path.name for path in Path("out").iterdir() if b"jdoe" in path.read_bytes())


@pytest.mark.parametrize("make", [trainable, branching])
@pytest.mark.parametrize("options", [{}, {"fold": False}, {"opset": 21}, {"strip_metadata": True}])
def test_traces_are_dropped_and_the_callers_model_keeps_them(make, options):
    model = make()
    tracefold.optimize(model, "out/m.onnx", **options)
    assert (leaks(), model) == ([], make())


@pytest.mark.parametrize(
    ("command", "models"),
    [
        (["optimize", "--train"], ["m.onnx", "m.step.onnx"]),
        (["optimize", "--history", "h.db"], ["m.onnx"]),
        (["train", "--data", "d.npz"], ["m.onnx"]),
        (["train", "--data", "d.npz", "--lora", "1"], ["m.onnx"]),
    ],
)
def test_every_command_drops_them_unless_told_to_keep_them(cli, command, models):
    np.savez("d.npz", **DATA)
    arguments = [*command, save(trainable(), "in.onnx"), "-o", "out/m.onnx"]
    cli(*arguments)
    assert leaks() == []
    cli(*arguments, "--keep-metadata")
    assert leaks() == models


@pytest.mark.parametrize(
    ("key", "text", "stays"),
    [
        ("", "/srv/jdoe/net.py(7): forward\n/srv/jdoe/export.py(11): <module>\n", False),
        ("", "<ipython-input-3-9f2c>(7): forward\n", False),
        ("", "D:\\jdoe\\model", False),
        ("", "converted from exports/jdoe/saved_model", False),
        ("", "net.py:7", False),
        ("origin", 'File "<stdin>", line 3, in forward', False),
        ("pkg.torch.onnx.fx_node", "%linear : [num_users=1] = call_function[target=torch.ops.aten.linear]", False),
        ("", "Scores from 0 to 1, in BGR/NCHW order", True),
        ("namespace", ": __main__.Net/out: torch.nn.modules.linear.Linear/linear: aten.linear.default", True),
        ("pkg.onnxscript.optimizer.folded_from", "['/encoder/layer.0/Transpose']", True),
    ],
)
def test_what_counts_as_a_trace(key, text, stays):
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    if key:
        model.graph.node[0].metadata_props.add(key=key, value=text)
    else:
        model.graph.node[0].doc_string = text
    [node] = tracefold.optimize(model, verify=False).model.graph.node
    assert bool(node.doc_string or node.metadata_props) == stays


def test_a_result_is_still_trained_by_its_module_names():
    tracefold.optimize(trainable(), "m.onnx", fold=False)
    assert "val_0" in tracefold.train("m.onnx", DATA, trainable="encoder.out.*").report["parameters"]
    tracefold.optimize(trainable(), "m.onnx", strip_metadata=True)
    assert not any(node.metadata_props for node in onnx.load("m.onnx").graph.node)


def test_keeping_contradicts_stripping():
    with pytest.raises(tracefold.OptionError, match="--keep-metadata contradicts --strip-metadata"):
        tracefold.optimize(trainable(), keep_metadata=True, strip_metadata=True)
