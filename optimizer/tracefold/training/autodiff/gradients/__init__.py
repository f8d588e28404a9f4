"""The gradient rules, one file for each family."""

from tracefold.training.autodiff.gradients import (
    activations,
    convolution,
    elementwise,
    indexing,
    layout,
    normalization,
    products,
    recurrent,
    reductions,
    resize,
)

__all__ = [
    "activations",
    "convolution",
    "elementwise",
    "indexing",
    "layout",
    "normalization",
    "products",
    "recurrent",
    "reductions",
    "resize",
]
