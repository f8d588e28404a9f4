"""Summarizes the trained parameters for the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.training.parameters.ties import is_fill
from tracefold.training.plan import TrainingPlan
from tracefold.training.records import ModuleSize, TrainedParameters

_MOST_MODULES = 12


def trained_parameters(model: Model, plan: TrainingPlan) -> TrainedParameters:
    return TrainedParameters(
        names=[value.name for value in plan.parameters],
        output=plan.output(model).name,
        modules=_sizes_by_module({value: plan.modules[value] for value in plan.parameters}),
        untied=_untied(plan),
    )


def _untied(plan: TrainingPlan) -> list[str]:
    """Return the names of the shared constants that now train apart from a copy."""
    trained, names = set(plan.parameters), []
    for copy, original, stands_for in reversed(plan.copies):
        # Exporters store the zeros and ones of all new layers as one, though the model does not tie them.
        is_coincidence = not stands_for and original.weight is not None and is_fill(original.weight)
        if (copy in trained or original in trained) and not is_coincidence:
            names.append(original.name)
    return list(dict.fromkeys(names))


def _sizes_by_module(modules: Mapping[Value, str]) -> list[ModuleSize]:
    """Count tensors and values by module, as finely as fits in a short table."""
    paths = {value: module.split(".") for value, module in modules.items()}
    depth = _deepest_level(list(paths.values()))
    tensors, values = Counter[str](), Counter[str]()
    for value, path in paths.items():
        assert value.weight is not None
        module = ".".join(path[:depth])
        tensors[module] += 1
        values[module] += value.weight.size
    return [ModuleSize(module, tensors[module], values[module]) for module in tensors]


def _deepest_level(paths: Sequence[Sequence[str]]) -> int:
    depth = 1
    while depth < max(map(len, paths), default=0):
        if len({tuple(path[: depth + 1]) for path in paths}) > _MOST_MODULES:
            break
        depth += 1
    return depth
