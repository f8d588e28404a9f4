"""The error for a node that cannot be differentiated."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tracefold.ir.graph import Node
from tracefold.ir.query import describe
from tracefold.shapes.facts import UnknownError


class NoGradientError(Exception):
    """A node on the way to the loss cannot be differentiated. `attributed_to` fills in `node`."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.node = node


@contextmanager
def attributed_to(node: Node) -> Iterator[None]:
    """Turn whatever stops a rule into an error about its node."""
    try:
        yield
    except NoGradientError as error:
        place = "" if error.node is None else f"{describe(error.node)} inside it has none, as "
        raise NoGradientError(f"{place}{error}", node) from error
    except (UnknownError, ValueError) as error:
        raise NoGradientError("its shapes or arguments are not known ahead of time", node) from error
