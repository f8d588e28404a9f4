"""Compiles, verifies and writes models, for `tracefold.optimize` and `tracefold optimize`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tracefold.api.outputs import model_files, open_writer
from tracefold.api.recording import note_other_bytes, record
from tracefold.api.result import Result
from tracefold.compiler.build_loop import BuildLoop
from tracefold.compiler.compiled import Build, Compiled
from tracefold.compiler.compiler import Compiler, Progress, no_progress
from tracefold.compiler.recovery import rounding_suspects
from tracefold.errors import CheckError
from tracefold.history.database import StoredHistory
from tracefold.history.memory import History
from tracefold.ir.model import unused_name
from tracefold.options import PathLike, check
from tracefold.options.chosen import Options
from tracefold.options.training import StepOptions
from tracefold.pipeline import LogOptions, options_for, pipeline_of
from tracefold.program.passes import SAME_AT_FIXED_SIZES
from tracefold.program.variant import Variant
from tracefold.report.assembly import make_report
from tracefold.report.dump.log import heading, program_log
from tracefold.report.records import OptimizeReport
from tracefold.report.render import as_json
from tracefold.report.view import warnings
from tracefold.runtime import sandbox
from tracefold.storage.destination import check_output
from tracefold.storage.privacy import access_of
from tracefold.storage.reader import ModelLike
from tracefold.variants import PromotionOptions
from tracefold.verify.options import VerifyOptions
from tracefold.verify.request import Request, Requests, check_fits_fixed_sizes

_log = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What a call has made, and the files that it has written."""

    report: OptimizeReport
    builds: list[Build]
    files: list[Path] = field(default_factory=list)

    def log(self) -> list[str]:
        """Return the log of each program, under its first model's name if the call had several."""
        if len(self.builds) == 1:
            return list(self.builds[0].compiled.log)
        firsts = [build for build in self.builds if build.index == 0 and build.compiled.log]
        return [line for build in firsts for line in (heading(build.variant.label), *build.compiled.log)]

    def warn_or_raise(self) -> None:
        """Log the warnings, or raise `CheckError` if a check has failed."""
        if self.report.error is None:
            for text in warnings(self.report):
                _log.warning("%s", text)
            return
        hint = "No model was written."
        if suspects := sorted({name for build in self.builds for name in rounding_suspects(build)}):
            hint += f" If rounding is the cause, pass --skip-rule {','.join(suspects)}."
        raise CheckError(self.report.error, hint=hint, report=as_json(self.report))


def optimize(
    model: ModelLike, output: PathLike | None = None, *, report: PathLike | None = None, **options: Any
) -> Result:
    """Optimize a path, a `ModelProto` or an onnx-ir model, which is left as it is.

    `options` are the flags of `tracefold optimize`, spelled as in Python: `fold_policy="pool"`, `verify=False`.
    Files are written only if `output` is given. Bad input raises `TracefoldError`, and a failed verification or
    compile limit raises `CheckError`. Warnings go to the logger `tracefold`.
    """
    check(output is not None or report is None, "a report is written only beside an output", "Give `output` too.")
    chosen = options_for("optimize", options)
    outcome = optimize_models([model], chosen, output, report)
    outcome.warn_or_raise()
    return Result(outcome.builds[0], outcome.report, chosen)


def optimize_models(
    models: Sequence[ModelLike],
    options: Options,
    output: PathLike | None,
    report_path: PathLike | None,
    *,
    is_named: bool = True,
    verbose: bool = False,
    progress: Progress = no_progress,
) -> Outcome:
    """Compile the models of one call and write them. If a check fails, only the report is written.

    `is_named` is false if `output` is a default, which then replaces only an earlier result.
    """
    make_log = partial(program_log, verbose=verbose) if options[LogOptions].log else None
    compiler = Compiler(pipeline_of(options), progress, make_log)
    verifies = options[VerifyOptions].verify is not False
    if output is not None:
        check_output(output, len(models))
    path = options[PromotionOptions].history
    history = None if path is None else StoredHistory(path)
    if verifies:
        sandbox.warm_up()
    variants = compiler.read_all(models)
    with ExitStack() as stack:
        writer = None
        if output is not None:
            writer = stack.enter_context(open_writer(output, variants, report_path, options, is_named))
        request_for = partial(_request, Requests(options[VerifyOptions]), options)
        builder = BuildLoop(compiler, writer, request_for, verifies)
        merged = compiler.merge(variants, history or History(is_kept=False))
        builds = builder.build(merged)
        report = make_report(builds, options, history)
        if history is not None and report.error is None:
            # Other runs were free to use the history meanwhile. If that changes the decision, work is redone.
            history.reopen()
            stack.enter_context(history.locked(access_of(model_files(variants, options))))
            again = compiler.merge(variants, history)
            if [each.group for each in again] != [each.group for each in merged]:
                builds = builder.build(again)
            builds = note_other_bytes(builds, history)
            report = make_report(builds, options, history)
            if report.error is None:
                record(history, builds, report)
        if writer is not None and report.error is None:
            progress("Writing", len(builds), len(builds))
            return Outcome(report, builds, writer.commit(report, builds))
        if writer is not None:
            writer.commit_report_only(report, builds)
        return Outcome(report, builds)


def _request(requests: Requests, options: Options, variant: Variant, compiled: Compiled) -> Request:
    """Return how a variant is to be verified. --inputs may hold inputs that an edit has removed, and a target."""
    graph = variant.reference.lazy.proto.graph
    names = {info.name for info in graph.input}
    ignored = {info.name for info in variant.source.lazy.proto.graph.input} - names
    if options[StepOptions].train:
        ignored.add(unused_name("target", names))
    request = requests.for_model(graph, variant.label, ignored)
    if options[VerifyOptions].verify is not False and variant.segments[-1].check is SAME_AT_FIXED_SIZES:
        check_fits_fixed_sizes(request, variant.reference, compiled.snapshot.file.lazy.proto.graph)
    return request
