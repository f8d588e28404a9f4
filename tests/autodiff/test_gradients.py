"""Every gradient rule against central differences.

A spec is nodes that compute `y`, and their operands. Tuples are random parameters of that shape, `positive`
keeps one away from zero, and `fixed` is a float that is not trained. An operand called `x` is scaled by an
input whose axes are all dynamic, so rules that read it see only symbolic sizes.
"""

import numpy as np
import onnx
import pytest

import tracefold
from support import floats, nodes_of, parse, session
from tracefold.autodiff.registry import LOWERINGS, NODE_RULES, RULES, rule_name

END = 2**63 - 1
SPECS = []


class Parameter(np.ndarray):
    pass


def positive(*shape, low=0.5, high=1.5):
    return np.asarray(np.random.default_rng(len(SPECS)).uniform(low, high, shape), np.float32).view(Parameter)


def spec(nodes, opset=18, **operands):
    SPECS.append(pytest.param(nodes, opset, operands, id=f"{len(SPECS)}-{nodes.split('= ')[-1].split('(')[0][:40]}"))


for name in ["Abs", "Asinh", "Atan", "Cos", "Cosh", "Erf", "Exp", "Identity", "Neg", "Sin", "Sinh"]:
    spec(f"y = {name}(x)", x=(2, 3))
for name in ["Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan"]:
    spec(f"y = {name}(x)", x=positive(2, 3, low=0.3, high=0.7))
spec("y = Acosh(x)", x=positive(2, 3, low=1.5, high=3))
for name in ["Ceil", "Floor", "Hardmax", "Round", "Sign"]:
    spec(f"s = {name}(x) y = Mul(s, x)", x=(2, 3))
for name in ["Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Mod<fmod=1>"]:
    spec(f"y = {name}(x, b)", x=positive(2, 1, 3), b=positive(4, 1, low=0.7, high=1.4))
spec("t = Transpose(x) y = Mul(x, t)", x=(3, 1))  # broadcasts that only the run reveals
spec("t = Transpose(x) y = Mul(x, t)", x=(3, 3))
spec("t = Transpose<perm=[2,1,0]>(x) y = Add(x, t)", x=(1, 2, 3))
spec("s = Squeeze(x) m = Mul(s, b) y = Add(m, s)", x=(3, 1, 2), b=(2, 1, 2))  # ranks that only the run reveals
spec("y = Sum(a, x, c)", a=(3,), x=(2, 3), c=())
spec("y = Mean(a, x, c)", a=(3,), x=(2, 3), c=(2, 1))
spec("y = Pow(x, k)", x=(2, 3), k=3)
spec("y = Max(x, x, b)", x=(2, 3), b=(3,))
spec("y = Where(c, x, b)", c=[[True], [False]], x=(2, 3), b=(3,))
spec("y = Clip(x, lo, hi)", x=(4, 5), lo=positive(low=-0.6, high=-0.4), hi=positive(low=0.4, high=0.6))
spec("d = Cast<to=11>(x) m = Mul(d, d) y = Cast<to=1>(m)", x=(2, 3))
spec("y = Dropout<seed=1>(x, r, t)", x=(4, 5), r=0.4, t=True)

for name in ["Relu", "LeakyRelu<alpha=0.2>", "ThresholdedRelu<alpha=0.3>", "Shrink<bias=0.2>", "Elu<alpha=0.7>"]:
    spec(f"y = {name}(x)", x=(3, 4))
for name in ["Selu", "Celu<alpha=2.0>", "Sigmoid", "Tanh", "HardSigmoid<alpha=0.6>", "Softplus", "Softsign", "Mish"]:
    spec(f"y = {name}(x)", x=(3, 4))
spec("y = HardSwish(x)", x=positive(4, 4, low=-5, high=5))
spec("y = Gelu(x)", 20, x=(3, 4))
spec('y = Gelu<approximate="tanh">(x)', 20, x=(3, 4))
spec("y = Swish<alpha=1.5>(x)", 24, x=(3, 4))
spec("y = PRelu(x, s)", x=(2, 3, 4), s=(3, 1))
spec("y = PRelu(x, s)", x=(2, 1, 4), s=(3, 1))
spec("y = Softmax<axis=1>(x)", x=(2, 3, 4))
spec("y = Softmax<axis=1>(x)", 11, x=(2, 3, 4))
spec("y = LogSoftmax(x)", x=(2, 4))
spec(
    "s = Add(x, m) p = Softmax(s) n = IsNaN(p) y = Where(n, z, p)",
    x=(2, 3),
    m=[[0, -np.inf, 0], [-np.inf] * 3],
    z=0.0,
)

for a, b in [((2, 3), (3, 4)), ((2, 4, 3), (3, 2)), ((3,), (3, 2)), ((2, 3), (3,)), ((3,), (3,)), ((3,), (2, 3, 2))]:
    spec("y = MatMul(x, w)", x=a, w=b)
spec("y = MatMul(x, w)", x=(2, 1, 2, 3), w=(3, 3, 2))
spec("y = MatMul(w, x)", x=(2, 3, 2), w=(4, 3))
for first, second in [(0, 0), (0, 1), (1, 0), (1, 1)]:
    shapes = {"x": (3, 2) if first else (2, 3), "w": (4, 3) if second else (3, 4)}
    spec(f"y = Gemm<transA={first}, transB={second}, alpha=0.5, beta=2.0>(x, w, c)", c=(4,), **shapes)
