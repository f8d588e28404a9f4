"""The compilers that run finished programs in this process. Each is one file behind `Backend`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

from tracefold.storage.reader import ModelFile


class Executable(Protocol):
    """A compiled program."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs by name, in the model's order, or raise `TracefoldError`."""


class Backend(Protocol):
    """A compiler, with the device that its programs run on."""

    folds_constants: bool  # If it does so as it compiles, tracefold need not.

    def compile(self, model: ModelFile) -> Executable:
        """Compile a model, or raise `TracefoldError`."""
