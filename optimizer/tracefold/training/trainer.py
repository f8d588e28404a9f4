"""Runs a step in onnxruntime, in the way that suits its model, and holds the state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack

import numpy as np
import onnx

from tracefold.options.training import LoopOptions
from tracefold.runtime import cores
from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.runtime.stepper import Side, Stepper
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.locks import uninterrupted
from tracefold.training import in_place
from tracefold.training.data.examples import Batch
from tracefold.training.data.features import FeatureCache, can_be_kept
from tracefold.training.data.loading import TrainingData
from tracefold.training.step.parts import part_of
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array
from tracefold.weights.weight import store_array


class Trainer(ExitStack):
    """Runs training steps and owns their state. An update and its loss are recorded atomically."""

    def __init__(
        self, step: Step, state: Mapping[str, Array], losses: list[float], options: LoopOptions, label: str
    ) -> None:
        """Take over `state`, without copying it. Each step's loss is appended to `losses`."""
        super().__init__()
        self._step, self._losses, self._first, self._options, self._label = step, losses, len(losses), options, label
        self._providers = resolve_providers(options.provider)
        self._features: FeatureCache | None = None
        self._optimizer: in_place.InPlaceOptimizer | None = None
        self._compiled_rate: float | None = None  # the step size that is a constant of the session, with --no-promote
        if options.promote and in_place.is_worth_it(step, state):
            self._optimizer = in_place.InPlaceOptimizer(step, state, options.threads or cores.available())
            self._sides = [Side(state, self._optimizer.gradients)]
        else:  # Each step reads one copy of the state and writes the other.
            copies = [state, {name: np.empty_like(array) for name, array in state.items()}]
            outputs = step.names.outputs
            self._sides = [Side(a, {outputs[name]: b[name] for name in outputs}) for a, b in (copies, copies[::-1])]
        self._stepper = Stepper(self._sides, label)
        self._program, self._fetched, self._other_sessions = step.lazy, [step.names.loss], 0

    @property
    def sessions(self) -> int:
        return self._stepper.sessions + self._other_sessions

    @property
    def _side(self) -> int:
        return (len(self._losses) - self._first) % len(self._sides)

    @property
    def state(self) -> Mapping[str, Array]:
        return self._sides[self._side].inputs

    def prepare(self, data: TrainingData) -> None:
        """Cut the step down to what this run needs, and cache the frozen part's results if that is safe."""
        step = self._step
        if step.frozen_results:
            frozen = self._frozen_part()
            if can_be_kept(frozen, data.sample, data.training.count):
                self._features = self.enter_context(FeatureCache(frozen, data.batch_size))
        if step.logits is not None and data.validation is not None:
            self._fetched.append(step.logits)
        given = step.frozen_results if self._features else ()
        self._program = part_of(step.lazy, [*self._fetched, *self._sides[0].outputs], given)

    def _frozen_part(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        names = self._step.frozen_results
        lazy = part_of(self._step.lazy, names, keeps=())
        session = create_session(lazy, self._label, self._providers, threads=self._options.threads)
        inputs = [info.name for info in lazy.proto.graph.input]
        self._other_sessions += 1

        def run(batch: Mapping[str, Array]) -> dict[str, Array]:
            with translated(self._label, "run the frozen part", "Check the data's shapes."):
                results = session.run(names, {name: batch[name] for name in inputs if name in batch})
            return dict(zip(names, results, strict=True))

        return run

    def train(self, batch: Batch, rate: float) -> float:
        """Take one step and return its loss. Unless that is finite, the step does not count."""
        loss = float(self._run(batch, rate, training=True)[0])
        if not np.isfinite(loss):
            return loss
        if self._optimizer is None:
            self._losses.append(loss)
            return loss
        with uninterrupted():
            self._optimizer.update(rate)
            self._losses.append(loss)
        return loss

    def evaluate(self, batch: Batch) -> tuple[float, Array | None]:
        """Return the loss, and a classifier's logits. The step runs whole, which spares a second compile."""
        loss, *logits = self._run(batch, self._compiled_rate or 0.0, training=False)
        return float(loss), next(iter(logits), None)

    def _run(self, batch: Batch, rate: float, training: bool) -> list[Array]:
        name = self._step.names.learning_rate
        assert name is not None
        feed = batch.arrays | self._step.noise.draw([self._step.options.seed, len(self._losses)], training)
        if self._features is not None:
            feed |= self._features.features(batch, training)
        if self._options.promote:
            feed[name] = np.array(rate, np.float32)
            if not self._stepper.sessions:
                self._compile(self._program)
        elif rate != self._compiled_rate:
            self._compile(_with_constant(self._program, name, rate))
            self._compiled_rate = rate
        return self._stepper.run(self._side, feed, 1 if training else len(self._fetched))

    def _compile(self, program: LazyProto) -> None:
        self._stepper.compile(program, self._fetched, self._providers, self._options.threads)


def _with_constant(step: LazyProto, name: str, value: float) -> LazyProto:
    """Return a copy of a step with a constant in the place of an input."""
    proto = onnx.ModelProto()
    proto.CopyFrom(step.proto)
    del proto.graph.input[[info.name for info in proto.graph.input].index(name)]
    store_array(proto.graph, name, np.float32(value))
    return LazyProto(proto, step.payloads, step.external)
