"""Pools, convolutions and Resize over a seeded grid of attributes, with static and dynamic sizes.

Whatever onnxruntime runs must give a step that loads, with onnxruntime's optimizations too, and has the slope of
what onnxruntime computes, also where that differs from the standard or from its own shape inference.
"""

import numpy as np
import pytest

import tracefold
from support import floats, parse, session

OPS = ["MaxPool", "AveragePool", "LpPool", "Conv", "ConvTranspose", "Resize"]
NUDGE = 2**-9


def resize_node(rng, sizes):
    mode = rng.choice(["nearest", "linear", "cubic"] if len(sizes) == 2 else ["nearest"])
    place = rng.choice(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"])
    scales = [1, 1, *rng.choice([0.7, 0.9, 1, 1.05, 1.3, 2.1, 0.5], len(sizes))]
    return f'Resize<mode="{mode}", coordinate_transformation_mode="{place}">(h, "", scales)', {"scales": scales}


def window_node(op, rng, sizes):
    def draw(low, high):
        return rng.integers(low, high, len(sizes))

    kernel, strides = draw(1, 4), draw(1, 4)
    settings = {"kernel_shape": kernel, "strides": strides}
    if rng.random() < 0.4:
        settings["dilations"] = draw(1, 3)
    if rng.random() < 0.4:
        settings["auto_pad"] = f'"{rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
    else:
        settings["pads"] = np.concatenate([draw(0, kernel), draw(0, kernel)])
    if "Pool" in op:
        settings["ceil_mode"] = rng.integers(2)
    else:
        settings["group"] = rng.integers(1, 3)
    if op == "AveragePool":
        settings["count_include_pad"] = rng.integers(2)
    if op == "LpPool":
        settings["p"] = rng.integers(1, 4)
    if op == "ConvTranspose" and rng.random() < 0.4:
        settings["output_padding"] = draw(0, strides)
    if op == "ConvTranspose" and rng.random() < 0.4:
        settings["output_shape"] = draw(1, sizes * strides + kernel)
    text = ", ".join(f"{name}={v.tolist() if isinstance(v, np.ndarray) else v}" for name, v in settings.items())
    if "Pool" in op:
        return f"{op}<{text}>(h)", {}
    return f"{op}<{text}>(h, w)", {"w": (2, 2 // settings["group"], *kernel)}


def check(node, shape, constants, opset, dynamic):
    """Return False if onnxruntime does not run the node."""
    axes = ["N", 2, *(f"n{axis}" if dynamic else size for axis, size in enumerate(shape[2:]))]
    graph = f"(float[{','.join(map(str, axes))}] x) => (float[] y) {{ h = Add(x, shift) p = {node} y = Sin(p) }}"
    if dynamic:  # A parameter of the input's shape would give its sizes away.
        graph = graph.replace("h = Add(x, shift)", "n = Shape(x) r = Reshape(shift, n) h = Add(x, r)")
    # Values that lie well apart keep a nudge from changing which is largest.
    feed = {"x": (np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape) / 32 - 1.01).astype("f")}
    constants = constants | {"shift": np.zeros(shape, "f")}

    def output(**changed):
        return session(parse(graph, opset, **(constants | changed))).run(None, feed)[0].astype(float)

    try:
        y = output()
    except Exception:  # onnxruntime's exceptions share no base class.
        return False
    if not y.size or not np.isfinite(y).all():
        return False
    trainable = [name for name in ("shift", "w") if name in constants]
    model = parse(graph, opset, **constants)
    result = tracefold.optimize(model, train=True, optimizer="none", trainable=trainable, verify=False)
    target = floats(*y.shape, seed=1)
    for optimized in (False, True):
        loss, *gradients = session(result.step, optimized).run(None, feed | result.state | {"target": target})
        assert loss == pytest.approx(np.mean((y - target) ** 2), rel=1e-4), node
        for (name, value), gradient in zip(result.state.items(), gradients, strict=True):
            direction = floats(*value.shape, seed=2).clip(-2, 2)
            up, down = (output(**{name: value + sign * NUDGE * direction}) for sign in (1, -1))
            terms = (y - target) * (up - down) / NUDGE
            assert np.sum(gradient * direction) == pytest.approx(terms.mean(), abs=5e-3 * np.abs(terms).mean()), node
    return True


def check_drawn(op, seed):
    rng = np.random.default_rng([OPS.index(op), seed])
    sizes = rng.choice([1, 2, 3, 4, 5, 6, 7, 10], rng.choice([1, 2, 2, 3]))
    node, constants = resize_node(rng, sizes) if op == "Resize" else window_node(op, rng, sizes)
    return check(node, (2, 2, *sizes), constants, opset=rng.choice([19, 22]), dynamic=rng.random() < 0.3)


@pytest.mark.parametrize("op", OPS)
def test_drawn_attributes(op):
    assert sum(check_drawn(op, seed) for seed in range(40)) >= 15


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_many_more_drawn_attributes(op):
    assert sum(check_drawn(op, seed) for seed in range(40, 600)) >= 200


@pytest.mark.parametrize(
    ("node", "sizes", "constants"),
    [
        ('Resize<mode="linear">(h, "", s)', (10, 10), {"s": [1, 1, 0.7, 0.7]}),
        ("AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(h)", (5, 5), {}),
        ("MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(h)", (5, 5), {}),
        ('MaxPool<kernel_shape=[2,2], dilations=[2,2], auto_pad="SAME_UPPER">(h)', (6, 5), {}),
        ('AveragePool<kernel_shape=[3,2], dilations=[2,2], auto_pad="SAME_LOWER">(h)', (6, 5), {}),
        ("ConvTranspose<output_shape=[3,3]>(h, w)", (4, 4), {"w": (2, 2, 3, 3)}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_sizes_that_onnxruntime_infers_wrongly_on_loading(node, sizes, constants, dynamic):
    assert check(node, (2, 2, *sizes), constants, 19, dynamic)
