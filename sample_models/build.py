"""Builds the sample models.

Usage: python sample_models/build.py [FOLDER]
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnx

UPDATE_STEPS = 6


def parse(graph: str, constants: Mapping[str, npt.ArrayLike]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items())
    return model


def spread(seed: int, scale: float, *shape: int) -> npt.NDArray[np.float32]:
    """Return scattered values from -scale to scale that are the same on every machine."""
    index = np.arange(np.prod(shape), dtype=np.int64) + 1000 * seed
    return (((index * index * 7919 + index * 104729) % 2003 / 1001 - 1) * scale).astype(np.float32).reshape(shape)


def shared_bias() -> onnx.ModelProto:
    """Eight convolutions, each pair of which shares one bias."""
    constants: dict[str, npt.ArrayLike] = {"flat_shape": np.array([-1, 320], np.int64)}
    nodes, source, channels = [], "image", 1
    for layer in range(8):
        width, weight, bias = 2 + layer // 2, f"conv{layer}.weight", f"bias{layer // 2}"
        constants[weight] = spread(layer, (3 * channels) ** -0.5, width, channels, 3, 3)
        constants.setdefault(bias, spread(10 + layer, 0.1, width))
        nodes.append(f'[conv{layer}] h{layer} = Conv <pads = [1, 1, 1, 1]> ({source}, "{weight}", {bias})')
        source, channels = f"h{layer}", width
    nodes.append("[flatten] prediction = Reshape (h7, flat_shape)")
    interface = "(float[batch, 1, 8, 8] image) => (float[batch, 320] prediction)"
    return parse(f"shared_bias {interface} {{ {' '.join(nodes)} }}", constants)


def update_step(step: int) -> onnx.ModelProto:
    """One step of gradient descent on a least-squares problem, with a step size that decays."""
    graph = """update (float[8, 1] w) => (float[8, 1] w_next) {
        guess = MatMul (x, w)
        error = Sub (guess, y)
        x_t = Transpose (x)
        gradient = MatMul (x_t, error)
        change = Mul (gradient, lr)
        w_next = Sub (w, change)
    }"""
    return parse(graph, {"x": spread(1, 0.5, 16, 8), "y": spread(2, 1, 16, 1), "lr": np.float32(0.1 * 0.9**step)})


def fixed_point() -> onnx.ModelProto:
    """Multiplies by 0.7071 in Q15. The rounding term is a fill: a scalar under `fuse`, 256 KiB under `pool`."""
    graph = """fixed_point (int32[256, 256] x) => (int32[256, 256] y) {
        product = Mul (x, factor)
        rounding = ConstantOfShape <value = int32[1] {16384}> (shape)
        rounded = Add (product, rounding)
        y = Div (rounded, one)
    }"""
    return parse(graph, {"factor": np.int32(23170), "one": np.int32(32768), "shape": np.array([256, 256], np.int64)})


def five_classes() -> onnx.ModelProto:
    """A classifier as they are often published: for one image at a time, and with a Softmax. It is not trained."""
    graph = """five_classes (float[1, 1, 8, 8] image) => (float[1, 5] probabilities) {
        first = Conv <pads = [1, 1, 1, 1]> (image, "conv1.weight", "conv1.bias")
        first_active = Relu (first)
        second = Conv <pads = [1, 1, 1, 1]> (first_active, "conv2.weight", "conv2.bias")
        second_active = Relu (second)
        pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (second_active)
        features = Reshape (pooled, flat_shape)
        scores = Gemm <transB = 1> (features, "classifier.weight", "classifier.bias")
        probabilities = Softmax (scores)
    }"""
    constants: dict[str, npt.ArrayLike] = {"flat_shape": np.array([1, 512], np.int64)}
    for seed, (name, shape) in enumerate(
        {"conv1": (16, 1, 3, 3), "conv2": (32, 16, 3, 3), "classifier": (5, 512)}.items()
    ):
        constants[f"{name}.weight"] = spread(seed, (6 / np.prod(shape[1:])) ** 0.5, *shape)
        constants[f"{name}.bias"] = spread(10 + seed, 0.1, shape[0])
    return parse(graph, constants)


def samples() -> dict[str, onnx.ModelProto]:
    steps = {f"update_{step}.onnx": update_step(step) for step in range(UPDATE_STEPS)}
    return {f"{build.__name__}.onnx": build() for build in (shared_bias, fixed_point, five_classes)} | steps


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in samples().items():
        onnx.save(model, folder / name)
