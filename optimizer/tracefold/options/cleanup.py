"""The options that clean up an export."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracefold.options.values import ArraysLike, Patterns, check


@dataclass(frozen=True, kw_only=True)
class CleanupOptions:
    """The edits that the user asks for, and how the result is stored."""

    keep_output: Patterns = ()
    cut_input: Patterns = ()
    bake: ArraysLike | Sequence[ArraysLike] = ()  # values by name, or files of them
    bake_defaults: bool = False
    keep_metadata: bool = False
    strip_metadata: bool = False
    write_shapes: bool = False
    opset: int | None = None
    float16: bool = False
    external_data: bool | None = None  # None stores the weights as the original does
    log: bool = True

    def __post_init__(self) -> None:
        check(not (self.keep_metadata and self.strip_metadata), "--keep-metadata contradicts --strip-metadata")

    @property
    def bake_sources(self) -> Sequence[ArraysLike]:
        if isinstance(self.bake, Mapping | str | os.PathLike):
            return [self.bake]
        return self.bake
