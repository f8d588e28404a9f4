"""Tensors that record a graph and compute nothing until asked. A constant that changes becomes an input."""

from tracefold.lazy.ops import op
from tracefold.lazy.running import cache, no_promotion, using
from tracefold.lazy.tensor import Tensor, compute

__all__ = ["Tensor", "cache", "compute", "no_promotion", "op", "using"]
