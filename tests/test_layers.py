"""The library's packages form five tiers, and the command stands on top of them."""

import ast

import pytest

from support import ROOT

LIBRARY = ROOT / "optimizer" / "tracefold"
# A module may import from its own tier and from those after it.
TIERS = {
    "front ends": ["__init__", "api", "cache", "lazy", "pipeline"],
    "compiler": ["compiler", "report"],
    "features": ["diffing", "passes", "training", "variants"],
    "engines": ["autodiff", "backends", "fingerprint", "history", "program", "rewrite", "rules", "runtime", "verify"],
    "core": ["errors", "events", "ir", "limits", "options", "runtime_import", "shapes", "storage", "weights"],
}
PACKAGES = [package for packages in TIERS.values() for package in packages]
MODULES = sorted(LIBRARY.rglob("*.py"))


def imports(path):
    """Yield all that a module imports, also inside functions and for type checking."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def package_of(path):
    return path.relative_to(LIBRARY).parts[0].removesuffix(".py")


def imported_by(packages):
    """Return the packages of the library that some others import."""
    names = (name.split(".") for path in MODULES if package_of(path) in packages for name in imports(path))
    return {
        parts[1] if parts[0] == "tracefold" else parts[0]
        for parts in names
        if parts[0].startswith("tracefold") and parts[1:]
    }


def test_every_package_is_in_a_tier():
    assert set(map(package_of, MODULES)) == set(PACKAGES)


@pytest.mark.parametrize("tier", TIERS)
def test_imports_point_down(tier):
    above = PACKAGES[: PACKAGES.index(TIERS[tier][0])]
    assert imported_by(TIERS[tier]) & {*above, "tracefold_cli"} == set()


def test_the_compiler_imports_no_feature():
    assert imported_by(["compiler"]) & set(TIERS["features"]) == set()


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
