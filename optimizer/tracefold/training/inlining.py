"""Inlines functions for training, as gradients flow through their bodies."""

from __future__ import annotations

from tracefold.events import Changed
from tracefold.ir.functions import inline_all
from tracefold.program.program import Program


def inline(program: Program) -> list[Changed]:
    before = len(program.model.functions)
    inline_all(program.model)
    inlined = before - len(program.model.functions)
    return [Changed("functions inlined", inlined)] if inlined else []
