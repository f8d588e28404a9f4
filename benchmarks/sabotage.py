"""Deliberately wrong rules and writers, each with a model that it spoils and an input that shows it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx

import base_models as bases
from base_models import Array, Feeds, Source
from tracefold.options import FeedsFormat
from tracefold.rewrite.builder import Rewrite
from tracefold.rewrite.rule import OpRule, Result, RuleSet, require, rule
from tracefold.rules import STANDARD_RULES
from tracefold.shapes.facts import Op
from tracefold.storage.arrays import read_arrays, write_arrays
from tracefold.storage.destination import Destination
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile
from tracefold.weights.weight import Weight

_WRITE = LazyProto.write
_ADD_MODEL = Destination.add_model
Writer = Callable[..., list[Path]]


@rule("Softmax", early=True)
def axis_off_by_one(op: Op, b: Rewrite) -> Result:
    require(op.axis(-1) == 3)
    return b.again(op, op[0], axis=2)


@rule("Flatten", early=True)
def batch_baked_in(op: Op, b: Rewrite) -> Result:
    return b.Reshape(op[0], [1, 16])


@rule("Squeeze", early=True)
def squeeze_without_axes(op: Op, b: Rewrite) -> Result:
    require(len(op.inputs) == 2)
    return b.Squeeze(op[0])


@rule("MaxPool", early=True)
def ceil_mode_lost(op: Op, b: Rewrite) -> Result:
    require(op.flag("ceil_mode"))
    return b.again(op, op[0], ceil_mode=0)


@rule("Gather", early=True)
def table_cut_short(op: Op, b: Rewrite) -> Result:
    require(op.dims(0) == (128, 32))
    return b.Gather(op.weight(0).numpy()[:100], op[1])


@rule("Abs", early=True)
def wrong_at_one_rate(op: Op, b: Rewrite) -> Result:
    return op[0]


@rule("Slice", early=True)
def wrong_for_long_audio(op: Op, b: Rewrite) -> Result:
    require(op.ints(1) == (-256,))
    return b.Slice(op[0], [0], [256], [1])


@rule("Concat", early=True)
def cache_appended_in_front(op: Op, b: Rewrite) -> Result:
    require(op[0].name == "past_value")
    return b.again(op, op[1], op[0])


@rule("Mul", early=True)
def mask_taken_for_ones(op: Op, b: Rewrite) -> Result:
    require(op.scalar(1) == -10000)
    return b.Mul(op[0], 0.0)


@rule("Sqrt", early=True)
def constant_folded_wrongly(op: Op, b: Rewrite) -> Result:
    return b.like(op[0], np.floor(np.sqrt(op.scalar(0))))


@rule("Conv", early=True)
def bias_lost(op: Op, b: Rewrite) -> Result:
    require(len(op.inputs) == 3)
    return b.again(op, op[0], op[1])


@rule("LayerNormalization", early=True)
def epsilon_lost(op: Op, b: Rewrite) -> Result:
    require(op.attr("epsilon") is not None)
    return b.LayerNormalization(*op.inputs)


@rule("Clip", early=True)
def upper_bound_lost(op: Op, b: Rewrite) -> Result:
    require(len(op.inputs) == 3)
    return b.Clip(op[0], op[1])


@rule("Div", early=True)
def default_taken_for_constant(op: Op, b: Rewrite) -> Result:
    require(op[1].is_graph_input)
    return op[0]


@dataclass(frozen=True)
class WrongRule:
    rule: OpRule
    base: Source
    witness: Feeds

    @contextmanager
    def installed(self) -> Iterator[None]:
        rules = RuleSet([self.rule]) + STANDARD_RULES
        with patch("tracefold.rules.STANDARD_RULES", rules):
            yield


WRONG_RULES = [
    WrongRule(axis_off_by_one, bases.ENCODER, bases.sentences()),
    WrongRule(batch_baked_in, bases.CNN, bases.images()),
    WrongRule(squeeze_without_axes, bases.CNN, bases.images(1)),
    WrongRule(ceil_mode_lost, bases.CNN, bases.images(2, 7, 7)),
    WrongRule(table_cut_short, bases.ENCODER, bases.sentences(1, 120)),
    WrongRule(wrong_at_one_rate, bases.VOICE, bases.sound(rate=8000)),
    WrongRule(wrong_for_long_audio, bases.VOICE, bases.sound()),
    WrongRule(cache_appended_in_front, bases.MERGED, bases.merged_step(4)),
    WrongRule(mask_taken_for_ones, bases.ENCODER, bases.sentences(1, 4, mask=[[1, 1, 0, 0]])),
    WrongRule(constant_folded_wrongly, bases.ENCODER, bases.sentences()),
    WrongRule(bias_lost, bases.CNN, bases.images()),
    WrongRule(epsilon_lost, bases.ENCODER, bases.sentences()),
    WrongRule(upper_bound_lost, bases.CNN, bases.images(scale=20)),
    WrongRule(default_taken_for_constant, bases.SAMPLER, bases.rows(temperature=np.array([2], np.float32))),
]


def swap_spans(lazy: LazyProto, path: Path, data_name: str | None = None) -> list[Path]:
    """Write two weights of one size in each other's place."""
    payloads = list(lazy.payloads)
    *_, first, second = (index for index, payload in enumerate(payloads) if len(payload) == 32 * 32 * 4)
    payloads[first], payloads[second] = payloads[second], payloads[first]
    return _WRITE(replace(lazy, payloads=payloads), path, data_name)


