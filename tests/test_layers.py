"""The library's packages form layers, and the command stands on top of them."""

import ast

import pytest

from support import ROOT

LIBRARY = ROOT / "optimizer" / "tracefold"
# A module may import from its own layer and from those after it.
LAYERS = [
    "__init__",
    "lazy",
    "api",
    "compiler",
    "report",
    "training",
    "promotion",
    "batching",
    "passes",
    "verify",
    "rules",
    "rewrite",
    "runtime",
    "dump",
    "shapes",
    "storage",
    "ir",
    "weights",
    "options",
    "limits",
    "runtime_import",
    "errors",
]
MODULES = sorted(LIBRARY.rglob("*.py"))


def imports(path):
    """Yield all that a module imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(path):
    return path.relative_to(LIBRARY).parts[0].removesuffix(".py")


def test_every_package_is_a_layer():
    assert set(map(layer_of, MODULES)) == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = {f"tracefold.{name}" for name in LAYERS[: LAYERS.index(layer)]}
    climbs = [
        (path.name, name)
        for path in MODULES
        if layer_of(path) == layer
        for name in imports(path)
        if ".".join(name.split(".")[:2]) in above or name.startswith("tracefold_cli")
    ]
    assert climbs == []


def test_nothing_private_is_imported():
    sources = [*MODULES, *(ROOT / "cli").rglob("*.py")]
    names = {name for path in sources for name in imports(path)}
    assert [name for name in names if any(part[:1] == "_" and part[:2] != "__" for part in name.split("."))] == []


def test_only_the_adapter_imports_onnx_ir():
    users = {path.name for path in MODULES if any(name.startswith("onnx_ir") for name in imports(path))}
    assert users == {"from_onnx_ir.py", "reader.py"}  # The reader names its type.


def test_one_module_imports_onnxruntime():
    users = {path.name for path in MODULES if any(name.startswith("onnxruntime") for name in imports(path))}
    assert users == {"runtime_import.py"}
