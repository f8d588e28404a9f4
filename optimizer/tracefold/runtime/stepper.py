"""Runs a training step again and again, with its state staying in onnxruntime."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from tracefold.runtime.sessions import create_session, resolve_providers, translated
from tracefold.storage.lazy_proto import LazyProto
from tracefold.weights.blocks import Array


def _as_ort_values(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Each value shares its array's memory."""
    return {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}


class Stepper:
    """Keeps the state twice. Each step reads one side and writes the other, so the old state is whole until it ends."""

    def __init__(self, state: Mapping[str, Array], outputs: Mapping[str, str], loss: str, label: str) -> None:
        """`state` is taken over, not copied. `outputs` names the output that follows each state input."""
        self.sides = [dict(state), {name: np.empty_like(array) for name, array in state.items()}]
        self.sessions = 0
        self._outputs, self._loss, self._label = outputs, loss, label
        self._values = [_as_ort_values(side) for side in self.sides]
        self._session: Any = None
        self._bindings: list[Any] = []

    def compile(self, step: LazyProto) -> None:
        self._session, self._bindings = None, []  # Free the old session before the new one takes its memory.
        self._session = create_session(step, self._label, resolve_providers(None), alone=True)
        self.sessions += 1
        for now, following in (self._values, self._values[::-1]):
            binding = self._session.io_binding()
            binding.bind_output(self._loss)
            for name, output in self._outputs.items():
                binding.bind_ortvalue_input(name, now[name])
                binding.bind_ortvalue_output(output, following[name])
            self._bindings.append(binding)

    def run(self, side: int, feed: Mapping[str, Array]) -> float:
        """Return the loss at the state in `side`, and leave the updated state in the other."""
        binding = self._bindings[side]
        with translated(self._label, "run the training step", "Check the data's shapes and labels."):
            for name, array in feed.items():
                binding.bind_cpu_input(name, array)
            self._session.run_with_iobinding(binding)
            return float(binding.get_outputs_as_ortvaluevector()[0].numpy())
