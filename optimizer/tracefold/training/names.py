"""The names by which users know a weight.

Exporters call a matrix `onnx::MatMul_787` or `val_12`. Its module's name survives only in the node that reads it,
and in the bias beside it.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from tracefold.graph import families
from tracefold.graph.query import name_of
from tracefold.passes.insert_constants import aliases
from tracefold.storage.model import Model, weight_of

_SCOPES = "pkg.torch.onnx.name_scopes"  # "['', 'encoder', 'encoder.dense', 'linear']"
_DOTTED_NAME = re.compile(r"(?P<module>[^/:]+?)\.(?!copy)(?P<leaf>[A-Za-z_]\w*)(\.copy(_\d+)?)?")
_MOST_MODULES = 12


@dataclass(frozen=True)
class ModuleSize:
    module: str
    tensors: int
    values: int


class WeightNames:
    """Spells each of some weights in all the ways that a glob may mean it."""

    def __init__(self, model: Model, weights: Iterable[ir.Value]) -> None:
        self._model = model
        self._prefixes: dict[str, str] = {}  # the first part of a path -> what weights' own names put before it
        for weight in weights:
            self._learn_prefix(weight)

    def of(self, weight: ir.Value) -> list[str]:
        """Return a weight's names apart from its own: as a module's attribute, and those of its readers."""
        names = []
        for node, index in _uses(weight):
            leaf = _leaf(weight, node, index)
            names += [f"{module}.{leaf}" for module in self._modules(node)]
            if node.name:
                names.append(node.name)
        return list(dict.fromkeys(names))

    def module(self, weight: ir.Value) -> str:
        """Return the module that a weight belongs to, or its own name if there is none."""
        if own := _DOTTED_NAME.fullmatch(name_of(weight)):
            return own["module"]
        return next((module for node, _ in _uses(weight) for module in self._modules(node)), name_of(weight))

    def _modules(self, node: ir.Node) -> list[str]:
        modules = [_module_of_bias(node)]
        if path := self._path(node):
            modules += [self._prefixes.get(path.partition(".")[0], "") + path, path]
        return [module for module in modules if module]

    def _learn_prefix(self, weight: ir.Value) -> None:
        """A module whose `forward` was called directly is in the names of weights, but not in those of nodes."""
        own = _DOTTED_NAME.fullmatch(name_of(weight))
        if own is None:
            return
        for node in weight.consumers():
            path = self._path(node)
            if path and f".{own['module']}".endswith(f".{path}"):
                self._prefixes.setdefault(path.partition(".")[0], own["module"].removesuffix(path))

    def _path(self, node: ir.Node) -> str:
        """Return the module in which a node was traced, such as `encoder.layer.0.dense`."""
        proto = self._model.node_protos.get(node)
        scopes = [entry.value for entry in proto.metadata_props if entry.key == _SCOPES] if proto else []
        with suppress(ValueError, SyntaxError, TypeError, LookupError):
            return str(ast.literal_eval(scopes[0])[-2])
        parts: list[str] = []
        for scope in (node.name or "").strip("/").split("/")[:-1]:
            if parts and scope.startswith(f"{parts[-1]}."):  # A Sequential's items repeat its name: layer1/layer1.0
                parts.pop()
            parts.append(scope)
        return ".".join(parts)


def _uses(weight: ir.Value) -> list[tuple[ir.Node, int]]:
    """Return where a weight is read, looking through the nodes that only lay it out."""
    uses = [(node, index) for alias in aliases(weight) for node, index in alias.uses() if node.op_type != "Identity"]
    for node, index in uses:
        if index == 0 and (node.op_type in families.VIEWS or node.op_type in ("Transpose", "Cast")):
            uses += node.outputs[0].uses()
    return uses


def _leaf(weight: ir.Value, reader: ir.Node, index: int) -> str:
    if own := _DOTTED_NAME.fullmatch(name_of(weight)):
        return own["leaf"]
    takes_bias = reader.op_type in ("Conv", "ConvTranspose", "Gemm") or reader.op_type in families.NORMALIZATIONS
    return "bias" if reader.op_type == "Add" or (takes_bias and index == 2) else "weight"


def _module_of_bias(node: ir.Node) -> str:
    """Return the module of the bias that is added to a product, if that has kept its name."""
    if node.op_type not in ("MatMul", "Gemm"):
        return ""
    adders = [reader for reader in node.successors() if reader.op_type == "Add"]
    for operand in (value for reader in (node, *adders) for value in reader.inputs if value is not None):
        own = _DOTTED_NAME.fullmatch(name_of(operand))
        if own and own["leaf"] == "bias":
            return own["module"]
    return ""


def sizes_by_module(modules: Mapping[ir.Value, str]) -> list[ModuleSize]:
    """Count tensors and values by module, as finely as fits in a short table."""
    paths = {weight: module.split(".") for weight, module in modules.items()}
    depth = _deepest_level(list(paths.values()))
    tensors, values = Counter[str](), Counter[str]()
    for value, path in paths.items():
        weight, module = weight_of(value), ".".join(path[:depth])
        tensors[module] += 1
        values[module] += weight.size if weight else 0
    return [ModuleSize(module, tensors[module], values[module]) for module in tensors]


def _deepest_level(paths: Sequence[Sequence[str]]) -> int:
    depth = 1
    while depth < max(map(len, paths), default=0):
        if len({tuple(path[: depth + 1]) for path in paths}) > _MOST_MODULES:
            break
        depth += 1
    return depth
