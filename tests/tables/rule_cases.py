"""For each rule, graphs that it must rewrite and near misses that it must leave.

A row is the rule, the ops that are left (None for a near miss), the graph, and arguments for `parse`.
"""

import numpy as np

END = 2**63 - 1
X = "(float[N,4] x) => (float[?,?] y)"
X3 = "(float[N,T,4] x) => (float[?,?,?] y)"
FLAT = "(float[N,T,4] x) => (float[?,?] y)"
IMAGE = "(float[N,4,5,5] x) => (float[?,?,?,?] y)"
TWO = "(float[N,4] x) => (float[?,?] y, float[?,?] z)"
ROWS = []


def row(rule, left, graph, **arguments):
    ROWS.append((rule, left, graph, arguments))


def miss(rule, graph, **arguments):
    ROWS.append((rule, None, graph, arguments))


def size(name, axis, of="x"):
    """Spell out one size as exporters do."""
    return f"{name}s = Shape({of}) {name}i = Constant<value_ints=[{axis}]>() {name} = Gather({name}s, {name}i)"


def through(interface, nodes):
    """Put a Tanh last, so that the node under test is not an output."""
    return f"{interface} {{ {nodes} y = Tanh(a) }}"


# General rules
row("dead_code", "Tanh", through(X, "unused = Cos(x) more = Sin(unused) a = Identity(x)"))
row("constant_folding", "Add", X + "{ e = Exp(c) s = Softmax(e) y = Add(x, s) }", c=(4,))
row(
    "constant_folding", "Add", X + "{ f = Expand(c, s) r = ReduceSum<keepdims=0>(f) y = Add(x, r) }", c=(4,), s=[900, 4]
)
row(
    "constant_folding",
    "MatMul*2",
    TWO + "{ a, b = Split<axis=1, num_outputs=2>(w) y = MatMul(x, a) z = MatMul(x, b) }",
    w=(4, 900),
)
row(
    "constant_folding",
    "MatMul*2",
    TWO + "{ a = Slice(w, i0, i1, axes) b = Slice(w, i1, i2, axes) y = MatMul(x, a) z = MatMul(x, b) }",
    w=(4, 900),
    i0=[0],
    i1=[450],
    i2=[900],
    axes=[1],
)
row("constant_folding", "Gather", X + "{ n = NonZero(c) f = Squeeze(n) y = Gather<axis=1>(x, f) }", c=[1.0, 0, 2, 0])
row(
    "constant_folding",
    "Add",
    X
    + """{ s = Loop(n, go, c) <body = b (int64 i, bool on, float[4] v) => (bool more, float[4] w) {
        more = Identity(on) w = Add(v, v) }> y = Add(x, s) }""",
    n=5,
    go=True,
    c=(4,),
)
miss("constant_folding", X + "{ t = Neg(w) a = MatMul(x, w) b = MatMul(x, t) y = Mul(a, b) }", w=(4, 900))
miss("constant_folding", X + "{ f = Cast<to=1>(h) y = MatMul(x, f) }", h=np.ones((4, 900), np.float16))
row("static_size", "Mul", X + f"{{ {size('n', 1)} f = Cast<to=1>(n) y = Mul(x, f) }}")
miss("static_size", X + f"{{ {size('n', 0)} f = Cast<to=1>(n) y = Mul(x, f) }}")
row("duplicate_weight", "Add Mul", X + "{ a = Add(x, c) y = Mul(a, d) }", c=[1.0, 2, 3, 4], d=[1.0, 2, 3, 4])
miss("duplicate_weight", X + "{ a = Div(x, c) y = Div(a, d) }", c=0.0, d=-0.0)
miss("duplicate_weight", X + "{ a = Add(x, c) y = Mul(a, d) }", c=[1.0, 2, 3, 4], d=[[1.0, 2, 3, 4]])
_far = np.ones((4, 900), np.float32)
_near = _far.copy()
_near[1, 17] = 2
miss("duplicate_weight", TWO + "{ y = MatMul(x, a) z = MatMul(x, b) }", a=_far, b=_near)
row("common_subexpression", "Mul Sin Sub", X + "{ s = Sin(x) a = Mul(x, s) b = Mul(s, x) y = Sub(a, b) }")
miss("common_subexpression", X + "{ s = Sin(x) a = Div(x, s) b = Div(s, x) y = Sub(a, b) }")
miss("common_subexpression", X + "{ a = Elu<alpha=1.0>(x) b = Elu<alpha=2.0>(x) y = Sub(a, b) }")
row(
    "shared_size",
    "Shape Expand*2",
    TWO + "{ a = Sin(x) s = Shape(x) t = Shape(a) y = Expand(c, s) z = Expand(d, t) }",
    c=(4,),
    d=(1, 4),
)
miss(
    "shared_size",
    "(float[N,N] x) => (int64 y) { s = Shape(x) a = Gather(s, i) b = Gather(s, j) y = Sub(a, b) }",
    i=0,
    j=1,
)

