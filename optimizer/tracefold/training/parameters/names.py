"""The names by which users know a weight.

Exporters call a matrix `onnx::MatMul_787` or `val_12`. Its module's name survives only in the node that reads it,
and in the bias beside it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from tracefold.ir import traits
from tracefold.ir.graph import Node, Value
from tracefold.ir.query import module_path
from tracefold.passes.ties.insertion import aliases

_DOTTED_NAME = re.compile(r"(?P<module>[^/:]+?)\.(?P<leaf>[A-Za-z_]\w*)")


class WeightNames:
    """Finds all the names by which a glob may mean each of some weights."""

    def __init__(self, weights: Iterable[Value]) -> None:
        self._prefixes: dict[str, str] = {}  # the first part of a path -> what weights' own names put before it
        for weight in weights:
            self._learn_prefix(weight)

    def of(self, weight: Value, name: str) -> list[str]:
        """Return the other names of a weight known by `name`: as a module's attribute, and those of its readers."""
        names = []
        for node, index in _uses(weight):
            leaf = _leaf(name, node, index)
            names += [f"{module}.{leaf}" for module in self._modules(node)]
            if node.name:
                names.append(node.name)
        return list(dict.fromkeys(names))

    def module(self, weight: Value, name: str) -> str:
        """Return the module that a weight known by `name` belongs to, or its own name if there is none."""
        dotted = _DOTTED_NAME.fullmatch(name)
        if dotted:
            return dotted["module"]
        for node, _ in _uses(weight):
            modules = self._modules(node)
            if modules:
                return modules[0]
        return weight.name

    def _modules(self, node: Node) -> list[str]:
        modules = [_module_of_bias(node)]
        path = module_path(node)
        if path:
            prefix = self._prefixes.get(path.partition(".")[0], "")
            modules += [prefix + path, path]
        return [module for module in modules if module]

    def _learn_prefix(self, weight: Value) -> None:
        """Note what a weight's name puts before the module path of its readers.

        A module whose `forward` was called directly is in the names of weights, but not in those of nodes.
        """
        dotted = _DOTTED_NAME.fullmatch(weight.name)
        if dotted is None:
            return
        for node in weight.readers():
            path = module_path(node)
            if path and f".{dotted['module']}".endswith(f".{path}"):
                self._prefixes.setdefault(path.partition(".")[0], dotted["module"].removesuffix(path))


def modules_of(nodes: Iterable[Node]) -> dict[Node, str]:
    """Return the module of each node, or "". PyTorch's older exporter calls the second call of `dense` `dense_1`."""
    paths = {node: module_path(node) for node in nodes}
    first_calls = set(paths.values())
    stems = {node: re.sub(r"_\d+$", "", path) for node, path in paths.items()}
    return {node: stems[node] if stems[node] in first_calls else path for node, path in paths.items()}


def _uses(weight: Value) -> list[tuple[Node, int]]:
    """Return where a weight is read, looking through the nodes that only lay it out."""
    uses = [(node, index) for alias in aliases(weight) for node, index in alias.uses() if node.op_type != "Identity"]
    for node, index in uses:
        if index == 0 and (node.op_type in traits.VIEWS or node.op_type in ("Transpose", "Cast")):
            uses += node.outputs[0].uses()
    return uses


def _leaf(name: str, reader: Node, index: int) -> str:
    """Return the last part of a weight's name in its module, such as `weight` or `bias`."""
    dotted = _DOTTED_NAME.fullmatch(name)
    if dotted:
        return dotted["leaf"]
    takes_bias = reader.op_type in ("Conv", "ConvTranspose", "Gemm") or reader.op_type in traits.NORMALIZATIONS
    if reader.op_type == "Add" or (takes_bias and index == 2):
        return "bias"
    return "weight"


def _module_of_bias(node: Node) -> str:
    """Return the module of the bias that is added to a product, if that has kept its name."""
    if node.op_type not in ("MatMul", "Gemm"):
        return ""
    adders = [reader for reader in node.successors() if reader.op_type == "Add"]
    operands = [value for reader in (node, *adders) for value in reader.inputs if value is not None]
    for operand in operands:
        dotted = _DOTTED_NAME.fullmatch(operand.name)
        if dotted and dotted["leaf"] == "bias":
            return dotted["module"]
    return ""
