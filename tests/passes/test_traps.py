"""Small models that optimizers are known to get wrong."""

import numpy as np
import onnx
import pytest

import tracefold
from support import SAMPLES, counts, entry, feeds_for, floats, folded, ops, parse, run, save, weights

SWAP = """{ s = Shape(x) rows = Gather(s, i) cols = Gather(s, j) gap = Sub(rows, cols) t = Concat<axis=0>(cols, rows)
    y = Reshape(x, t) }"""
STATS = {"g": (4,), "o": (4,), "m": (4,), "v": [0.5, 1, 2, 3.0]}
TRAPS = {
    "almost neutral constants": (
        "Add Log Mul Sub",
        """(float[3] x, double[2] d) => (float[3] y, double[2] z) { e = Mul(r, r) s = Add(x, e) y = Log(s)
            m = Mul(d, k) z = Sub(m, d) }""",
        {"r": 1e-6, "k": np.float64(1 + 1e-9)},
    ),
    "a large fill": (
        "ConstantOfShape Sub",
        """(float[256] x) => (float[256,256] y) { n = Mul(h, two) s = Concat<axis=0>(n, n) f = ConstantOfShape(s)
            y = Sub(f, x) }""",
        {"h": [128], "two": [2]},
    ),
    "a large tile and a large range": (
        "Tile Range",
        "() => (float[256,64] y, int64[9000] z) { r = Abs(row) y = Tile(r, reps) n = Neg(k) z = Range(zero, n, one) }",
        {"row": (1, 64), "reps": [256, 1], "k": -9000, "zero": 0, "one": 1},
    ),
    "contrib ops with skipped outputs": (
        "SkipLayerNormalization",
        """(float[1,T,8] x) => (float[1,T,8] y, float[1,T,8] z) { g = Abs(raw)
            y, "", "", z = com.microsoft.SkipLayerNormalization(x, x, g) }""",
        {"raw": (8,), "domains": ["com.microsoft"]},
    ),
    "a weight that two normalized convolutions share": (
        "Conv*2 BatchNormalization*2",
        """(float[1,16,4,4] x, float[1,16,4,4] u) => (float[1,4,2,2] y, float[1,4,2,2] z) {
            a = Conv(x, w) y = BatchNormalization(a, g, o, m, v) b = Conv(u, w)
            z = BatchNormalization(b, o, g, m, v) }""",
        {"w": (4, 16, 3, 3), **STATS},
    ),
    "axes declared as -1": (
        "Shape*2 Sub Concat Reshape",
        "(float[-1,-1] x) => (float[?,?] y, int64[1] gap) " + SWAP,
        {"i": [0], "j": [1]},
    ),
    "one name on two axes": (
        "Shape*2 Sub Concat Reshape",
        "(float[n,n] x) => (float[?,?] y, int64[1] gap) " + SWAP,
        {"i": [0], "j": [1]},
    ),
    "one name on two inputs": (
        "Shape*2 Sub",
        "(float[n] x, float[n] u) => (int64[1] gap) { a = Shape(x) b = Shape(u) gap = Sub(a, b) }",
        {},
    ),
    "arithmetic on a fixed axis": (
        "Reshape",
        """(float[B,T,8] x) => (float[B,T,2,4] y) { s = Shape(x) bt = Slice(s, i, two) c = Gather(s, two)
            h = Div(c, two)
            t = Concat<axis=0>(bt, two, h) y = Reshape(x, t) }""",
        {"i": [0], "two": [2]},
    ),
    "Gemm's alpha and beta, and a bias of higher rank": (
        "Gemm*2 MatMul Add",
        """(float[2,4] x) => (float[2,4] y, float[1,5,2,4] z, float[2,4] u) { a = Gemm<alpha=0.5, beta=2.0>(x, w, b)
            y = BatchNormalization(a, g, o, m, v) n = Neg(w) p = MatMul(x, n) z = Add(p, deep)
            h = Gemm<beta=3.0>(x, w, b) u = Add(h, g) }""",
        {"w": (4, 4), "b": (4,), "deep": (1, 5, 1, 4), **STATS},
    ),
    "16-bit constants": (
        "Mul*2",
        """(float16[3] h, float[3] x) => (float16[3] y, float[3] z) { n = Neg(small) y = Mul(h, n) b = Cast<to=16>(fine)
            r = Cast<to=1>(b) z = Mul(x, r) }""",
        {"small": np.array([0.1, -2.5, 300], np.float16), "fine": [1.005, 3.14159, -0.3333]},
    ),
    "values read only in nested branches": (
        "Tanh If*2 Add*2 Mul",
        """(float[3] x, bool p) => (float[3] y) { alias = Identity(x) t1 = Tanh(x) t2 = Tanh(x) r = Abs(c) dead = Cos(x)
            y = If(p) <then_branch = a () => (float[3] a1) { a1 = If(p) <then_branch = b () => (float[3] b1) {
            b1 = Add(t1, r) },
                else_branch = d () => (float[3] d1) { d1 = Mul(t2, alias) }> },
              else_branch = e () => (float[3] e1) { n = Neg(c) e1 = Add(alias, n) }> }""",
        {"c": (3,)},
    ),
    "inputs that end up unused": (
        "Reshape",
        """(float[2] spare, float[2,3] like, float[6] x, int64[2] tag) => (float[2,3] y, int64[2] tag) {
            s = Shape(like) y = Reshape(x, s) }""",
        {},
    ),
    "weights listed as inputs in IR version 3": (
        "Conv Mul",
        """(float[1,4,2,2] x, float[4,4,1,1] w, float[4] g, float[4] o, float[4] m, float[4] v) => (float[1,4,2,2] y) {
            a = Conv(x, w) b = BatchNormalization(a, g, o, m, v) s = Unsqueeze<axes=[1,2]>(g) c = Mul(b, s)
            y = Mul(c, c) }""",
        {"w": (4, 4, 1, 1), "opset": 8, "ir_version": 3, **STATS},
    ),
    "Softmax and Resize at opset 11": (
        "Mul Resize",
        """(float[1,2,2,2] x) => (float[1,2,4,4] y) { u = Unsqueeze<axes=[0]>(l) s = Softmax<axis=1>(u) m = Mul(x, s)
            n = Concat<axis=0>(lead, area) y = Resize(m, none, none, n) }""",
        {"l": (2, 2, 2), "lead": [1, 2], "area": [4, 4], "none": np.zeros(0, "f"), "opset": 11},
    ),
    "outputs that are constants, inputs or each other": (
        "Relu Identity*3",
        """(float[3] x) => (float[3] copy, float[3] r2, float[3] r1, float[3] r3, float[3] f, float[3] a, float[3] b) {
            copy = Identity(x) r1 = Relu(x) r2 = Relu(x) r3 = Identity(r1) f = Abs(c) }""",
        {"c": (3,), "a": [1.0, 2, 3], "b": [1.0, 2, 3]},
    ),
    "quantize and dequantize nodes": (
        "QuantizeLinear DequantizeLinear*3 MatMul*2",
        """(float[2,8] x) => (float[2,8] y) { s = Div(peak, levels) q = QuantizeLinear(x, s, z)
            d = DequantizeLinear(q, s, z)
            w1 = DequantizeLinear(w, s, z) w2 = DequantizeLinear(w, s, z) h = MatMul(d, w1) y = MatMul(h, w2) }""",
        {"peak": 4.0, "levels": 128.0, "z": np.int8(0), "w": np.arange(64, dtype=np.int8).reshape(8, 8)},
    ),
    "an uneven split into a sequence": (
        "SplitToSequence SequenceAt SequenceConstruct",
        """(float[7,2] x) => (float[1,2] y, seq(float[?,2]) pieces, seq(float[2]) pair) {
            pieces = SplitToSequence(x, step)
            i = Neg(one) y = SequenceAt(pieces, i) pair = SequenceConstruct(c, c) }""",
        {"step": 3, "one": 1, "c": (2,)},
    ),
    "Shape's start and end": (
        "",
        """(float[N,3,4,5] x) => (int64[2] a, int64[1] b, int64[1] c) { a = Shape<start=-2>(x)
            b = Shape<start=1, end=-2>(x) c = Shape<start=3, end=99>(x) }""",
        {},
    ),
    "signed zeros and NaN": (
        "Div*2 Mul Sub Equal Add",
        """(float[4] x) => (float[4] up, float[4] down, float[4] zeroed, float[4] gone, bool[4] same, float[4] bad) {
            up = Div(x, zero) n = Neg(zero) down = Div(x, n) zeroed = Mul(up, zero) gone = Sub(up, up)
            same = Equal(gone, gone) r = Sqrt(below) bad = Add(x, r) }""",
        {"zero": [0.0], "below": [-1, 4, -9, 0.0]},
    ),
    "a size that wraps around in int32": (
        "Shape Cast*2 Mul Div",
        "(float[N] x) => (int64[1] y) { s = Shape(x) n = Cast<to=6>(s) m = Mul(n, k) d = Div(m, k) y = Cast<to=7>(d) }",
        {"k": np.int32(2**30)},
    ),
    "integer division that truncates": (
        "",
        "() => (int64[2] y, int64[2] z) { y = Div(a, b) z = Mod(a, b) }",
        {"a": [-7, 7], "b": [2, -2]},
    ),
    "stale shapes inside the graph": (
        "Relu Reshape",
        """(float[N,2,3] x) => (float[?,?] y) <float[1,2,3] a> { a = Relu(x) s = Shape(a) n = Gather(s, i)
            t = Concat<axis=0>(n, rest) y = Reshape(a, t) }""",
        {"i": [0], "rest": [-1]},
    ),
    "a shape that changes on every trip": (
        "Loop Identity Concat Shape",
        """(float[2] x) => (float[?] y, int64[?,1] z) {
            y, z = Loop(n, go, x) <body = b (int64 i, bool on, float[?] v) =>
            (bool more, float[?] w, int64[1] s) { more = Identity(on) w = Concat<axis=0>(v, v) s = Shape(v) }> }""",
        {"n": 3, "go": True},
    ),
    "constants inside a Scan": (
        "Scan Add",
        """(float[N,2] x) => (float[N,2] y) { y = Scan<num_scan_inputs=1, body = b (float[2] v) => (float[2] o) {
            e = Exp(c) s = Shape(v) r = Reshape(e, s) o = Add(v, r) }>(x) }""",
        {"c": (2,)},
    ),
    "strings": (
        "Gather*2 Concat",
        """(int64[2] pick, string[1] word) => (string[2] a, string[2] b, string[5] c)
            <string[2] left = {"ab", "c"}, string[2] right = {"a", "bc"}, string[2] odd = {"café", ""}> {
            a = Gather(left, pick) b = Gather(right, pick) j = Concat<axis=0>(left, odd) f = Reshape(j, any)
            c = Concat<axis=0>(f, word) }""",
        {"any": [-1]},
    ),
    "a table used as it is and transposed": (
        "Gather MatMul Gemm",
        """(int64[N] ids) => (float[N,256] y) { e = Gather(table, ids) m = Transpose(mix) h = MatMul(e, m)
            t = Transpose(table) y = MatMul(h, t) }""",
        {"table": (256, 24), "mix": (24, 24)},
    ),
    "nodes out of order": (
        "Mul Relu Add",
        "(float[3] x) => (float[3] y) { y = Add(a, n) n = Neg(r) a = Relu(s) s = Mul(x, r) r = Abs(c) }",
        {"c": (3,)},
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name):
    left, graph, arguments = TRAPS[name]
    model = parse(graph, **arguments)
    result = folded(model, rtol=1e-5 if {"BatchNormalization", "MatMul"} & ops(model).keys() else 0)
    assert ops(result.model) == counts(left)
    assert result.model.ByteSize() < model.ByteSize() + 100


def test_unknown_ops_stay_even_with_a_standard_name():
    graph = """(float[N,3] x) => (float[N,3] y) { r = Sqrt(c) a = vendor.Lookup(r) b = vendor.Lookup(r)
        p = vendor.Identity(x) logged = vendor.Print(x) y = Sum(p, a, b) }"""
    result = folded(parse(graph, domains=["vendor"], c=[1.0, 4, 9]), feeds=[])
    assert ops(result.model) == counts("Lookup*2 Identity Print Sum")


def test_an_initializer_that_is_an_input_stays_overridable():
    graph = """(float[3] x, float[3] gain, float[1] spare) => (float[3] y) { g = Exp(gain) r = Exp(twin)
        s = Mul(x, g) y = Add(s, r) }"""
    model = parse(graph, gain=[1.0, 2, 3], twin=[1.0, 2, 3], spare=[7.0])
    result = folded(model, [{"x": floats(3)}, {"x": floats(3), "gain": floats(3, seed=1)}])
    assert ops(result.model) == counts("Exp Mul Add")
    assert weights(result.model)["spare"] == 7


RANDOM = "(float[64] x) => (float[64] y) {{ a = {0} b = {0} y = Sub(a, b) }}"
NOISY_BRANCH = """If(t) <then_branch = p () => (float[64] r) { r = RandomNormal<shape=[64]>() },
    else_branch = q () => (float[64] s) { s = Identity(c) }>"""


@pytest.mark.parametrize(
    "draw",
    [
        "RandomNormal<shape=[64]>()",
        "RandomUniformLike(c)",
        "Bernoulli(c)",
        "Dropout(c, half, t)",
        "local.Noise(c)",
        NOISY_BRANCH,
    ],
)
@pytest.mark.parametrize("skip", [(), ("inline_function", "known_branch")])
def test_random_nodes_are_neither_folded_nor_merged(draw, skip):
    function = '<domain: "local", opset_import: ["": 18]> Noise (v) => (w) { w = RandomNormalLike(v) }'
    model = parse(RANDOM.format(draw) + function, domains=["local"], c=np.full(64, 0.5, "f"), half=0.5, t=True)
    result = tracefold.optimize(model, skip_rule=skip)
    assert entry(result)["verified"] == "passed"
    assert "seeded alike" in entry(result)["verification"]
    draws = ("RandomNormal", "RandomUniformLike", "Bernoulli", "Dropout", "RandomNormalLike", "Noise")
    assert max(ops(result.model)[op] for op in draws) == 2


def test_metadata_and_doc_strings_survive():
    model = parse(
        "(float[2] x) => (float[2] y) { root = Sqrt(c) [scale] a = Div(x, root) y = Identity(a) }", c=4.0, w=(400,)
    )
    onnx.helper.set_model_props(model, {"z": "last", "labels": '["cat", "café"]', "blank": ""})
    model.doc_string, model.producer_name, model.model_version, model.graph.doc_string = "About", "maker", 7, "Graph"
    model.graph.node[1].doc_string = model.graph.input[0].doc_string = model.graph.output[0].doc_string = "Doc"
    model.graph.node[1].metadata_props.add(key="source", value="line 3")
    new = folded(model).model
    for field in ("metadata_props", "doc_string", "producer_name", "model_version", "opset_import", "ir_version"):
        assert getattr(new, field) == getattr(model, field)
    [node] = new.graph.node
    assert (new.graph.doc_string, node.name, node.doc_string, node.metadata_props[0].value) == (
        "Graph",
        "scale",
        "Doc",
        "line 3",
    )


def test_a_sparse_weight_stays_sparse():
    model = parse("(float[2,128] x) => (float[2,128] y) { p = MatMul(x, w) root = Sqrt(c) y = Mul(p, root) }", c=2.0)
    values, places = (onnx.numpy_helper.from_array(a, n) for a, n in ((floats(3), "w"), (np.array([0, 7, 999]), "at")))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [128, 128]))
    new = folded(model).model
    assert new.graph.sparse_initializer == model.graph.sparse_initializer
    assert ops(new) == counts("MatMul Mul")