# No-ops
row("identity", "Tanh", through(X, "b = Identity(x) a = Identity(b)"))
row("identity", "Tanh", X + "{ a = Tanh(x) y = Identity(a) }")
miss("identity", X + "{ y = Identity(x) }")
row("inference_dropout", "Tanh", through(X, "a, mask = Dropout(x, ratio, training)"), ratio=0.5, training=False)
miss("inference_dropout", through(X, "a = Dropout(x, ratio, training)"), ratio=0.0, training=True)
miss("inference_dropout", "(float[N,4] x) => (float[?,?] y, bool[?,?] m) { y, m = Dropout(x) }")
row("single_input", "Tanh", through(X, "b = Concat<axis=0>(x) a = Sum(b)"))
miss("single_input", through(X, "a = Concat<axis=0>(x, x)"))
row(
    "same_shape",
    "Tanh",
    through(X, "b = Reshape(x, s) c = Expand(b, e) d = Tile(c, t) a = Flatten(d)"),
    s=[-1, 4],
    e=[1, 4],
    t=[1, 1],
)
miss("same_shape", through(X, "a = Reshape(x, s)"), s=[4, -1])
miss(
    "same_shape",
    "(float[N,4] x, float[M,4] o) => (float[?,?] y) { r = ReduceMax(x, z) s = Shape(o) y = Expand(r, s) }",
    z=[0],
)
row("zero_padding", "Tanh", through(X, "a = Pad(x, p)"), p=[0, 0, 0, 0])
miss("zero_padding", through(X, "a = Pad(x, p)"), p=[0, 1, 0, -1])
row("whole_slice", "Tanh", through(X, "a = Slice(x, s, e)"), s=[0, -4], e=[END, 4])
miss("whole_slice", through(X, "a = Slice(x, s, e)"), s=[0], e=[2])
miss("whole_slice", through(X, "a = Slice(x, s, e, axes, step)"), s=[-1], e=[-END], axes=[1], step=[-1])
row("whole_gather", "Tanh", through(X, "a = Gather<axis=1>(x, i)"), i=[0, 1, 2, 3])
miss("whole_gather", through(X, "a = Gather<axis=1>(x, i)"), i=[0, 2, 1, 3])
row(
    "neutral_operand",
    "Tanh",
    through(X, "b = Add(z, x) c = Mul(b, o) d = Div(c, o) e = Pow(d, o) a = Sub(e, z)"),
    z=np.zeros(4, "f"),
    o=1.0,
)
miss("neutral_operand", through(X, "b = Add(x, z) a = Mul(b, o)"), z=1e-12, o=1.0000001)
miss("neutral_operand", through(X, "b = Sub(z, x) c = Div(o, b) a = Mul(c, z)"), z=0.0, o=1.0)
miss("neutral_operand", through("(float[N,1] x) => (float[?,?] y)", "a = Add(x, z)"), z=np.zeros(4, "f"))
miss("neutral_operand", through("(float[N,4] x) => (float[?,?,?] y)", "a = Mul(x, o)"), o=[[[1.0]]])
row("decided_where", "Tanh", through(X, "a = Where(c, z, x)"), c=[False] * 4, z=0.0)
miss("decided_where", through(X, "a = Where(c, z, x)"), c=[True] * 4, z=0.0)
row("unbounded_clip", "Tanh", through(X, "a = Clip(x, low, high)"), low=-np.inf, high=np.inf)
miss("unbounded_clip", through(X, "a = Clip(x)"))
row("empty_reduction", "Tanh", through(X, "a = ReduceSum<noop_with_empty_axes=1>(x)"))
miss("empty_reduction", through(X, "a = ReduceSum(x)"))

# Control flow and sequences
BRANCHES = "<then_branch = t () => (float[?,?] p) { p = Sin(x) }, else_branch = e () => (float[?,?] q) { q = Cos(x) }>"
row("known_branch", "Sin", X + f"{{ {size('n', 1)} c = Equal(n, four) y = If(c) {BRANCHES} }}", four=[4])
row("known_branch", "Cos", X + f"{{ {size('n', 0)} c = Less(n, zero) y = If(c) {BRANCHES} }}", zero=[0])
miss("known_branch", X + f"{{ {size('n', 0)} c = Equal(n, one) y = If(c) {BRANCHES} }}", one=[1])
row("sequence_item", "Sin", X + "{ a = Sin(x) s = SequenceConstruct(x, a) y = SequenceAt(s, i) }", i=-1)
miss(
    "sequence_item",
    "(float[N,4] x, int64 i) => (float[?,?] y) { a = Sin(x) s = SequenceConstruct(x, a) y = SequenceAt(s, i) }",
)
row("sequence_length", "", "(float[N,4] x) => (int64 y) { s = SequenceConstruct(x, x) y = SequenceLength(s) }")
miss("sequence_length", "(float[N,4] x) => (int64 y) { s = SplitToSequence(x) y = SequenceLength(s) }")
row(
    "sequence_edit",
    "Sin",
    X
    + """{ a = Sin(x) e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, a, z) u = SequenceErase(t)
        y = ConcatFromSequence<axis=0>(u) }""",
    z=0,
)
miss("sequence_edit", X + "{ s = SplitToSequence(x) t = SequenceInsert(s, x) y = ConcatFromSequence<axis=0>(t) }")
row(
    "sequence_concat",
    "Concat Unsqueeze",
    "(float[N,4] x) => (float[?,?,?] y) { s = SequenceConstruct(x, x) y = ConcatFromSequence<axis=-1, new_axis=1>(s) }",
)
miss("sequence_concat", X + "{ s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s) }")
row("sequence_split", "Split", X + "{ s = SplitToSequence<axis=1>(x, n) y = SequenceAt(s, i) }", n=3, i=1)
miss("sequence_split", X + "{ s = SplitToSequence<axis=0>(x, n) y = SequenceAt(s, i) }", n=3, i=-1)
miss(
    "sequence_split",
    "(float[N,4] x) => (float[] y) { s = SplitToSequence<axis=1, keepdims=0>(x, n) y = SequenceAt(s, n) }",
    n=1,
)
row("known_optional", "Tanh", through(X, "o = Optional(x) a = OptionalGetElement(o)"))
miss("known_optional", "(optional(float[4]) o) => (bool y) { y = OptionalHasElement(o) }")