spec('y = Einsum<equation="bij,bjk->bik">(x, w)', x=(2, 2, 3), w=(2, 3, 2))
spec('y = Einsum<equation="...ij,...jk">(x, w)', x=(2, 2, 3), w=(1, 3, 2))
spec('y = Einsum<equation="ij,k,k->i">(x, w, v)', x=(2, 3), w=(4,), v=(4,))
spec('y = Einsum<equation="ii,i->i">(a, w)', a=(3, 3), w=(3,))
for equation, first, second in [
    ("bqd,bkd->bqk", (1, 2, 3), (2, 2, 3)),
    ("bqd,bkd->bqk", (2, 2, 3), (1, 2, 3)),
    ("bqd,bkd->qk", (1, 2, 3), (2, 2, 3)),
    ("qd,kd->qk", (2, 1), (2, 3)),
    ("qd,kd->qk", (2, 3), (2, 1)),
    ("...d,...d->...", (2, 1, 2), (1, 3, 2)),
    ("...i,...j", (1, 2), (3, 2)),
    ("ij,ij->", (1, 3), (2, 1)),
    ("ii,i->i", (1, 1), (3,)),
    ("ii,i->", (3, 3), (1,)),
    (",ij->j", (), (2, 3)),
]:
    spec(f'y = Einsum<equation="{equation}">(a, w)', a=first, w=second)
    spec(f'y = Einsum<equation="{equation}">(a, x)', a=first, x=second)
spec('y = Einsum<equation="ij,ij,ij->ij">(a, x, w)', a=(1, 3), x=(2, 1), w=(1, 1))

for settings, x, w in [
    ("pads=[1,1,1,1]", (2, 2, 4, 4), (3, 2, 3, 3)),
    ("pads=[1,0,2,1], strides=[2,3], dilations=[2,1]", (2, 2, 7, 6), (2, 2, 2, 3)),
    ("pads=[2,2,2,2]", (1, 2, 3, 3), (2, 2, 1, 2)),
    ("group=2, strides=[2,1], dilations=[1,2]", (2, 4, 5, 4), (6, 2, 2, 2)),
    ("group=3, pads=[1,1,1,1]", (2, 3, 3, 3), (3, 1, 3, 3)),
    ('auto_pad="SAME_UPPER", strides=[2,2]', (1, 2, 6, 5), (2, 2, 3, 2)),
    ('auto_pad="SAME_LOWER", strides=[2,1]', (1, 2, 6, 5), (2, 2, 3, 2)),
    ("pads=[1,0,0,1], strides=[1,2]", (1, 64, 2, 3), (1, 64, 2, 2)),
    ("strides=[8,8]", (1, 1, 9, 17), (2, 1, 8, 8)),
    ("strides=[3,2], dilations=[1,2], group=2, pads=[1,0,0,1]", (2, 2, 10, 15), (4, 1, 8, 7)),
    ("strides=[1]", (2, 1, 53), (2, 1, 51)),
    ("strides=[2], pads=[1,2]", (2, 2, 7), (3, 2, 3)),
    ("strides=[1,2,1], pads=[1,0,0,0,1,0]", (1, 2, 3, 4, 3), (2, 2, 2, 2, 2)),
]:
    for data in ("x", "a"):
        spec(f"y = Conv<{settings}>({data}, w, b)", w=w, b=w[:1], **{data: x})
for settings, x, w in [
    ("strides=[2,2], pads=[1,0,0,1], output_padding=[1,0]", (2, 2, 3, 3), (2, 3, 3, 2)),
    ("group=2, dilations=[2,1]", (1, 4, 3, 3), (4, 1, 2, 2)),
    ('auto_pad="SAME_UPPER", strides=[2,2]', (1, 2, 3, 3), (2, 2, 3, 3)),
    ("output_shape=[6,5], strides=[2,2]", (1, 2, 3, 3), (2, 2, 3, 3)),
    ("strides=[3]", (2, 2, 3), (2, 2, 2)),
    ("strides=[2,1,1]", (1, 2, 2, 2, 2), (2, 1, 2, 2, 2)),
]:
    for data in ("x", "a"):
        spec(f"y = ConvTranspose<{settings}>({data}, w)", w=w, **{data: x})
spec("y = ConvTranspose(x, w, b)", x=(1, 2, 3), w=(2, 3, 2), b=(3,))
for settings, x in [
    ("kernel_shape=[2,2], strides=[2,2]", (2, 2, 5, 4)),
    ("kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]", (1, 2, 5, 6)),
    ("kernel_shape=[3,2], strides=[2,2], ceil_mode=1", (1, 2, 6, 5)),
    ('kernel_shape=[3], strides=[2], auto_pad="SAME_LOWER"', (2, 2, 6)),
    ("kernel_shape=[2,2,2]", (1, 1, 3, 3, 3)),
    ("kernel_shape=[2,2], dilations=[2,1]", (1, 2, 4, 4)),
]:
    spec(f"y = MaxPool<{settings}>(x)", 19, x=x)
    spec(f"y = AveragePool<{settings}>(x)", 19, x=x)
