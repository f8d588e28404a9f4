"""The rewrite rules, one file for each family. A node tries its rules in the order of these imports."""

# isort: off
from tracefold.passes.rewrite import RULES
from tracefold.passes.rules import noops, branches, sequences, sizes, views, transposes, slices, casts, fills
from tracefold.passes.rules import elementwise, linear, convolution, composites

__all__ = [
    "RULES",
    "branches",
    "casts",
    "composites",
    "convolution",
    "elementwise",
    "fills",
    "linear",
    "noops",
    "sequences",
    "sizes",
    "slices",
    "transposes",
    "views",
]
