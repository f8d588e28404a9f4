"""What `tracefold.optimize` returns."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from tracefold.api.outputs import open_writer
from tracefold.compiler.compiled import Build
from tracefold.errors import TracefoldError
from tracefold.events import Remark
from tracefold.options import PathLike
from tracefold.options.chosen import Options
from tracefold.report.assembly import with_paths
from tracefold.report.records import BeforeAfter, OptimizeReport
from tracefold.report.render import as_json
from tracefold.storage.arrays import same_array
from tracefold.weights.blocks import Array


class Result:
    """An optimized model. Its weights stay in their files until `model` or `save` asks for them."""

    def __init__(self, build: Build, report: OptimizeReport, options: Options) -> None:
        self._build, self._report, self._options = build, report, options
        self.report: dict[str, Any] = as_json(report)
        self.log: list[str] = list(build.compiled.log)

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._build.compiled.snapshot.file.lazy.to_proto()

    @cached_property
    def feeds(self) -> dict[str, Array]:
        """The values of the promoted inputs."""
        return {name: weight.numpy().copy() for name, weight in self._build.feeds.items()}

    @cached_property
    def step(self) -> onnx.ModelProto | None:
        """The training step, if `train` asked for one."""
        step = self._build.compiled.step
        return step.snapshot.file.lazy.to_proto() if step else None

    @cached_property
    def state(self) -> dict[str, Array]:
        """The initial state of the training step."""
        weights = self._build.compiled.for_backend.snapshot.values(role="state")
        return {name: weight.numpy().copy() for name, weight in weights.items()}

    def save(self, output: PathLike, *, report: PathLike | None = None) -> list[Path]:
        """Write the files that `tracefold optimize -o output` would, and return their paths."""
        self._require_unedited()
        [entry] = self._report.models
        with open_writer(output, [self._build.variant], report, self._options) as writer:
            staged = writer.stage(self._build.compiled, 0)
            entry = replace(
                with_paths(entry, staged.paths),
                bytes=BeforeAfter(entry.bytes.before, staged.size),
                notes=[*entry.notes, *(note for note in map(Remark, staged.notes) if note not in entry.notes)],
            )
            return writer.commit(replace(self._report, models=[entry], training=entry.training), [self._build])

    def _require_unedited(self) -> None:
        """Refuse to go on if the caller has changed a member, since `save` writes only what was verified."""
        for name in ("model", "feeds", "step", "state"):
            if name in vars(self) and not _are_equal(vars(self)[name], vars(Result)[name].func(self)):
                how = "onnx.save" if name in ("model", "step") else "numpy.savez"
                cause = f"`result.{name}` has been edited, and `save` writes only the result as it was made"
                raise TracefoldError(cause, hint=f"Write your version with {how}.")


def _are_equal(first: object, second: object) -> bool:
    """Return whether two protos, or two dicts of arrays, have the same contents."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(same_array(first[name], second[name]) for name in first)
    return first == second
