"""`tracefold.optimize` and `tracefold optimize`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import onnx

from tracefold.compiler.compiled import Build, CompiledModel
from tracefold.compiler.compiler import Compiler, RequestFor, rounding_suspects
from tracefold.compiler.deciding import decide
from tracefold.compiler.reporting import make_report, with_paths
from tracefold.compiler.source import SourceModel
from tracefold.compiler.writer import OutputWriter
from tracefold.dump.log import heading
from tracefold.errors import CheckError, TracefoldError
from tracefold.ir.model import unused_name
from tracefold.options import Options, PathLike, check
from tracefold.promotion.history import History, NewProgram
from tracefold.promotion.policy import Decision, PromotionPolicy
from tracefold.report.records import BeforeAfter, OptimizeReport, as_json
from tracefold.runtime import sandbox
from tracefold.storage.annotations import layout_digest
from tracefold.storage.arrays import same_array
from tracefold.storage.destination import check_output
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import ModelLike, files_of_model
from tracefold.verify.request import Request, Requests, check_fits_fixed_sizes
from tracefold.weights.blocks import Array

_OTHER_BYTES = (
    "the history has this program, but the file differs from the earlier ones in its inner names, its declared shapes, "
    "the model's own metadata or how it is stored, so a cache that is keyed on its bytes will miss"
)


@dataclass
class Outcome:
    report: OptimizeReport
    builds: list[Build]
    files: list[Path] = field(default_factory=list)

    def raise_if_failed(self) -> None:
        if self.report.error is None:
            return
        hint = "No model was written."
        if suspects := sorted({name for build in self.builds for name in rounding_suspects(build)}):
            hint += f" If rounding is the cause, pass --skip-rule {','.join(suspects)}."
        raise CheckError(self.report.error, hint=hint, report=as_json(self.report))


class Result:
    """An optimized model. Its weights stay in their files until `model` or `save` asks for them."""

    def __init__(self, outcome: Outcome, options: Options) -> None:
        [self._build] = outcome.builds
        self._report, self._options = outcome.report, options
        self.report: dict[str, Any] = as_json(outcome.report)
        self.log: list[str] = self._build.log

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._build.compiled.lazy.to_proto()

    @cached_property
    def feeds(self) -> dict[str, Array]:
        """The values of the promoted inputs."""
        weights = self._build.compiled.feeds_of(self._build.source)
        return {name: weight.numpy().copy() for name, weight in weights.items()}

    @cached_property
    def step(self) -> onnx.ModelProto | None:
        """The training step, if `train` asked for one."""
        step = self._build.compiled.step
        return step.lazy.to_proto() if step else None

    @cached_property
    def state(self) -> dict[str, Array]:
        """The initial state of the training step."""
        step = self._build.compiled.step
        return {name: array.copy() for name, array in step.arrays()} if step else {}

    def save(self, output: PathLike, *, report: PathLike | None = None) -> list[Path]:
        """Write the files that `tracefold optimize -o output` would, and return their paths."""
        self._require_unedited()
        source, [entry] = self._build.source, self._report.models
        with _writer(output, [source], report, self._options) as writer:
            staged = writer.stage(source, self._build.compiled)
            entry = replace(
                with_paths(entry, staged.paths),
                bytes=BeforeAfter(entry.bytes.before, staged.model.size()),
                notes=list(dict.fromkeys([*entry.notes, *staged.notes])),
            )
            return writer.commit(replace(self._report, models=[entry], training=entry.training))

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


def optimize(
    model: ModelLike, output: PathLike | None = None, *, report: PathLike | None = None, **options: Any
) -> Result:
    """Optimize a path, a `ModelProto` or an onnx-ir model, which is left as it is.

    `options` are the flags of `tracefold optimize`, spelled as in Python: `fold_policy="pool"`, `verify=False`.
    Files are written only if `output` is given. Bad input raises `TracefoldError`, and a failed verification or
    compile limit raises `CheckError`.
    """
    check(output is not None or report is None, "a report is written only beside an output", "Give `output` too.")
    chosen = Options(**options)
    compiler = Compiler(chosen, keeps_log=chosen.log)
    outcome = optimize_models(compiler, [model], output, report)
    outcome.raise_if_failed()
    return Result(outcome, compiler.options)


def optimize_models(
    compiler: Compiler,
    models: Sequence[ModelLike],
    output: PathLike | None,
    report_path: PathLike | None,
    show_log: Callable[[Iterable[str]], None] | None = None,
    is_named: bool = True,
) -> Outcome:
    """Compile the models of one call and write them. If a check fails, only the report is written.

    `is_named` is false if `output` is a default, which then replaces only an earlier result.
    """
    options = compiler.options
    if output is not None:
        check_output(output, len(models))
    history = None if options.history is None else History(options.history)
    if options.verify is not False:
        sandbox.warm_up()
    sources = compiler.read_all(models)
    with ExitStack() as stack:
        writer = None
        if output is not None:
            writer = stack.enter_context(_writer(output, sources, report_path, options, is_named))
        build = partial(compiler.build, writer=writer, request_for=_requests(options))
        decided = decide(sources, history or PromotionPolicy(), options)
        builds = build(*decided)
        report = make_report(builds, decided.decisions, options, history)
        if history is not None and report.error is None:
            # Other runs were free to use the history meanwhile. If that changes the decision, work is redone.
            history.reopen()
            stack.enter_context(history.locked(access_of(_model_files(sources, options))))
            earlier, decided = decided, decide(sources, history, options)
            if earlier.programs() != decided.programs():
                builds = build(*decided)
            report = _record(history, builds, decided.decisions, options)
        if show_log is not None:
            _show_logs(builds, show_log)
        return Outcome(report, builds, _write(compiler, writer, report))


def _writer(
    output: PathLike, sources: Sequence[SourceModel], report: PathLike | None, options: Options, is_named: bool = True
) -> OutputWriter:
    return OutputWriter(
        output,
        sources,
        is_named=is_named,
        report=report,
        derived_from=_model_files([], options),
        keep=_paths([*options.given_inputs, options.custom_ops, options.history]),
        feeds_format=options.feeds_format,
    )


def _model_files(sources: Sequence[SourceModel], options: Options) -> list[PathLike]:
    """Return the files whose weights go into the results: those of the sources, the base and --bake."""
    base = files_of_model(options.base) if options.base else []
    return [*(file for source in sources for file in source.file.files), *base, *_paths(options.bake_sources)]


def _paths(values: Iterable[object]) -> list[PathLike]:
    return [value for value in values if isinstance(value, str | os.PathLike)]


def _requests(options: Options) -> RequestFor:
    requests = Requests(options)

    def request_for(source: SourceModel, compiled: CompiledModel) -> Request:
        graph = source.reference.lazy.proto.graph
        target = unused_name("target", {info.name for info in graph.input})  # --inputs may name the training data.
        gone = {info.name for info in source.file.lazy.proto.graph.input} - {info.name for info in graph.input}
        request = requests.for_model(graph, source.label, ignored=[*gone, *([target] if options.train else [])])
        if options.verify is not False and options.fixes_sizes:
            check_fits_fixed_sizes(request, source.reference, compiled.lazy.proto.graph)
        return request

    return request_for


def _record(history: History, builds: list[Build], decisions: list[Decision], options: Options) -> OptimizeReport:
    """Under the history's lock, make the report. If all checks pass, save what is new."""
    layouts = {build.compiled.backend_digest(): layout_digest(build.compiled.backend_file) for build in builds[::-1]}
    for build in builds:
        program = build.compiled.backend_digest()
        earlier = history.layouts(program)
        if earlier and layouts[program] not in earlier and history.knows(program):
            build.notes.append(_OTHER_BYTES)
    report = make_report(builds, decisions, options, history)
    if report.error is None:
        for program, layout in layouts.items():
            history.save_layout(program, layout)
        history.save(
            NewProgram(build.compiled.backend_digest(), build.source.structure, entry.source, entry.reason)
            for build, entry in zip(builds, report.models, strict=True)
            if entry.compiled
        )
    return report


def _show_logs(builds: Sequence[Build], show_log: Callable[[Iterable[str]], None]) -> None:
    for build in builds:
        if build.log and len(builds) > 1:
            show_log([heading(build.source.label)])
        show_log(build.log)


def _write(compiler: Compiler, writer: OutputWriter | None, report: OptimizeReport) -> list[Path]:
    if writer is None:
        return []
    if report.error is not None:
        writer.commit_report_only(report)
        return []
    compiler.progress("Writing", len(report.models), len(report.models))
    return writer.commit(report)
