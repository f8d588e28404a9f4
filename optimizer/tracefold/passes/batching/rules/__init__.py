"""The batch rules, one file for each family. Importing a file registers its rules."""

from tracefold.passes.batching.registry import RULES
from tracefold.passes.batching.rules import along_axes, elementwise, indexing, layers, layout, products

__all__ = ["RULES", "along_axes", "elementwise", "indexing", "layers", "layout", "products"]