# Sizes
row(
    "constant_reshape",
    "Reshape",
    f"""(float[N,T,4] x) => (float[?,?,?,?] y) {{ {size("n", 0)} {size("t", 1)} s = Concat<axis=0>(n, t, c)
        y = Reshape(x, s) }}""",
    c=[2, 2],
)
row(
    "constant_reshape",
    "Reshape",
    FLAT + f"{{ {size('n', 0)} {size('t', 1)} m = Mul(n, t) s = Concat<axis=0>(m, c) y = Reshape(x, s) }}",
    c=[4],
)
row("constant_reshape", "Reshape", FLAT + f"{{ {size('n', 0)} s = Concat<axis=0>(n, c) y = Reshape(x, s) }}", c=[-1])
miss(
    "constant_reshape", X3 + f"{{ {size('n', 0)} {size('t', 1)} s = Concat<axis=0>(t, n, c) y = Reshape(x, s) }}", c=[4]
)
# [0, -1] would fail on an empty batch, which this does not.
miss(
    "constant_reshape",
    FLAT + f"{{ {size('n', 0)} {size('t', 1)} m = Mul(t, c) s = Concat<axis=0>(n, m) y = Reshape(x, s) }}",
    c=[4],
)
row(
    "constant_expand",
    "Expand",
    """(float[4,1] x) => (float[?,?] y) { r = ReduceMax(x) f = Reshape(r, one) p = Equal(f, f) n = Where(p, one, four)
        s = Concat<axis=0>(n, c) y = Expand(x, s) }""",
    one=[1],
    four=[4],
    c=[3],
)
miss(
    "constant_expand",
    f"(float[N,1] x) => (float[?,?] y) {{ {size('n', 0)} s = Concat<axis=0>(n, c) y = Expand(x, s) }}",
    c=[3],
)
row(
    "constant_slice",
    "Pad Slice",
    X + f"{{ p = Pad(x, pads) {size('n', 0)} y = Slice(p, z, n) }}",
    pads=[1, 0, 1, 0],
    z=[0],
)
miss("constant_slice", X + f"{{ {size('n', 0)} m = Sub(n, two) y = Slice(x, z, m) }}", two=[2], z=[0])
row(
    "shape_vector",
    "Shape ConstantOfShape",
    FLAT
    + """{ s = Shape(x) a = Gather(s, i) b = Gather(s, j) c = Unsqueeze(a, z) d = Unsqueeze(b, z)
        v = Concat<axis=0>(c, d) y = ConstantOfShape(v) }""",
    i=0,
    j=1,
    z=[0],
)
miss("shape_vector", FLAT + "{ s = Shape(x) v = Gather(s, i) y = ConstantOfShape(v) }", i=[1, 0])

# Views and transposes
row(
    "view_chain",
    "Tanh",
    through(X, "b = Reshape(x, s) c = Unsqueeze(b, z) a = Reshape(c, t)"),
    s=[0, 2, 2],
    z=[0],
    t=[-1, 4],
)
row(
    "view_chain", "Unsqueeze", "(float[N,T] x) => (float[?,?,?,?] y) { a = Unsqueeze(x, i) y = Unsqueeze(a, i) }", i=[1]
)
row(
    "view_chain",
    "Reshape",
    X + "{ a = Unsqueeze(x, i) b = Transpose<perm=[1,0,2]>(a) y = Reshape(b, s) }",
    i=[1],
    s=[-1, 2],
)
miss("view_chain", X + "{ a = Transpose(x) y = Reshape(a, s) }", s=[-1, 4])
UNRANKED = """(float[N,4] x, bool p) => (float[?] y) { u = If(p) <then_branch = t () => (float[] m) {
    m = Sin(x) }, else_branch = e () => (float[] n) { n = ReduceSum<keepdims=0>(x) }> """
row("view_chain", "If Sin ReduceSum Reshape", UNRANKED + "a = Unsqueeze(u, z) y = Reshape(a, s) }", z=[0], s=[-1])
miss(
    "view_chain", UNRANKED + "a = Unsqueeze(u, z) b = Reshape(a, s) y = ReduceSum<keepdims=0>(b, z) }", z=[0], s=[0, -1]
)
row(
    "squeeze_unsqueeze",
    "If Sin ReduceSum Neg Reshape",
    UNRANKED + "a = Unsqueeze(u, z) b = Squeeze(a, z) c = Neg(b) y = Reshape(c, s) }",
    z=[0],
    s=[-1],
)
miss(
    "squeeze_unsqueeze",
    "(float[N,1] x) => (float[?,?] y, float[?,?,?] a) { a = Unsqueeze(x, z) y = Squeeze(a, t) }",
    z=[0],
    t=[2],
)
row(
    "implied_unsqueeze",
    "Add",
    "(float[N,4] x, float[4] v) => (float[?,?] y) { a = Unsqueeze(v, z) y = Add(x, a) }",
    z=[0],
)
miss("implied_unsqueeze", "(float[4,4] x, float[4] v) => (float[?,?] y) { a = Unsqueeze(v, z) y = Add(x, a) }", z=[1])
row("idle_transpose", "Tanh", through(X, "a = Transpose<perm=[0,1]>(x)"))
miss("idle_transpose", through("(float[4,4] x) => (float[?,?] y)", "a = Transpose(x)"))
row("transpose_chain", "Transpose", X3 + "{ a = Transpose<perm=[1,2,0]>(x) y = Transpose<perm=[1,2,0]>(a) }")
row("transpose_chain", "Tanh", through(X3, "b = Transpose<perm=[1,2,0]>(x) a = Transpose<perm=[2,0,1]>(b)"))
miss(
    "transpose_chain",
    """(float[N,T,4] x) => (float[?,?,?] y, float[?,?,?] a) { a = Transpose<perm=[1,2,0]>(x)
        y = Transpose<perm=[1,2,0]>(a) }""",
)
row("transposes_around", "Relu Mul", X + "{ a = Transpose(x) b = Relu(a) c = Mul(b, k) y = Transpose(c) }", k=2.0)
row("transposes_around", "Mul", X + "{ a = Transpose(x) b = Mul(a, k) y = Transpose(b) }", k=(4, 1))
miss("transposes_around", X + "{ a = Transpose(x) b = Softmax(a) y = Transpose(b) }")
HEADS = (
    "(float[N,2,3,4] x) => (float[?,?,?,?] y) { a = Reshape(x, s) b = Transpose<perm=[0,2,1]>(a) y = Reshape(b, t) }"
)
row("merged_transpose", "Transpose", HEADS, s=[-1, 3, 4], t=[-1, 2, 4, 3])
miss("merged_transpose", HEADS, s=[-1, 3, 4], t=[-1, 2, 3, 4])