def test_what_training_info_and_annotations_name_is_kept():
    model = parse("(float[2] x) => (float[2] y) { e = Exp(w) a = Mul(x, e) y = Identity(a) }", w=(2,), scale=0.5)
    model.training_info.add().update_binding.add(key="w", value="w_new")
    model.graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(
        key="SCALE_TENSOR", value="scale"
    )
    new = folded(model).model
    assert (new.training_info, new.graph.quantization_annotation) == (
        model.training_info,
        model.graph.quantization_annotation,
    )
    assert weights(new).keys() == {"w", "scale"}
    assert [node.output[0] for node in new.graph.node] == ["e", "a", "y"]


def test_weights_in_a_side_file_are_folded_and_stay_external(tmp_path):
    model = parse(
        "(float[2,48] x) => (float[2,16] y) { t = Transpose(w) h = MatMul(x, t) y = MatMul(h, head) }",
        w=(32, 48),
        head=(32, 16),
    )
    source = save(model, "in/model.onnx", save_as_external_data=True, location="model.data")
    result = tracefold.optimize(source, "out.onnx", verify=True)
    assert entry(result)["ops"]["after"] == {"MatMul": 2}
    assert (tmp_path / "out.onnx.data").stat().st_size == 4 * (32 * 48 + 32 * 16)
    [feed, *_] = feeds_for(model)
    np.testing.assert_array_equal(run("out.onnx", feed)[0], run(model, feed)[0])


def test_the_fixed_point_sample_keeps_a_scalar_under_fuse_and_a_tensor_under_pool():
    model = onnx.load(SAMPLES / "fixed_point.onnx")
    fused, pooled = folded(model).model, folded(model, fold_policy="pool").model
    assert ops(fused) == ops(pooled) == counts("Mul Add Div")
    assert max(array.size for array in weights(fused).values()) == 1
    assert max(array.size for array in weights(pooled).values()) == 256 * 256
    assert ops(folded(model, fold_policy="pool", max_growth="100KB").model)["ConstantOfShape"] == 1


def test_a_softmax_before_an_argmax_keeps_its_ties_and_its_infinities():
    model = parse("(float[N,2] x) => (int64[N,1] y) { s = Softmax(x) y = ArgMax<axis=1>(s) }")
    folded(model, [{"x": np.array([[0, 1e-9], [1, np.inf]], np.float32)}])
