"""Chooses whether the weights lie in the model's file or beside it."""

from __future__ import annotations

from tracefold.errors import TracefoldError
from tracefold.events import Changed
from tracefold.program.program import Program
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import INLINE_LIMIT


def choose_storage(program: Program, external: bool) -> list[Changed]:
    model = program.model
    model.external = external
    if not model.external and (size := encode(model).size()) > INLINE_LIMIT:
        cause = f"the result has {size / 1e9:.1f} GB, and a model without external data can have 2 GiB"
        raise TracefoldError(cause, file=model.label, hint="Leave out --no-external-data.")
    return []
