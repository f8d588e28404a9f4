"""Each case is exported at a fixed batch B, made dynamic, and compared with its own slices."""

import re

import numpy as np
import onnx
import pytest

import tracefold
from support import assert_same, floats, ops, parse, session
from tracefold.passes.batching.rules import RULES

CASES, REFUSED = [], []


def export(batch, inputs, body, opset, constants):
    """`B` and `2B` stand for sizes. A function among the constants is called with the batch size."""
    text = re.sub(r"\b(\d*)B\b", lambda found: str(int(found[1] or 1) * batch), f"({inputs}) => (y) {{ {body} }}")
    values = {name: value(batch) if callable(value) else value for name, value in constants.items()}
    model = parse(text, opset, **values)
    [y] = session(model).run(None, examples(model, batch))
    kind = onnx.helper.np_dtype_to_tensor_dtype(y.dtype)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", kind, y.shape))
    return model


def examples(model, count):
    feed = {}
    for seed, info in enumerate(model.graph.input):
        shape = [count, *(dim.dim_value or 5 for dim in info.type.tensor_type.shape.dim[1:])]
        feed[info.name] = floats(*shape, seed=seed)
        if info.type.tensor_type.elem_type == onnx.TensorProto.INT64:
            feed[info.name] = np.random.default_rng(seed).integers(-3, 3, shape)
    return feed


def case(body, inputs="float[B,3,4] x", batches=(1, 2, 3, 4), opset=18, table=CASES, **constants):
    for batch in batches:
        table.append(pytest.param(batch, inputs, body, opset, constants, id=f"{batch}: {' '.join(body.split())[:70]}"))


def refused(body, inputs="float[B,3,4] x", batches=(2, 3), **others):
    case(body, inputs, batches, table=REFUSED, **others)


def rows(*shape):
    """A constant that the exporter has repeated for each example."""
    return lambda batch: np.tile(floats(*shape), (batch, *[1] * (len(shape) - 1)))


def sizes(*items):
    return lambda batch: [eval(str(item), {"B": batch}) for item in items]


IMAGE = "float[B,4,6,6] x"
MERGE = "m = Reshape(x, merge) "
case("a = Relu(x) b = CastLike(a, k) c = Clip(a, k) y = PRelu(c, s)", k=0.5, s=(4,))
case("y = Add(x, c)", c=rows(1, 3, 4))
case("y = Mul(x, c)", c=(3, 4))
case("s = Shape(x) e = Expand(c, s) f = Sin(e) y = Add(x, f)", c=(3, 4))
case(MERGE + "a = Add(m, c) y = Reshape(a, back)", merge=sizes("3*B", 4), c=rows(3, 4), back=sizes("B", 12))
case("q = QuantizeLinear<axis=1>(x, s) y = DequantizeLinear<axis=1>(q, s)", s=[0.1, 0.2, 0.3])
case("t = Transpose<perm=[1,0,2]>(x) " + "m = Reshape(t, k) a = Softmax(m) r = Reshape(a, back) "
     "y = Transpose<perm=[1,0,2]>(r)", k=sizes("3*B", 4), back=sizes(3, "B", 4))  # fmt: skip
case("y = Flatten<axis=2>(x)")
case("u = Unsqueeze(x, a) y = Squeeze(u, a)", a=[0, 2])
case("m = ReduceMax(x, a) s = Squeeze(m) y = Relu(s)", a=[1])
case("u = Unsqueeze(x, a) y = Expand(u, k)", a=[1], k=sizes("B", 2, 3, 4))
case("y = Tile(x, k)", k=[1, 2, 1])
case("n = Size(x) k = Unsqueeze(n, a) y = Reshape(x, k)", a=[0])
case("y = LayerNormalization<axis=1>(x, s)", s=(3, 4))
case("y = Softmax(x)", opset=11)
case("a, b = Split<axis=2, num_outputs=2>(x) c = CumSum(a, n) y, i = TopK(c, k)", n=np.int64(1), k=[1])
case("a = Trilu(x) y = ArgMax<axis=1, keepdims=0>(a)")
case("y = Pad(x, p)", p=[0, 1, 0, 0, 0, 2])
case("y = Slice(x, s, e)", s=[0, 1], e=sizes("B", 3))
case("y = Concat<axis=1>(c, x)", c=rows(1, 1, 4))
case("y = Resize(x, , , k)", IMAGE, k=sizes("B", 4, 9, 9))
case("y = Resize(x, , k)", IMAGE, k=[1.0, 1, 2, 2])
case("h = OneHot<axis=0>(i, d, v) y = Transpose<perm=[1,0,2]>(h)", "int64[B,2] i", d=np.int64(3), v=[0.0, 1])
case("c = Conv(x, w) p = MaxPool<kernel_shape=[2,2]>(c) y = DepthToSpace<blocksize=2>(p)", IMAGE, w=(4, 4, 3, 3))
case("y = GridSample(x, g)", IMAGE, g=rows(1, 2, 2, 2))
case("t = Transpose<perm=[1,0,2]>(x) o, h = GRU<hidden_size=2>(t, w, r, , , z) y = Transpose<perm=[1,0,2]>(h)",
     w=(1, 6, 4), r=(1, 6, 2), z=lambda batch: np.ones((1, batch, 2), np.float32))  # fmt: skip
