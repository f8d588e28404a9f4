"""Reads the equation of an Einsum, and infers its shape."""

from __future__ import annotations

from collections.abc import Sequence

from tracefold.shapes import dims
from tracefold.shapes.dims import Dim, Shape
from tracefold.shapes.facts import Op, UnknownError

_ELLIPSIS = "..."


def axis_labels(op: Op) -> tuple[list[list[str]], list[str]]:
    """Return a label for each axis of each operand, and of the output.

    A label is a letter of the equation, or "-1", "-2" and so on for the axes of an ellipsis, counted from its end.
    """
    left, arrow, output = op.attr("equation").replace(" ", "").partition("->")
    if not arrow:  # The output has the ellipsis, and then the letters that occur once, in alphabetical order.
        output = _ELLIPSIS + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = left.split(",")
    widths = [
        op.rank(value) - len(term.replace(_ELLIPSIS, "")) if _ELLIPSIS in term else 0
        for term, value in zip(terms, op.inputs, strict=True)
    ]
    return list(map(_labels, terms, widths)), _labels(output, max(widths))


def _labels(term: str, width: int) -> list[str]:
    before, ellipsis, after = term.partition(_ELLIPSIS)
    return [*before, *map(str, range(-width, 0) if ellipsis else ()), *after]


def label_sizes(op: Op, terms: Sequence[Sequence[str]]) -> dict[str, Dim]:
    """Return the size that the axes with each label broadcast to. The onnx package takes the first operand's size."""
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, list(map(op.shape, op.inputs)), strict=True):
        for label, size in zip(term, shape, strict=True):
            sizes[label] = dims.broadcast(sizes.get(label, 1), size)
    return sizes


def einsum_shape(op: Op) -> Shape:
    terms, output = axis_labels(op)
    sizes, letters = label_sizes(op, terms), "".join(output)
    if "->" not in op.attr("equation").replace(" ", "") and letters not in (letters.lower(), letters.upper()):
        raise UnknownError  # Runtimes disagree on whether capitals come first.
    if not sizes.keys() >= set(output) or ("-1" in sizes and "-1" not in output):
        raise UnknownError
    return tuple(sizes[label] for label in output)
