"""onnxruntime as a backend. Its saved form is the graph that it has optimized for this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tracefold.backends import Backend, Dialect
from tracefold.limits import GIB
from tracefold.runtime.sandbox import pack, unpack
from tracefold.runtime.sessions import create_session, resolve_providers, session_options, translate, translated
from tracefold.runtime.worker import Runner
from tracefold.runtime_import import ort
from tracefold.storage.reader import ModelFile, on_disk
from tracefold.weights.blocks import Array

_FILE = "program.onnx"
_CPU = ["CPUExecutionProvider"]


class OnnxRuntime(Backend):
    """Sessions with onnxruntime's own optimizations on, as users run them."""

    title, dialect, folds_constants = "onnxruntime", Dialect(), True

    def __init__(self, providers: str | Sequence[str] | None = None) -> None:
        self._providers = resolve_providers(providers)

    def key(self) -> str | None:
        """Return None for other providers than the CPU's, as a graph does not hold what they compile."""
        return f"onnxruntime {ort.__version__} {ort.get_build_info()}" if self._providers == _CPU else None

    def compile(self, model: ModelFile) -> _Session:
        return _Session(create_session(model.lazy, model.label, self._providers, memory_pattern=True))

    def save(self, model: ModelFile, folder: Path) -> None:
        options = session_options()
        options.optimized_model_filepath = str(folder / _FILE)
        if model.size() > GIB:
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        with translated(model.label, "load it"), on_disk(ModelFile(model.lazy, model.label)) as path:
            ort.InferenceSession(str(path), options, providers=_CPU)

    def load(self, folder: Path) -> _Session:
        options = session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        with translated(str(folder), "load it"):
            return _Session(ort.InferenceSession(str(folder / _FILE), options, providers=_CPU, enable_fallback=False))


class _Session:
    def __init__(self, session: Any) -> None:
        self._runner = Runner(session)

    def upload(self, name: str, array: Array) -> Any:
        return pack(array)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return {name: unpack(result) for name, result in self._runner.run(inputs).items()}
        except Exception as error:  # onnxruntime's exceptions share no base class.
            raise translate(error, None, "run it") from error
