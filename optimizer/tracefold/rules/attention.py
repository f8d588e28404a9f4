"""Attention, which has an op of its own from opset 23."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracefold.ir.graph import Value
from tracefold.rewrite.budget import released
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import Result, only, require, rule
from tracefold.rules.growth import without_growth
from tracefold.rules.heads import (
    HEADS_FIRST,
    UNMOVED,
    Heads,
    broadcast_against,
    heads_of,
    keys_of,
    laid_out,
    size_of,
    ungrouped,
)
from tracefold.rules.masks import is_causal, may_hide_a_row
from tracefold.rules.patterns import both_orders, number_of, reader_of, unscaled
from tracefold.shapes import arguments, dims
from tracefold.shapes.dims import Shape
from tracefold.shapes.facts import Op, known
from tracefold.weights.datatypes import DataType

# onnxruntime takes the lowest float32 in a mask for minus infinity. Times this, it is the next number above.
_JUST_BELOW_ONE = np.nextafter(np.float32(1), np.float32(0))


class _Scores(NamedTuple):
    """The parts of a Softmax's input: the product of queries and keys, its scale, and the terms added to it."""

    product: Op
    scale: float
    terms: tuple[Value, ...]  # a mask, a bias for each pair of positions, or both


def _scores(b: Rewrite, reader: Op, total: Value, most_terms: int = 2) -> _Scores | None:
    """Split a Softmax's input into the product of the queries and the keys, and what is added to it."""
    value, scale = unscaled(b, total)
    if (product := b.find(value, "MatMul")) and total.use_count == value.use_count == 1:
        return _Scores(product, scale, ())
    add = b.find(total, "Add", reader=reader)
    if add is None or most_terms == 0:
        return None
    for rest, term in both_orders(add):
        if scores := _scores(b, add, rest, most_terms - 1):
            return scores._replace(terms=(*scores.terms, term))
    return None


def _weighted_sum(op: Op, b: Rewrite) -> tuple[Op, bool]:
    """Return the product of a Softmax with the values, and whether NaN is replaced by 0 on the way."""
    if product := reader_of(b, op, "MatMul"):
        require(product[0] is op.out)
        return product, False
    require(op.out.use_count == 2)
    where = known(b.view(only(node for node in op.out.readers() if node.op_type == "Where")))
    require(b.source(where[0], "IsNaN", reader=where)[0] is op.out is where[2])
    product = known(reader_of(b, where, "MatMul"))
    require(number_of(where, where[1], op.out) == 0 and product[0] is where.out)
    return product, True


def _without_groups(op: Op, b: Rewrite, keys: Heads, values: Heads) -> tuple[Heads, Heads]:
    """Return the keys and the values before their heads were repeated, if both were repeated alike."""
    require(keys.shape[1] == values.shape[1])
    fewer = ungrouped(op, b, keys), ungrouped(op, b, values)
    return fewer if fewer[0].shape[1] == fewer[1].shape[1] else (keys, values)


class _Match(NamedTuple):
    """The operands of an attention, with the keys and values as they were before their heads were repeated."""

    queries: Heads
    keys: Heads
    values: Heads
    terms: tuple[Value, ...]
    scale: float
    product: Op  # of the Softmax and the values
    gives_nan: bool  # for a row that is wholly masked

    def merge(self, b: Rewrite) -> Op | None:
        """Return the Transpose after the product, if Attention can part and merge the heads itself."""
        operands = self.queries, self.keys, self.values
        if self.gives_nan or not all(each.perm == HEADS_FIRST and dims.static(each.shape[1::2]) for each in operands):
            return None
        merge = reader_of(b, self.product, "Transpose")
        return merge if merge and arguments.permutation(merge) == HEADS_FIRST else None


def _match(op: Op, b: Rewrite) -> _Match:
    require(op.opset >= 23 and op.dtype() == DataType.FLOAT and op.rank() == 4 and op.axis(-1) == 3)
    (product, scale, terms), (last, is_guarded) = known(_scores(b, op, op[0])), _weighted_sum(op, b)
    (left, left_scale), (right, right_scale) = unscaled(b, product[0]), unscaled(b, product[1])
    scale *= left_scale * right_scale
    queries, keys, values = heads_of(op, b, left), keys_of(op, b, right), heads_of(op, b, last[1])
    require(0 < scale < math.inf and keys.shape[1] in (1, queries.shape[1]))
    gives_nan = not is_guarded and may_hide_a_row(op, terms)
    return _Match(queries, *_without_groups(op, b, keys, values), terms, scale, last, gives_nan)


