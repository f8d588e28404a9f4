"""What a pass is: a named function that takes a context, changes its model, and returns what it changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tracefold.dump.events import Event, PassRecord
from tracefold.dump.view import TrainingView, View
from tracefold.ir.graph import Value
from tracefold.ir.model import Model
from tracefold.ir.numbering import Numbering
from tracefold.options import Options
from tracefold.rewrite.record import Restraint, RewriteRecord
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.weights.weight import Weight


class Promotion(NamedTuple):
    """A constant that is to become an input."""

    slot: int  # its place among the constants of the model's fingerprint
    value: Value
    name: str
    is_named: bool = False  # whether --promote-input chose it


class Copy(NamedTuple):
    value: Value
    original: Value
    stands_for: str = ""  # the name that its reader read. It is empty if the copy took that name over.


@dataclass
class TrainingPlan:
    """What the training passes have decided so far."""

    output_index: int
    parameters: list[Value]
    own_names: dict[Value, list[str]] = field(default_factory=dict)  # of each parameter before it was copied
    merged: dict[Value, list[str]] = field(default_factory=dict)  # the names of the twins that each stands for
    copies: list[Copy] = field(default_factory=list)
    statistics: list[Value] = field(default_factory=list)  # that training updates without a gradient
    spellings: dict[Value, list[str]] = field(default_factory=dict)  # all the names that globs are tried on
    modules: dict[Value, str] = field(default_factory=dict)
    view: TrainingView = field(default_factory=TrainingView)

    def output(self, model: Model) -> Value:
        """Return the output that the loss reads. Folding may put another value in its place."""
        return model.graph.outputs[self.output_index]


@dataclass
class PassContext:
    model: Model
    options: Options
    original_op_counts: dict[str, int]
    promotions: list[Promotion] = field(default_factory=list)
    plan: TrainingPlan | None = None
    records: list[PassRecord] = field(default_factory=list)
    restraint: Restraint = field(default_factory=Restraint)
    rewrites: RewriteRecord = field(default_factory=RewriteRecord)
    notes: list[str] = field(default_factory=list)  # warnings for the user
    suggestions: list[str] = field(default_factory=list)  # flags that would help
    feeds: dict[str, Weight] = field(default_factory=dict)  # this model's values of the inputs that passes have added
    kept_feeds: set[str] = field(default_factory=set)  # those that the user knows by name, so they are never folded
    defaults: dict[str, Weight] = field(default_factory=dict)  # those of the model that the program is without feeds
    current_shapes: ShapeAnalysis | None = None  # Left by a pass that kept them up to date; see `Pass.keeps_shapes`.
    numbering: Numbering = field(init=False)  # from the end of the preparation passes on

    def number_model(self) -> None:
        self.numbering = Numbering(self.model)

    def shapes(self) -> ShapeAnalysis:
        """Return the facts of the model as it is now."""
        if self.current_shapes is None:
            self.current_shapes = ShapeAnalysis(self.model).infer_all()
        return self.current_shapes

    def view(self, verbose: bool) -> View:
        if self.plan is None:
            return View(self.model, self.numbering, verbose, None)
        return View(self.model, self.numbering, verbose, self.plan.view)


PassFunction = Callable[[PassContext], Sequence[Event]]


@dataclass(frozen=True)
class Pass:
    name: str
    run: PassFunction
    is_wanted: Callable[[Options], object]
    keeps_shapes: bool  # true if `context.current_shapes` is still right afterwards
    edits: bool  # true if it changes what the model takes or computes, so that the result is verified against that
    log_tag: str | None
    logged_when_idle: bool


def compiler_pass(
    name: str,
    *,
    when: Callable[[Options], object],
    keeps_shapes: bool = False,
    edits: bool = False,
    log_tag: str | None = None,
    logged_when_idle: bool = False,
) -> Callable[[PassFunction], Pass]:
    """Make a pass of a function. It runs `when` the options ask for it, and the log shows it if it has a tag."""

    def make(run: PassFunction) -> Pass:
        return Pass(name, run, when, keeps_shapes, edits, log_tag, logged_when_idle)

    return make


def run_passes(passes: Iterable[Pass], context: PassContext) -> None:
    for each in passes:
        events = list(each.run(context))
        context.records.append(PassRecord(each.name, events, each.log_tag, each.logged_when_idle))
        if not each.keeps_shapes:
            context.current_shapes = None
