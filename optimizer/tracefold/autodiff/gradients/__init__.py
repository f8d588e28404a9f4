"""The gradient rules, one file for each family. Importing a file registers its rules."""

from tracefold.autodiff.gradients import (  # noqa: F401
    activations,
    branches,
    convolution,
    elementwise,
    fused,
    fused_attention,
    indexing,
    layout,
    loop,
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
