"""Reads the many models of one call in little more time than hashing them takes, and little more memory than one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

from tracefold.program.passes import Pass
from tracefold.program.variant import Identity, Variant
from tracefold.storage.reader import ModelFile, ModelLike, read_model
from tracefold.storage.siblings import Template, file_layout_hash
from tracefold.weights import spans

_HASHING_THREADS = 2


def read_to_compare(models: Sequence[ModelLike], edits: Sequence[Pass]) -> Iterator[Variant]:
    """Yield the edited models, with their identities known."""
    first = read_model(models[0])
    template, previous = Template(first), None
    decoded: dict[str, Identity] = {}  # the latest of each file layout
    pool = ThreadPoolExecutor(_HASHING_THREADS)
    try:
        others = pool.map(lambda model: _hash(template.read(model)), models[1:])
        for file in chain([_hash(first)], others):
            variant = _identified(Variant.edited(file, edits), decoded)
            variant.outline.share_with(previous or variant.outline)
            previous = variant.outline
            yield variant
    finally:
        pool.shutdown(cancel_futures=True)


def _identified(variant: Variant, decoded: dict[str, Identity]) -> Variant:
    """Return a variant with its identity. That is derived from an earlier one's if only initializers differ."""
    file = variant.snapshot.file
    layout = file_layout_hash(file.lazy)
    if layout in decoded and (sibling := decoded[layout].of_sibling(file)):
        return replace(variant, identify=lambda: sibling)
    decoded[layout] = variant.identify()
    return variant


def _hash(file: ModelFile) -> ModelFile:
    for payload in file.lazy.payloads:
        spans.digest(payload)
    return file
