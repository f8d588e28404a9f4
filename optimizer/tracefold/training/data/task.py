"""What a model asks of its data: which arrays it takes, which of them can be made, and what its loss compares."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
import onnx

from tracefold.ir.graph import Value
from tracefold.ir.model import unused_name
from tracefold.options.training import TrainingOptions
from tracefold.runtime import sandbox
from tracefold.runtime.feeds import required
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.shapes.fallback import Declared, read_type
from tracefold.storage.decode import decode
from tracefold.storage.reader import ModelFile
from tracefold.training.data.batch_axis import DYNAMIC_QUANTIZATION_LEEWAY, ROUNDING_LEEWAY, Forward
from tracefold.training.parameters.output import chosen_output
from tracefold.training.step.padding import MASK_NAME, padding_mask
from tracefold.training.step.training_step import Step
from tracefold.training.target import counted_labels, target_facts, token_names
from tracefold.verify.probes.clues import cache_widths, table_sizes
from tracefold.weights.blocks import Array

_PAST = re.compile(r"past(_key|_value|[._]\d|$).*")
_MADE_BY_NAME = ("token_type_ids", "segment_ids", "position_ids", "cache_position", "use_cache_branch")


@dataclass(frozen=True)
class Task:
    """A model after its edits, with the loss that is taken of it."""

    model: ModelFile
    options: TrainingOptions
    inputs: Mapping[str, onnx.ValueInfoProto]  # those that data is for, and the target
    target: str | None
    output: str
    output_shape: tuple[int | None, ...] | None
    mask: str | None  # the input that takes padded positions out of the loss
    tables: Mapping[str, int]  # the number of rows of the table that an input indexes
    widths: Mapping[str, int]  # the last size of a past, where its attention tells

    @staticmethod
    def of(shapes: ShapeAnalysis, model: ModelFile, options: TrainingOptions) -> Task:
        """Return the task of a model alone. `shapes` is from `analysis`."""
        output = chosen_output(shapes.model, None if options.head else options.output_name)
        facts, declared = shapes[output], shapes.declared(output).shape
        inputs, target, mask = {info.name: info for info in model.lazy.proto.graph.input}, None, None
        if options.loss != "output":
            target = Value(unused_name("target", inputs))
            wanted = shapes[target] = target_facts(options, facts)
            sizes = shapes.as_declared(wanted.shape)
            inputs[target.name] = onnx.helper.make_tensor_value_info(target.name, wanted.dtype or 1, sizes)
            if options.has_class_indices and not options.learn_padding:
                mask = padding_mask(shapes, target, bool(options.shift_labels))
        shape = declared if facts.shape is None else facts.shape
        static = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        target_name, mask_name = (None if value is None else value.name for value in (target, mask))
        widths = {past.name: width for past, width in cache_widths(shapes).items()}
        return Task(model, options, inputs, target_name, output.name, static, mask_name, table_sizes(shapes), widths)

    def of_step(self, step: Step) -> Task:
        """Return the task with the names and shapes of its training step."""
        inputs = {info.name: info for info in step.data_inputs()}
        return replace(self, inputs=inputs, target=step.names.target, mask=step.mask, output_shape=step.output_shape)

    @property
    def classes(self) -> int | None:
        shape, axis = self.output_shape or (), self.options.class_axis
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    @property
    def leeway(self) -> float:
        """How far examples may influence each other. Dynamic quantization finds one scale for the whole batch."""
        if any(node.op_type.startswith("DynamicQuantize") for node in self.model.lazy.proto.graph.node):
            return DYNAMIC_QUANTIZATION_LEEWAY
        return ROUNDING_LEEWAY

    @cached_property
    def required(self) -> dict[str, Declared]:
        """The types of the model's inputs that have no default."""
        infos = required(self.model.lazy.proto.graph)
        return {info.name: read_type(info.type) for info in infos if info.name in self.inputs}

    @cached_property
    def tokens(self) -> str | None:
        """The input that holds the tokens, if the model has just one."""
        integers = (name for name, kind in self.required.items() if kind.dtype.is_integer() and name != "labels")
        names = token_names(name for name in integers if len(self.required[name].shape or "..") == 2)
        return names[0] if len(names) == 1 else None

    def labels(self, feed: Mapping[str, Array]) -> Array | None:
        return counted_labels(feed, self.target, self.mask, self.options)

    def can_make(self, given: Collection[str]) -> list[str]:
        """Return the inputs that are not `given`, and that follow from the tokens if there is no past."""
        if self.tokens is None or self.tokens not in given or any(map(_PAST.fullmatch, map(str, given))):
            return []
        prefix = "decoder_" if self.tokens.startswith("decoder_") else ""
        missing = (name for name in self.required if name not in given)
        return [name for name in missing if _follows_from_tokens(name, prefix, self.required[name])]

    def feed(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Return a batch with the masks, token types, positions and empty past that it lacks."""
        feed = dict(batch)
        for name in self.can_make(batch):
            feed[name] = self._made(name, batch).astype(self.required[name].dtype.numpy())
        return feed

    def model_feed(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        """Return what the model itself takes for a batch."""
        return {name: array for name, array in self.feed(batch).items() if name != self.target}

    def _made(self, name: str, batch: Mapping[str, Array]) -> Array:
        tokens, shape = batch[str(self.tokens)], self.required[name].shape or ()
        if _PAST.fullmatch(name):
            batch_size = (self.required[str(self.tokens)].shape or [None])[0]
            axis = shape.index(batch_size) if isinstance(batch_size, str) and batch_size in shape else 0
            sizes = [size if isinstance(size, int) else 0 for size in shape]
            sizes[-1] = sizes[-1] or self.widths.get(name, 0)
            return np.zeros([*sizes[:axis], len(tokens), *sizes[axis + 1 :]])
        if name == "use_cache_branch":
            return np.zeros([1] * len(shape))
        if name == "cache_position":
            return np.arange(tokens.shape[1])
        if "position_ids" in name:
            masks = (array for key, array in batch.items() if MASK_NAME.fullmatch(key) and array.shape == tokens.shape)
            is_token = next(masks, np.ones_like(tokens))
            return np.asarray(np.maximum(np.cumsum(is_token == is_token.max(), axis=1) - 1, 0))
        return np.full(tokens.shape, bool(MASK_NAME.fullmatch(name)))

    @contextmanager
    def running(self) -> Iterator[Forward]:
        """Yield a function that runs the model. It gives None for a batch that does not run, and after the block."""
        is_open = True
        with ExitStack() as stack:

            @cache
            def session() -> sandbox.Session:
                return stack.enter_context(sandbox.opened(self.model))

            def forward(batch: dict[str, Array]) -> Array | None:
                if not is_open:
                    return None
                try:
                    output: Array = session().run(self.model_feed(batch))[self.output]
                except sandbox.RunError:
                    return None
                return output

            yield forward
        is_open = False


def analysis(model: ModelFile) -> ShapeAnalysis:
    return ShapeAnalysis(decode(model.lazy, model.label)).infer_all()


def _follows_from_tokens(name: str, prefix: str, kind: Declared) -> bool:
    if _PAST.fullmatch(name):
        return not all(isinstance(size, int) for size in (kind.shape or ())[1:])
    if MASK_NAME.fullmatch(name):
        return name.startswith(prefix) and len(kind.shape or "..") == 2
    return name.removeprefix(prefix).partition(":")[0] in _MADE_BY_NAME
