"""IREE on the CPU as a backend. Its saved form is a VM flatbuffer with code for this machine."""

from __future__ import annotations

import io
import re
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tracefold.backends import Backend, Dialect, not_installed
from tracefold.backends.child import ChildError, in_child
from tracefold.backends.signature import Signature
from tracefold.errors import TracefoldError, brief, writing

if TYPE_CHECKING:
    from tracefold.storage.reader import ModelFile
    from tracefold.weights.blocks import Array

_FILE = "program.vmfb"
_PACKAGES = ("iree-base-compiler", "iree-base-runtime")
# There is no --iree-opt-level, as that strips the checks of dynamic sizes.
FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-llvmcpu-stack-allocation-limit=131072",
    "--iree-input-demote-f64-to-f32=false",
    "--iree-torch-use-strict-symbolic-shapes=false",  # Otherwise sizes that do not fit give wrong values, and no error.
)
DATA_TILING = "--iree-opt-data-tiling"  # It makes products about twice as fast, but not every model compiles with it.
_UNKNOWN_OP = "failed to legalize operation 'torch."


class Iree(Backend):
    """Compiles in a child process, and runs in this one."""

    title, folds_constants = "IREE", False
    dialect = Dialect(17, frozenset({"Attention", "RMSNormalization", "RotaryEmbedding", "Swish"}), needs_shapes=True)

    def __init__(self) -> None:
        try:
            import iree.runtime

            self._versions = [metadata.version(package) for package in _PACKAGES]
        except ImportError as error:
            raise not_installed("iree", " ".join(_PACKAGES)) from error
        self._runtime: Any = iree.runtime

    def key(self) -> str:
        return f"iree {self._versions} {FLAGS} {DATA_TILING}"

    def save(self, model: ModelFile, folder: Path) -> None:
        Signature.of(model, self.title).write(folder)
        with tempfile.TemporaryDirectory(prefix="tracefold-", ignore_cleanup_errors=True) as scratch:
            path = Path(scratch, "model.onnx")
            with writing(path):
                replace(model.lazy, external=True).write(path)
            for flags in ([*FLAGS, DATA_TILING], FLAGS):
                try:
                    in_child(partial(compile_file, path, folder / _FILE, flags), model.size())
                    break
                except ChildError as error:
                    if flags is FLAGS or error.is_timeout or _UNKNOWN_OP in error.log:
                        raise TracefoldError(f"IREE cannot compile {_explain(error)}", file=model.label) from error

    def load(self, folder: Path) -> _Function:
        runtime = self._runtime
        try:
            config = runtime.Config("local-task")
            module = runtime.VmModule.copy_buffer(config.vm_instance, np.memmap(folder / _FILE, mode="r"))
            context = runtime.VmContext(config.vm_instance, [*config.default_vm_modules, module])
            function = runtime.FunctionInvoker(context, config.device, module.lookup_function("main"))
        except (RuntimeError, ValueError) as error:
            raise TracefoldError(f"IREE cannot load what it has compiled: {brief(error)}") from error
        return _Function(function, partial(runtime.asdevicearray, config.device), Signature.read(folder))


def compile_file(path: Path, target: Path, flags: Sequence[str]) -> None:
    """Compile an ONNX file in this process. Diagnostics go to stderr."""
    from iree.compiler.api import Output, Session, Source

    session = Session()
    session.set_flags(*flags)
    source, invocation = Source.wrap_buffer(session, _as_mlir(path)), session.invocation()
    invocation.enable_console_diagnostics()
    if not (invocation.parse_source(source) and invocation.execute()):
        raise TracefoldError("the compiler failed")
    output = Output.open_file(str(target))
    invocation.output_vm_bytecode(output)
    output.keep()
    output.close()


def _as_mlir(path: Path) -> bytes:
    """Return a model as MLIR bytecode, in which weights are plain bytes. Each node's location names its op."""
    import onnx
    from iree.compiler.extras import onnx_importer

    model = onnx.shape_inference.infer_shapes(onnx.load(path, load_external_data=False), data_prop=True)
    onnx.load_external_data_for_model(model, str(path.parent))
    model.graph.name = "main"
    for node in model.graph.node:
        node.name = f"the {node.op_type} node " + (f"'{node.name}'" if node.name else f"that gives '{node.output[0]}'")
    info = onnx_importer.ModelInfo(model)
    module = info.create_module().operation
    onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
    bytecode = io.BytesIO()
    module.write_bytecode(bytecode)
    return bytecode.getvalue()


def _explain(error: ChildError) -> str:
    """Return the node that failed, or "it", and the first diagnostic."""
    diagnostic = re.search(r"error: (.*)", error.log)
    if diagnostic is None:
        return f"it: {brief(error)}"
    node = re.search(r"\"(the \w+ node .*?')\"", diagnostic[1])
    reason = re.sub(r'^loc\(.*?\): |: (%\S+ = )?"\w+\.\w+"\(.*', "", diagnostic[1])
    if _UNKNOWN_OP in reason:
        inner = re.search(r'name = "onnx\.(\w+)"', diagnostic[1])
        reason = f"it lacks {inner[1] if inner else 'the op'}, at least with these types and attributes"
    return f"{node[1] if node else 'it'}: {brief(reason)}"


class _Function:
    def __init__(self, function: Any, to_device: Any, signature: Signature) -> None:
        self._function, self._to_device, self._signature = function, to_device, signature
        self._lock = threading.Lock()  # A VM context takes one call at a time.

    def upload(self, name: str, array: Array) -> Any:
        self._signature.check_indices(name, array)
        return self._to_device(array)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        given, outputs = self._signature.arguments(inputs, self.upload), self._signature.outputs
        try:
            with self._lock:
                returned = self._function(*given)
                results = zip(outputs, [returned] if len(outputs) == 1 else returned, strict=True)
                return {name: result.to_host().astype(dtype) for (name, dtype), result in results}
        except (RuntimeError, ValueError, IndexError) as error:
            raise TracefoldError(f"IREE cannot run it: {brief(error)}") from error
