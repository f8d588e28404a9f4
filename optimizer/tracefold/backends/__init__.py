"""The compilers that run finished programs in this process. Each is one file behind `Backend`.

Child processes import these modules, so they load neither onnx nor a backend's package until it is needed.
"""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from tracefold.errors import TracefoldError

if TYPE_CHECKING:
    from tracefold.storage.reader import ModelFile
    from tracefold.weights.blocks import Array

BackendName = Literal["onnxruntime", "openvino", "iree"]
_CLASSES = {"onnxruntime": "OnnxRuntime", "openvino": "OpenVino", "iree": "Iree"}


class Dialect(NamedTuple):
    """The part of ONNX that a backend loads."""

    oldest_opset: int = 0
    lacks: frozenset[str] = frozenset()  # standard ops that have to be spelled out
    needs_shapes: bool = False  # whether inner values must be declared


class Executable(Protocol):
    """A compiled program. Threads may share one."""

    def upload(self, name: str, array: Array) -> Any:
        """Return an input in the form that runs take without a copy."""

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs by name, in the model's order, or raise `TracefoldError`. Inputs may be uploaded."""


class Backend(Protocol):
    """A compiler, with the device that its programs run on. It raises `TracefoldError` for what it cannot do."""

    title: ClassVar[str]
    dialect: ClassVar[Dialect]
    folds_constants: ClassVar[bool]  # If it does so as it compiles, tracefold need not.

    def key(self) -> str | None:
        """Return the version and the flags that a saved program depends on, or None if programs cannot be saved."""

    def save(self, model: ModelFile, folder: Path) -> None:
        """Compile a model into files in an empty folder."""

    def load(self, folder: Path) -> Executable:
        """Return a saved program. The folder may be removed afterwards."""

    def compile(self, model: ModelFile) -> Executable:
        """Return a program that is not saved."""
        with tempfile.TemporaryDirectory(prefix="tracefold-", ignore_cleanup_errors=True) as folder:
            self.save(model, Path(folder))
            return self.load(Path(folder))


def backend_class(name: BackendName) -> type[Backend]:
    """Return a backend's class. Only an instance needs its package."""
    found: type[Backend] = getattr(importlib.import_module(f"tracefold.backends.{name}"), _CLASSES[name])
    return found


def not_installed(name: BackendName, packages: str) -> TracefoldError:
    hint = f"Run `pip install {packages}`, or `pip install '.[{name}]'` in tracefold's source folder."
    return TracefoldError(f"the backend {name} is not installed (it is the extra `tracefold[{name}]`)", hint=hint)
