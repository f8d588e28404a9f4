"""Globs reach the weights that exporters renamed, and the summary says what is trained."""

import numpy as np
import pytest

import tracefold
from support import floats, parse, save
from tracefold import TracefoldError

GRAPH = """(float[N,4] x) => (float[N,3] y) {{
    ["{}"] p = MatMul(x, "onnx::MatMul_7") h = Add("{}", p) t = Tanh(h)
    ["{}"] q = MatMul(t, "onnx::MatMul_8")
    ["/head/Gemm"] y = Gemm<transB=1>(q, "head.weight") }}"""
FIRST, SECOND = "onnx::MatMul_7", "onnx::MatMul_8"


def export(first="/encoder/dense/MatMul", bias="encoder.dense.bias", second="/encoder/out/MatMul"):
    return parse(
        GRAPH.format(first, bias, second), **{FIRST: (4, 4), bias: (4,), SECOND: (4, 4), "head.weight": (3, 4)}
    )


def parameters(model, **options):
    return tracefold.optimize(model, train=True, step=False, verify=False, **options).report["training"]["parameters"]


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"freeze": "encoder.*"}, ["head.weight"]),
        ({"freeze": "/encoder/*"}, ["encoder.dense.bias", "head.weight"]),
        ({"trainable": "encoder.dense.*"}, [FIRST, "encoder.dense.bias"]),
        ({"trainable": "encoder.out.weight"}, [SECOND]),
        ({"trainable": "*.weight"}, [FIRST, SECOND, "head.weight"]),
        ({"trainable": "*.bias"}, ["encoder.dense.bias"]),
    ],
)
def test_globs_reach_a_matrix_through_its_node(options, trained):
    assert parameters(export(), **options) == trained


def test_the_items_of_a_sequential_repeat_its_name():
    model = export("/layer1/layer1.0/MatMul", "b", "/layer1/layer1.1/MatMul")
    assert parameters(model, trainable="layer1.1.*") == [SECOND]


def test_a_prefix_that_only_the_weights_have_is_learnt():
    model = export(bias="bert.encoder.dense.bias")
    model.graph.node[1].name = "/encoder/dense/Add"
    assert parameters(model, freeze="bert.encoder.*") == ["head.weight"]


def test_a_matrix_whose_node_has_no_path_is_known_by_its_bias_or_its_scopes():
    model = export("node_MatMul_1", second="node_MatMul_2")
    assert parameters(model, freeze="encoder.*") == [SECOND, "head.weight"]
    scopes = "['', 'encoder', 'encoder.out', 'linear_1']"
    model.graph.node[3].metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert parameters(model, freeze="encoder.*") == ["head.weight"]


def test_the_summary_counts_tensors_and_values_by_module(cli, report):
    np.savez("data.npz", x=floats(8, 4), target=floats(8, 3))
    shown = cli("train", save(export(), "m.onnx"), "--data", "data.npz", "-o", "t.onnx", "--no-verify").stderr
    rows = [["encoder.dense", "2", "20"], ["encoder.out", "1", "16"], ["head", "1", "12"], ["all", "4", "48"]]
    assert [row for row in rows if row not in [line.split() for line in shown.splitlines()]] == []
    assert report("t.report.json")["modules"][0] == {"module": "encoder.dense", "tensors": 2, "values": 20}


@pytest.mark.parametrize("command", [["train", "--data", "data.npz"], ["optimize", "--train"]])
def test_the_summary_says_what_was_untied_and_how_to_keep_it(cli, command):
    graph = """(int64[N] ids) => (float[N,5] y) { e = Gather(table, ids) t = Transpose(table) other = Identity(zeros)
        a = Add(e, zeros) b = Add(a, other) y = MatMul(b, t) }"""
    np.savez("data.npz", ids=np.arange(5), target=floats(5, 5))
    arguments = [*command, save(parse(graph, table=(5, 2), zeros=[0.0, 0]), "m.onnx"), "-o", "t.onnx", "--no-verify"]
    assert "Untied" not in cli(*arguments).stderr
    arguments.append("--insert-constants")
    assert "Untied: table. Each layer trains its own copy, unless you pass --keep-tied table" in cli(*arguments).stderr
    assert "Untied" not in cli(*arguments, "--keep-tied", "table").stderr


INTEGERS = np.arange(16, dtype=np.int8).reshape(4, 4)
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, integers, z) f = Cast<to=1>(i)"


@pytest.mark.parametrize(
    "nodes",
    [
        f"{DYNAMIC} both = Mul(s, step) h = Mul(f, both)",
        f"{DYNAMIC} a = Mul(f, s) h = Mul(a, step)",
        "f = Cast<to=1>(integers) w = Mul(f, step) h = MatMul(x, w)",
        "g = Gather(integers, ids) f = Cast<to=1>(g) h = Mul(f, step)",
        "w = DequantizeLinear(integers, step) h = MatMul(x, w)",
        "q = QuantizeLinear(x, step) h = DequantizeLinear(q, step)",
        "h = com.microsoft.DynamicQuantizeMatMul(x, integers, step)",
    ],
)
def test_quantization_scales_are_not_parameters(nodes):
    graph = f"(float[N,4] x, int64[N] ids) => (float[N,4] y) {{ {nodes} y = Mul(h, gain) }}"
    model = parse(graph, domains=["com.microsoft"], integers=INTEGERS, step=[0.01, 0.02, 0.03, 0.04], gain=(4,))
    assert parameters(model) == ["gain"]


def test_the_advice_names_no_quantization_scale():
    nodes = DYNAMIC.replace("(x)", "(a)")
    graph = f"""(float[N,4] x) => (float[N,4] y) {{ a = MatMul(x, first) {nodes} both = Mul(s, step) h = Mul(f, both)
        y = MatMul(h, head) }}"""
    model = parse(graph, first=(4, 4), integers=INTEGERS, step=[0.01, 0.02, 0.03, 0.04], head=(4, 4))
    with pytest.raises(TracefoldError, match=r"with --freeze first, or with --trainable head\.$"):
        tracefold.optimize(model, train=True)