spec("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)", x=(1, 2, 3, 4))
spec("r = Relu(x) y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)", x=(2, 3, 4, 2))
spec("y = MaxPool<kernel_shape=[2,2], storage_order=1>(x)", x=(1, 2, 3, 4))
spec("y = LpPool<kernel_shape=[2,2], p=3>(x)", x=(1, 2, 3, 4))
for name in ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"]:
    spec(f"y = {name}(x)", x=(2, 2, 3, 2))
for mode in ["nearest", "linear", "cubic"]:
    spec(f'y = Resize<mode="{mode}">(x, "", s)', x=(1, 2, 3, 4), s=[1, 1, 2, 1.5])
for place in ["align_corners", "asymmetric", "pytorch_half_pixel"]:
    spec(
        f'y = Resize<mode="linear", coordinate_transformation_mode="{place}">(x, "", "", n)',
        x=(1, 2, 5, 3),
        n=[1, 2, 3, 7],
    )
spec('y = Resize<mode="nearest", axes=[2]>(x, "", s)', x=(1, 2, 5), s=[0.6])
spec('y = Resize<mode="linear">(x, "", s)', x=(1, 1, 2, 2, 3), s=[1, 1, 2, 2, 1.0])
spec('y = Upsample<mode="linear">(x, s)', 9, x=(1, 2, 3, 3), s=[1, 1, 2, 2.0])
spec("y = Resize(x, s)", 10, x=(1, 2, 3, 3), s=[1, 1, 2, 1.5])
spec("y = Resize(x, none, none, n)", 11, x=(1, 2, 3, 3), none=np.zeros(0, "f"), n=[1, 2, 5, 6])

spec("y = BatchNormalization(x, g, b, m, v)", x=(2, 3, 2, 2), g=(3,), b=(3,), m=(3,), v=positive(3))
spec("y = BatchNormalization(x, g, b, m, v)", x=(4, 3), g=(3,), b=(3,), m=(3,), v=positive(3))
spec("y = LayerNormalization(x, g, b)", x=(2, 3, 4), g=(4,), b=(4,))
spec("y = LayerNormalization<axis=1, epsilon=0.1>(x, g)", x=(2, 3, 4), g=(3, 4))
spec("y = RMSNormalization(x, g)", 23, x=(2, 3, 4), g=(4,))
spec("y = InstanceNormalization(x, g, b)", x=(2, 3, 2, 3), g=(3,), b=(3,))
spec("y = GroupNormalization<num_groups=2>(x, g, b)", 21, x=(2, 4, 3), g=(4,), b=(4,))
spec("y = LpNormalization<axis=1>(x)", x=(2, 3))
spec("y = MeanVarianceNormalization(x)", x=(2, 2, 2, 2))
spec("y = LRN<size=3, alpha=0.5>(x)", x=(1, 4, 2, 2))
spec("y = LRN<size=5, alpha=2.0, beta=0.5, bias=2.0>(x)", x=(2, 3, 1, 2))
spec("y = LpNormalization<axis=0, p=1>(x)", x=(2, 3))
spec("y = GroupNormalization<num_groups=2, epsilon=0.5>(a, g, b)", 21, a=(2, 4), g=(4,), b=(4,))
spec("y = LayerNormalization<axis=1>(x, g, b)", x=(2, 3, 4), g=(4,), b=(3, 1))

for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare", "LogSum"]:
    for attributes, axes in [("", ", axes"), ("<keepdims=0>", ", axes"), ("<keepdims=0>", "")]:
        spec(
            f"y = Reduce{name}{attributes}(x{axes})",
            x=positive(2, 2, 3) if name in ("LogSum", "Prod") else (2, 2, 3),
            axes=[0, -1],
        )
spec("m = Mul(x, k) y = ReduceProd(m, axes)", x=(3, 3), k=[[0, 1, 1], [0, 0, 1], [1, 1, 1.0]], axes=[1])
spec("y = ReduceMean<axes=[1]>(x)", 13, x=(2, 3))
spec("y = CumSum(x, axis)", x=(2, 4), axis=1)
spec("y = CumSum<exclusive=1, reverse=1>(x, axis)", x=(3, 2), axis=0)

spec(
    "f = Flatten(x) u = Unsqueeze(f, z) s = Sin(u) q = Squeeze(s, z) c = Cos(q) y = Reshape(c, n)",
    x=(2, 3, 2),
    z=[0],
    n=[3, -1],
)
spec("y = Transpose<perm=[1,2,0]>(x)", x=(2, 3, 4))
spec("y = Expand(x, n)", x=(3, 1), n=[2, 3, 4])
spec("y = Tile(x, n)", x=(2, 3), n=[2, 3])
spec("y = Trilu<upper=0>(x, k)", x=(2, 3, 3), k=1)
spec("y = ReverseSequence(x, n)", x=(3, 2), n=[2, 3])
spec("y = Concat<axis=-1>(x, k, b, x)", x=(2, 2), k=[[1.0], [2.0]], b=(2, 3))
spec("p, q, r = Split<axis=1>(x, n) y = Mul(p, r)", x=(2, 5), n=[2, 1, 2])
spec("y = DepthToSpace<blocksize=2>(x)", x=(1, 8, 2, 1))
spec('y = DepthToSpace<blocksize=2, mode="CRD">(x)', x=(1, 8, 2, 1))
spec("y = SpaceToDepth<blocksize=2>(x)", x=(1, 2, 2, 4))
spec("y = Slice(x, s, e)", x=(4, 5), s=[1, -4], e=[END, -1])
spec("y = Slice(x, s, e, axes, steps)", x=(4, 6), s=[-1, 0], e=[-END, 9], axes=[1, 0], steps=[-2, 3])
spec("y = Pad(x, p, v)", x=(3, 4), p=[1, -1, 0, 2], v=())
for mode in ["edge", "reflect", "wrap"]:
    spec(f'y = Pad<mode="{mode}">(x, p)', 19, x=(3, 4), p=[1, 2, 2, 0])
