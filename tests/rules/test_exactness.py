"""Results that a rewrite could change in the last bit, or by underflow."""

import numpy as np
import pytest

import tracefold
from support import counts, entry, floats, folded, ops, parse, run
from tracefold.ir import traits

TYPES = {"float": np.float32, "double": np.float64, "int64": np.int64, "int32": np.int32}
ATTRIBUTES = {"Mod": "<fmod=1>", "Cast": "<to=11>"}
UNARY = sorted(traits.UNARY - {"Expm1", "Log1p", "Not"})
BINARY = sorted(traits.BROADCASTING - {"And", "BitShift", "Or", "Where", "Xor"})


def awkward(dtype, shape):
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "i":
        return rng.integers(1, 2 ** (np.iinfo(dtype).bits // 3), shape, dtype)
    limits, array = np.finfo(dtype), rng.standard_normal(shape).astype(dtype)
    special = [np.nan, np.inf, -np.inf, 0.0, -0.0, limits.max, limits.smallest_subnormal, -limits.tiny / 3]
    array.flat[:: array.size // 16] = np.array(special, dtype)
    return array


def same_bits(model, feed):
    """Check that folding keeps every bit but those of a NaN. Return false if onnxruntime cannot run the model."""
    try:
        [want] = run(model, feed)
    except Exception:
        return False
    [got] = run(tracefold.optimize(model, verify=False).model, feed)
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))
    return True


@pytest.mark.parametrize("op_type", BINARY)
def test_a_fill_as_an_operand_gives_the_same_bits(op_type):
    call, checked = op_type + ATTRIBUTES.get(op_type, ""), 0
    for name, dtype in TYPES.items():
        x = awkward(dtype, (37, 11))
        zeros = [-0.0] if op_type in ("Max", "Min") else []
        for number in (2, 3, *zeros):
            for operands in ("x, f", "f, x", "f, big", "big, f"):
                graph = f"({name}[N,T] x) => (y) {{ s = Shape(x) f = Expand(c, s) y = {call}({operands}) }}"
                checked += same_bits(parse(graph, c=dtype(number), big=x[3, 4]), {"x": x})
    assert checked


@pytest.mark.parametrize("name", TYPES)
def test_powers_keep_their_bits(name):
    dtype = TYPES[name]
    x, column = awkward(dtype, (37, 11)), np.full((37, 1), 3, dtype)
    graph = f"({name}[37,T] x) => (y) {{ s = Shape(x) f = Expand(c, s) y = Pow(x, f) }}"
    assert same_bits(parse(graph, c=column), {"x": x})
    for base in x[1]:
        assert same_bits(parse(graph.replace("x, f", "f, three"), c=base, three=dtype(3)), {"x": x})


@pytest.mark.parametrize("op_type", UNARY)
def test_an_element_gives_the_same_bits_wherever_it_is_moved(op_type):
    call, checked = op_type + ATTRIBUTES.get(op_type, ""), 0
    for name in ("float", "double", "int32"):
        x, interface = awkward(TYPES[name], (3, 5, 20)), f"({name}[N,T] x) => (y)"
        around = parse(interface + f"{{ a = Transpose(x) b = {call}(a) y = Transpose(b) }}", 24)
        checked += sum(same_bits(around, {"x": x[:, :, index]}) for index in range(6))
        for number in (*x[1, 1, :3], x.dtype.type(0)):
            fill = parse(interface + f"{{ s = Shape(x) f = Expand(c, s) y = {call}(f) }}", 24, c=number)
            checked += same_bits(fill, {"x": x[0]})
    assert checked


@pytest.mark.parametrize(
    "chain",
    [
        "a = Relu(x) y = Clip(a, low, high)",
        "a = Clip(x, low, high) y = Relu(a)",
        "a = Clip(x, zero) y = Clip(a, minus_zero, high)",
        "a = Clip(x, minus_zero) y = Relu(a)",
        "a = Relu(x) y = Clip(a, minus_zero)",
        "a = Relu(x) y = Clip(a, least, most)",
        "a = Clip(x, least) y = Clip(a, low, most)",
        'a = Clip(x, "", minus_zero) y = Relu(a)',
        "a = Clip(x, low, zero) y = Clip(a, low, minus_zero)",
        "a = Clip(x, low, minus_zero) y = Clip(a, low, zero)",
        "a = Clip(x, nan, high) y = Relu(a)",
    ],
)
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_merged_clips_give_the_same_bits(chain, name, dtype):
    limits = np.finfo(dtype)
    bounds = {"low": -1, "high": 1, "zero": 0, "minus_zero": -0.0, "nan": np.nan}
    bounds |= {"least": limits.min, "most": limits.max}
    model = parse(f"({name}[N] x) => ({name}[N] y) {{ {chain} }}", **{k: dtype(v) for k, v in bounds.items()})
    assert same_bits(model, {"x": awkward(dtype, 67)})


@pytest.mark.parametrize(
    ("middle", "left"),
    [
        ("t = Transpose(a) b = Transpose(t)", "Transpose*2"),
        ("t = Reshape(a, flat) s = Shape(t) b = Expand(t, s)", "Reshape Shape Expand"),
        ("b = Reshape(a, flat) unread = Shape(b)", "Reshape Shape"),
        ("e = Exp(k) b = Add(a, e)", "Exp Add"),
        ("e = Cast<to=10>(third) b = Add(a, e)", "Cast Add"),
        ("e = Cast<to=10>(half) b = Add(a, e)", "Add"),
        ("e = Unsqueeze(k, flat) b = Add(a, e)", "Add"),
    ],
)
def test_float16_nodes_go_only_if_a_float_output_does_not_show_it(middle, left):
    graph = f"(float16[N] x) => (float[?] y) {{ a = Mul(x, k) {middle} c = Mul(b, k) y = Cast<to=1>(c) }}"
    model = parse(graph, k=np.float16(1.7), flat=[-1], third=1 / 3, half=0.5)
    result = folded(model, [{"x": floats(500).astype(np.float16)}])
    assert ops(result.model) == counts(left) + counts("Mul*2 Cast")


def test_rounding_rules_do_not_apply_before_a_quantizer_or_to_integers():
    graph = """(float[N,4] x) => (float[?,?] y) { a = MatMul(x, w) s = Add(a, b)
        q = QuantizeLinear(s, step) y = DequantizeLinear(q, step) }"""
    assert entry(folded(parse(graph, w=(4, 3), b=(3,), step=0.1)))["rules"] == {}
    graph = "(int64[N,2] x) => (int64[?,?] y) { a = MatMul(x, w) y = Add(a, b) }"
    assert entry(folded(parse(graph, w=[[1, 2], [3, 4]], b=[5, 6])))["rules"] == {}


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("float", np.float32)])
@pytest.mark.parametrize("layer", ["Conv", "ConvTranspose", "Gemm", "Gemm<transB=1>"])
@pytest.mark.parametrize(
    ("channel", "bias", "fuses"),
    [
        ([8, 4], 1, True),
        ([8, 0.3], 0.3, True),  # The weights of its channel make up for what is denormal.
        ([0.01, 0.013], 0, False),
        ([0.01, 0.013], 60, False),  # A bias does not, as the inputs may be large.
        ([1e-9, 1e-9], 0, False),
        ([8, 1e-9], 0, False),
        ([0, 0], 0.013, False),
    ],
)
def test_a_scale_is_not_fused_where_a_channel_would_underflow(name, dtype, layer, channel, bias, fuses):
    """The second of two channels is scaled down to `channel` and `bias`, in units of the least normal number."""
    limits = np.finfo(dtype)
    scale = np.array([1, limits.tiny / 2**10 if dtype == np.float16 else limits.tiny], dtype)
    unit = float(limits.tiny) / float(scale[1])
    channel = [max(w * unit, float(limits.tiny)) if w else 0 for w in channel]
    weight = np.array([[1, 1], channel], dtype)
    weight = weight if layer in ("Conv", "Gemm<transB=1>") else weight.T
    shape = [1, 2]
    if "Conv" in layer:
        weight, scale, shape = weight[..., None], scale[:, None], [1, 2, 3]
    graph = f"({name}{shape} x) => ({name}{shape} y) {{ a = {layer}(x, w, b) y = Mul(a, k) }}"
    model = parse(graph, w=weight, b=np.array([1, bias * unit], dtype), k=scale)
    assert ("Mul" not in ops(tracefold.optimize(model, verify=False).model)) == fuses


@pytest.mark.parametrize("reduction", ["ReduceSum", "ReduceMax"])
def test_a_flag_that_is_neither_0_nor_1_keeps_the_meaning_it_has_in_onnxruntime(reduction):
    for flag in ("noop_with_empty_axes", "keepdims"):
        graph = f"(float[3,2] x) => (float[] y, int64[?] s) {{ y = {reduction}<{flag}=2>(x) s = Shape(y) }}"
        assert ops(folded(parse(graph)).model) == counts(f"{reduction} Shape")
