"""One call of `optimize`: read the models, decide, run the passes, verify, count compiles and write."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tracefold import report as reports
from tracefold.arrivals import Arrival, Decision, decide_together
from tracefold.build import fold_settings
from tracefold.delivery import Delivery, PathLike, check_output
from tracefold.errors import CheckError
from tracefold.options import Options
from tracefold.products import Maker, Product, Progress
from tracefold.programs import reasons
from tracefold.programs.history import History
from tracefold.programs.memory import Memory
from tracefold.runtime import sandbox
from tracefold.runtime.verify import FAILED, NOT_VERIFIED
from tracefold.storage.annotations import layout_digest
from tracefold.storage.reader import ModelLike

_MOST_REASONS = 20
_OTHER_BYTES = (
    "the history has this program, but the file differs from the earlier ones in its inner names, its declared shapes, "
    "the model's own metadata or how it is stored, so a cache that is keyed on its bytes will miss"
)


@dataclass
class Job:
    sources: Sequence[ModelLike]
    options: Options
    output: PathLike | None = None
    report: PathLike | None = None
    log: Callable[[Iterable[str]], None] | None = None
    verbose: bool = False
    progress: Progress = lambda text, done, total: None


@dataclass
class Outcome:
    report: dict[str, Any]
    products: list[Product]
    files: list[Path] = field(default_factory=list)


def run(job: Job) -> Outcome:
    options = job.options
    fold_settings(options)  # A misspelt rule should not cost a model's loading first.
    if job.output is not None:
        check_output(job.output, len(job.sources))
    history = None if options.history is None else History(options.history)
    if options.verify is not False:
        sandbox.warm_up()
    arrivals: list[Arrival] = []
    for index, source in enumerate(job.sources):
        job.progress("Reading", index, len(job.sources))
        arrivals.append(Arrival(source, options, alone=len(job.sources) == 1))
        if index and (outline := arrivals[-1].outline) and (previous := arrivals[-2].outline):
            outline.share_with(previous)

    with ExitStack() as stack:
        decisions = decide_together(arrivals, options, history or Memory())
        delivery, products = _make(job, arrivals, decisions, stack)
        report = _report(products, decisions, options, history)
        if history is not None and not report["error"]:
            # Other runs were free to use the history meanwhile. If that changes the decision, work is redone.
            history.reopen()
            stack.enter_context(history.locked())
            earlier, decisions = decisions, decide_together(arrivals, options, history)
            if [decision.promoted for decision in earlier] != [decision.promoted for decision in decisions]:
                delivery, products = _make(job, arrivals, decisions, stack)
            report = _report(products, decisions, options, history)
        if job.log is not None:
            for product in products:
                job.log(product.log)

        if report["error"]:
            _withdraw_paths(report)
            if delivery is not None:
                delivery.deliver_report(report)
            raise CheckError(report["error"], hint=_next_step(products), report=report)
        if history is not None:
            _record(products, history)
        job.progress("Writing", len(products), len(products))
        return Outcome(report, products, [] if delivery is None else delivery.deliver(report))


def _record(products: list[Product], history: History) -> None:
    """Save the new programs, and note each known one whose file is not what it was."""
    files = {product.compiles_as: product.compiled_file for product in reversed(products)}
    for program, skeleton in files.items():
        layout, earlier = layout_digest(skeleton), history.layouts(program)
        if earlier and layout not in earlier and history.knows(program):
            for product in products:
                if product.compiles_as == program:
                    product.entry["notes"].append(_OTHER_BYTES)
        history.save_layout(program, layout)
    new = (product for product in products if product.entry["compiled"])
    history.save((p.compiles_as, p.arrival.structure, p.entry["source"], p.entry["reason"]) for p in new)


def files_read(options: Options) -> list[PathLike]:
    """Return the files that the options name, which no output may replace."""
    return [path for path in (options.inputs, options.history) if isinstance(path, str | os.PathLike)]


def _make(
    job: Job, arrivals: list[Arrival], decisions: list[Decision], stack: ExitStack
) -> tuple[Delivery | None, list[Product]]:
    """A model may amplify the last bit without bound. Unless the user set the tolerance, it gets a second attempt."""
    delivery, products = _attempt(job, arrivals, decisions, stack)
    sensitive = {product.arrival.structure: product.suspects for product in products if product.suspects}
    if not sensitive or job.options.rtol is not None or job.options.atol:
        return delivery, products
    if delivery is not None:
        delivery.close()
    for arrival in arrivals:
        if arrival.structure in sensitive:  # all of a structure, or they would no longer be one program
            arrival.keep_rounding(sensitive[arrival.structure])
    return _attempt(job, arrivals, decisions, stack)


def _attempt(
    job: Job, arrivals: list[Arrival], decisions: list[Decision], stack: ExitStack
) -> tuple[Delivery | None, list[Product]]:
    delivery = None
    if job.output is not None:
        keep = files_read(job.options)
        delivery = stack.enter_context(Delivery(job.output, [a.stored for a in arrivals], job.report, keep))
    maker = Maker(job.options, delivery, job.progress, len(arrivals), job.log is not None, job.verbose)
    return delivery, [maker.make(a, decision.promoted) for a, decision in zip(arrivals, decisions, strict=True)]


def _report(
    products: list[Product], decisions: list[Decision], options: Options, history: History | None
) -> dict[str, Any]:
    step_sizes = options.steps if options.train and options.lr_decay != 1 and options.step_size(0) else 1
    step_sizes = 1 if options.optimizer == "none" else step_sizes
    each = step_sizes if options.promote is False else 1
    first_of: dict[str, str] = {}
    for product, decision in zip(products, decisions, strict=True):
        entry, program = product.entry, product.compiles_as
        known = history is not None and history.knows(program)
        entry["compiled"] = not known and program not in first_of
        if entry["compiled"]:
            changes = decision.changes or ["the model is known, but the options or the release differ"]
            baked = [f"the step size is a constant with {step_sizes:,} values"] * (each > 1)
            entry["reason"] = reasons.sentence([*changes, *baked])
        else:
            entry["reason"] = "the history has this program" if known else f"same program as {first_of[program]}"
        first_of.setdefault(program, entry["source"])

    compiled = [product for product in products if product.entry["compiled"]]
    after = len(compiled) * each
    fewest = len(compiled) if options.train else len({product.arrival.structure for product in compiled})
    compiles = {
        "before": len({product.arrival.variant({}) for product in products}) * step_sizes,
        "after": after,
        "promotion_would_save": 0 if options.promotes_changes else after - fewest,
    }
    entries = [product.entry for product in products]
    return {
        "version": reports.VERSION,
        "compiles": compiles,
        "models": entries,
        "training": entries[0]["training"],
        "error": _failure(entries, after, options),
    }


def _failure(entries: list[dict[str, Any]], compiles: int, options: Options) -> str | None:
    for entry in entries:
        if entry["verified"] == FAILED:
            return f"{entry['source']}: verification failed: {entry['verification']}"
        if entry["verified"] == NOT_VERIFIED and options.verify:
            return f"{entry['source']}: not verified: {entry['verification']}"
    if options.max_compiles is None or compiles <= options.max_compiles:
        return None
    lines = [f"  {entry['source']}: {entry['reason']}" for entry in entries if entry["compiled"]]
    lines[_MOST_REASONS:] = [f"  and {len(lines) - _MOST_REASONS} more"] * (len(lines) > _MOST_REASONS)
    plural = "s" * (compiles != 1)
    return "\n".join([f"{compiles:,} compile{plural}, and --max-compiles is {options.max_compiles}:", *lines])


def _next_step(products: list[Product]) -> str:
    suspects = ",".join(sorted({name for product in products for name in product.suspects}))
    return "No model was written." + f" If rounding is the cause, pass --skip-rule {suspects}." * bool(suspects)


def _withdraw_paths(report: Mapping[str, Any]) -> None:
    for entry in report["models"]:
        entry["output"] = entry["feeds"] = None
        if entry["training"]:
            entry["training"] |= {"step": None, "state": None}