# Slices and joins
row(
    "slice_chain",
    "Slice",
    X + "{ a = Slice(x, s, e, axes, back) y = Slice(a, t, f) }",
    s=[-1],
    e=[-9],
    axes=[1],
    back=[-1],
    t=[1, 1],
    f=[END, 3],
)
miss("slice_chain", X + "{ a = Slice(x, s, e) y = Slice(a, t, f) }", s=[0], e=[-1], t=[-2], f=[END])
row(
    "slices_to_split",
    "Split",
    TWO + "{ z = Slice(x, m, e, axes) y = Slice(x, s, m, axes) }",
    s=[0],
    m=[3],
    e=[END],
    axes=[1],
)
miss(
    "slices_to_split",
    TWO + "{ z = Slice(x, t, e, axes) y = Slice(x, s, m, axes) }",
    s=[0],
    m=[3],
    t=[2],
    e=[END],
    axes=[1],
)
row(
    "slice_of_concat",
    "Sin",
    X + "{ a = Sin(x) c = Concat<axis=1>(x, a) y = Slice(c, s, e, axes) }",
    s=[4],
    e=[8],
    axes=[1],
)
miss("slice_of_concat", X + "{ a = Sin(x) c = Concat<axis=1>(x, a) y = Slice(c, s, e, axes) }", s=[3], e=[7], axes=[1])
row("concat_chain", "Concat Sin", X + "{ a = Sin(x) c = Concat<axis=1>(x, a) y = Concat<axis=-1>(c, x) }")
miss("concat_chain", X + "{ c = Concat<axis=0>(x, x) a = Sin(c) y = Concat<axis=1>(c, a) }")
row("concat_empty", "Tanh", through(X, "a = Concat<axis=0>(e, x)"), e=np.zeros((0, 4), "f"))
miss("concat_empty", through(X, "a = Concat<axis=0>(e, x)"), e=np.zeros((1, 4), "f"))
row("concat_constants", "Concat", X + "{ y = Concat<axis=0>(x, a, b) }", a=(1, 4), b=(2, 4))
miss("concat_constants", X + "{ y = Concat<axis=0>(a, x, b) }", a=(1, 4), b=(2, 4))
row("concat_of_split", "Tanh", through(X, "p, q = Split<axis=1>(x, s) a = Concat<axis=-1>(p, q)"), s=[1, 3])
miss("concat_of_split", through(X, "p, q = Split<axis=1>(x, s) a = Concat<axis=1>(q, p)"), s=[1, 3])
row(
    "split_of_concat",
    "Sin Sub",
    X + "{ a = Sin(x) c = Concat<axis=1>(x, a) p, q = Split<axis=1>(c, s) y = Sub(p, q) }",
    s=[4, 4],
)
miss(
    "split_of_concat", X + "{ a = Sin(x) c = Concat<axis=1>(x, a) p, q = Split<axis=1>(c, s) y = Sub(p, q) }", s=[1, 7]
)
row(
    "squeezed_slice",
    "Gather",
    "(float[N,4] x) => (float[?] y) { a = Slice(x, s, e, one) y = Squeeze(a, one) }",
    s=[-2],
    e=[-1],
    one=[1],
)
miss("squeezed_slice", "(float[N,4] x) => (float[?] y) { a = Slice(x, z, one, z) y = Squeeze(a, z) }", z=[0], one=[1])
row("unsqueezed_gather", "Gather", X + "{ a = Gather<axis=1>(x, i) y = Unsqueeze(a, last) }", i=2, last=[-1])
miss("unsqueezed_gather", X + "{ a = Gather<axis=1>(x, i) y = Unsqueeze(a, first) }", i=2, first=[0])

