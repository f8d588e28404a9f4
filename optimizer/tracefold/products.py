"""Makes what one model comes to: its program, its feeds, its training step and its entry in the report."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracefold.arrivals import Arrival
from tracefold.build import run_passes
from tracefold.delivery import Delivery
from tracefold.dump import log
from tracefold.graph.query import name_of, op_counts
from tracefold.options import Options
from tracefold.passes.driver import rounding_rules
from tracefold.programs.signature import Signature
from tracefold.runtime import inputs
from tracefold.runtime.compare import Tolerance
from tracefold.runtime.verify import FAILED, OFF, PASSED, SKIPPED, Verdict, verify
from tracefold.storage.annotations import strip_annotations
from tracefold.storage.arrays import read_arrays
from tracefold.storage.encode import encode
from tracefold.storage.reader import Stored
from tracefold.storage.skeleton import Skeleton
from tracefold.storage.weights import Weight

if TYPE_CHECKING:
    from tracefold.training.step import Step

Progress = Callable[[str, int, int], None]  # what is being done, models done, models in all


@dataclass
class Program:
    identity: Signature | str
    skeleton: Skeleton
    inputs: dict[int, str]
    metadata: dict[str, str]
    facts: dict[str, Any]  # its part of a report entry
    training: dict[str, Any] | None = None
    step: Step | None = None

    @property
    def digest(self) -> str:
        """It is asked for as late as can be, since writing the weights hashes them on the way."""
        if isinstance(self.identity, Signature):
            self.identity = self.identity.program()
        return self.identity


@dataclass
class Product:
    arrival: Arrival
    program: Program
    feeds: dict[str, Weight]
    entry: dict[str, Any]
    log: list[str] = field(default_factory=list)

    @property
    def suspects(self) -> list[str]:
        """Return the rules whose rounding could explain a failed verification."""
        return sorted(rounding_rules().intersection(self.entry["rules"])) if self.entry["verified"] == FAILED else []

    @property
    def compiles_as(self) -> str:
        """Return the digest of what a backend has to build: under training, the step."""
        return self.program.digest if self.program.step is None else self.program.step.digest

    @property
    def compiled_file(self) -> Skeleton:
        return self.program.skeleton if self.program.step is None else self.program.step.skeleton


class Courier:
    """Stages products, each program once, and notes their paths in their entries."""

    def __init__(self, delivery: Delivery) -> None:
        self.delivery = delivery
        self._staged: dict[Path, Stored] = {}

    def stage(self, product: Product) -> tuple[Stored, Stored | None]:
        """Return the program and the step as they lie on disk."""
        delivery, program, entry = self.delivery, product.program, product.entry
        source = product.arrival.stored
        final, beside = delivery.model_path(lambda: program.digest), delivery.side_files(source)
        if final not in self._staged:
            self._staged[final] = delivery.add_model(program.skeleton, final)
        entry["output"] = delivery.relative(final)
        entry["feeds"] = None
        if delivery.add_feeds(source, product.feeds, beside):
            entry["feeds"] = delivery.relative(beside.feeds)
        step = None
        if program.step is not None:
            step = delivery.add_step(program.step.skeleton, program.step.state, beside)
            entry["training"] |= {"step": delivery.relative(beside.step), "state": delivery.relative(beside.state)}
        delivery.note_leftovers(beside)
        entry["notes"] += [note for note in delivery.notes if note not in entry["notes"]]
        delivery.notes.clear()
        return self._staged[final], step


def _target_name(taken: set[str]) -> str:
    """Return the name that a training step gives its target."""
    name, suffix = "target", 0
    while name in taken:
        suffix += 1
        name = f"target_{suffix}"
    return name


class Maker:
    """Runs the passes once for all the models that are one program."""

    def __init__(
        self, options: Options, delivery: Delivery | None, progress: Progress, total: int, logs: bool, verbose: bool
    ) -> None:
        self.options, self.total, self.logs, self.verbose = options, total, logs, verbose
        self._progress = progress
        self._courier = None if delivery is None else Courier(delivery)
        self._given = None if options.inputs is None else read_arrays(options.inputs)
        self._by_variant: dict[tuple[object, ...], Program] = {}
        self._by_digest: dict[str, Program] = {}
        self._done = 0

    def _tell(self, doing: str, arrival: Arrival) -> None:
        self._progress(f"{doing} {arrival.stored.label}", self._done, self.total)

    def make(self, arrival: Arrival, promoted: dict[int, str]) -> Product:
        given = self._conformed(arrival.stored)
        key, lines = (arrival.variant(promoted), *promoted), list[str]()
        if key not in self._by_variant:
            self._by_variant[key] = self._build(arrival, promoted, lines)
        program = self._by_variant[key]
        feeds = {name: arrival.weights[slot] for slot, name in program.inputs.items()}
        product = Product(arrival, program, feeds, self._entry(arrival, program), lines)

        result = Stored(program.skeleton, arrival.stored.label)
        step = None if program.step is None else Stored(program.step.skeleton, arrival.stored.label)
        if self._courier is not None:
            self._tell("Writing", arrival)
            result, step = self._courier.stage(product)
            if self._courier.delivery.in_place and len(arrival.stored.files) > 1:
                old = ", ".join(file.name for file in arrival.stored.files[1:4])
                product.entry["notes"].append(f"the input's data ({old}) is no longer used, and was not deleted")
        product.entry["program"], product.entry["bytes"]["after"] = program.digest, result.size()
        verdict = OFF
        if self.options.verify is not False:
            self._tell("Verifying", arrival)
            verdict = self._verify(product, result, step, given)
        product.entry |= {"verified": verdict.status, "verification": verdict.detail}
        self._done += 1
        return product

    def _conformed(self, stored: Stored) -> inputs.Feed | None:
        if self._given is None:
            return None
        graph, source = stored.skeleton.proto.graph, self.options.inputs
        given = self._given
        if self.options.train:  # The file may be the data for `tracefold train`.
            target = _target_name({info.name for info in graph.input})
            given = {name: array for name, array in given.items() if name != target}
        return inputs.conform_to(graph, given, source if isinstance(source, str | os.PathLike) else None)

    def _build(self, arrival: Arrival, promoted: dict[int, str], lines: list[str]) -> Program:
        self._tell("Optimizing", arrival)
        loaded = arrival.load()
        built = run_passes(loaded, arrival.options, promoted, self.verbose)
        if self.logs:
            heading = [log.heading(arrival.stored.label)] * (self.total > 1)
            lines += [*heading, *built.log, *log.orders(built.view)]
        model = loaded.model
        facts = {"ops": op_counts(model), "inserted": built.inserted, "rules": built.rules, "left": built.left}
        program = Program(Signature(model), encode(model), built.inputs, arrival.metadata, facts)
        if self.total > 1:
            first = self._by_digest.setdefault(program.digest, program)
            program.skeleton, program.metadata = first.skeleton, first.metadata
        if loaded.plan is not None:
            program.training = {"step": None, "state": None, "parameters": list(map(name_of, loaded.plan.parameters))}
            program.training |= {"output": loaded.plan.output.name, "loss": self.options.loss}
            program.training |= {"optimizer": self.options.optimizer, "learning_rate": self.options.step_size(0)}
            program.training |= {"lr_decay": self.options.lr_decay, "steps": self.options.steps, "names": None}
            program.training |= {"modules": list(map(vars, loaded.plan.sizes)), "untied": loaded.plan.untied}
            if self.options.step:
                from tracefold.training.step import build_step  # Most runs need no gradient rules.

                self._tell("Differentiating", arrival)
                program.step = build_step(loaded.plan, loaded.numbering)
                program.training["names"] = program.step.names
        if self.options.history is not None:  # A stack trace that moved must not change the file.
            strip_annotations(program.skeleton.proto)
            if program.step is not None:
                strip_annotations(program.step.skeleton.proto)
        return program

    @staticmethod
    def _entry(arrival: Arrival, program: Program) -> dict[str, Any]:
        ops, notes = program.facts["ops"], list(arrival.notes)
        entry = {
            "source": arrival.stored.label,
            "output": None,
            "feeds": None,
            "program": None,
            "compiled": True,
            "reason": "",
            "promoted": list(program.inputs.values()),
            "inserted": program.facts["inserted"],
            "nodes": {"before": sum(arrival.ops.values()), "after": sum(ops.values())},
            "bytes": {"before": arrival.stored.size(), "after": None},
            "verified": SKIPPED,
            "verification": "",
            "ops": {"before": arrival.ops, "after": ops},
            "rules": program.facts["rules"],
            "left": program.facts["left"],
            "notes": notes,
            "producer": arrival.producer,
            "training": program.training and dict(program.training),
        }
        if program.step is not None:
            notes += program.step.notes
        if arrival.metadata != program.metadata:
            notes.append("its program's file has the metadata of an earlier model; its own is in the JSON report")
            entry["metadata"] = arrival.metadata
        return entry

    def _verify(self, product: Product, result: Stored, step: Stored | None, given: inputs.Feed | None) -> Verdict:
        feeds = {name: weight.numpy() for name, weight in product.feeds.items()}
        tolerance = Tolerance(self.options.rtol, self.options.atol)
        if given is not None and (self.options.input_shape or self.options.dim):
            inputs.conform(given, result.skeleton.proto.graph.input, (), "--inputs")
        verdict = verify(product.arrival.stored, result, tolerance, given, feeds)
        if verdict.status == PASSED and step is not None and product.program.step is not None:
            from tracefold.training.check import check_step

            checked = check_step(product.program.step, step, verdict, feeds, tolerance)
            product.entry["notes"] += checked.notes
            return checked.verdict
        return verdict
