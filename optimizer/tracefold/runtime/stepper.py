"""Runs a training step again and again, on arrays that stay bound to its inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tracefold.runtime.sessions import create_session, translated
from tracefold.runtime_import import ort
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.blocks import Array


class Side(NamedTuple):
    """The arrays that a run reads, and those that it writes, by name."""

    inputs: Mapping[str, Array]
    outputs: Mapping[str, Array]


class Stepper:
    """A session of a training step, with one binding of arrays for each side."""

    def __init__(self, sides: Sequence[Side], label: str) -> None:
        self.sessions = 0
        self._sides, self._label = sides, label
        self._session: Any = None
        self._bindings: list[Any] = []
        self._fetched: Sequence[str] = ()

    def compile(self, step: LazyProto, fetched: Sequence[str], providers: Sequence[str], threads: int | None) -> None:
        """Create the session and bind the arrays. `fetched` are the outputs that `run` can return."""
        self.release()  # before the new session takes its memory
        self._session = create_session(step, self._label, providers, alone=len(self._sides) > 1, threads=threads)
        self._fetched = fetched
        self.sessions += 1
        for side in self._sides:
            binding = self._session.io_binding()
            for name in fetched:
                binding.bind_output(name)
            for name, array in side.inputs.items():
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
            for name, array in side.outputs.items():
                binding.bind_ortvalue_output(name, ort.OrtValue.ortvalue_from_numpy(array))
            self._bindings.append(binding)

    def release(self) -> None:
        """Free the session, whose arena keeps the activations of the largest batch."""
        self._session, self._bindings = None, []

    def run(self, side: int, feed: Mapping[str, Array], wanted: int) -> list[Array]:
        """Return the first few of the fetched outputs."""
        binding = self._bindings[side]
        with translated(self._label, "run the training step", "Check the data's shapes and labels."):
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            for name in self._fetched[1:]:  # Its shape may differ from that in the last run.
                binding.bind_output(name)
            self._session.run_with_iobinding(binding)
            results = binding.get_outputs_as_ortvaluevector()
            return [results[index].numpy() for index in range(wanted)]