# Casts and fills
row("idle_cast", "Tanh", through(X, "a = Cast<to=1>(x)"))
miss("idle_cast", "(float[N,4] x) => (double[?,?] y) { y = Cast<to=11>(x) }")
row("cast_like", "Mul", X + "{ k = CastLike(c, x) y = Mul(x, k) }", c=3)
miss(
    "cast_like",
    "(float[N,4] x) => (float[?,?] y) { u = com.microsoft.CDist(x, x) y = CastLike(x, u) }",
    domains=["com.microsoft"],
)
row("cast_chain", "Tanh", through(X, "b = Cast<to=11>(x) a = Cast<to=1>(b)"))
row("cast_chain", "Cast", "(bool[N] x) => (float[?] y) { b = Cast<to=7>(x) y = Cast<to=1>(b) }")
miss("cast_chain", through(X, "b = Cast<to=10>(x) a = Cast<to=1>(b)"))
miss("cast_chain", through(X, "b = Cast<to=6>(x) a = Cast<to=1>(b)"))
miss("cast_chain", "(int64[N] x) => (int64[?] y) { b = Cast<to=11>(x) y = Cast<to=7>(b) }")
row("fill_operand", "Add", X + "{ s = Shape(x) f = ConstantOfShape<value=float[1] {0.5}>(s) y = Add(x, f) }")
miss(
    "fill_operand",
    "(float[1] x) => (float[?] y) { f = ConstantOfShape<value=float[1] {0.5}>(s) y = Add(x, f) }",
    s=[900],
)
miss("fill_operand", X + "{ s = Shape(x) f = ConstantOfShape<value=float[1] {0}>(s) y = Max(f, x) }")
row(
    "fill_arithmetic",
    "Shape Expand",
    X + "{ s = Shape(x) f = ConstantOfShape<value=float[1] {0.5}>(s) a = Mul(f, k) y = Neg(a) }",
    k=3.0,
)
miss("fill_arithmetic", X + "{ s = Shape(x) f = ConstantOfShape<value=float[1] {0.5}>(s) y = Mul(f, k) }", k=(4,))
row(
    "expand_chain",
    "Expand",
    "(float[1,1] x) => (float[?,?] y) { a = Expand(x, s) y = Expand(a, t) }",
    s=[3, 1],
    t=[3, 4],
)
miss("expand_chain", "(float[1,1] x) => (float[?,?] y) { a = Expand(x, s) y = Expand(a, t) }", s=[3, 1], t=[1, 4])
row("reshaped_fill", "Expand", "() => (float[?,?] y) { f = ConstantOfShape(s) y = Reshape(f, t) }", s=[900], t=[30, -1])
miss("reshaped_fill", "() => (float[?,?] y) { f = Expand(c, s) y = Reshape(f, t) }", c=(3,), s=[300, 3], t=[30, -1])

# Elementwise pairs
row("clip_chain", "Clip", X + "{ a = Relu(x) y = Clip(a, low, high) }", low=-1.0, high=1.5)
row("clip_chain", "Clip", X + "{ a = Clip<min=-1.0, max=1.5>(x) y = Relu(a) }", opset=10)
miss("clip_chain", X + "{ a = Clip(x, low, high) y = Relu(a) }", low=-2.0, high=-1.0)
row("repeated_op", "Relu", X + "{ a = Relu(x) y = Relu(a) }")
miss("repeated_op", X + "{ a = Floor(x) y = Abs(a) }")
row("double_negation", "Tanh", through(X, "b = Neg(x) a = Neg(b)"))
miss("double_negation", through(X, "b = Abs(x) a = Neg(b)"))
row("negated_condition", "Less Where", X + "{ c = Less(x, k) n = Not(c) y = Where(n, x, k) }", k=0.5)
miss(
    "negated_condition",
    "(float[N,4] x) => (float[?,?] y, bool[?,?] n) { c = Less(x, k) n = Not(c) y = Where(n, x, k) }",
    k=0.5,
)
SIGNS = """(float[N] x) => (float[?] y) { n = Size(x) m = Add(n, first) r = Range(first, m, one)
    c = GreaterOrEqual(r, z) w = Where(c, x, k) y = Tanh(w) }"""
row("index_sign", "Tanh", SIGNS, first=0, one=1, z=0, k=9.0)
miss("index_sign", SIGNS, first=-1, one=1, z=0, k=9.0)

