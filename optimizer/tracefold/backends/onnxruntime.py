"""onnxruntime as a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tracefold.runtime.sessions import create_session, resolve_providers, translate
from tracefold.runtime.worker import Runner
from tracefold.storage.reader import ModelFile


class OnnxRuntime:
    """Sessions with onnxruntime's own optimizations on, as users run them."""

    folds_constants = True

    def __init__(self, providers: str | Sequence[str] | None = None) -> None:
        self._providers = resolve_providers(providers)

    def compile(self, model: ModelFile) -> _Session:
        return _Session(Runner(create_session(model.lazy, model.label, self._providers)))


class _Session:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._runner.run(inputs)
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise translate(error, None, "run it") from error
