"""Whether TVM, IREE and OpenVINO load each model and its default result. Exits with 1 if they load only an original.

Usage: portability.py CORPUS FAMILIES [GLOB...]    A glob picks rows by name, such as 'minilm*' or '*/dynamo'.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

from measure import TRACEFOLD, table

SECONDS_EACH = 120
LOADS, REFUSED, TOO_SLOW = "yes", "no", "timed out"
SCRIPTS = {
    "TVM": """
import onnx
from tvm.relax.frontend.onnx import from_onnx
from_onnx(onnx.load(model))
""",
    "IREE": """
import os
from iree.compiler.tools.binaries import find_tool
from iree.compiler.tools.import_onnx.__main__ import main, parse_arguments
by_reference = ["--externalize-params", "--no-save-params", "--num-elements-threshold=10000"]
main(parse_arguments([model, "--opset-version=17", *by_reference, "-o", "model.mlir"]))
target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
stage = ["--iree-llvmcpu-target-cpu=host", "--compile-to=flow", "-o", "flow.mlir"]
os.execv(find_tool("iree-compile"), ["iree-compile", "model.mlir", *target, *stage])
""",
    "OpenVINO": """
sys.modules["openvino.tools.ovc"] = None  # Importing the converter would send telemetry.
import openvino
core = openvino.Core()
core.compile_model(core.read_model(model), "CPU")
""",
}


def load(compiler: str, model: Path) -> tuple[str, str]:
    """Return whether a compiler loads a model in a child process, and what it wrote to stderr."""
    command = [sys.executable, "-c", f"import sys; model = sys.argv[1]{SCRIPTS[compiler]}", str(model.resolve())]
    with tempfile.TemporaryDirectory() as folder:
        try:
            child = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=SECONDS_EACH)
        except subprocess.TimeoutExpired:
            return TOO_SLOW, ""
    if "ImportError" in child.stderr or "ModuleNotFoundError" in child.stderr:
        sys.exit(f"{compiler} is not installed as this script expects:\n{child.stderr}")
    return REFUSED if child.returncode else LOADS, child.stderr


def outcomes(source: Path) -> list[tuple[str, str]]:
    """Return, for each compiler, whether it loads a model and whether it loads the default result."""
    found = []
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.onnx")
        subprocess.run([*TRACEFOLD, "optimize", str(source), "-o", str(result), "--no-verify", "-q"], check=True)
        for compiler in SCRIPTS:
            (before, _), (after, complaint) = load(compiler, source), load(compiler, result)
            if before == LOADS != after:
                print(f"{compiler} on the result of {source}:\n{complaint[-2000:]}", file=sys.stderr)
            found.append((before, after))
    return found


def main(corpus: Path, families: Path, globs: list[str]) -> bool:
    """Print the table, and return whether each result loads wherever its original does."""
    sources = {path.stem: path for path in sorted(corpus.glob("*.onnx"))}
    sources |= {str(path.parent.relative_to(families)): path for path in sorted(families.glob("*/*/unfolded.onnx"))}
    rows = {name: outcomes(path) for name, path in sources.items() if any(fnmatch(name, glob) for glob in globs)}
    heads = ["Model", *(f"{compiler}: original, result" for compiler in SCRIPTS)]
    table(heads, ([name, *map(", ".join, pairs)] for name, pairs in rows.items()))
    return not any(before == LOADS != after for pairs in rows.values() for before, after in pairs)


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or ["*"]))
