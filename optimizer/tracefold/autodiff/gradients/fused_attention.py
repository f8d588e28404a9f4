"""Lowers onnxruntime's attention ops. Inside, tensors have the axes [batch, heads, positions, features]."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tracefold.autodiff.builder import GradientBuilder
from tracefold.autodiff.errors import NoGradientError
from tracefold.autodiff.registry import contrib, lowering
from tracefold.ir.graph import Value
from tracefold.shapes import dims
from tracefold.shapes.arguments import TO_THE_END
from tracefold.shapes.facts import Op, known
from tracefold.weights.datatypes import DataType

_SWAP = [0, 2, 1, 3]  # heads and positions
# The attributes that the lowerings leave out, each with the values at which it has no effect.
_NEUTRAL: dict[str, Collection[object]] = {
    "causal": (1,),
    "is_packed_batching": (0,),
    "k_quant_type": ("NONE",),
    "past_present_share_buffer": (0,),
    "sliding_window_cache": (0,),
    "smooth_softmax": (-1, 0),
    "v_quant_type": ("NONE",),
}


def _require_plain(op: Op, inputs: int, outputs: int, **neutral: Collection[object]) -> None:
    """Refuse a node that uses more than its first `inputs` and `outputs`, or an attribute that is left out."""
    used = [name for name, values in (_NEUTRAL | neutral).items() if op.attr(name) not in (None, *values)]
    used += [f"input {index}" for index, value in enumerate(op.node.inputs) if value and index >= inputs]
    used += [f"output {index}" for index, value in enumerate(op.node.outputs) if value.use_count and index >= outputs]
    if used:
        raise NoGradientError(f"it uses {used[0]}, which tracefold cannot train through")


def _last_size(b: GradientBuilder, value: Value) -> int:
    [size] = known(dims.static(b.shape(value)[-1:]))
    return size


def _in_heads(b: GradientBuilder, value: Value, heads: int) -> Value:
    if len(b.shape(value)) == 4:
        return value
    return b.Transpose(b.Reshape(value, [0, 0, heads, _last_size(b, value) // heads]), perm=_SWAP)


def _joined(b: GradientBuilder, value: Value) -> Value:
    [heads] = known(dims.static(b.shape(value)[1:2]))
    return b.Reshape(b.Transpose(value, perm=_SWAP), [0, 0, heads * _last_size(b, value)])


def _after(b: GradientBuilder, past: Value | None, new: Value) -> Value:
    """Return new keys or values after the past ones, whose width a model may have left open."""
    return new if past is None else b.Concat(b.Reshape(past, [0, 0, 0, _last_size(b, new)]), new, axis=2)


def _scores(op: Op, b: GradientBuilder, query: Value, key: Value) -> Value:
    scale = op.attr("scale") or _last_size(b, query) ** -0.5
    return b.MatMul(b.Mul(query, scale), b.Transpose(key, perm=[0, 1, 3, 2]))


def _only_where(b: GradientBuilder, is_seen: Value, scores: Value, otherwise: float = -np.inf) -> Value:
    return b.Add(scores, b.Where(is_seen, b.like(scores, 0), b.like(scores, otherwise)))


def _rotated(b: GradientBuilder, x: Value, positions: Value, tables: list[Value], is_interleaved: bool) -> Value:
    """Turn pairs of features by the angles whose cosines and sines the `tables` have for each position."""
    half = _last_size(b, tables[0])
    cos, sin = (b.Unsqueeze(b.Gather(table, positions), [-3]) for table in tables)
    cuts = [(0, 2 * half, 2), (1, 2 * half, 2)] if is_interleaved else [(0, half, 1), (half, 2 * half, 1)]
    first, second, rest = (b.slice(x, [(3, *cut)]) for cut in [*cuts, (2 * half, TO_THE_END, 1)])
    parts = [b.Sub(b.Mul(first, cos), b.Mul(second, sin)), b.Add(b.Mul(second, cos), b.Mul(first, sin))]
    if is_interleaved:
        parts = [b.Reshape(b.Concat(*(b.Unsqueeze(part, [4]) for part in parts), axis=4), [0, 0, 0, 2 * half])]
    return b.Concat(*parts, rest, axis=3)


@lowering(contrib("RotaryEmbedding"))
def rotary_embedding(op: Op, b: GradientBuilder) -> list[Value]:
    width = 2 * _last_size(b, op[2])
    _require_plain(op, inputs=4, outputs=1, scale=(1,), rotary_embedding_dim=(0, width))
    x, positions = _in_heads(b, op[0], op.attr("num_heads") or _last_size(b, op[0]) // width), op[1]
    if op.rank(1) < 2:  # It is only the first position.
        positions = b.Add(b.arange(b.size(x, 2)), positions)
    result = _rotated(b, x, positions, [op[2], op[3]], op.flag("interleaved"))
    return [result if op.rank() == 4 else _joined(b, result)]


@lowering(contrib("GroupQueryAttention"))
def group_query_attention(op: Op, b: GradientBuilder) -> list[Value]:
    """Lower GroupQueryAttention. Its past is a buffer, of which each example has filled a length of its own."""
    _require_plain(op, inputs=11, outputs=1)
    heads, groups = op.attr("num_heads"), op.attr("kv_num_heads")
    if op.get(1) is None:
        query, key, value = b.split(_in_heads(b, op[0], heads + 2 * groups), 1, [heads, groups, groups])
    else:
        query, key, value = _in_heads(b, op[0], heads), _in_heads(b, op[1], groups), _in_heads(b, op[2], groups)
    length, last = b.size(query, 2), b.Reshape(b.Cast(op[5], to=DataType.INT64.value), [-1, 1])
    filled = b.Max(b.Sub(b.Add(last, 1), length), 0)
    key_positions = positions = b.Add(filled, b.arange(length))
    if op.attr("do_rotary"):
        turned = positions
        if op.get(9) is not None:  # In a first prompt, the kernel counts on from the first of the given positions.
            counted = b.Add(positions, b.Slice(b.Reshape(op[9], [-1]), [0], [1]))
            turned = b.Where(b.Equal(b.cast(op[6], length), length), counted, op[9])
        query, key = (_rotated(b, x, turned, [op[7], op[8]], op.flag("rotary_interleaved")) for x in (query, key))
    if op.get(3) is not None:
        slots = b.arange(b.size(op[3], 2))  # The empty ones count as lying in the future.
        key_positions = b.Concat(b.Where(b.Less(slots, filled), slots, np.iinfo(np.int32).max), positions, axis=1)
    key, value = (_repeated(b, _after(b, op.get(index), x), heads, groups) for index, x in ((3, key), (4, value)))
    key_positions = b.Unsqueeze(key_positions, [1, 2])
    scores = _scores(op, b, query, key)
    if cap := op.attr("softcap"):
        scores = b.Mul(b.Tanh(b.Div(scores, cap)), cap)
    if op.get(10) is not None:
        bias = b.Expand(op[10], b.Concat(b.Shape(scores, end=3), [1], axis=0))
        columns = b.Expand(b.Min(key_positions, b.Sub(b.size(bias, 3), 1)), b.Shape(scores))
        scores = b.Add(scores, b.GatherElements(bias, columns, axis=3))
    positions, newest = b.Unsqueeze(positions, [1, 3]), b.Unsqueeze(b.Min(positions, last), [1, 3])
    is_seen, window = b.LessOrEqual(key_positions, newest), op.attr("local_window_size", -1)
    if window < 0:
        return [_joined(b, b.MatMul(b.Softmax(_only_where(b, is_seen, scores)), value))]
    oldest = b.Sub(positions, window - 1)
    is_seen = b.And(is_seen, b.GreaterOrEqual(key_positions, b.Min(oldest, newest)))
    result = b.MatMul(b.Softmax(_only_where(b, is_seen, scores)), value)
    return [_joined(b, b.masked(result, b.LessOrEqual(oldest, newest)))]  # A window that holds only padding gives 0.


def _repeated(b: GradientBuilder, value: Value, heads: int, groups: int) -> Value:
    """Return a copy of each group's keys or values for each of its heads."""
    copies = b.Expand(b.Unsqueeze(value, [2]), [heads // groups, 1, 1])
    return b.Reshape(copies, b.Concat([0, heads], b.Shape(value, start=2), axis=0))


@lowering(contrib("MultiHeadAttention"))
def multi_head_attention(op: Op, b: GradientBuilder) -> list[Value]:
    _require_plain(op, inputs=8, outputs=1)
    parts = [op[0], op[1], op[2]]
    if op.get(3) is not None:
        biases = b.split(op[3], 0, [_last_size(b, part) for part in parts])
        parts = [b.Add(part, bias) for part, bias in zip(parts, biases, strict=True)]
    return [_attended(op, b, parts, op.get(4), op.get(5), [op.get(6), op.get(7)])]


@lowering(contrib("Attention"))
def projecting_attention(op: Op, b: GradientBuilder) -> list[Value]:
    _require_plain(op, inputs=6, outputs=1, do_rotary=(0,))
    projected = b.MatMul(op[0], op[1])
    if op.get(2) is not None:
        projected = b.Add(projected, op[2])
    parts = b.split(projected, 2, op.attr("qkv_hidden_sizes") or [_last_size(b, op[1]) // 3] * 3)
    pasts = [op.get(4) and b.Gather(op[4], np.int64(index)) for index in (0, 1)]
    return [_attended(op, b, list(parts), op.get(3), op.get(5), pasts)]


def _attended(
    op: Op, b: GradientBuilder, parts: list[Value], mask: Value | None, bias: Value | None, pasts: list[Value | None]
) -> Value:
    """Return the result for queries, keys and values. The `mask` has lengths, or a flag for each key or each pair."""
    query, key, value = (_in_heads(b, part, op.attr("num_heads")) for part in parts)
    key, value = _after(b, pasts[0], key), _after(b, pasts[1], value)
    scores, key_positions = _scores(op, b, query, key), b.arange(b.size(key, 2))
    if bias is not None:
        scores = b.Add(scores, bias)
    if mask is not None:
        if len(b.shape(mask)) == 1:
            lengths = b.Unsqueeze(b.Reshape(b.cast(mask, key_positions), b.size(query, 0)), [1])
            is_on = b.Less(key_positions, lengths)
        else:
            is_on = b.Greater(mask, 0)
        is_on = b.Unsqueeze(is_on, range(1, 5 - len(b.shape(is_on))))
        scores = _only_where(b, is_on, scores, op.attr("mask_filter_value", -10000.0))
    if op.attr("unidirectional"):
        positions = b.arange(b.size(query, 2))
        if pasts[0] is not None:
            positions = b.Add(positions, b.size(pasts[0], 2))
        scores = _only_where(b, b.LessOrEqual(key_positions, b.Unsqueeze(positions, [1])), scores)
    return _joined(b, b.MatMul(b.Softmax(scores), value))