case("r = RotaryEmbedding(x, c, c) y = Attention(r, r, x, m)", IMAGE, opset=23, c=rows(1, 6, 3), m=rows(1, 1, 6, 6))
case("t = Transpose<perm=[0,2,1]>(x) s = MatMul(x, t) y = MatMul(s, c)", c=rows(1, 3, 2))
case(MERGE + "y = MatMul(m, w)", merge=sizes("3*B", 4), w=(4,))
case("t = Transpose(x) p = MatMul(w, t) y = Transpose(p)", "float[B,4] x", w=(2, 4))
case("y = Gemm<transB=1>(x, w, c)", "float[B,4] x", w=(2, 4), c=rows(1, 2))
case('y = Einsum<equation="...ij,...kj,i->...ik">(x, x, c)', c=(3,))
case("y = Gather(w, i)", "int64[B,2] i", w=(3, 4))
case("y = Gather<axis=2>(x, i)", i=[[0, 1], [3, -1]])
case("f = Reshape(x, k) y = Gather(f, i)", k=[-1], i=lambda batch: 12 * np.arange(batch)[:, None] + [5, 0, 11])
case("y = GatherElements<axis=2>(x, i)", i=lambda batch: np.tile([[[3], [0], [1]]], (batch, 1, 1)))
case("y = GatherND(x, i)", i=lambda batch: np.array([[[row, 2], [row, -3]] for row in range(batch)]))
case("y = GatherND<batch_dims=1>(x, i)", "float[B,3,4] x, int64[B,2,1] i")
case("y = ScatterND(z, i, x)", z=rows(1, 5, 4), i=lambda n: np.array([[[r, c] for c in (4, 0, 1)] for r in range(n)]))
# A single example may lose its axis.
case("f = Gather(x, z) m = ReduceMean(f, a) d = Sub(f, m) y = Unsqueeze(d, a)", batches=[1], z=np.int64(0), a=[0])
case("f = Squeeze(x) t = Transpose(f) p = MatMul(f, t) y = Unsqueeze(p, a)", batches=[1], a=[0])
case("f = Squeeze(x, a) y = Gather(f, i)", "float[B,3,4] x, int64[B,2] i", batches=[1], a=[0])
case("y = Add(x, c)", "float[B,4] x", batches=[1], c=(3, 4))
case("y = Tile(x, k)", batches=[1], k=[2, 1, 1])
# Other axes may be dynamic already.
case("s = Shape(x) h = Slice(s, z, two) k = Concat<axis=0>(h, two, two) r = Reshape(x, k) y = Softmax(r)",
     "float[B,length,4] x", z=[0], two=[2])  # fmt: skip
# Constants that only happen to equal the batch size.
case("r = Reshape(x, k) t = Transpose<perm=[0,2,1,3]>(r) y = Mul(t, c)", "float[B,B,2B] x", k=sizes("B", "B", "B", 2),
     c=lambda batch: floats(batch, 1, 2))  # fmt: skip
case("y = Div(x, n)", n=np.float32)

refused("y = Softmax<axis=0>(x)", batches=(1, 2))
refused("m = ReduceMean(x, a) y = Sub(x, m)", batches=(1, 2), a=[0])
refused("m = ReduceSum(x) y = Div(x, m)", batches=(1, 2))
refused("t = Transpose(x) y = MatMul(x, t)", "float[B,4] x")
refused("y = MatMul(w, x)", "float[B,4] x", w=lambda batch: floats(batch, batch))
refused("y = Add(x, c)", c=lambda batch: floats(batch, 1, 1))
refused("a = Gather(x, i) b = Gather(x, j) y = Concat<axis=0>(a, b)", batches=[2], i=[0], j=[1])
refused("y = Gather(x, i)", i=lambda batch: np.arange(batch)[::-1])
refused("y = Slice(x, s, e)", s=[0], e=[1])
refused("y = Reshape(x, k)", batches=[4], k=[2, 2, 12])
refused("t = Transpose<perm=[1,0,2]>(x) y = Reshape(t, k)", k=[-1, 4])
refused("s = Shape(x) n = Gather(s, z) f = Cast<to=1>(n) r = Reciprocal(f) y = Mul(x, r)", batches=(1, 2), z=[0])
refused("r = RandomNormal<shape=[B,3,4]>() y = Add(x, r)", batches=(1, 2))
refused("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)")
refused("y = NonZero(x)")


@pytest.mark.parametrize(("batch", "inputs", "body", "opset", "constants"), CASES)
def test_a_rule_agrees_with_the_slices(batch, inputs, body, opset, constants):
    model = export(batch, inputs, body, opset, constants)
    result = tracefold.optimize(model, dynamic_batch=True, verify=False).model
    onnx.checker.check_model(result, full_check=True)
    original, dynamic = session(model), session(result)
    for count in (1, 5):
        feed = examples(model, count)
        alone = [{name: array[[row] * batch] for name, array in feed.items()} for row in range(count)]
        expected = [np.split(original.run(None, each)[0], batch)[0] for each in alone]
        assert_same(np.concatenate(expected), dynamic.run(None, feed)[0], 1e-5)


@pytest.mark.parametrize(("batch", "inputs", "body", "opset", "constants"), REFUSED)
def test_what_cannot_be_dynamic_is_refused_with_its_node(batch, inputs, body, opset, constants):
    with pytest.raises(tracefold.TracefoldError, match=r"cannot be made dynamic: the \w+ node that gives '\w+' \w+"):
        tracefold.optimize(export(batch, inputs, body, opset, constants), dynamic_batch=True, verify=False)


def test_every_rule_has_a_case():
    tried = {RULES[op] for each in CASES for op in ops(export(*each.values)) if op in RULES}
    assert tried == set(RULES.values())
