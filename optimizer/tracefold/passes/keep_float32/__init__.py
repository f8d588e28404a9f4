"""The option that exempts parts of a model from --float16 and --weights."""

from tracefold.options import OptionGroup, Patterns, option


class KeepFloat32Options(OptionGroup):
    """The nodes that stay in float32 when a model's precision is lowered."""

    heading = "Cleanup"

    keep_float32: Patterns = option(
        (), "Keep an op type, or nodes, weights or modules by name, in float32.", "OP|GLOB", needs=("float16|weights",)
    )
