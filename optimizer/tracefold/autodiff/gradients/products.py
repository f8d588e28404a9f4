"""Gradients of MatMul, Gemm and Einsum."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from string import ascii_letters

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.registry import EVERY_INPUT, gradient
from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.einsum import axis_labels, label_sizes
from tracefold.shapes.facts import Op


def _matrix_transpose(b: GradientBuilder, value: Value, rank: int) -> Value:
    return b.Transpose(value, perm=[*range(rank - 2), rank - 1, rank - 2])


@gradient("MatMul", (0, 1))
def matmul(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    left, right = op[0], op[1]
    if op.rank(1) == 2:  # A weight: one product over all rows, whatever the rank of the other side.
        if i == 0:
            return b.MatMul(g, _matrix_transpose(b, right, 2))
        return b.Gemm(b.Flatten(left, axis=-1), b.Flatten(g, axis=-1), transA=1)
    # A vector counts as a matrix of one column on the right, and of one row on the left.
    if op.rank(1) == 1:
        right, g = b.Unsqueeze(right, [-1]), b.Unsqueeze(g, [-1])
    if op.rank(0) == 1:
        left, g = b.Unsqueeze(left, [0]), b.Unsqueeze(g, [-2])
    left_shape, right_shape = b.shape(left), b.shape(right)
    if i == 0:
        operand, batched = left, b.MatMul(g, _matrix_transpose(b, right, len(right_shape)))
    else:
        operand, batched = right, b.MatMul(_matrix_transpose(b, left, len(left_shape)), g)
    batch_shape = dims.broadcast_shapes(left_shape[:-2], right_shape[:-2])
    result = b.unbroadcast(batched, operand, batch_shape + b.shape(operand)[-2:])
    if op.rank(i) == 1:
        return b.reshape_like(result, op[i])
    return result


@gradient("Gemm", (0, 1, 2))
def gemm(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    if i == 2:
        return b.Mul(b.unbroadcast(g, op[2], op.facts_of(op.out).shape), op.attr("beta", 1.0))
    left, right = op[0], op[1]
    left_transposed, right_transposed = bool(op.attr("transA")), bool(op.attr("transB"))
    if i == 0:
        if left_transposed:
            return _scaled_product(op, b, right, g, transA=right_transposed, transB=True)
        return _scaled_product(op, b, g, right, transB=not right_transposed)
    if right_transposed:
        return _scaled_product(op, b, g, left, transA=True, transB=left_transposed)
    return _scaled_product(op, b, left, g, transA=not left_transposed)


def _scaled_product(op: Op, b: GradientBuilder, left: Value, right: Value, **flags: bool) -> Value:
    """Add a Gemm with the `alpha` of `op`, and with those of the flags that are set."""
    attributes = {name: 1 for name, is_set in flags.items() if is_set}
    return b.Gemm(left, right, **attributes, alpha=op.attr("alpha"))


def _subscripts(op: Op) -> tuple[list[str], str, Iterator[str]]:
    """Return the letters of each input and of the output, without ellipses, and the letters still free."""
    terms, output = axis_labels(op)
    free = (letter for letter in ascii_letters if letter not in op.attr("equation"))
    in_ellipsis = sorted({label for term in terms for label in term if not label.isalpha()}, key=int)
    letters = {label: next(free) for label in in_ellipsis}
    *inputs, result = ("".join(letters.get(label, label) for label in term) for term in (*terms, output))
    return inputs, result, free


@gradient("Einsum", EVERY_INPUT)
def einsum(op: Op, b: GradientBuilder, g: Value, i: int) -> Value:
    terms, _, _ = _subscripts(op)
    if len(set(terms[i])) < len(terms[i]):  # A diagonal takes a product with an identity matrix.
        return b.sparse_product(g, partial(_einsum_operand, op, b, i))
    return _einsum_operand(op, b, i, g)


def _einsum_operand(op: Op, b: GradientBuilder, i: int, g: Value) -> Value:
    """Return an input's gradient: an Einsum of g and the other inputs, with that input's letters as its output."""
    terms, output, free = _subscripts(op)
    operands = [(output, g)]
    operands += [(term, op[index]) for index, term in enumerate(terms) if index != i]
    letters = ""
    for axis, letter in enumerate(terms[i]):
        size = b.size(op[i], axis)
        if letter in letters:  # A diagonal: an output cannot repeat a letter, so a new one is tied to it.
            twin = next(free)
            letters += twin
            operands.append((letter + twin, b.identity_matrix(size, g)))
            continue
        letters += letter
        if not any(letter in term for term, _ in operands):  # It was summed out on its own.
            operands.append((letter, b.Expand(b.like(g, 1), size)))
    equation = ",".join(term for term, _ in operands) + "->" + letters
    result = b.Einsum(*(value for _, value in operands), equation=equation)
    shape = tuple(label_sizes(op, terms)[letter] for letter in terms[i])
    return b.unbroadcast(b.Expand(result, b.Shape(op[i])), op[i], shape)
