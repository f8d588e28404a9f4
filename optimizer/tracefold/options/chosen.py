"""The options that one call has chosen, and the passes that they ask for."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import get_annotations
from typing import Any, TypeVar

from tracefold.errors import OptionError, suggest
from tracefold.options.declaration import Option, OptionGroup
from tracefold.options.values import check, flag

_Group = TypeVar("_Group", bound=OptionGroup)
_Step = TypeVar("_Step")
# A function whose parameters are annotated with option groups. It yields the passes that those ask for, if any.
Builder = Callable[..., Iterable[_Step]]


def groups_of(builders: Iterable[Builder[object]]) -> Iterator[type[OptionGroup]]:
    """Yield the option groups that some builders read."""
    for builder in builders:
        yield from (kind for name, kind in get_annotations(builder, eval_str=True).items() if name != "return")


def options_of(command: str, groups: Iterable[type[OptionGroup]]) -> dict[str, Option]:
    """Return the options that a command takes, by name."""
    return {each.name: each for group in groups for each in group.options() if command in each.commands}


class Options:
    """The checked options of one call, as an instance of each option group.

    `given` has the user's values, and `fixed` those that the command sets itself.
    """

    def __init__(
        self, command: str, groups: Sequence[type[OptionGroup]], given: Mapping[str, Any], fixed: Mapping[str, Any]
    ) -> None:
        self._command, self._given, self._fixed = command, given, fixed
        declared = options_of(command, groups)
        for name in given:
            check(name in declared, f"{command} has no option {name!r}", suggest(name, declared))
        self._groups: dict[type, Any] = {}
        for group in groups:
            taken = {name: given[name] for name in options_of(command, [group]) if name in given}
            own = {each.name: fixed[each.name] for each in group.options() if each.name in fixed}
            self._groups[group] = group(**taken, **own)
        self._check_relations(declared)

    def _check_relations(self, declared: Mapping[str, Option]) -> None:
        """Raise `OptionError` for an option that lacks one that it needs, or meets one that it contradicts."""
        values = {name: value for name, value in self._given.items() if declared[name].is_set_by(value)}
        flags = {f"no_{name}" if value is False else name for name, value in (values | dict(self._fixed)).items()}
        for name, value in values.items():
            option, is_on = declared[name], name in flags
            if value is False and option.default is None:  # Ruling out what is off by default needs nothing.
                continue
            typed = flag(name if is_on else f"no_{name}")
            for other in option.needs:
                choices = other.split("|")
                check(not flags.isdisjoint(choices), f"{typed} needs {' or '.join(map(flag, choices))}")
            for other in option.contradicts if is_on else ():
                check(other not in flags, f"{typed} contradicts {flag(other)}")

    def __getitem__(self, group: type[_Group]) -> _Group:
        found: _Group = self._groups[group]
        return found

    def build(self, builders: Iterable[Builder[_Step]]) -> list[_Step]:
        """Call each builder with the groups that it reads, and return what they yield."""
        return [step for builder in builders for step in builder(*(self[kind] for kind in groups_of([builder])))]

    def fixing(self, **values: Any) -> "Options":
        """Return these options with some values that the command has decided."""
        given = {name: value for name, value in self._given.items() if name not in values}
        return Options(self._command, list(self._groups), given, {**self._fixed, **values})

    def would_take(self, name: str) -> bool:
        """Return whether an option is not set yet, and goes with those that are."""
        if self._given.get(name):
            return False
        with suppress(OptionError):
            Options(self._command, list(self._groups), {**self._given, name: True}, self._fixed)
            return True
        return False