def _mask(op: Op, b: Rewrite, match: _Match, past: Heads | None = None) -> Heads | None:
    """Return the sum of the terms with a row for each query and a column for each key, as onnxruntime needs it.

    There is none if `is_causal` does the same.
    """
    length, earlier = match.queries.shape[2], past.shape[2] if past else 0
    is_square = len(match.terms) == 1 and match.keys.shape[2] == length
    if not match.terms or (is_square and is_causal(op, b, match.terms[0], length, earlier)):
        return None
    shape = dims.broadcast_shapes(*map(op.shape, match.terms))
    require(len(shape) <= 4)
    full_shape = dims.broadcast_shapes(shape, (1, 1, length, earlier + match.keys.shape[2]))
    require(full_shape[1] == 1 or dims.low(match.queries.shape[1]) > 1)
    mask = b.Mul(reduce(b.Add, match.terms), _JUST_BELOW_ONE)
    if shape != full_shape:
        target = size_of(b, match.keys, 2)
        if past:
            target = b.Add(size_of(b, past, 2), target)
        if shape[:-1] != full_shape[:-1]:
            target = b.Concat([1, 1], size_of(b, match.queries, 2), target, axis=0)
        mask = b.Expand(mask, target)
    return Heads(mask, UNMOVED, full_shape)


def _padded(op: Op, b: Rewrite, operands: Sequence[Value]) -> list[Value]:
    """Return tensors with one row of zeros on each axis that is empty, as onnxruntime's Attention fails on those.

    Most exports fail on empty tensors themselves, and need no padding.
    """
    is_nonzero = b.proofs(op).is_nonzero
    require(all(is_nonzero(b.shape(value)[-1]) for value in operands[:3]))
    pads: dict[Shape, Value] = {}
    for value in operands:
        shape = b.shape(value)
        if shape not in pads and not all(map(is_nonzero, shape)):
            pads[shape] = b.Concat([0] * len(shape), b.Max(b.Sub([1], b.Shape(value)), [0]), axis=0)
    return [b.Pad(value, pads[b.shape(value)]) if b.shape(value) in pads else value for value in operands]


def _attention(b: Rewrite, match: _Match, operands: Sequence[Value | None]) -> list[Value]:
    """Add an Attention of queries, keys, values, a mask or None, and perhaps a past. Return its outputs."""
    attributes: dict[str, object] = {"scale": match.scale}
    if match.terms and operands[3] is None:
        attributes["is_causal"] = 1
    if match.merge(b):
        attributes |= {"q_num_heads": match.queries.shape[1], "kv_num_heads": match.keys.shape[1]}
    result, *presents = b.multi("Attention", 3 if operands[4:] else 1, *operands, **attributes)
    if match.gives_nan and operands[3]:  # A row of minus infinity is NaN after a Softmax, and zero after an Attention.
        result = b.Add(result, b.Mul(b.ReduceMax(operands[3], [-1]), 0.0))
    return [result, *presents]


def _replacement(op: Op, b: Rewrite, match: _Match, result: Value) -> dict[Value, Value]:
    """Return an Attention's result in place of the last value that it stands for, whose name it so takes."""
    merge, simplify = match.merge(b), b.proofs(op).simplify
    if merge is None:
        return {match.product.out: result}
    if flat := reader_of(b, merge, "Reshape"):
        theirs, ours = ([*map(simplify, b.shapes[value].shape or ())] for value in (flat.out, result))
        takes_the_rest = (b.shapes[flat[1]].values or ())[2:] == (-1,)
        if ours and (theirs == ours or (takes_the_rest and theirs[:2] == ours[:2])):
            return {flat.out: result}
    sizes = known(dims.static([match.queries.shape[1], match.values.shape[3]]))
    return {merge.out: b.Reshape(result, [0, 0, *sizes])}


def _cache(op: Op, b: Rewrite, present: Heads) -> tuple[Heads, Heads]:
    """Return the past and the new part of some keys or values."""
    concat = b.source(present.value, "Concat")
    require(present.perm == UNMOVED and concat.axis() == 2 and len(concat.inputs) == 2)
    past, new = Heads(concat[0], UNMOVED, concat.shape()), heads_of(op, b, concat[1])
    require(concat.node.graph is op.node.graph and dims.static(new.shape[1::2]) == past.shape[1::2])
    require(all(map(b.proofs(op).is_nonzero, new.shape)))
    return past, new