def _editing(edit: Callable[[onnx.GraphProto], None]) -> Writer:
    """Return a writer that edits the model file after writing it."""

    def write(lazy: LazyProto, path: Path, data_name: str | None = None) -> list[Path]:
        files = _WRITE(lazy, path, data_name)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        edit(model.graph)
        path.write_bytes(model.SerializeToString())
        return files

    return write


def shift_offset(graph: onnx.GraphProto) -> None:
    [table] = (tensor for tensor in graph.initializer if tensor.name == "position_table")
    [offset] = (entry for entry in table.external_data if entry.key == "offset")
    offset.value = str(int(offset.value) + 16)


def drop_attribute(graph: onnx.GraphProto) -> None:
    next(node for node in graph.node if node.op_type == "LeakyRelu").ClearField("attribute")


def flip_byte(lazy: LazyProto, path: Path, data_name: str | None = None) -> list[Path]:
    """Flip the sign of one number in row 617 of the encoder's word table, in whichever file holds it."""
    files = _WRITE(lazy, path, data_name)
    data = bytearray(files[0].read_bytes())
    data[data.index(bases.ENCODER.weights["word_table"][617].tobytes()) + 3] ^= 0x80
    files[0].write_bytes(data)
    return files


def spoil_feeds(path: Path, arrays: Mapping[str, Array | Weight], feeds_format: FeedsFormat) -> None:
    write_arrays(path, arrays, feeds_format)
    written = read_arrays(path)
    written["word_table"][617, 0] += 1
    write_arrays(path, written, feeds_format)


def _staging_with(write: Writer) -> Callable[..., ModelFile]:
    """Spoil only the result, and not the scratch models that verification writes for itself."""

    def add_model(destination: Destination, lazy: LazyProto, final: Path) -> ModelFile:
        with patch.object(LazyProto, "write", write):
            return _ADD_MODEL(destination, lazy, final)

    return add_model


@dataclass(frozen=True)
class WrongWriter:
    name: str
    stand_in: Callable[..., object]
    base: Source = bases.ENCODER
    witness: Feeds = field(default_factory=lambda: bases.sentences(token=617))
    target: str = "tracefold.storage.destination.Destination.add_model"
    external: bool = False  # whether the model has its weights in a data file
    options: Mapping[str, Any] = field(default_factory=dict)

    def installed(self) -> AbstractContextManager[object]:
        return patch(self.target, self.stand_in)


WRONG_WRITERS = [
    WrongWriter("swapped weight spans", _staging_with(swap_spans)),
    WrongWriter("a wrong offset in the data file", _staging_with(_editing(shift_offset)), external=True),
    WrongWriter("a flipped byte in the model file", _staging_with(flip_byte)),
    WrongWriter("a flipped byte in the data file", _staging_with(flip_byte), external=True),
    WrongWriter("a dropped attribute", _staging_with(_editing(drop_attribute)), bases.CNN, bases.images()),
    WrongWriter(
        "a wrong value in the feeds file",
        spoil_feeds,
        target="tracefold.storage.destination.write_arrays",
        options={"promote_input": ["word_table"]},
    ),
]