# Layers
row("gemm_bias", "Gemm", X + "{ a = MatMul(x, w) y = Add(b, a) }", w=(4, 3), b=(3,))
miss("gemm_bias", X3 + "{ a = MatMul(x, w) y = Add(a, b) }", w=(4, 3), b=(3,))
miss("gemm_bias", "(float[1,4] x) => (float[?,?] y) { a = MatMul(x, w) y = Add(a, b) }", w=(4, 3), b=(5, 3))
miss("gemm_bias", X + "{ a = Gemm(x, w, c) y = Add(a, x) }", w=(4, 4), c=(4,))
row("gemm_transpose", "Gemm", X + "{ t = Transpose(x) y = MatMul(t, x) }")
row("gemm_transpose", "Gemm", X + "{ t = Transpose(x) y = MatMul(x, t) }", opset=9)
miss("gemm_transpose", X3 + "{ t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, x) }")
row("transposed_gemm", "Gemm", X + "{ a = Gemm<transB=1, alpha=2.0>(x, w) y = Transpose(a) }", w=(3, 4))
miss("transposed_gemm", X + "{ a = Gemm(x, w, b) y = Transpose(a) }", w=(4, 3), b=(3,))
NORM = "y = BatchNormalization<epsilon=0.1>(a, g, o, m, v) }"
STATS = {"g": (4,), "o": (4,), "m": (4,), "v": [0.5, 1, 2, 3.0]}
row("fuse_batch_norm", "Conv", IMAGE + "{ a = Conv<group=2>(x, w, b) " + NORM, w=(4, 2, 3, 3), b=(4,), **STATS)
row("fuse_batch_norm", "ConvTranspose", IMAGE + "{ a = ConvTranspose<group=2>(x, w) " + NORM, w=(4, 2, 3, 3), **STATS)
row(
    "fuse_batch_norm",
    "Gemm",
    X + "{ a = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b) " + NORM,
    w=(4, 4),
    b=(1, 4),
    **STATS,
)
row("fuse_batch_norm", "Gemm", X + "{ a = MatMul(x, w) " + NORM, w=(4, 4), **STATS)
row(  # as the dynamo exporter writes a convolution without a bias
    "fuse_batch_norm",
    "Conv",
    IMAGE + "{ s = Shape<end=1>(w) z = CastLike(zero, x) b = Expand(z, s) a = Conv(x, w, b) " + NORM,
    w=(4, 4, 1, 1),
    zero=0.0,
    **STATS,
)
miss(
    "fuse_batch_norm",
    "(float[N,4,5,5] x) => (float[?,?,?,?] y, float[?,?,?,?] a) { a = Conv(x, w) " + NORM,
    w=(4, 4, 1, 1),
    **STATS,
)
miss("fuse_batch_norm", IMAGE + "{ c = Conv<pads=[2,2,2,2]>(x, w) a = Conv(c, w) " + NORM, w=(4, 4, 5, 5), **STATS)
miss("fuse_batch_norm", IMAGE + "{ a = Conv(x, w) " + NORM, w=(4, 4, 1, 1), **(STATS | {"v": [1, 1, 1, -1.0]}))
miss("fuse_batch_norm", "(float[N,4,4] x) => (float[?,?,?] y) { a = MatMul(x, w) " + NORM, w=(4, 4), **STATS)
miss("fuse_batch_norm", IMAGE + "{ a = Conv(x, w) " + NORM, w=(4, 4, 1, 1), **(STATS | {"g": [1, 1, 1, 1e-43]}))
row(
    "fuse_channelwise",
    "Conv",
    IMAGE + "{ a = Conv(x, w) b = Mul(k, a) c = Add(b, o) d = Sub(c, o2) y = Div(d, k) }",
    w=(3, 4, 1, 1),
    k=(3, 1, 1),
    o=(1, 3, 1, 1),
    o2=(),
)
row("fuse_channelwise", "Gemm", X + "{ a = Gemm(x, w, b) y = Mul(a, k) }", w=(4, 3), b=(3,), k=(3,))
miss("fuse_channelwise", IMAGE + "{ a = Conv(x, w) y = Mul(a, k) }", w=(5, 4, 1, 1), k=(5,))
miss("fuse_channelwise", IMAGE + "{ a = Conv(x, w) y = Sub(k, a) }", w=(5, 4, 1, 1), k=(5, 1, 1))
miss("fuse_channelwise", IMAGE + "{ a = Conv(x, w) y = Mul(a, k) }", w=(5, 4, 1, 1), k=np.inf)
row(
    "fuse_pad",
    "Conv",
    IMAGE + "{ a = Pad(x, p) y = Conv<pads=[1,0,0,1], strides=[2,2]>(a, w) }",
    w=(2, 4, 3, 3),
    p=[0, 0, 1, 2, 0, 0, 0, 1],
)
miss("fuse_pad", IMAGE + "{ a = Pad(x, p, k) y = Conv(a, w) }", w=(2, 4, 3, 3), p=[0, 0, 1, 1, 0, 0, 1, 1], k=1.0)
miss("fuse_pad", IMAGE + '{ a = Pad<mode="edge">(x, p) y = Conv(a, w) }', w=(2, 4, 3, 3), p=[0, 0, 1, 1, 0, 0, 1, 1])
miss(
    "fuse_pad",
    IMAGE + '{ a = Pad(x, p) y = Conv<auto_pad="SAME_UPPER">(a, w) }',
    w=(2, 4, 3, 3),
    p=[0, 0, 1, 1, 0, 0, 1, 1],
)
miss("fuse_pad", IMAGE + "{ a = Pad(x, p) y = Conv(a, w) }", w=(2, 4, 3, 3), p=[0, 0, -1, 1, 0, 0, 1, 1])
row("zero_bias", "Conv", IMAGE + "{ y = Conv(x, w, b) }", w=(2, 4, 3, 3), b=[0.0, 0.0])
miss("zero_bias", X + "{ y = Gemm(x, w, b) }", w=(4, 2), b=[0.0, 0.0], opset=9)

# Composites
ERF = X + "{ a = Div(x, root) e = Erf(a) p = Add(e, one) m = Mul(x, p) y = Mul(m, half) }"
GELU = {"root": 2**0.5, "one": 1.0, "half": 0.5, "opset": 20}
row("fuse_gelu", "Gelu", ERF, **GELU)
row(
    "fuse_gelu",
    "Gelu",
    X + "{ h = Mul(half, x) a = Mul(x, root) e = Erf(a) p = Add(one, e) y = Mul(p, h) }",
    **(GELU | {"root": 0.5**0.5}),
)
row(
    "fuse_gelu",
    "Gelu",
    X
    + """{ h = Mul(x, half) c = Pow(x, three) k = Mul(c, small) s = Add(x, k) a = Mul(s, root) t = Tanh(a)
        p = Add(t, one) y = Mul(h, p) }""",
    three=3.0,
    small=0.044715,
    **(GELU | {"root": (2 / np.pi) ** 0.5}),
)
miss("fuse_gelu", ERF, **(GELU | {"opset": 19}))
miss("fuse_gelu", ERF, **(GELU | {"root": 1.42}))
miss("fuse_gelu", ERF, **(GELU | {"half": 0.6}))
LAYER = """{{ m = ReduceMean<axes=[{}]>(x) d = Sub(x, m) q = Pow(d, two) v = ReduceMean<axes=[{}]>(q) e = Add(v, eps)
    r = Sqrt(e) n = Div(d, r) s = Mul(n, g) y = Add(s, o) }}"""
