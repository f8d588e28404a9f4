"""The shape of an Einsum, in which every axis of size 1 broadcasts. The onnx package takes the first operand's size."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, InvalidNodeError, Shape
from tracefold.shapes.facts import UnknownError

_ELLIPSIS = "..."


def einsum_shape(equation: str, operands: Sequence[Shape]) -> Shape:
    left, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[str, Dim] = {}
    batch: Shape = ()
    for term, shape in zip(left.split(","), operands, strict=True):
        labelled, unlabelled = _read_term(term, shape)
        batch = dims.broadcast_shapes(batch, unlabelled)
        for letter, size in labelled:
            sizes[letter] = dims.broadcast(sizes.get(letter, 1), size)
    if not arrow:
        output = _implicit_output(left)
    before, ellipsis, after = output.partition(_ELLIPSIS)
    if not sizes.keys() >= {*before, *after} or (batch and not ellipsis):
        raise UnknownError
    return (*(sizes[letter] for letter in before), *batch, *(sizes[letter] for letter in after))


def axis_labels(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """Return a label for each axis of each operand, and of the output. Axes of an ellipsis count from its end."""
    left, arrow, output = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [rank - len(term.replace(_ELLIPSIS, "")) for term, rank in zip(terms, ranks, strict=True)]
    return list(map(_labels, terms, widths)), _labels(output if arrow else _implicit_output(left), max(widths))


def _labels(term: str, width: int) -> list[str]:
    before, ellipsis, after = term.partition(_ELLIPSIS)
    return [*before, *map(str, range(-width, 0) if ellipsis else ()), *after]


def _read_term(term: str, shape: Shape) -> tuple[list[tuple[str, Dim]], Shape]:
    """Return each letter of an operand with its size, and the sizes that its ellipsis stands for."""
    before, ellipsis, after = term.partition(_ELLIPSIS)
    start, end = len(before), len(shape) - len(after)
    if end < start or (end > start and not ellipsis):
        raise InvalidNodeError("the equation does not fit an operand's rank")
    return list(zip(before + after, shape[:start] + shape[end:], strict=True)), shape[start:end]


def _implicit_output(left: str) -> str:
    """Return the ellipsis, and then the letters that occur once, in alphabetical order."""
    counts = Counter(filter(str.isalpha, left))
    letters = "".join(sorted(letter for letter, count in counts.items() if count == 1))
    if letters not in (letters.lower(), letters.upper()):
        raise UnknownError  # Runtimes disagree on whether capitals come first.
    return _ELLIPSIS + letters
