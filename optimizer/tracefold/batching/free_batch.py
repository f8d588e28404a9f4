"""The pass behind --dynamic-batch."""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.passes.contract import PassContext, compiler_pass


@compiler_pass("DynamicBatchPass", when=lambda options: options.dynamic_batch, edits=True)
def free_batch_axis(context: PassContext) -> list[Changed]:
    raise NotImplementedError
