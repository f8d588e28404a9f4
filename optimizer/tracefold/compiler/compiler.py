"""Runs the stages of a pipeline. Every command goes through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tracefold.compiler.compiled import Compiled
from tracefold.compiler.reading import read_to_compare
from tracefold.history.memory import History
from tracefold.program.passes import Pipeline
from tracefold.program.program import Program
from tracefold.program.variant import Variant
from tracefold.storage.reader import ModelLike, read_model

Progress = Callable[[str, int, int], None]  # what is being done, models done, models in all


def no_progress(text: str, done: int, total: int) -> None:
    """Show nothing."""


@dataclass
class Compiler:
    """Makes programs of models."""

    pipeline: Pipeline
    progress: Progress = no_progress
    make_log: Callable[[Program], list[str]] | None = None

    def read(self, model: ModelLike) -> Variant:
        """Run the edit stage on one model."""
        return Variant.edited(read_model(model), self.pipeline.edit)

    def read_all(self, models: Sequence[ModelLike]) -> list[Variant]:
        """Run the edit stage on the models of one call."""
        self.progress("Reading", 0, len(models))
        if len(models) == 1:
            return [self.read(models[0])]
        variants = []
        for variant in read_to_compare(models, self.pipeline.edit):
            variants.append(variant)
            self.progress("Reading", len(variants), len(models))
        return variants

    def merge(self, variants: Sequence[Variant], history: History, may_rewrite: bool = True) -> Sequence[Variant]:
        """Run the merge stage. The history learns from it."""
        for merge in self.pipeline.merge:
            if may_rewrite or not merge.rewrites:
                variants = merge.run(variants, history, *map(self.read, merge.reads))
        return variants

    def optimize(self, group: Sequence[Variant], *analyses: object) -> Program:
        """Run the optimize stage for the variants of one group. The passes find the `analyses` in the program."""
        first, *others = group
        if first.default is not None:
            others.append(replace(first.default, is_default=True))
        program = first.open(others)
        for analysis in analyses:
            program.keep(analysis)
        program.run(self.pipeline.optimize)
        return program

    def finish(self, program: Program) -> Compiled:
        """Run the differentiate and emit stages on an optimized program."""
        step = None
        if self.pipeline.differentiate:
            copy = program.fork()
            copy.run(self.pipeline.differentiate)
            copy.run(replace(each, check=None) for each in self.pipeline.emit if each.also_on_step)
            step = Compiled(copy)
            step.digest()
        program.run(self.pipeline.emit)
        return Compiled(program, step, self.make_log(program) if self.make_log else ())
