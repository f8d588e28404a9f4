"""The passes that clean up an export, one file for each job."""

from tracefold.passes.contract import Pass

EDITS: list[Pass] = []  # These run first, in this order.
CONVERSIONS: list[Pass] = []  # These run after folding.
FINISHING: list[Pass] = []  # These run last.