spec("y = Gather(x, i)", x=(4, 3), i=[[0, -1], [3, 0]])
spec("y = Gather(w, i)", w=(4, 3), i=[[0, -1], [3, 0]])
spec("y = Gather<axis=1>(x, i)", x=(2, 3, 2), i=1)
spec("y = GatherElements<axis=1>(x, i)", x=(2, 3), i=[[0, 0, 0, 2], [1, -1, 2, 2]])
spec("y = GatherND(x, i)", x=(2, 3, 2), i=[[0, 1], [0, 1], [1, -1]])
spec("y = GatherND<batch_dims=1>(x, i)", x=(2, 3, 2), i=[[1], [2]])
spec("y = Compress<axis=1>(x, c)", x=(2, 3), c=[True, False, True])
spec("y, i = TopK(x, k)", x=(2, 5), k=[2])
spec("y = ScatterND(x, i, u)", x=(3, 2), i=[[2], [0]], u=(2, 2))
spec('y = ScatterElements<axis=1, reduction="add">(x, i, u)', x=(2, 3), i=[[1, 1], [0, 2]], u=(2, 2))

for name, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]:
    one = {"x": (3, 2, 2), "w": (1, 2 * gates, 2), "r": (1, 2 * gates, 2)}
    two = {"x": (3, 2, 2), "w": (2, 2 * gates, 2), "r": (2, 2 * gates, 2), "b": (2, 4 * gates), "h": (2, 2, 2)}
    lengths = np.array([3, 2], np.int32)
    spec(f"y = {name}<hidden_size=2>(x, w, r)", **one)
    spec(f'"", y = {name}<hidden_size=2, direction="reverse", clip=1.5>(x, w, r)', **one)
    spec(f'e, l = {name}<hidden_size=2, direction="bidirectional">(x, w, r, b, n, h) y = Add(e, l)', n=lengths, **two)
