"""Finds how the constants of models differ from those of their base."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from tracefold.ir.graph import Value
from tracefold.variants.base.low_rank import BaseMatrix, Factors, can_be_factored
from tracefold.variants.base.products import are_all_transposed, is_matrix_or_kernel, matrix_dims, products
from tracefold.weights.spans import spill_for_model
from tracefold.weights.weight import Weight


class Change(NamedTuple):
    name: str  # of the constant
    factors: tuple[Weight, Weight] | None  # None if it has to be fed whole

    @property
    def rank(self) -> int:
        return self.factors[0].dims[1] if self.factors else 0


Changes = dict[int, Change]  # by slot


def find_changes(
    values: Sequence[Value], counterparts: Mapping[int, Weight], models: Sequence[Sequence[Weight]]
) -> list[Changes]:
    """Compare models of one structure with the base, a matrix at a time. All three arguments go by slot."""
    found: list[Changes] = [{} for _ in models]
    spill = spill_for_model()
    with threadpool_limits(1, "blas"):  # On products this thin, threads mostly wait for each other.
        for slot, original in counterparts.items():
            value = values[slot]
            differing = [index for index, weights in enumerate(models) if weights[slot].digest() != original.digest()]
            readers = products(value) if differing and len(original.dims) > 1 else None
            dims = matrix_dims(original.dims) if readers and is_matrix_or_kernel(original.dims, readers) else ()
            is_factored = bool(dims) and can_be_factored(original.dtype.numpy(), dims)
            matrix = BaseMatrix(original.numpy().reshape(dims)) if is_factored else None
            for index in differing:
                factors = matrix.factors_of(models[index][slot].numpy().reshape(dims)) if matrix else None
                if factors is None or readers is None:
                    found[index][slot] = Change(value.name, None)
                    continue
                if are_all_transposed(readers):
                    factors = Factors(factors.b.T, factors.a.T)
                pair = (Weight.from_array(factors.a, spill), Weight.from_array(factors.b, spill))
                found[index][slot] = Change(value.name, pair)
    return found
