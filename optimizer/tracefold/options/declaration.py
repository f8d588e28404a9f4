"""Declares options, in groups that passes read."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import get_annotations
from types import UnionType
from typing import Any, ClassVar, Literal, TypeVar, Union, dataclass_transform, get_args, get_origin

from tracefold.options.values import check, check_range, flag

_Value = TypeVar("_Value")
EDITING_COMMANDS = ("optimize", "train", "inspect")
NO_COMMAND = ("",)  # for what a command decides by itself


@dataclass(frozen=True)
class Option:
    """One option: the keyword `name`, and the flag of that name with dashes."""

    default: Any
    help: str
    metavar: str = ""
    default_text: str = ""  # for a default that its value does not tell
    parse: Callable[[Sequence[str]], object] | None = None  # reads what was typed, if its type does not say how
    least: float | None = None
    most: float = math.inf
    is_positive: bool = False
    needs: tuple[str, ...] = ()  # options that must be set if this one is; "a|b" asks for either
    contradicts: tuple[str, ...] = ()  # flags that must not be, such as "no_fold"
    commands: tuple[str, ...] = ()  # if not those of its group
    is_hidden: bool = False  # whether only the manual shows it
    # These come from its group.
    name: str = ""
    heading: str = ""
    annotation: Any = None

    @property
    def types(self) -> list[Any]:
        """The members of its annotation's union."""
        is_union = get_origin(self.annotation) in (Union, UnionType)
        return list(get_args(self.annotation)) if is_union else [self.annotation]

    @property
    def choices(self) -> list[str]:
        return [choice for kind in self.types if get_origin(kind) is Literal for choice in get_args(kind)]

    def is_set_by(self, value: object) -> bool:
        """Return whether a value asks for anything but the default."""
        is_empty = isinstance(value, list | tuple | dict) and not value
        return value is not None and not is_empty and value != self.default

    def check(self, value: Any) -> None:
        if self.choices and value is not None:
            check(value in self.choices, f"{flag(self.name)} must be one of {', '.join(self.choices)}")
        if self.least is not None or self.is_positive:
            check_range(self.name, value, self.least or 0, self.most, above=self.is_positive)


def option(default: _Value, help: str, metavar: str = "", **details: Any) -> _Value:
    """Declare a field of an `OptionGroup`. The `details` are fields of `Option`."""
    return field(default_factory=lambda: default, metadata={Option: Option(default, help, metavar, **details)})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class OptionGroup:
    """The options of one feature, as a frozen record. Its module must import nothing slow, for `--help`'s sake."""

    heading: ClassVar[str]  # in --help and in the manual
    commands: ClassVar[tuple[str, ...]] = ("optimize",)
    needs: ClassVar[tuple[str, ...]] = ()  # options that each of these needs

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)

    def __post_init__(self) -> None:
        for each in self.options():
            each.check(getattr(self, each.name))
        self.check()

    def check(self) -> None:
        """Raise `OptionError` for what the declarations cannot rule out."""

    @classmethod
    @cache
    def options(cls) -> tuple[Option, ...]:
        """Return the declaration of each field, completed from the group."""
        return tuple(cls._completed())

    @classmethod
    def _completed(cls) -> Iterator[Option]:
        annotations = get_annotations(cls, eval_str=True)
        for each in dataclasses.fields(cls):  # type: ignore[arg-type]
            declared: Option = each.metadata[Option]
            yield dataclasses.replace(
                declared,
                name=each.name,
                heading=cls.heading,
                annotation=annotations.get(each.name, each.type),
                commands=declared.commands or cls.commands,
                needs=(*cls.needs, *declared.needs),
            )
