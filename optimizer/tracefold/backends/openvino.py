"""OpenVINO on the CPU as a backend. Its saved form is an exported compiled model."""

from __future__ import annotations

import importlib
import re
import sys
import threading
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tracefold.backends import Backend, Dialect, not_installed
from tracefold.backends.child import ChildError, in_child
from tracefold.backends.signature import Signature
from tracefold.errors import TracefoldError, brief

if TYPE_CHECKING:
    from tracefold.storage.reader import ModelFile
    from tracefold.weights.blocks import Array

_FILE = "program.blob"
_TELEMETRY = "openvino_telemetry"
_INT32 = np.iinfo(np.int32)
PROPERTIES = {
    "PERFORMANCE_HINT": "LATENCY",
    "INFERENCE_PRECISION_HINT": "f32",  # The default is bfloat16 or float16 where the CPU has them.
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # The default rounds activations to 8 bits beside integer weights.
}


@cache
def import_openvino() -> Any:
    """Return the package. Its import reports to Intel unless its telemetry package is missing, so that is hidden."""
    hides = _TELEMETRY not in sys.modules
    sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        raise not_installed("openvino", "openvino") from error
    finally:
        if hides:
            del sys.modules[_TELEMETRY]


class OpenVino(Backend):
    """Compiles in a child process, and runs in this one."""

    title, folds_constants = "OpenVINO", True
    dialect = Dialect(lacks=frozenset({"RotaryEmbedding"}))  # It loads that op, but without positions it is wrong.

    def __init__(self) -> None:
        self._core = import_openvino().Core()

    def key(self) -> str:
        return f"openvino {import_openvino().get_version()} {PROPERTIES}"

    def save(self, model: ModelFile, folder: Path) -> None:
        from tracefold.storage.reader import ModelFile, on_disk

        Signature.of(model, self.title).write(folder)
        try:
            with on_disk(ModelFile(model.lazy, model.label)) as path:
                in_child(partial(_compile, path, folder), model.size())
        except ChildError as error:
            raise TracefoldError(f"OpenVINO cannot compile it: {_explain(error)}", file=model.label) from error

    def load(self, folder: Path) -> _Request:
        blob = import_openvino().Tensor(np.fromfile(folder / _FILE, np.uint8), shared_memory=True)
        try:
            return _Request(self._core.import_model(blob, "CPU", PROPERTIES), blob, Signature.read(folder))
        except RuntimeError as error:
            raise TracefoldError(f"OpenVINO cannot load what it has compiled: {_explain(error)}") from error


def _compile(path: Path, folder: Path) -> None:
    core, signature = import_openvino().Core(), Signature.read(folder)
    model = core.read_model(path)
    if (len(model.inputs), len(model.outputs)) != (len(signature.inputs), len(signature.outputs)):
        raise TracefoldError("it reads other inputs or outputs than the model has")
    (folder / _FILE).write_bytes(core.compile_model(model, "CPU", PROPERTIES).export_model().getbuffer())


def _explain(error: Exception) -> str:
    """Return OpenVINO's message without the places in its source."""
    return brief(
        re.sub(r"(Exception from|Check '.*' failed at) \S+:\d+:|FrontEnd API failed with \w+:", "", str(error))
    )


class _Request:
    def __init__(self, compiled: Any, blob: Any, signature: Signature) -> None:
        self._request, self._signature = compiled.create_infer_request(), signature
        self._blob = blob  # The compiled model reads its weights from it.
        self._bound: list[Any] = [None] * len(signature.inputs)  # the tensors that the request has
        self._lock = threading.Lock()

    def upload(self, name: str, array: Array) -> Any:
        self._signature.check_indices(name, array)
        is_wide = array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32)
        if is_wide and array.size and (array.min() < _INT32.min or array.max() > _INT32.max):
            raise TracefoldError(f"OpenVINO computes integers in 32 bits, and the input {name!r} has larger ones")
        return import_openvino().Tensor(np.require(array, requirements=["C", "W"]))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        tensors = self._signature.arguments(inputs, self.upload)
        try:
            with self._lock:
                for index, tensor in enumerate(tensors):
                    if tensor is not self._bound[index]:
                        self._request.set_input_tensor(index, tensor)
                        self._bound[index] = tensor
                self._request.infer(share_outputs=True)
                results = zip(self._signature.outputs, self._request.output_tensors, strict=True)
                return {name: np.array(tensor.data, dtype) for (name, dtype), tensor in results}
        except RuntimeError as error:
            raise TracefoldError(f"OpenVINO cannot run it: {_explain(error)}") from error
