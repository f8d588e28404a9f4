"""The dropping of stack traces, --keep-metadata and --strip-metadata"""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.storage.annotations import drop_stack_traces, strip_annotations


@compiler_pass("MetadataPass", when=lambda options: not options.keep_metadata, keeps_shapes=True)
def drop_metadata(context: PassContext) -> list[Changed]:
    """Drop the stack traces, or all notes. Under a history no note may change the file from one export to the next."""
    if context.options.strip_metadata or context.options.history is not None:
        strip_annotations(context.model)
    else:
        drop_stack_traces(context.model)
    return []
