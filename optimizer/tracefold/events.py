"""Events: what passes record about their work.

An event holds numbers and names, so it outlives the graph. It becomes a sentence only where it is shown: in the log,
the summary or the report.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeVar, dataclass_transform

from tracefold.errors import some


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Event:
    """A frozen record. `template` words it from its fields, and shows a list by its first few items."""

    template: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)  # Generating those for each class would slow every start.

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __str__(self) -> str:
        shown = {name: some(value) if isinstance(value, list) else value for name, value in vars(self).items()}
        return self.template.format_map(shown)

    @property
    def code(self) -> str:
        """The name of the event's kind in a JSON report, such as `rewrite_undone`."""
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()


class Change(Event):
    """Something that a pass did to the model. The log shows it."""

    is_detail: ClassVar[bool] = False  # Only a verbose log shows it.

    def verbose(self) -> str:
        """Return its line in a verbose log."""
        return str(self)


class Note(Event):
    """A warning for the user."""


class Suggestion(Event):
    """An option that would help."""

    option: ClassVar[str]


class Reason(Event):
    """Why a model needs a compile."""


class Changed(Change):
    """A change that is only counted, such as `Changed("functions inlined", 3)`."""

    what: str
    count: int
    template = "{count:>6} {what}"


class RuleHits(Change):
    """How often a rule applied."""

    rule: str
    count: int
    is_exact: bool
    template = "{count:>6} x {rule}"


class Remark(Note):
    """A warning that the verifier, the rule driver or the writer has worded itself."""

    text: str
    template = "{text}"


class PassRecord(NamedTuple):
    """The events of one pass."""

    name: str
    events: list[Event]
    log_tag: str | None = None  # A pass without one is not in the log.
    logged_when_idle: bool = False


_Kind = TypeVar("_Kind", bound=Event)


def events_of(kind: type[_Kind], records: Iterable[PassRecord]) -> list[_Kind]:
    """Return the events of one kind, in order."""
    return [event for record in records for event in record.events if isinstance(event, kind)]
