"""A training step, with what is needed to run and to check it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import onnx

from tracefold.events import Event, PassRecord, events_of
from tracefold.options.training import TrainingOptions
from tracefold.storage.lazy_proto import LazyProto
from tracefold.training.records import StepNames
from tracefold.training.step.logits import OutputKind
from tracefold.training.step.noise import Noise
from tracefold.weights.blocks import Array
from tracefold.weights.weight import Weight


class StepLayout(Event):
    """What the inputs, outputs and inner values of a step mean."""

    names: StepNames
    options: TrainingOptions
    output: str  # of the model
    output_kind: OutputKind
    noise: Noise
    output_shape: tuple[int | None, ...] | None
    gradients: dict[str, str]  # parameter -> the value inside the step that is its gradient
    is_smooth: bool  # false if the loss may jump as the parameters change
    statistics: list[str]  # the state that is updated without a gradient
    normalizes_otherwise: bool  # true if a BatchNormalization may use other statistics than in the model
    moments: dict[str, list[str]]  # parameter -> the optimizer's state for it
    step_count: str | None  # the state that counts the steps
    logits: str | None  # the further output from which `train` tells a classifier's accuracy
    mask: str | None  # the input that takes padded positions out of the loss
    class_weights: str | None  # the input that has a weight for each class
    padding_rows: dict[str, int]  # table -> the row that lookups do not train
    frozen_results: list[str]  # the values at which the frozen start of the model can be cut off


class Step(StepLayout):
    """A step with its initial state."""

    lazy: LazyProto
    state: Mapping[str, Weight]

    @staticmethod
    def of(lazy: LazyProto, state: Mapping[str, Weight], records: Sequence[PassRecord]) -> Step:
        [layout] = events_of(StepLayout, records)
        return Step(lazy=lazy, state=state, **vars(layout))

    def data_inputs(self) -> list[onnx.ValueInfoProto]:
        """Return the inputs that training data is for."""
        ours = {*self.state, *self.noise.inputs, self.names.learning_rate, self.class_weights}
        return [info for info in self.lazy.proto.graph.input if info.name not in ours]

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Yield the initial state by name, for reading only."""
        return ((name, weight.numpy()) for name, weight in self.state.items())
