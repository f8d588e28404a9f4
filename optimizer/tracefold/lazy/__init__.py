"""Tensors that record a graph and compute nothing until asked. A constant that changes becomes an input."""

from tracefold.lazy.tensor import Tensor, cache, compute, no_promotion, op

__all__ = ["Tensor", "cache", "compute", "no_promotion", "op"]
