"""`tracefold.optimize` and its result."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from tracefold.delivery import Delivery, PathLike
from tracefold.options import Options, check
from tracefold.pipeline import Job, Outcome, files_read, run
from tracefold.products import Courier
from tracefold.storage.blocks import Array
from tracefold.storage.reader import ModelLike


class Result:
    """An optimized model. Its weights stay in their files until `model` or `save` asks for them."""

    def __init__(self, outcome: Outcome, log: list[str]) -> None:
        [self._product] = outcome.products
        self.report: dict[str, Any] = outcome.report
        self.log = log

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._product.program.skeleton.to_proto()

    @cached_property
    def feeds(self) -> dict[str, Array]:
        """The values of the promoted inputs."""
        return {name: weight.numpy().copy() for name, weight in self._product.feeds.items()}

    @cached_property
    def step(self) -> onnx.ModelProto | None:
        """The training step, if `train` asked for one."""
        step = self._product.program.step
        return None if step is None else step.skeleton.to_proto()

    @cached_property
    def state(self) -> dict[str, Array]:
        """The initial state of the training step."""
        step = self._product.program.step
        return {} if step is None else {name: array.copy() for name, array in step.arrays()}

    def save(self, output: PathLike, *, report: PathLike | None = None) -> list[Path]:
        """Write the files that `tracefold optimize -o output` would, and return their paths."""
        written = copy.deepcopy(self.report)
        product = replace(self._product, entry=written["models"][0])
        with Delivery(output, [product.arrival.stored], report, files_read(product.arrival.options)) as delivery:
            product.entry["bytes"]["after"] = Courier(delivery).stage(product)[0].size()
            return delivery.deliver(written)


def optimize(
    model: ModelLike, output: PathLike | None = None, *, report: PathLike | None = None, **options: Any
) -> Result:
    """Optimize a path, a `ModelProto` or an onnx-ir model, which is left as it is.

    `options` are the flags of `tracefold optimize`, spelled as in Python: `fold_policy="pool"`, `verify=False`.
    Files are written only if `output` is given. Bad input raises `TracefoldError`, and a failed verification or
    compile limit raises `CheckError`.
    """
    check(output is not None or report is None, "a report is written only beside an output", "Give `output` too.")
    log: list[str] = []
    return Result(run(Job([model], Options(**options), output, report, log.extend)), log)
