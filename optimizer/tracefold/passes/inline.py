"""Inlines functions for training, as gradients flow through their bodies."""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.ir.functions import inline_all
from tracefold.passes.contract import PassContext, compiler_pass


@compiler_pass("FunctionInliningPass", when=lambda options: options.train)
def inline_functions(context: PassContext) -> list[Changed]:
    before = len(context.model.functions)
    inline_all(context.model)
    inlined = before - len(context.model.functions)
    if inlined == 0:
        return []
    return [Changed("functions inlined", inlined)]
