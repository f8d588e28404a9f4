"""The kinds of difference between two models, and their words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import field

from tracefold.events import Note, Reason
from tracefold.fingerprint.outline import FREE, WHY_FIXED, Constant

_MOST_LISTED, _MOST_OPS = 4, 3


class FirstModel(Reason):
    template = "first model of this structure"


class OtherOps(Reason):
    """The ops that a graph has more or fewer of. That is all that a history without wiring can tell."""

    more: dict[str, int]
    fewer: dict[str, int]

    def __str__(self) -> str:
        parts = [f"{count} more {op}" for op, count in self.more.items()]
        parts += [f"{count} fewer {op}" for op, count in self.fewer.items()]
        how = f"has {', '.join(parts)} than" if parts else "is wired differently from"
        return f"{FirstModel()}: it {how} the closest"


class CannotPromote(Note):
    name: str
    role: str

    def __str__(self) -> str:
        return f"`{self.name}` {WHY_FIXED[self.role]}, so it cannot be promoted"


class Difference(Reason):
    """One way in which a model differs from another, and where."""

    module: str = field(default="", kw_only=True)
    scope: str = field(default="", kw_only=True)  # the subgraph or the function

    def what(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        text, places = self.what(), []
        if self.module and f"`{self.module}." not in text:  # A weight's name may tell it already.
            places.append(f"`{self.module}`")
        if self.scope:
            places.append(self.scope)
        return text + "".join(f", in {place}" for place in places)


class NodesReplaced(Difference):
    """A connected region of nodes that only one of the models has."""

    removed: list[str]
    added: list[str]
    name: str  # of the first of them
    constant: str  # that the other model has in their place, if any

    def what(self) -> str:
        verb = "was" if len(self.removed or self.added) == 1 else "were"
        if self.removed and self.added:
            text = f"{_nodes(self.removed)} {verb} replaced by {_nodes(self.added)}"
        else:
            text = f"{_nodes(self.removed or self.added)} {verb} {'added' if self.added else 'removed'}"
            if self.constant:
                text += f"{' in place of' if self.added else ', leaving'} the constant `{self.constant}`"
        return text if self.module or not self.name else f"{text}, at `{self.name}`"


class NodesAdded(NodesReplaced):
    """A region that only the later model has."""


class NodesRemoved(NodesReplaced):
    """A region that only the earlier model has."""


def _nodes(labels: Sequence[str]) -> str:
    if len(labels) < _MOST_OPS:
        return " and ".join(labels)
    counts = Counter(label.partition("_")[2] for label in labels)
    parts = [f"{count:,} {op}" for op, count in counts.most_common(_MOST_OPS)]
    return f"{len(labels):,} nodes ({', '.join(parts)}{', ...' if len(counts) > _MOST_OPS else ''})"


class Rewired(Difference):
    reader: str
    before: str
    after: str
    template = "{reader} was {before} and is now {after}"


class SharingChanged(Difference):
    """Constants that one model stores once for several readers, while the other has several."""

    names: list[str]
    is_shared: bool  # in the later model

    def what(self) -> str:
        shared = "is now shared by nodes that had" if self.is_shared else "was shared by nodes that now have"
        more = f" (and {len(self.names) - 1:,} more like it)" if self.names[1:] else ""
        return f"`{self.names[0]}` {shared} separate constants{more}"


class PartChanged(Difference):
    part: str
    template = "{part} changed"


class ConstantChanged(Difference):
    """A constant has other values. Only those of a scalar or a short shape are known."""

    name: str
    before: str
    after: str
    role: str
    is_input: bool

    def what(self) -> str:
        changed = _changed(self.before, self.after)
        if self.role != FREE:
            return f"{CannotPromote(self.name, self.role)} (it {changed})"
        return f"`{self.name}` {changed}" + (" and is now an input" if self.is_input else "")


class ConstantReshaped(Difference):
    name: str
    aspect: str  # "shape" or "type"
    before: str
    after: str
    template = "`{name}` changed {aspect} from {before} to {after}"


class OpsetChanged(Difference):
    domain: str
    before: int
    after: int
    template = "opset {domain} changed from {before} to {after}"


class AttributeChanged(Difference):
    """An attribute has another value. Both texts are empty if only a digest of one was kept."""

    node: str
    name: str
    before: str
    after: str

    def what(self) -> str:
        return f"attribute `{self.name}` of {self.node} {_changed(self.before, self.after)}"


class TreesChanged(Difference):
    node: str
    template = "the trees of {node} changed, and trees cannot be promoted"


class InterfaceChanged(Difference):
    side: str  # "input" or "output"
    name: str
    before: str
    after: str
    template = "{side} `{name}` changed from {before} to {after}"


class InterfaceAdded(Difference):
    side: str
    name: str
    type: str
    template = "{side} `{name}` ({type}) was added"


class InterfaceRemoved(InterfaceAdded):
    template = "{side} `{name}` ({type}) was removed"


class Renamed(Difference):
    side: str
    before: str
    after: str
    template = "{side} `{before}` is now called `{after}`"


def of_constants(before: Constant, after: Constant) -> Difference | None:
    """Return how two constants differ, if they do."""
    if before.dtype != after.dtype:
        return ConstantReshaped(after.name, "type", before.dtype, after.dtype)
    if before.dims != after.dims:
        old, new = (str(constant.dims).replace(" ", "") for constant in (before, after))
        return ConstantReshaped(after.name, "shape", old, new)
    if before.digest != after.digest:
        return ConstantChanged(after.name, before.preview, after.preview, after.role, is_input=False)
    return None


def _changed(before: str, after: str) -> str:
    return "changed" if before == after else f"changed from {before} to {after}"


def sentence(reasons: Sequence[object]) -> str:
    """Return the first few reasons as one sentence."""
    text = "; ".join(map(str, reasons[:_MOST_LISTED]))
    if len(reasons) > _MOST_LISTED:
        text += f"; and {len(reasons) - _MOST_LISTED} more"
    return text