AFFINE = {"two": 2.0, "eps": 1e-5, "g": (4,), "o": (4,), "opset": 17}
row("fuse_layer_norm", "LayerNormalization", X3 + LAYER.format(-1, 2), **AFFINE)
row("fuse_layer_norm", "LayerNormalization Mul Add", X3 + LAYER.format(-1, -1), **(AFFINE | {"g": ()}))
miss("fuse_layer_norm", X3 + LAYER.format(-1, -1), **(AFFINE | {"opset": 16}))
miss("fuse_layer_norm", X3 + LAYER.format(1, 1), **AFFINE)
miss("fuse_layer_norm", X3 + LAYER.format(-1, "1, 2"), **AFFINE)
miss("fuse_layer_norm", X3 + LAYER.format(-1, -1), **(AFFINE | {"two": 4.0}))
RMS = (
    X3
    + """{ q = Mul(x, x) v = ReduceMean(q, last) e = Add(v, eps) r = Sqrt(e) i = Div(one, r) n = Mul(x, i)
        y = Mul(g, n) }"""
)
row("fuse_rms_norm", "RMSNormalization", RMS, last=[-1], eps=1e-6, one=1.0, g=(4,), opset=23)
miss("fuse_rms_norm", RMS, last=[-1], eps=1e-6, one=1.0, g=(4,), opset=22)

# Recurrent layers, reductions and scatters
STEPS = "(float[T,N,4] x) => (float[?,?,?,?] y)"
STATE = "n = Shape<start=1, end=2>(x) k = Concat<axis=0>(two, n, two) all = Expand(first, k) h = Slice(all, z, one) "
RNN = {"two": [2], "z": [0], "one": [1], "w": (1, 8, 4), "r": (1, 8, 2)}
row("zero_state", "LSTM", STEPS + "{" + STATE + "y = LSTM<hidden_size=2>(x, w, r, , , h, h) }", first=0.0, **RNN)
miss("zero_state", STEPS + "{" + STATE + "y = LSTM<hidden_size=2>(x, w, r, , , h, h) }", first=0.5, **RNN)
row("reduction_keepdims", "ReduceSum", X3 + "{ m = ReduceSum<keepdims=0>(x, a) y = Unsqueeze(m, b) }", a=[-2], b=[1])
row("reduction_keepdims", "ReduceSum", FLAT + "{ m = ReduceSum(x, a) y = Squeeze(m, a) }", a=[1])
miss("reduction_keepdims", X3 + "{ m = ReduceSum<keepdims=0>(x, a) y = Unsqueeze(m, b) }", a=[1], b=[2])
POOLED = IMAGE + "{ p = Pad(x, pads) y = AveragePool<kernel_shape=[3,3]%s>(p) }"
row("pad_into_pool", "AveragePool", POOLED % "", pads=[0, 0, 1, 2, 0, 0, 1, 0])
miss("pad_into_pool", POOLED % ", pads=[1,1,1,1]", pads=[0, 0, 1, 1, 0, 0, 1, 1])
miss("pad_into_pool", POOLED.replace("5,5", "H,5") % "", pads=[0, 0, 2, 0, 0, 0, 2, 0])
miss("pad_into_pool", POOLED % "", pads=[0, 0, 3, 0, 0, 0, 0, 0])
SCATTER = through("(float[2,4] x, float[2,4] u) => (float[?,?] y)", "a = ScatterND(x, i, u)")
row("whole_scatter", "Tanh", SCATTER, i=[[0], [1]])
miss("whole_scatter", SCATTER, i=[[1], [0]])

# Scales and shifts
CHANNELS = {"c": (4, 1, 1), "w": (6, 2, 3, 3)}
row("fuse_into_next_conv", "Conv", IMAGE + "{ m = Mul(c, x) s = Sub(m, c) y = Conv<group=2>(s, w) }", **CHANNELS)
row("fuse_into_next_conv", "Conv", IMAGE + "{ m = Div(x, c) y = Conv<group=2, pads=[1,1,1,1]>(m, w) }", **CHANNELS)
miss("fuse_into_next_conv", IMAGE + "{ m = Add(x, c) y = Conv<group=2, pads=[1,1,1,1]>(m, w) }", **CHANNELS)
miss("fuse_into_next_conv", IMAGE + "{ m = Mul(x, c) y = Conv(m, w) }", c=(5,), w=(2, 4, 1, 1))
GATED = IMAGE + "{ a = Div(x, root) e = Erf(a) p = Add(e, one) m = Mul(x, p) g = Mul(m, half) y = Conv(g, w) }"
miss("fuse_into_next_conv", GATED, w=(2, 4, 1, 1), **(GELU | {"opset": 17}))
row("fuse_into_next_conv", "Div Erf Add Mul Conv", GATED, w=(2, 4, 1, 1), **(GELU | {"half": 0.6}))
row("fuse_gelu", "Gelu Conv", GATED, w=(2, 4, 1, 1), **GELU)
LAYER_SCALE = "(float[N,3,4] x) => (float[?,?,?] y) { p = MatMul(x, w) s = Add(b, p) y = Mul(c, s) }"
row("scaled_matmul", "MatMul Add", LAYER_SCALE, w=(4, 3), b=(3,), c=(3,))
miss("scaled_matmul", LAYER_SCALE, w=(4, 3), b=(3,), c=(3, 1))
ROWS_OF = "(float[2,3,4] x) => (float[?,?,?] y) { r = Reshape(x, flat) p = Gemm(r, w, b) y = Reshape(p, k) }"
row("flattened_matmul", "MatMul Add", ROWS_OF, flat=[-1, 4], w=(4, 5), b=(5,), k=[2, 3, 5])
miss("flattened_matmul", ROWS_OF, flat=[-1, 4], w=(4, 5), b=(5,), k=[3, 2, 5])

