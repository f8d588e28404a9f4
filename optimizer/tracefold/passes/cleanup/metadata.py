"""Drops what an exporter has noted down in a model."""

from __future__ import annotations

from tracefold.events import Event
from tracefold.program.program import Program
from tracefold.storage.annotations import drop_stack_traces, strip_annotations


def drop_notes(program: Program, all_of_them: bool) -> list[Event]:
    """Drop the stack traces, or all notes on nodes and values."""
    if all_of_them:
        strip_annotations(program.model)
    else:
        drop_stack_traces(program.model)
    return []


def drop_producer_version(program: Program) -> list[Event]:
    program.model.header.ClearField("producer_version")
    return []
