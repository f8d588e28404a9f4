"""Random trials of the ops whose sizes take arithmetic, beyond what the onnx package's tests reach."""

import numpy as np

from shape_trials import written

LARGEST = 2**63 - 1


def size(rng):
    return rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7, 10])


def shape(rng, rank):
    return tuple(size(rng) for _ in range(rank))


def integers(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def int64(values):
    return np.array(values, np.int64)


def window_attributes(rng, kernel):
    count = len(kernel)
    attributes = [f"kernel_shape={kernel}", f"strides={integers(rng, count, 1, 3)}"]
    if rng.random() < 0.4:
        attributes.append(f"dilations={integers(rng, count, 1, 3)}")
    if rng.random() < 0.6:
        attributes.append(f"pads={[rng.randrange(k) for k in kernel * 2]}")
    else:
        attributes.append(f'auto_pad="{rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}"')
    return ", ".join(attributes)


def pool(rng):
    kernel = integers(rng, rng.randint(1, 2), 1, 4)
    op, attributes = rng.choice(["MaxPool", "AveragePool", "LpPool"]), window_attributes(rng, kernel)
    text = f"y = {op}<{attributes}, ceil_mode={rng.randint(0, 1)}>(x)"
    return written(text, rng.choice([12, 19, 22]), x=(size(rng), 2, *shape(rng, len(kernel))))


def convolution(rng):
    kernel, group = integers(rng, rng.randint(1, 2), 1, 4), rng.randint(1, 2)
    text = f"y = Conv<{window_attributes(rng, kernel)}, group={group}>(x, w)"
    return written(text, x=(size(rng), 2 * group, *shape(rng, len(kernel))), w=(4, 2, *kernel))


def transposed_convolution(rng):
    kernel = integers(rng, rng.randint(1, 2), 1, 4)
    extra = rng.choice(["group=1", "group=2", f"output_padding={integers(rng, len(kernel), 0, 2)}"])
    text = f"y = ConvTranspose<{window_attributes(rng, kernel)}, {extra}>(x, w)"
    return written(text, x=(size(rng), 2, *shape(rng, len(kernel))), w=(2, 3, *kernel))


def resize(rng):
    scales = np.float32([1, 1, *rng.choices([0.1, 0.3, 0.5, 0.7, 1, 1.1, 1.5, 2, 3], k=2)])
    x = (size(rng), 1, *shape(rng, 2))
    policy = rng.choice(["stretch", "not_larger", "not_smaller"])
    by_sizes = f'y = Resize<axes=[-1, 2], keep_aspect_ratio_policy="{policy}">(x, , , s)'
    cropped = 'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, r, s)'
    return rng.choice(
        [
            written("y = Resize(x, , s)", x=x, s=scales),
            written("y = Resize(x, s)", 10, x=x, s=scales),
            written("y = Upsample(x, s)", 9, x=x, s=scales),
            written(cropped, x=x, r=np.float32([0, 0, 0.2, 0, 1, 1, 0.7, 1]), s=scales),
            written(by_sizes, x=x, s=int64(shape(rng, 2))),
        ]
    )


def einsum(rng):
    """Any axis may be 1, to be broadcast."""
    sizes = {letter: size(rng) for letter in "abcB"}
    batch, terms, operands = shape(rng, rng.randint(0, 2)), [], {}
    dots = rng.choice(["", "..."])
    for index in range(rng.randint(1, 3)):
        letters = rng.choices("abcB", k=rng.randint(0, 3))
        axes, place = [sizes[letter] for letter in letters], rng.randint(0, len(letters))
        if dots and rng.random() < 0.8:
            letters.insert(place, dots)
            axes[place:place] = batch[rng.random() < 0.2 :]
        terms.append("".join(letters))
        operands[f"x{index}"] = tuple(1 if rng.random() < 0.25 else axis for axis in axes)
    equation = ", ".join(terms)
    if rng.random() < 0.7:
        used = sorted(set(equation) & sizes.keys())
        kept = rng.sample(used, rng.randint(0, len(used)))
        kept.insert(rng.randint(0, len(kept)), dots)
        equation += "->" + "".join(kept)
    return written(f'y = Einsum<equation="{equation}">({", ".join(operands)})', **operands)


def slice_(rng):
    start, end = rng.choices([*range(-6, 7), LARGEST, -LARGEST, 2**31 - 1], k=2)
    step = rng.choice([1, 1, 2, 3, -1, -1, -2])
    return written("y = Slice(x, a, b, c, d)", x=shape(rng, 2), a=[start], b=[end], c=[-1], d=[step])


def pad(rng):
    mode = rng.choice(["constant", "edge", "reflect", "wrap"])
    return written(f'y = Pad<mode="{mode}">(x, p)', x=shape(rng, 2), p=integers(rng, 4, -2, 3))


def range_(rng):
    dtype, unit = rng.choice([(np.int64, 1), (np.int32, 1), (np.float32, 0.1), (np.float32, 0.7), (np.float64, 0.1)])
    start, end, step = (dtype(unit * value) for value in (rng.randint(-3, 3), rng.randint(-9, 30), rng.randint(-2, 3)))
    return written("y = Range(a, b, c)", a=start, b=end, c=step)


def concat(rng):
    """onnxruntime lets an empty input have any sizes."""
    common, axis = shape(rng, rng.randint(1, 3)), rng.choice([0, -1])
    operands = {}
    for index in range(rng.randint(2, 3)):
        sizes = [size(rng) if rng.random() < 0.2 else other for other in common]
        sizes[axis] = rng.choice([0, 1, 2])
        operands[f"x{index}"] = tuple(sizes)
    return written(f"y = Concat<axis={axis}>({', '.join(operands)})", **operands)


def split(rng):
    count = rng.randint(1, 4)
    outputs = ", ".join(f"y{index}" for index in range(count))
    if rng.random() < 0.5:
        return written(f"{outputs} = Split(x)", 13, x=shape(rng, 2))
    return written(f"{outputs} = Split<num_outputs={count}>(x)", x=shape(rng, 2))


def reduction(rng):
    op = rng.choice(["ReduceSum", "ReduceMax", "ReduceMean", "ReduceProd", "ReduceL2", "ReduceLogSumExp"])
    keep = rng.randint(0, 1)
    if rng.random() < 0.3:
        return written(f"y = ArgMax<keepdims={keep}, axis={rng.randint(-2, 1)}>(x)", x=shape(rng, 2))
    text = f"y = {op}<keepdims={keep}, noop_with_empty_axes={rng.randint(0, 1)}>(x, a)"
    return written(text, x=shape(rng, 3), a=int64(rng.sample(range(-3, 3), rng.randint(0, 2))))


def matrix_product(rng):
    a, b = ([rng.choice([0, 1, 1, 2, 2, 2]) for _ in range(rng.randint(1, 4))] for _ in range(2))
    return written("y = MatMul(a, b)", a=tuple(a), b=tuple(b))


def size_arithmetic(rng):
    """Compute with the sizes of two inputs, and use the results as sizes again."""
    lines = ["s = Shape(x) t = Shape(u) v0 = Gather(s, zero) v1 = Gather(s, one) v2 = Gather(t, zero)"]
    lines.append("v3 = Gather(t, one) v4 = Identity(k) v5 = Identity(one)")
    count = 6 + rng.randint(0, 3)
    for index in range(6, count):
        op = rng.choice(["Add", "Sub", "Mul", "Min", "Max", "Div", "Mod"])
        divisor = "three" if op in ("Div", "Mod") else f"v{rng.randrange(index)}"
        lines.append(f"v{index} = {op}(v{rng.randrange(index)}, {divisor})")
    a, b = f"v{count - 1 - rng.randrange(6)}", f"v{rng.randrange(count)}"
    lines.append(f"pair = Concat<axis=0>({a}, {b})")
    uses = [
        "y = Reshape(x, pair)",
        "y = Reshape<allowzero=1>(x, pair)",
        f"r = {rng.choice(['Flatten<axis=0>(x)', 'Flatten<axis=2>(x)', 'Unsqueeze(x, one)'])} y = Reshape(r, pair)",
        f"n = Neg(one) target = Concat<axis=0>({a}, n) y = Reshape(x, target) z = MatMul(y, u)",
        "y = Expand(x, pair) z = Add(y, u)",
        "y = Tile(x, pair)",
        "y = ConstantOfShape(pair) z = MatMul(y, u)",
        f"y = Slice(x, {a}, {b}) z = Add(y, u)",
        f"p = Squeeze({a}) q = Squeeze({b}) step = Squeeze(k) y = Range(p, q, step)",
        f"c = {rng.choice(['Less', 'Equal', 'GreaterOrEqual'])}({a}, {b}) y = Where(c, {a}, {b})",
        "y = Add(x, u) z = Transpose(x) w = MatMul(y, z) again = Shape(u)",
        "y = Concat<axis=1>(x, u) z = Add(y, y) again = Shape(u)",
    ]
    x, u = (tuple(rng.choices([0, 1, 2, 2, 4], k=2)) for _ in range(2))
    text = " ".join([*lines, rng.choice(uses)])
    return written(text, x=x, u=u, zero=[0], one=[1], three=[3], k=[rng.choice([-2, -1, 2, 3])])


def untested_by_onnx():
    """Return trials of the ops that have no test in the onnx package, or none that takes only tensors."""
    boxes = np.float32([[0, 0, 0, 2, 2], [0, 1, 1, 3, 3]])
    return [
        written("y = RandomNormal<shape=[2, 3]>()"),
        written("y = RandomUniform<shape=[2, 3]>()"),
        written("y = RandomNormalLike(x)", x=(2, 3)),
        written("y = RandomUniformLike(x)", x=(2, 3)),
        written("y = Multinomial<sample_size=4>(x)", x=(2, 3)),
        written("y = GlobalLpPool(x)", x=(2, 3, 4, 5)),
        written("y = MaxRoiPool<pooled_shape=[2, 3]>(x, r)", x=(1, 4, 5, 6), r=boxes),
        written("s = SplitToSequence(x) y = SequenceLength(s)", x=(2, 3)),
        written("s = SplitToSequence(x) y = SequenceAt(s, i)", x=(2, 3), i=0),
        written("s = SequenceConstruct(x, u) y = ConcatFromSequence<axis=0>(s)", x=(2, 3), u=(4, 3)),
        written("o = Optional(x) y = OptionalHasElement(o) z = OptionalGetElement(o)", x=(2, 3)),
    ]


MAKERS = [
    pool,
    convolution,
    transposed_convolution,
    resize,
    einsum,
    slice_,
    pad,
    range_,
    concat,
    split,
    reduction,
    matrix_product,
    size_arithmetic,
]
