"""Option declarations. Flags, keywords, configuration files and the manual's tables all come from them."""

from tracefold.options.declaration import EDITING_COMMANDS, OptionGroup, option
from tracefold.options.values import (
    ArraysLike,
    FeedsFormat,
    PathLike,
    Patterns,
    check,
    check_range,
    flag,
    listed,
    parse_size,
)

__all__ = [
    "EDITING_COMMANDS",
    "ArraysLike",
    "FeedsFormat",
    "OptionGroup",
    "PathLike",
    "Patterns",
    "check",
    "check_range",
    "flag",
    "listed",
    "option",
    "parse_size",
]
