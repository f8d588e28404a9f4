"""Gradients of MatMul, Gemm and Einsum."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from string import ascii_letters

from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.facts import Op
from tracefold.training.autodiff.builder import EVERY_INPUT, GradientBuilder, gradient


def _swapped(b: GradientBuilder, value: Value, rank: int) -> Value:
    return b.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2])


@gradient("MatMul", (0, 1))
def matmul(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    left, right = op[0], op[1]
    if op.rank(1) == 2:  # A weight: one product over all rows, whatever the rank of the other side.
        if i:
            return b.Gemm(b.Flatten(left, axis=-1), b.Flatten(g, axis=-1), transA=1)
        return b.MatMul(g, _swapped(b, right, 2))
    if op.rank(1) == 1:
        right, g = b.Unsqueeze(right, [-1]), b.Unsqueeze(g, [-1])
    if op.rank(0) == 1:
        left, g = b.Unsqueeze(left, [0]), b.Unsqueeze(g, [-2])
    shapes, own = (b.shape(left), b.shape(right)), (left, right)[i]
    full = b.MatMul(_swapped(b, left, len(shapes[0])), g) if i else b.MatMul(g, _swapped(b, right, len(shapes[1])))
    summed = b.unbroadcast(full, own, dims.broadcast_shapes(shapes[0][:-2], shapes[1][:-2]) + shapes[i][-2:])
    return summed if own is op[i] else b.reshape_like(summed, op[i])


@gradient("Gemm", (0, 1, 2))
def gemm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 2:
        return b.Mul(b.unbroadcast(g, op[2], op.facts_of(op.out).shape), op.attr("beta", 1.0))
    first, second = op.attr("transA", 0), op.attr("transB", 0)
    if i == 0:
        operands, flags = ((op[1], g), (second, 1)) if first else ((g, op[1]), (0, 1 - second))
    else:
        operands, flags = ((g, op[0]), (1, first)) if second else ((op[0], g), (1 - first, 0))
    return b.Gemm(*operands, transA=flags[0] or None, transB=flags[1] or None, alpha=op.attr("alpha"))


def _subscripts(op: Op) -> tuple[list[str], str, Iterator[str]]:
    """Return the letters of each input and of the output, without ellipses, and the letters still free."""
    equation = op.attr("equation").replace(" ", "")
    given, arrow, result = equation.partition("->")
    terms = given.split(",")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = "..." * ("..." in given) + "".join(once)
    free = (letter for letter in ascii_letters if letter not in equation)
    spans = [op.rank(index) - len(term) + 3 if "..." in term else 0 for index, term in enumerate(terms)]
    dots = "".join(next(free) for _ in range(max(spans)))
    terms = [term.replace("...", dots[len(dots) - span :]) for term, span in zip(terms, spans, strict=True)]
    return terms, result.replace("...", dots), free


@gradient("Einsum", EVERY_INPUT)
def einsum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    term = _subscripts(op)[0][i]
    if len(set(term)) < len(term):  # A diagonal takes a product with an identity matrix.
        return b.confined(g, partial(_einsum_operand, op, b, i))
    return _einsum_operand(op, b, i, g)


def _einsum_operand(op: Op, b: GradientBuilder, i: int, g: Value) -> Value:
    terms, result, free = _subscripts(op)
    operands = [(result, g), *((term, op[index]) for index, term in enumerate(terms) if index != i)]
    own = ""
    for axis, letter in enumerate(terms[i]):
        size = b.size(op[i], axis)
        if letter in own:  # A diagonal.
            own += next(free)
            operands.append((letter + own[-1], b.identity_matrix(size, g)))
            continue
        own += letter
        if not any(letter in term for term, _ in operands):  # It was summed out on its own.
            operands.append((letter, b.Expand(b.like(g, 1), size)))
    full = b.Einsum(*(value for _, value in operands), equation=f"{','.join(term for term, _ in operands)}->{own}")
    sizes = [
        [s for n, term in enumerate(terms) for x, s in zip(term, op.shape(n), strict=True) if x == c] for c in terms[i]
    ]
    shape = tuple(dims.broadcast_shapes(*((size,) for size in column))[0] for column in sizes)
    return b.unbroadcast(b.Expand(full, b.Shape(op[i])), op[i], shape)
