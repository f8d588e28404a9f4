"""Output shapes of the ops that shape arithmetic passes through, one file for each family."""

from tracefold.shapes.rules import elementwise, joins, linear, sizes, slices, views, windows
from tracefold.shapes.rules.table import RULES

# Importing a family enters its rules in `RULES`.
__all__ = ["RULES", "elementwise", "joins", "linear", "sizes", "slices", "views", "windows"]
