"""The rewrite rules, one file for each family, and the sets that they are gathered in."""

from tracefold.rewrite.rule import RuleSet
from tracefold.rules import (
    activations,
    attention,
    branches,
    casts,
    composites,
    constants,
    convolution,
    dead_code,
    elementwise,
    fills,
    functions,
    generation,
    linear,
    noops,
    recurrent,
    reductions,
    rotary,
    scales,
    sequences,
    sharing,
    sizes,
    slices,
    static_sizes,
    transposes,
    views,
)

# These hold for every op.
GENERAL_RULES = RuleSet.of_modules(functions, dead_code, static_sizes, constants, sharing)
# These remove nodes, or move less data.
SIMPLIFYING_RULES = RuleSet.of_modules(
    noops, branches, sequences, sizes, views, transposes, slices, casts, fills, elementwise, reductions, recurrent
)
# These make one node of several.
FUSING_RULES = RuleSet.of_modules(linear, convolution, scales, composites, activations)
ATTENTION_RULES = RuleSet.of_modules(attention, rotary)

STANDARD_RULES = GENERAL_RULES + SIMPLIFYING_RULES + FUSING_RULES + ATTENTION_RULES
# These pay only where tokens are generated, and merge layers that training would want apart.
GENERATION_RULES = RuleSet.of_modules(generation)

# Parts of those, for passes that need a simpler graph to work on.
CONTROL_FLOW_RULES = RuleSet.of_modules(dead_code, branches, sequences)
STATIC_SIZE_RULES = RuleSet.of_modules(static_sizes, constants)
CONSTANT_RULES = RuleSet.of_modules(dead_code, constants)