def _with_batch_of(b: Rewrite, new: Heads, pasts: Sequence[Heads]) -> list[Value]:
    """Return views of the past keys and values. Concat takes an empty past of any batch size; Attention does not."""
    if all(past.shape[0] == new.shape[0] for past in pasts):
        return [past.value for past in pasts]
    batch, sizes = size_of(b, new, 0), [known(dims.static(past.shape[1::2])) for past in pasts]
    targets = {(count, size): b.Concat(batch, [count, 0, size], axis=0) for count, size in dict.fromkeys(sizes)}
    return [b.Reshape(past.value, targets[count, size]) for past, (count, size) in zip(pasts, sizes, strict=True)]


def _cache_lengths(b: Rewrite, present: Heads, past: Heads, new: Heads) -> dict[Value, Value]:
    """Return a sum of two lengths in place of each Shape that reads the cache's length, as a mask's Slice does."""
    sizes = (node.outputs[0] for node in present.value.readers() if node.op_type == "Shape")
    lengths = [value for value in sizes if b.shapes[value].values == (present.shape[2],)]
    return {value: b.Add(size_of(b, past, 2), size_of(b, new, 2)) for value in lengths}


def _cached_attention(op: Op, b: Rewrite) -> dict[Value, Value]:
    whole, proofs = _match(op, b), b.proofs(op)
    (past_keys, keys), (past_values, values) = _cache(op, b, whole.keys), _cache(op, b, whole.values)
    # Of all axes that the inputs declare with one name, only a cache's two lengths are taken to be equal.
    lengths = {b.shapes.axis_name(past.shape[2]) or past.shape[2] for past in (past_keys, past_values)}
    require(len(lengths) == 1 and proofs.simplify(keys.shape[2]) == proofs.simplify(values.shape[2]))
    require(len({proofs.simplify(each.shape[0]) for each in (whole.queries, keys, values)}) == 1)
    require(all(map(proofs.is_nonzero, whole.queries.shape)))
    match, built = whole._replace(keys=keys, values=values), len(b.nodes)
    lengths_read = _cache_lengths(b, whole.keys, past_keys, keys)  # first, as the mask may need them
    mask = _mask(op, b, match, past_keys)
    require(not mask or not any(proofs.widens(mask.shape[axis], match.queries.shape[axis]) for axis in (0, 2)))
    operands = [laid_out(b, each, match.merge(b) is not None) for each in (match.queries, keys, values)]
    pasts = _with_batch_of(b, keys, [past_keys, past_values])
    result, *presents = _attention(b, match, [*operands, mask and mask.value, *pasts])
    replacement, old_presents = _replacement(op, b, match, result), [whole.keys.value, whole.values.value]
    going = released(b.shapes.semantics, replacement | lengths_read).nodes
    if all(reader in going for value in old_presents for reader in value.readers()):
        return replacement | lengths_read | dict(zip(old_presents, presents, strict=True))
    b.discard(keep=built)  # Another node reads the cache, and may need it before the Attention has run.
    mask = _mask(op, b, whole)
    [result] = _attention(b, whole, [laid_out(b, whole.queries, is_flat=False), *old_presents, mask and mask.value])
    return _replacement(op, b, whole, result)


def _plain_attention(op: Op, b: Rewrite) -> dict[Value, Value]:
    match = _match(op, b)
    queries, keys, values, is_flat = match.queries, match.keys, match.values, match.merge(b) is not None
    masks = list(filter(None, [_mask(op, b, match)]))
    batches = [queries, keys, values, *masks]
    operands = [
        broadcast_against(op, b, queries, {0: batches, 2: masks}, is_flat),
        broadcast_against(op, b, keys, {0: batches, 2: [values]}, is_flat),
        broadcast_against(op, b, values, {0: batches}, is_flat),
        *(mask.value for mask in masks),
    ]
    padded = _padded(op, b, operands)
    # A copy of the keys or values pays only in place of the Transpose that the flat form saves.
    require(is_flat or not any(b.find(value, ("Expand", "Pad")) for value in padded[1:3]))
    [result] = _attention(b, match, [*padded, None][:4])
    if padded[0] is not operands[0]:
        axes = list(range(len(b.shape(result)) - 1))
        result = b.Slice(result, [0] * len(axes), b.Shape(operands[0], end=-1), axes)
    return _replacement(op, b, match, result)


@rule("Softmax", exact=False, late=True)
def fuse_cached_attention(op: Op, b: Rewrite) -> Result:
    """Attention to Concat(past, k) and Concat(past, v) -> Attention with its own past and present, with --opset 23"""
    return without_growth(op, b, _cached_attention)


@rule("Softmax", exact=False, late=True)
def fuse_attention(op: Op, b: Rewrite) -> Result:
    """Softmax(q @ Transpose(k) * scale + bias + mask) @ v -> Attention(q, k, v, bias + mask), with --opset 23"""
    return without_growth(op, b, _plain_attention)