for name, gates, count in [("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3)]:
    one = {"x": (3, 2, 2), "w": (1, 2 * gates, 2), "r": (1, 2 * gates, 2), "b": (1, 4 * gates)}
    for activation in ["LeakyRelu", "HardSigmoid", "Elu", "ThresholdedRelu", "Softsign", "Softplus"]:
        listed = ", ".join([f'"{activation}"'] * count)
        spec(f"y = {name}<hidden_size=2, activations=[{listed}]>(x, w, r, b)", **one)
    for activations in [["ScaledTanh", "Affine", "HardSigmoid"], ["Sigmoid", "LeakyRelu", "Elu"]]:
        listed = ", ".join(f'"{activation}"' for activation in activations[:count])
        arguments = "activation_alpha=[0.7, 0.4, 0.3], activation_beta=[0.6, 0.2, 0.4]"
        spec(f"y = {name}<hidden_size=2, activations=[{listed}], {arguments}>(x, w, r, b)", **one)
    spec(f"y = {name}<hidden_size=2, clip=0.4>(x, w, r, b)", **one)
    for direction in ["forward", "reverse"]:
        nodes = f'e, l = {name}<hidden_size=2, direction="{direction}">(x, w, r, b, n, h) y = Add(e, l)'
        spec(nodes, n=np.int32([0, 2]), h=(1, 2, 2), **one)
for settings in ["input_forget=1", "clip=0.4"]:
    spec(
        f"e, l, m = LSTM<hidden_size=2, {settings}>(x, w, r, b, n, h, c, p) y = Sum(e, l, m)",
        x=(3, 2, 2),
        w=(1, 8, 2),
        r=(1, 8, 2),
        b=(1, 16),
        h=(1, 2, 2),
        c=(1, 2, 2),
        p=(1, 6),
        n=np.int32([0, 2]),
    )
for name, gates, listed in [("RNN", 1, '"Tanh", "Elu"'), ("GRU", 3, '"Sigmoid", "Elu", "HardSigmoid", "LeakyRelu"')]:
    settings = f'direction="bidirectional", activations=[{listed}], activation_alpha=[0.3, 0.6, 0.1]'
    spec(f"y = {name}<hidden_size=2, {settings}>(x, w, r)", x=(3, 2, 2), w=(2, 2 * gates, 2), r=(2, 2 * gates, 2))
spec("y = GRU<hidden_size=2, linear_before_reset=1>(x, w, r, b)", x=(3, 2, 2), w=(1, 6, 2), r=(1, 6, 2), b=(1, 12))
spec(
    'y = RNN<hidden_size=2, activations=["LeakyRelu"], activation_alpha=[0.3]>(x, w, r)',
    x=(3, 2, 2),
    w=(1, 2, 2),
    r=(1, 2, 2),
)
spec(
    'e, l, m = LSTM<hidden_size=2>(x, w, r, "", "", h, c, p) y = Mul(l, m)',
    x=(3, 2, 2),
    w=(1, 8, 2),
    r=(1, 8, 2),
    h=(1, 2, 2),
    c=(1, 2, 2),
    p=(1, 6),
)
spec(
    """l, y = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] v) => (float[2] t, float[2] o) {
        m = Mul(s, w) t = Add(m, v) o = Tanh(t) }>(h, x)""",
    h=(2,),
    x=(3, 2),
    w=(2,),
)

spec("y = Attention<is_causal=1>(x, k, v)", 23, x=(1, 2, 3, 4), k=(1, 2, 3, 4), v=(1, 2, 3, 2))
spec("y = Attention<q_num_heads=2, kv_num_heads=1>(a, k, v, m)", 23, a=(1, 3, 4), k=(1, 3, 2), v=(1, 3, 2), m=(3, 3))
QKV = {"a": (1, 2, 2, 4), "k": (1, 1, 3, 4), "v": (1, 1, 3, 2)}
for settings in ["is_causal=1", "softcap=0.7, scale=0.9"]:
    spec(f"y = Attention<{settings}>(a, k, v)", 23, **QKV)
    spec(f"y = Attention<{settings}>(a, k, v, m)", 23, m=[[True, False, True], [False] * 3], **QKV)
    spec(f"y = Attention<{settings}>(a, k, v, m)", 24, m=[[0.5, -np.inf, 0], [-np.inf] * 3], **QKV)
    spec(f'y, t, u = Attention<{settings}>(a, k, v, "", p, q)', 23, p=(1, 1, 2, 4), q=(1, 1, 2, 2), **QKV)
    spec(f'y = Attention<{settings}>(a, k, v, "", "", "", n)', 24, n=[2], **QKV)
for mode in range(4):
    nodes = f'o, "", "", y = Attention<softcap=0.7, qk_matmul_output_mode={mode}>(a, k, v, m)'
    spec(nodes, 23, a=QKV["a"], k=QKV["k"], v=floats(*QKV["v"]), m=floats(2, 3))
spec(
    "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=2, num_heads=2>(a, c, s, i)",
    23,
    a=(1, 3, 8),
    c=(4, 1),
    s=(4, 1),
    i=[[3, 0, 0]],
)
spec("y = CenterCropPad(x, n)", x=(5, 2), n=[2, 5])
spec("y = RotaryEmbedding(a, c, s)", 23, a=(1, 2, 3, 4), c=(1, 3, 2), s=(1, 3, 2))
spec("y = SoftmaxCrossEntropyLoss<ignore_index=1>(x, t)", x=(4, 3), t=[0, 2, 1, 2])
spec("y = NegativeLogLikelihoodLoss(x, t)", x=(4, 3), t=[0, 2, 1, 2])

ORT = "com.microsoft"
NORM = {"x": (2, 3, 4), "k": (2, 3, 4), "g": (4,)}
spec("y = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, g)", x=(2, 3, 4), g=(3, 4))
spec("n, i = SimplifiedLayerNormalization(x, g) y = Add(n, i)", 14, x=(2, 3, 4), g=(4,))
spec("n, m, i = LayerNormalization(x, g) y = Sum(n, m, i)", x=(2, 3, 4), g=(4,))
spec("y = LayerNormalization(x, g, b)", 12, x=(2, 3, 4), g=(4,), b=(4,))
for name, biases in [
    ("SkipLayerNormalization", {"b": (4,), "c": (4,)}),
    ("SkipSimplifiedLayerNormalization", {"c": (4,)}),
]:
    spec(f"y = {ORT}.{name}<epsilon=0.3>(x, k, g)", 14, **NORM | {"k": (3, 4)})
    spec(f'n, "", "", s = {ORT}.{name}(x, k, g, {", ".join(biases)}) y = Mul(n, s)', **NORM, **biases)
    spec(f"n, m, i, s = {ORT}.{name}(x, k, g) y = Sum(n, m, i)", **NORM)
EMBEDDING = {"t": np.int32([[1, 2, 1], [0, 3, 3]]), "m": np.int32([[1, 1, 0], [1, 0, 0]]), "w": (4, 4), "p": (3, 4)}
spec(f'y, n = {ORT}.EmbedLayerNormalization(t, "", w, p, "", g, b)', g=(4,), b=(4,), **EMBEDDING)
spec(
    f"""e, n, s = {ORT}.EmbedLayerNormalization(t, m, w, p, u, g, b, m, at)
        o = {ORT}.Attention<num_heads=2>(e, v, c, n) y = Add(o, s)""",
    **EMBEDDING,
    u=(2, 4),
    g=(4,),
    b=(4,),
    at=np.int32([[2, 0, 1]]),
    v=floats(4, 12) / 3,
    c=floats(12),
)
for node in ["Gelu(x)", "FastGelu(x)", "QuickGelu(x)", "QuickGelu<alpha=1.0>(x)"]:
    spec(f"y = {ORT}.{node}", x=(2, 3))
for name in ["BiasGelu", "FastGelu"]:
    spec(f"y = {ORT}.{name}(x, b)", x=(2, 3), b=(3,))
spec(f"y = {ORT}.FusedMatMul<transA=1, transB=1, alpha=0.5>(x, w)", x=(2, 3, 2), w=(4, 3))

TABLES = {"c": floats(9, 8), "s": floats(9, 8, seed=1)}
for settings, shape, at in [
    ("interleaved=0", (2, 2, 32), [[0, 1], [5, 3]]),
    ("interleaved=1", (1, 2, 2, 16), [3]),
    ("num_heads=2, rotary_embedding_dim=16", (1, 2, 36), [[4, 1]]),
]:
    spec(f"y = {ORT}.RotaryEmbedding<{settings}>(a, at, c, s)", a=shape, at=at, **TABLES)
GROUPED = {"a": (2, 3, 32), "k": (2, 3, 16), "v": (2, 3, 16)}
PROMPT = {"p": floats(2, 2, 0, 8), "q": floats(2, 2, 0, 8), "n": np.int32([2, 0]), "t": np.int32(3)}
LATER = {"p": floats(2, 2, 6, 8), "q": floats(2, 2, 6, 8, seed=1), "n": np.int32([2, 4]), "t": np.int32(5)}
GQA = f"y, o, u = {ORT}.GroupQueryAttention"
for settings in ["scale=0.2", "softcap=0.7", "local_window_size=2"]:
    spec(f"{GQA}<num_heads=4, kv_num_heads=2, {settings}>(a, k, v, p, q, n, t)", **GROUPED, **PROMPT)
spec(f'{GQA}<num_heads=4, kv_num_heads=2>(a, "", "", p, q, n, t)', a=(2, 1, 64), **LATER)
for shape, cache, bias in [((2, 3, 64), PROMPT, (1, 4, 3, 3)), ((2, 1, 64), LATER, (2, 1, 1, 5))]:
    nodes = f'{GQA}<num_heads=4, kv_num_heads=2, softcap=2.0>(a, "", "", p, q, n, t, "", "", "", m)'
    spec(nodes, a=shape, m=floats(*bias), **cache)
for settings, at in [("rotary_interleaved=0", '""'), ("rotary_interleaved=1", '""'), ("scale=0.3", "at")]:
    for past in (0, 2):
        cache = {"p": floats(1, 1, past, 16), "q": floats(1, 1, past, 16), "n": np.int32([past + 1])}
        nodes = f'{GQA}<num_heads=1, kv_num_heads=1, do_rotary=1, {settings}>(a, "", "", p, q, n, t, c, s, {at})'
        spec(nodes, a=(1, 2, 48), t=np.int32(past + 2), at=[[5, 2]], **cache, **TABLES)
BATCH = {"p": floats(2, 1, 0, 16), "q": floats(2, 1, 0, 16), "n": np.int32([1, 1]), "t": np.int32(2)}
spec(nodes, a=(2, 2, 48), at=[[5, 2], [1, 7]], **BATCH, **TABLES)
HEADS = {"a": (2, 2, 4), "k": (2, 2, 4), "v": (2, 2, 4)}
MHA = f"{ORT}.MultiHeadAttention"
for mask in [[1, 2], [[1, 0], [1, 1]], [[[1, 0], [1, 1]], [[0, 1], [1, 1]]]]:
    spec(f"y = {MHA}<num_heads=2>(a, k, v, b, m, e)", b=(12,), m=np.int32(mask), e=(1, 2, 2, 2), **HEADS)
    nodes = f"y = {ORT}.Attention<num_heads=2, unidirectional=1, scale=0.3, mask_filter_value=-1.0>(a, w, b, m)"
    spec(nodes, a=(2, 2, 3), w=(3, 12), b=(12,), m=np.int32(mask))
spec(f"y = {MHA}<num_heads=2>(a, k, v)", a=(1, 2, 4), k=(1, 2, 3, 2), v=(1, 2, 3, 2))
spec(
    f'y, o, u = {MHA}<num_heads=2, unidirectional=1>(a, k, v, "", "", "", p, q)',
    p=(2, 2, 1, 2),
    q=(2, 2, 1, 2),
    **HEADS,
)
spec(f"y = {ORT}.Attention<num_heads=2, qkv_hidden_sizes=[2,2,4]>(a, w, b)", a=(1, 3, 2), w=(2, 8), b=(8,))
nodes = f'y, o = {ORT}.Attention<num_heads=2, unidirectional=1, scale=0.2>(a, w, b, "", p)'
spec(nodes, a=(1, 2, 3), w=(3, 12), b=(12,), p=(2, 1, 2, 3, 2))


def branches(first, second, name="t"):
    """Return an If on a condition that is true where x has three rows."""
    condition = f"{name}n = Shape<end=1>(ones) {name}c = Equal({name}n, three)"
    return condition, f"If<then_branch = a () => {first}, else_branch = b () => {second}>({name}c)"


for rows in (2, 3):
    test, node = branches("(float[] p) { m = MatMul(x, w) p = Tanh(m) }", "(float[] q) { q = Mul(x, v) }")
    spec(f"{test} y = {node}", x=(rows, 2), w=(2, 2), v=(2,), three=[3])
    nested = branches(f"(float[] r) {{ r = {node} }}", f"(float[] s) {{ u = {node} s = Mish(u) }}", "o")
    spec(f"{test} {nested[0]} i = {nested[1]} y = Add(i, x)", x=(rows, 2), w=(2, 2), v=(2,), three=[3])
    test, node = branches(
        "(float[] p, int64[] i, float[] e) { p = Identity(x) i = Shape(x) e = Det(w) }",
        f"(float[] q, int64[] j, float[] f) {{ q = {ORT}.BiasGelu(x, v) j = Shape(q) f = Det(w) }}",
    )
    spec(f"{test} h, n, unused = {node} y = Reshape(h, n)", x=(rows, 2), w=floats(2, 2), v=(2,), three=[3])


def loop(outputs, body, start="h", count="n", carried="float[] s", condition="on"):
    signature = f"(int64 i, bool c, {carried}) => (bool d, {outputs})"
    return f"Loop<body = b {signature} {{ d = Identity(c) {body} }}>({count}, {condition}, {start})"


STEP = "r = Gather(x, i) m = MatMul(s, w) u = Add(m, r) t = Tanh(u)"
LOOPED = {"x": (3, 2), "w": (2, 2), "h": (2,), "on": True}
ROWS = "z = Shape<end=1>(ones) k = Squeeze(z) n = Sub(k, fewer)"
spec(f"y = {loop('float[] t', STEP)}", n=3, **LOOPED)
spec(f"y = {loop('float[] t', STEP, condition=chr(34) * 2)}", 13, n=2, **LOOPED)
for fewer in (0, 2, 3):  # With 3, it makes no trip.
    spec(f"{ROWS} y = {loop('float[] t', STEP)}", fewer=fewer, **LOOPED)
spec(f"{ROWS} l, e = {loop('float[] t, float[] o', STEP + ' o = Mish(t)')} y = Mul(e, l)", fewer=1, **LOOPED)
for join in ["axis=0", "axis=1, new_axis=1"]:
    node = loop(
        "seq(float[]) g, float[] t", f"{STEP} g = SequenceInsert(f, t)", "none, h", carried="seq(float[]) f, float[] s"
    )
    spec(f"{ROWS} none = SequenceEmpty() e, l = {node} y = ConcatFromSequence<{join}>(e)", fewer=0, **LOOPED)
node = loop("float[] t", "r = SequenceAt(rows, i) u = Mul(s, r) t = Sin(u)")
spec(f"rows = SplitToSequence<keepdims=0>(x) y = {node}", n=3, x=(3, 2), h=(2,), on=True)
node = loop("float[] t", "r = SequenceAt(rows, i) m = MatMul(r, w) t = Add(s, m)")
nodes = f"rows = SplitToSequence<keepdims=0, axis=1>(ones, one) n = SequenceLength(rows) h = Sin(v) l = {node}"
spec(f"{nodes} y = Mul(l, x)", x=(2, 2, 2), v=(2, 2), w=(2, 2), one=1, on=True)
INNER = """Loop<body = e (int64 j, bool f, float[] v) => (bool g, float[] o) { g = Identity(f) odd = Equal(j, one)
    o = If<then_branch = a () => (float[] p) { p = MatMul(v, w) },
           else_branch = b () => (float[] q) { q = Sin(v) }>(odd)
    }>(i, on, s)"""
spec(f"y = {loop('float[] t', f'l = {INNER} r = Gather(x, i) t = Add(l, r)')}", n=3, one=1, **LOOPED)


def build(nodes, opset, operands):
    """Return the model with its parameters as inputs, the same with initializers, their values, and the feed."""
    parameters, constants = {}, {}
    for seed, (name, value) in enumerate(operands.items()):
        if isinstance(value, tuple | Parameter):
            parameters[name] = floats(*value, seed=seed + 7) if isinstance(value, tuple) else np.array(value)
        else:
            constants[name] = value
    inputs, feed = "", {}
    if "x" in parameters:
        parameters["x0"] = parameters.pop("x")
        feed["ones"] = np.ones_like(parameters["x0"])
        axes = ",".join(f"n{axis}" for axis in range(feed["ones"].ndim))
        # Reshaping to the input's shape hides the parameter's own sizes.
        inputs, nodes = f"float[{axes}] ones", f"sizes = Shape(ones) x = Reshape(x0, sizes) {nodes}"
    model = parse(
        f"({inputs}) => (float[] y) {{ {nodes} }}", opset, domains=[ORT] * (ORT in nodes), **constants, **parameters
    )
    free = onnx.ModelProto()
    free.CopyFrom(model)
    free.graph.input.extend(onnx.helper.make_tensor_value_info(name, 1, a.shape) for name, a in parameters.items())
    return free, model, parameters, feed


@pytest.mark.parametrize(("nodes", "opset", "operands"), SPECS)
def test_gradient_matches_central_differences(nodes, opset, operands):
    free, model, parameters, feed = build(nodes, opset, operands)
    reference, seeded = session(free), "Dropout" in nodes

    def output(values):
        return (session(free) if seeded else reference).run(None, feed | values)[0].astype(np.float64)

    y = output(parameters)
    target = floats(*y.shape, seed=99)
    result = tracefold.optimize(
        model, train=True, optimizer="none", trainable=list(parameters), keep_tied="*", verify=False
    )
    for optimized in (False, True):
        step = session(result.step, optimized=optimized)
        names = [info.name for info in step.get_outputs()]
        got = dict(zip(names, step.run(None, feed | result.state | {"target": target}), strict=True))
        assert got["loss"] == pytest.approx(np.mean((y - target) ** 2), rel=1e-4)
        for name, value in parameters.items():
            want = np.zeros(value.shape)
            for index in np.ndindex(value.shape):
                nudge = np.zeros_like(value)
                nudge[index] = 2**-10
                up, down = (output(parameters | {name: np.asarray(value + sign * nudge)}) for sign in (1, -1))
                want[index] = np.mean(2 * (y - target) * (up - down)) * 2**9
            assert got[f"{name}.grad"].shape == value.shape
            np.testing.assert_allclose(
                got[f"{name}.grad"], want, atol=3e-3 * max(np.abs(want).max(), 0.05), err_msg=name
            )


@pytest.mark.parametrize("axes", ["batch,seq,1", "?,?,1", "other,?,?"])
@pytest.mark.parametrize("shapes", [((2, 3), (2, 3)), ((1, 3), (2, 1)), ((2, 1), (1, 1)), ((1, 3), (0, 3))])
def test_broadcasts_that_only_the_run_reveals_are_summed_over_constant_axes(axes, shapes):
    """Compilers such as OpenVINO refuse a reduction over computed axes."""
    graph = f"(float[batch,seq,4] x, float[{axes}] mask) => (float[?,?,4] y) {{ k = Mul(x, w) y = Add(k, mask) }}"
    result = tracefold.optimize(parse(graph, w=(4,)), train=True, optimizer="none", trainable="w", verify=False)
    constants = {tensor.name for tensor in result.step.graph.initializer}
    for node in result.step.graph.node:
        if node.op_type.startswith("Reduce"):
            assert constants.issuperset(node.input[1:])
    x, mask = floats(*shapes[0], 4), floats(*shapes[1], 1, seed=1)
    y = x * result.state["w"] + mask
    [got] = session(result.step).run(["w.grad"], {"x": x, "mask": mask, "target": np.zeros_like(y), **result.state})
    np.testing.assert_allclose(got, (2 * y * x).sum((0, 1)) / max(y.size, 1), rtol=1e-5)


def test_a_step_has_no_kernel_of_a_dynamic_size():
    """OpenVINO refuses one. The backward Conv that is left has the forward one's weight as its kernel."""
    graph = "(float[N,2,16,16] x) => (float[] y) { c = Conv<group=2>(x, w) y = Conv<strides=[7,7]>(c, v) }"
    result = tracefold.optimize(parse(graph, w=(2, 1, 2, 2), v=(1, 2, 8, 8)), train=True, verify=False)
    kernels = [node.input[1] for node in result.step.graph.node if node.op_type.startswith("Conv")]
    assert kernels == ["w", "v", "v"]


def test_the_scans_of_a_step_read_no_outer_values_but_constants():
    """OpenVINO refuses those that do."""
    graph = "(float[T,N,2] x) => (float[] y) { y = GRU<hidden_size=2>(x, w, r) }"
    step = tracefold.optimize(parse(graph, w=(1, 6, 2), r=(1, 6, 2)), train=True, verify=False).step.graph
    outer = {*(info.name for info in step.input), *(name for node in step.node for name in node.output)}
    bodies = [attribute.g for node in step.node for attribute in node.attribute if attribute.name == "body"]
    assert len(bodies) == 2
    assert outer.isdisjoint(name for body in bodies for node in body.node for name in node.input)


def test_the_table_covers_every_rule():
    covered = {rule_name(node) for case in SPECS for node in nodes_of(build(*case.values)[1].graph)}
    no_kernel_yet = {"Expm1", "Log1p"}
    quantized = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", f"{ORT}.MatMulNBits"}
    covered |= quantized  # These are not differences of the loss. The tests of LoRA compare them with a float model's.
    assert {*RULES, *NODE_RULES, *LOWERINGS} - covered - no_kernel_yet == {"CastLike"}  # It folds to Cast first.


@pytest.mark.parametrize("rows", [5, 500])
def test_embedding_gradient_loses_no_repeated_index_on_two_threads(rows):
    model = parse("(int64[N] ids) => (float[N,16] y) { y = Gather(table, ids) }", table=(rows, 16))
    result = tracefold.optimize(model, train=True, optimizer="none", verify=False)
    ids, target = np.random.default_rng(0).integers(0, 5, 8192), floats(8192, 16) + 3
    table = result.state["table"]
    want = np.zeros((rows, 16))
    np.add.at(want, ids, 2 * (table[ids] - target.astype(np.float64)) / target.size)
    step = session(result.step, optimized=True, threads=2)
    for _ in range(10):
        np.testing.assert_allclose(
            step.run(["table.grad"], {"ids": ids, "target": target, "table": table})[0], want, rtol=1e-4
        )
