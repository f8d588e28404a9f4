"""The updates of `step/optimizers.py` in numpy, for accumulated gradients and for parameters that outgrow the cache.

In a step, each of a dozen nodes reads a whole parameter. Here one block gets all operations before the next is read.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from tracefold.options.training import TrainingOptions
from tracefold.training.step.optimizers import BETA_1, BETA_2, EPSILON, NORM_EPSILON
from tracefold.training.step.training_step import Step
from tracefold.weights.blocks import Array

_BLOCK = 1 << 16
_LEAST_VALUES = 1 << 21


def is_worth_it(step: Step, state: Mapping[str, Array]) -> bool:
    """Return whether the parameters are of a kind that can be updated in place, and large enough to gain by it."""
    parameters = [state[name] for name in step.gradients]
    is_plain = all(array.dtype == np.float32 for array in parameters) and not step.statistics
    has_own_gradients = len(set(step.gradients.values())) == len(parameters)
    return is_plain and has_own_gradients and sum(array.size for array in parameters) >= _LEAST_VALUES


class _Block(NamedTuple):
    weight: Array
    gradient: Array
    moments: Sequence[Array]  # For a float16 weight, its residual comes first.


class InPlaceOptimizer:
    """An optimizer that updates the state in place, from the gradients that a step writes into `gradients`."""

    def __init__(self, step: Step, state: Mapping[str, Array], threads: int, accumulates: bool) -> None:
        self.gradients = {value: np.empty_like(state[name]) for name, value in step.gradients.items()}
        self._sums: list[tuple[Array, Array]] = []  # each parameter's gradient, and its sum over a step's batches
        self._options: TrainingOptions = step.options
        self._count = state[step.step_count] if step.step_count else None
        blocks = []
        for name, value in step.gradients.items():
            total = self.gradients[value]
            if accumulates:
                total = np.zeros(total.shape, np.result_type(total, np.float32))
                self._sums.append((self.gradients[value], total))
            arrays = [state[name], total, *(state[each] for each in step.moments.get(name, ()))]
            for start in range(0, state[name].size, _BLOCK):
                weight, gradient, *moments = (array.reshape(-1)[start : start + _BLOCK] for array in arrays)
                blocks.append(_Block(weight, gradient, moments))
        self._shares = [blocks[index::threads] for index in range(threads)]

    def accumulate(self, share: float, is_first: bool) -> None:
        """Add that share of the last batch's gradients to those of the step."""
        with np.errstate(all="ignore"):
            for gradient, total in self._sums:
                if is_first:
                    total.fill(0)
                total += np.multiply(gradient, share, dtype=total.dtype)

    def update(self, rate: float) -> None:
        if self._count is not None:
            self._count[...] += 1
        rate, scale = float(np.float32(rate)), self._clipping_scale()
        with ThreadPoolExecutor(len(self._shares)) as pool:
            list(pool.map(lambda blocks: self._update_blocks(blocks, rate, scale), self._shares))

    def _clipping_scale(self) -> float:
        if self._options.clip_norm is None:
            return 1.0
        gradients = [block.gradient for blocks in self._shares for block in blocks]
        norm = math.sqrt(sum(float(np.einsum("i,i", each, each)) for each in gradients))
        return min(self._options.clip_norm / (norm + NORM_EPSILON), 1.0)

    def _update_blocks(self, blocks: Sequence[_Block], rate: float, scale: float) -> None:
        """Update the weights and moments of some blocks. Their gradients are overwritten."""
        with np.errstate(all="ignore"):
            for weight, g, moments in blocks:
                if scale != 1:
                    g *= scale
                if weight.dtype == g.dtype:
                    self._update(weight, g, moments, rate)
                    continue
                exact = weight + moments[0]
                self._update(exact, g, moments[1:], rate)
                weight[...] = exact
                moments[0][...] = exact - weight

    def _update(self, weight: Array, g: Array, moments: Sequence[Array], rate: float) -> None:
        options = self._options
        if options.decay and options.optimizer == "adamw":
            weight *= 1 - rate * options.decay
        elif options.decay:
            g += weight * options.decay
        if options.optimizer == "sgd":
            self._sgd_change(g, moments, rate)
        else:
            self._adam_change(g, moments, rate)
        weight -= g

    def _sgd_change(self, g: Array, moments: Sequence[Array], rate: float) -> None:
        for momentum in moments:
            momentum *= self._options.momentum
            momentum += g
        np.multiply(moments[0] if moments else g, rate, out=g)

    def _adam_change(self, g: Array, moments: Sequence[Array], rate: float) -> None:
        assert self._count is not None
        (first, second), count = moments, int(self._count)
        first_correction = (1 - BETA_1) / (1 - BETA_1**count)
        second_correction = math.sqrt((1 - BETA_2) / (1 - BETA_2**count))
        first *= BETA_1
        first += g
        np.square(g, out=g)
        second *= BETA_2
        second += g
        np.sqrt(second, out=g)
        g += EPSILON / second_correction
        np.divide(first, g, out=g)
        g *= rate * first_correction / second_correction
