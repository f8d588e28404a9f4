"""Converts one value, as a user has it, to what an input of a model declares."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tracefold.errors import TracefoldError, brief
from tracefold.shapes.fallback import fits, read_type
from tracefold.shapes.text import type_text
from tracefold.storage.arrays import as_array, is_extension_type, widened
from tracefold.weights.blocks import Array
from tracefold.weights.datatypes import DataType

FLOAT_MAPS_ONLY = "onnxruntime takes only maps of float values from Python"


def convert_value(value: Any, name: str, declared: onnx.TypeProto) -> Any:
    """Return an array, a list, a dict or None, as onnxruntime takes them. The errors name no file."""
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim == 0:
        value = value.item()
    if declared.HasField("optional_type"):
        if value is None:
            return None
        declared = declared.optional_type.elem_type
    if value is None:
        raise TracefoldError(f"{name!r} is None, and the model takes {type_text(declared)}", hint="Give it a value.")
    if declared.HasField("sequence_type"):
        return _sequence(value, name, declared)
    if declared.HasField("map_type"):
        return _map(value, name, declared)
    return _tensor(value, name, declared)


def _sequence(value: Any, name: str, declared: onnx.TypeProto) -> list[Any]:
    if not isinstance(value, list | tuple):
        value = as_array(value, name)
        if value.ndim == 0:
            cause = f"{name!r} is a single value, and the model takes {type_text(declared)}"
            raise TracefoldError(cause, hint=f"Save the items as '{name}.0', '{name}.1' and so on.")
    return [
        convert_value(item, f"{name}.{index}", declared.sequence_type.elem_type) for index, item in enumerate(value)
    ]


def holds_floats(declared: onnx.TypeProto) -> bool:
    """Return whether a map's values are float32."""
    return declared.map_type.value_type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def _map(value: Any, name: str, declared: onnx.TypeProto) -> dict[Any, float]:
    """Return a map input from a dict or from its JSON text, which is how an .npz file can hold one."""
    if not holds_floats(declared):
        raise TracefoldError(
            f"{name!r} is a {type_text(declared)}, and {FLOAT_MAPS_ONLY}", hint="Export it with those."
        )
    hint = "Give a dict of numbers, or in an .npz file its JSON text."
    try:
        if not isinstance(value, Mapping):
            value = json.loads(np.asarray(value).item())
        entries = {_map_key(key, declared): float(number) for key, number in value.items()}
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise TracefoldError(f"{name!r} is not a {type_text(declared)} ({brief(error)})", hint=hint) from error
    if not entries:
        raise TracefoldError(f"{name!r} is an empty map, which onnxruntime does not take", hint="Add an entry.")
    return entries


def _map_key(key: Any, declared: onnx.TypeProto) -> str | int:
    if declared.map_type.key_type == onnx.TensorProto.STRING:
        return _text(key)
    return int(str(key))  # JSON has only strings as keys, and int(1.5) would not fail.


def _tensor(value: Any, name: str, declared: onnx.TypeProto) -> Any:
    dtype, shape, _ = read_type(declared)
    if dtype == DataType.UNDEFINED:
        return value
    array = as_array(value, name)
    if not fits(array.shape, shape):
        cause = f"{name!r} has the shape {list(array.shape)}, and the model takes {type_text(declared)}"
        raise TracefoldError(cause, hint=_advice_on_axes(array.shape, shape or ()))
    try:
        converted = convert(array, dtype)
    except UnicodeError as error:
        hint = "Decode it from its own encoding, and save it as str."
        raise TracefoldError(f"{name!r} holds text that is not UTF-8 ({brief(error)})", hint=hint) from error
    if converted is None:
        cause = f"{name!r} holds {array.dtype} values that do not fit the model's {type_text(declared)}"
        raise TracefoldError(cause, hint="Convert the array.")
    return np.asarray(converted, order="C")


def _advice_on_axes(sizes: tuple[int, ...], declared: Sequence[int | str | None]) -> str:
    """Return how to make an array fit. A reshape would also fit, and scramble axes that are only in another order."""
    axes = list(range(len(sizes)))
    for axis in range(len(sizes) + 1):
        if fits([*sizes[:axis], 1, *sizes[axis:]], declared):
            return f"Add the missing axis, as `numpy.expand_dims(array, {axis})` does."
    for axis in axes:
        if sizes[axis] == 1 and fits([*sizes[:axis], *sizes[axis + 1 :]], declared):
            return f"Drop the spare axis, as `array.squeeze({axis})` does."
    for order in ([*axes[:1], *axes[-1:], *axes[1:-1]], [*axes[:1], *axes[2:], *axes[1:2]], axes[::-1]):
        if len(order) == len(sizes) and fits([sizes[axis] for axis in order], declared):
            return f"If its axes are in another order, such as channels last, use `array.transpose{tuple(order)}`."
    return "Give an array of that shape."


def convert(array: Array, dtype: DataType) -> Array | None:
    """Convert an array if that costs no more than the rounding of floats."""
    if dtype == DataType.STRING:
        return _strings(array)
    wanted = dtype.numpy()
    if array.dtype == wanted:
        return array
    if _is_saved_without_type(array, wanted):
        return array.view(wanted)
    array = widened(array)
    if array.dtype.kind not in "biuf":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
    if not _keeps_values(array, converted, dtype):
        return None
    return converted


def _keeps_values(original: Array, converted: Array, dtype: DataType) -> bool:
    """Return whether a conversion kept the values. Floats may be rounded, but must not overflow."""
    if not dtype.is_floating_point():
        return np.array_equal(widened(converted), original)
    if dtype.bitwidth < 8 and np.any(np.abs(original) > dtype.largest):
        return False  # These types have no infinity to show an overflow.
    return np.array_equal(np.isfinite(converted), np.isfinite(original))


def _is_saved_without_type(array: Array, wanted: np.dtype[Any]) -> bool:
    """Return whether an array is the bare bytes that `numpy.save` writes for a type of ml_dtypes."""
    return is_extension_type(wanted) and array.dtype == np.dtype((np.void, wanted.itemsize))


def _strings(array: Array) -> Array | None:
    """Return an array as str objects, or None if it is no text. onnxruntime would take bytes for their repr."""
    if array.dtype.kind not in "OSTU":
        return None
    try:
        texts = [_text(item) for item in array.flat]
    except TypeError:
        return None
    return np.array(texts, object).reshape(array.shape)


def _text(item: object) -> str:
    if isinstance(item, bytes):
        return item.decode()
    if isinstance(item, str):
        return str(item)
    raise TypeError(f"{item!r} is not text")