# Activations
RELU6 = "s = Add(x, three) c = Clip(s, zero, six) "
HARD = {"three": 3.0, "zero": 0.0, "six": 6.0}
row("fuse_hard_sigmoid", "HardSigmoid", X + "{" + RELU6 + "y = Div(c, six) }", **HARD)
row("fuse_hard_sigmoid", "HardSwish", X + "{" + RELU6 + "m = Mul(x, c) y = Div(m, six) }", **HARD)
row("fuse_hard_sigmoid", "HardSigmoid Mul", X + "{" + RELU6 + "m = Mul(x, c) y = Div(m, six) }", opset=13, **HARD)
miss("fuse_hard_sigmoid", X + "{" + RELU6 + "y = Div(c, three) }", **HARD)
row("fuse_hard_swish", "HardSwish", X + "{ g = HardSigmoid<alpha=0.16666667>(x) y = Mul(g, x) }")
miss("fuse_hard_swish", X + "{ g = HardSigmoid(x) y = Mul(g, x) }")
row("min_max_to_clip", "Clip", X + "{ m = Max(x, low) y = Min(high, m) }", low=-1.0, high=0.5)
miss("min_max_to_clip", X + "{ m = Max(x, low) y = Min(high, m) }", low=1.0, high=0.5)

# Scales, products and layouts
row("scale_chain", "Mul", X + "{ a = Mul(c, x) y = Div(a, d) }", c=(4,), d=3.0)
miss("scale_chain", X + "{ a = Mul(x, c) y = Mul(a, d) }", c=1e-30, d=2e-30)
miss("scale_chain", X + "{ a = Mul(x, c) s = Div(a, d) n = Neg(s) y = Floor(n) }", c=7.0, d=3.0)
miss("scale_chain", X + "{ a = Div(x, c) s = Mul(a, d) i = Cast<to=7>(s) y = Cast<to=1>(i) }", c=7.0, d=3.0)
miss("scale_chain", X + "{ a = Div(x, c) s = Mul(a, d) l = Less(s, d) y = Where(l, x, c) }", c=7.0, d=3.0)
miss("scale_chain", X + "{ a = Div(c, x) y = Mul(a, d) }", c=2.0, d=3.0)
NORMED = IMAGE + "{ n = BatchNormalization(x, s, b, m, v) a = Mul(n, c) y = Sub(a, d) }"
NORM = {"s": (4,), "b": [1.0, 2, 3, 4], "m": [0.5, 0, 1, 2], "v": [1.0, 2, 1, 3], "d": 2.0}
row("scaled_batch_norm", "BatchNormalization", NORMED, c=(4, 1, 1), **NORM)
miss("scaled_batch_norm", NORMED, c=(5,), **NORM)
row("einsum_to_matmul", "MatMul", X3 + '{ y = Einsum<equation="bij,jk->bik">(x, w) }', w=(4, 3))
row("einsum_to_matmul", "MatMul", X3 + '{ y = Einsum<equation="bij,bjk->bik">(x, w) }', w=(1, 4, 3))
miss("einsum_to_matmul", X3 + '{ y = Einsum<equation="bij,kj->bik">(x, w) }', w=(4, 4))
miss("einsum_to_matmul", X3 + '{ y = Einsum<equation="bij,jk->bik">(x, w) }', w=(1, 3))
CHANNELS_LAST = """{ r = Sin(x) a = Transpose<perm=[0,2,3,1]>(x) b = Transpose<perm=%s>(r)
    s = Mul(a, c) t = Add(s, b) y = Transpose<perm=[0,3,1,2]>(t) }"""
row("transposes_around", "Sin Mul Add", IMAGE + CHANNELS_LAST % "[0,2,3,1]", c=(4,))
miss("transposes_around", IMAGE + CHANNELS_LAST % "[0,3,2,1]", c=(4,))

# Tables
TABLE = np.arange(400, dtype=np.float32).reshape(100, 4)
TIED = "(int64[N,T] ids) => (float[?,?,?] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
row("tied_table", "Gather Transpose MatMul", TIED, table=TABLE, head=TABLE.T)
miss("tied_table", TIED, table=TABLE, head=np.minimum(TABLE.T, 398))

# Attention. tests/rules/test_attention.py has the forms that exporters write.
HEADS = "(float[N,2,3,4] x) => (float[?,?,?,?] y)"
ATTEND = HEADS + "{ k = Transpose<perm=[0,1,3,2]>(x) s = MatMul(x, k) p = Softmax<axis=%d>(s) y = MatMul(p, x) }"
row("fuse_attention", "Attention", ATTEND.replace("[N,", "[2,") % 3, opset=23)
miss("fuse_attention", ATTEND % 3, opset=23)  # Guards against an empty batch would take more nodes than it has.
CACHED = """(float[2,2,1,4] x, float[2,2,P,4] pk, float[2,2,P,4] pv) => (float[?,?,?,?] y, float[?,?,?,?] k) {
    k = Concat<axis=2>(pk, x) v = Concat<axis=2>(pv, x) t = Transpose<perm=[0,1,3,2]>(k)
    s = MatMul(x, t) p = Softmax(s) y = MatMul(p, v) }"""
row("fuse_cached_attention", "Attention", CACHED, opset=23)
miss("fuse_cached_attention", CACHED.replace("Concat<axis=2>(pv, x)", "Neg(k)"), opset=23)
miss("fuse_attention", ATTEND % 2, opset=23)
ROTATE = """(float[2,2,3,4] x) => (float[?,?,?,?] y) { a, b = Split<axis=3, num_outputs=2>(x) n = Neg(b)
    t = Concat<axis=3>(n, a) c = Mul(x, cos) s = Mul(t, sin) y = Add(c, s) }"""
ANGLES = np.tile(np.arange(6, dtype=np.float32).reshape(3, 2), 2)
row("fuse_rotary_embedding", "RotaryEmbedding", ROTATE, opset=23, cos=np.cos(ANGLES), sin=np.sin(ANGLES))
miss("fuse_rotary_embedding", ROTATE, opset=23, cos=(3, 4), sin=(3, 4))
