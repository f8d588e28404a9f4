"""Runs a step in onnxruntime, in the way that suits its model, and holds the state."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import onnx

from tracefold.errors import TracefoldError, present
from tracefold.options.training import LoopOptions
from tracefold.runtime import cores
from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.runtime.stepper import Side, Stepper
from tracefold.shapes.fallback import read_type
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.locks import uninterrupted
from tracefold.training import in_place
from tracefold.training.data.examples import Batch
from tracefold.training.data.features import FeatureCache, can_be_kept
from tracefold.training.data.loading import TrainingData
from tracefold.training.scoring import balanced_weights, loss_terms
from tracefold.training.step.parts import part_of
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array
from tracefold.weights.weight import store_array


class Trainer(ExitStack):
    """Runs training steps and owns their state. An update and its loss are recorded atomically."""

    def __init__(
        self, step: Step, state: Mapping[str, Array], losses: list[float], data: TrainingData, options: LoopOptions
    ) -> None:
        """Take over `state`, without copying it. Each step's loss is appended to `losses`."""
        super().__init__()
        self._step, self._losses, self._first, self._options = step, losses, len(losses), options
        self._data, self._label = data, data.task.model.label
        self.class_weights = self._balanced_weights() if step.class_weights else None
        self._providers = resolve_providers(options.provider)
        self._features: FeatureCache | None = None
        self._optimizer: in_place.InPlaceOptimizer | None = None
        self._compiled_rate: float | None = None  # the step size that is a constant of the session, with --no-promote
        if options.accumulate > 1 or (options.promote and in_place.is_worth_it(step, state)):
            threads = options.threads or cores.available()
            self._optimizer = in_place.InPlaceOptimizer(step, state, threads, accumulates=options.accumulate > 1)
            statistics = {step.names.outputs[name]: np.empty_like(state[name]) for name in step.statistics}
            self._sides = [Side(state, self._optimizer.gradients | statistics)]
        else:  # Each step reads one copy of the state and writes the other.
            copies = [state, {name: np.empty_like(array) for name, array in state.items()}]
            outputs = step.names.outputs
            self._sides = [Side(a, {outputs[name]: b[name] for name in outputs}) for a, b in (copies, copies[::-1])]
        self._stepper = Stepper(self._sides, self._label)
        self.callback(self._stepper.release)
        self._program, self._fetched, self._other_sessions = step.lazy, [step.names.loss], 0

    def _balanced_weights(self) -> Array:
        data, task = self._data, self._data.task
        if task.classes is None:
            cause = f"--class-weights needs a fixed number of classes, which {task.output!r} does not have"
            raise TracefoldError(cause, file=self._label, hint="Fix that size with --dim.")
        targets = (present(task.labels(batch.arrays)) for batch in data.training.batches(data.batch_size, None))
        return balanced_weights(task.options, targets, task.classes)

    @property
    def sessions(self) -> int:
        return self._stepper.sessions + self._other_sessions

    @property
    def _side(self) -> int:
        return (len(self._losses) - self._first) % len(self._sides)

    @property
    def state(self) -> Mapping[str, Array]:
        return self._sides[self._side].inputs

    def prepare(self) -> None:
        """Cut the step down to what this run needs, and cache the frozen part's results if that is safe."""
        step, data = self._step, self._data
        if step.frozen_results and not (data.has_lengths and self._frozen_results_have_lengths()):
            frozen = self._frozen_part()
            if can_be_kept(frozen, data.sample, data.training.count, data.task.leeway):
                self._features = self.enter_context(FeatureCache(frozen, data.batch_size))
        if step.logits is not None and data.validation is not None:
            self._fetched.append(step.logits)
        given = step.frozen_results if self._features else ()
        self._program = part_of(step.lazy, [*self._fetched, *self._sides[0].outputs], given)

    def _frozen_results_have_lengths(self) -> bool:
        graph = self._step.lazy.proto.graph
        shapes = {info.name: read_type(info.type).shape for info in (*graph.value_info, *graph.output)}
        sizes = (size for name in self._step.frozen_results for size in (shapes.get(name) or (None, None))[1:])
        return not all(isinstance(size, int) for size in sizes)

    def _frozen_part(self) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        names = self._step.frozen_results
        lazy = part_of(self._step.lazy, names, keeps=())
        session = create_session(lazy, self._label, self._providers, threads=self._options.threads)
        inputs = [info.name for info in lazy.proto.graph.input]
        self._other_sessions += 1

        def run(batch: Mapping[str, Array]) -> dict[str, Array]:
            feed = self._data.task.feed(batch)
            with translated(self._label, "run the frozen part", "Check the data's shapes."):
                results = session.run(names, {name: feed[name] for name in inputs if name in feed})
            return dict(zip(names, results, strict=True))

        return run

    def terms(self, batch: Batch) -> float:
        """Return how much a batch counts in a mean of losses."""
        data, target = self._data, self._data.task.labels(batch.arrays)
        if target is None:
            return data.sample.count_in(batch.arrays)
        return loss_terms(data.task.options, target, self.class_weights)

    def train(self, batches: Sequence[Batch], rate: float) -> float:
        """Take one step on the mean loss of some batches, and return that. Unless it is finite, no step is taken."""
        terms, loss = list(map(self.terms, batches)) if len(batches) > 1 else [1.0], 0.0
        for index, batch in enumerate(batches):
            share = terms[index] / (sum(terms) or 1)
            loss += share * float(self._run(self._data.filled(batch), rate, training=True, index=index)[0])
            if self._optimizer is not None:
                self._optimizer.accumulate(share, is_first=index == 0)
        if not np.isfinite(loss):
            return loss
        if self._optimizer is None:
            self._losses.append(loss)
            return loss
        with uninterrupted():
            self._optimizer.update(rate)
            for name in self._step.statistics:
                self.state[name][...] = self._sides[0].outputs[self._step.names.outputs[name]]
            self._losses.append(loss)
        return loss

    def evaluate(self, batch: Batch) -> tuple[float, Array | None]:
        """Return the loss, and a classifier's logits. The step runs whole, which spares a second compile."""
        loss, *logits = self._run(batch, self._compiled_rate or 0.0, training=False)
        return float(loss), next(iter(logits), None)

    def _run(self, batch: Batch, rate: float, training: bool, index: int = 0) -> list[Array]:
        name = self._step.names.learning_rate
        assert name is not None
        seed = [self._step.options.seed, len(self._losses) * self._options.accumulate + index]
        feed = self._data.task.feed(batch.arrays) | self._step.noise.draw(seed, training)
        if self._step.class_weights is not None:
            feed[self._step.class_weights] = present(self.class_weights)
        if self._features is not None:
            feed |= self._features.features(batch, training)
        if self._options.promote or self._optimizer is not None:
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
