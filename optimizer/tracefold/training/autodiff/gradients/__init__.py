"""The gradient rules, one file for each family."""

from tracefold.training.autodiff.gradients import (
    activations,
    convolution,
    elementwise,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    quantized,
    recurrent,
    reductions,
    resize,
    scan,
    unary,
)

__all__ = [
    "activations",
    "convolution",
    "elementwise",
    "indexing",
    "layout",
    "normalization",
    "pooling",
    "products",
    "quantized",
    "recurrent",
    "reductions",
    "resize",
    "scan",
    "unary",
]
