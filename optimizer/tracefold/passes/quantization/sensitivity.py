"""Finds the matrices that need more bits, from one run in which each layer is computed both ways."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from tracefold.ir.edit import remove_dead
from tracefold.ir.graph import Node, Value
from tracefold.ir.model import all_graphs, all_nodes
from tracefold.passes.quantization.dequantizing import Stored, read_integers
from tracefold.passes.quantization.matrices import Matrix
from tracefold.passes.quantization.outputs import AIMS, OutputComparison
from tracefold.program.program import Program
from tracefold.runtime.feeds import Feed
from tracefold.runtime.sandbox import RunError, Setup, opened
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.builder import Builder
from tracefold.storage.encode import encode
from tracefold.storage.reader import ModelFile
from tracefold.verify.options import VerifyOptions
from tracefold.verify.probes.values import CannotGuessError
from tracefold.verify.request import Requests
from tracefold.weights.datatypes import DataType

_OUTLIER = 1.5  # times the aim for the outputs: a layer with such an error gets more bits whenever they miss it
_ACCEPTED, _TARGET = 0.95, 0.85  # of the limit, as the check may run other sizes
_LEAST_MENDED, _MOST_MENDED = 0.2, 0.9  # of the layers' squared errors, in one round
_Choice = Mapping[Matrix, Stored]


class Trials:
    """Runs of a program with some matrices in integers, in default sessions. The program itself stays as it is."""

    def __init__(self, program: Program, bits: int, verification: VerifyOptions) -> None:
        self._model, self._snapshot, self._bits = program.model, program.snapshot(), bits
        self._variants = range(len(program.variants) if program.bindings else 1)
        request = Requests(verification).for_part_of_model(self._snapshot.file.lazy.proto.graph)
        self._request = replace(request, tolerance=Tolerance(verification.rtol, verification.atol))
        self._measured: dict[tuple[int, Matrix, int], float] = {}  # the layers' errors, by variant, matrix and bits

    def to_blame(self, choice: _Choice) -> list[Matrix]:
        """Return the matrices that are to get more bits. There are none if the outputs are good, or cannot be had."""
        result = self._quantized(choice)
        for variant in self._variants:
            with suppress(RunError, CannotGuessError):  # The check will say so.
                if blamed := self._blamed_by(variant, choice, result):
                    return blamed
        return []

    def _blamed_by(self, variant: int, choice: _Choice, result: ModelFile) -> list[Matrix]:
        feeds = {name: weight.numpy() for name, weight in self._snapshot.values(variant).items()}
        outputs = OutputComparison(self._snapshot.with_feeds_baked(variant), result, feeds, self._request)
        self._request = replace(self._request, given=[probe.feed for probe in outputs.probes])
        found, aim = outputs.errors(self._bits, in_default_session=True), AIMS[self._bits]
        share = max(each.share for each in found)
        if share <= _ACCEPTED and (self._request.tolerance.is_explicit or all(each.error <= aim for each in found)):
            return []
        new = {each: stored for each, stored in choice.items() if (variant, each, stored.bits) not in self._measured}
        for matrix, error in self._layer_errors(new, [feeds | probe.feed for probe in outputs.probes]).items():
            self._measured[variant, matrix, choice[matrix].bits] = error
        errors = {matrix: self._measured[variant, matrix, stored.bits] for matrix, stored in choice.items()}
        outliers = [matrix for matrix, error in errors.items() if error > (_OUTLIER * aim) ** 2]
        if outliers or share <= _ACCEPTED:
            return outliers
        return _worst(errors, float(np.clip(1 - (_TARGET / share) ** 2, _LEAST_MENDED, _MOST_MENDED)))

    def _copy(self, matrices: Sequence[Matrix]) -> tuple[Builder, list[Matrix]]:
        """Return a builder for a copy of the model, and the matrices as they are in that."""
        copy = self._snapshot.decode()
        nodes = dict(zip(all_nodes(self._model.graph), all_nodes(copy.graph), strict=True))
        graphs = dict(zip(all_graphs(self._model.graph), all_graphs(copy.graph), strict=True))
        moved = [
            replace(each, home=graphs[each.home], uses=[use._replace(node=nodes[use.node]) for use in each.uses])
            for each in matrices
        ]
        return Builder(ShapeAnalysis(copy).infer_all()), moved

    def _quantized(self, choice: _Choice) -> ModelFile:
        b, matrices = self._copy(list(choice))
        for matrix, stored in zip(matrices, choice.values(), strict=True):
            read_integers(b, matrix, stored)
        return _finished(b)

    def _layer_errors(self, choice: _Choice, feeds: Sequence[Feed]) -> dict[Matrix, float]:
        """Return the squared relative errors that each matrix causes in its layers. In a subgraph its own counts."""
        b, matrices = self._copy(list(choice))
        graph, errors = b.model.graph, dict.fromkeys(choice, 0.0)
        meters: dict[Value, Matrix] = {}
        for (key, stored), matrix in zip(choice.items(), matrices, strict=True):
            uses = [use for use in matrix.uses if use.node.graph is graph and use.node.outputs[0].name]
            if len(uses) < len(matrix.uses):
                errors[key] = len(matrix.uses) * stored.error**2
                continue
            twins = [use._replace(node=_twin(b, use.node)) for use in uses]
            for use, twin in zip(uses, twins, strict=True):
                meters[_relative_error(b, use.node.outputs[0], twin.node.outputs[0])] = key
                b.move_after(twin.node)
            read_integers(b, replace(matrix, uses=twins), stored)
        if meters:
            graph.set_outputs(b.model.declare(meter, DataType.FLOAT, ()) for meter in meters)
            with opened(_finished(b), Setup(custom_ops=self._request.custom_ops, optimized=True)) as session:
                for results in map(session.run, feeds):
                    for meter, key in meters.items():
                        errors[key] += float(np.nan_to_num(results[meter.name], posinf=1)) ** 2 / len(feeds)
        return errors


def _twin(b: Builder, node: Node) -> Node:
    """Put a copy of a node after it, and return that."""
    twin = b.add(Node(node.op_type, node.inputs, [Value(b.model.fresh_name("twin"))], list(node.attributes.values())))
    b.move_after(node)
    return twin


def _relative_error(b: Builder, exact: Value, rounded: Value) -> Value:
    exact, rounded = (b.Cast(value, to=DataType.FLOAT) for value in (exact, rounded))
    return b.Div(b.ReduceL2(b.Sub(rounded, exact), keepdims=0), b.ReduceL2(exact, keepdims=0))


def _finished(b: Builder) -> ModelFile:
    remove_dead(b.model, b.shapes.semantics, b.model.graph)
    return ModelFile(encode(b.model), b.model.label)


def _worst(errors: Mapping[Matrix, float], share: float) -> list[Matrix]:
    """Return matrices that have a share of all errors, those first that have the most for their size."""
    ranked = sorted(errors, key=lambda matrix: -errors[matrix] / matrix.weight.size)
    sums = np.cumsum([errors[matrix] for matrix in ranked])
    return ranked[: np.searchsorted(sums, share * sums[-1]) + 1] if ranked else []
