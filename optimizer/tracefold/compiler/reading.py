"""Reads the many models of one call in little more time than hashing them takes, and little more memory than one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

from tracefold.compiler.pipeline import analysis_passes, preparation_passes
from tracefold.compiler.source import SourceModel
from tracefold.options import Options
from tracefold.storage.reader import ModelFile, ModelLike, read_model
from tracefold.storage.siblings import Template, skeleton
from tracefold.weights import spans

_HASHING_THREADS = 2


def read_to_compare(
    models: Sequence[ModelLike], options: Options, progress: Callable[[int], None]
) -> list[SourceModel]:
    """Return the models with their fingerprints, and without their graphs. `progress` is told how many are read."""
    first = read_model(models[0])
    template = Template(first)
    sources: list[SourceModel] = []
    decoded: dict[str, SourceModel] = {}  # the latest of each skeleton
    pool = ThreadPoolExecutor(_HASHING_THREADS)
    try:
        others = pool.map(lambda model: _hash(template.read(model)), models[1:])
        for file in chain([_hash(first)], others):
            progress(len(sources))
            source = _fingerprinted(file, options, decoded)
            if sources:
                source.outline.share_with(sources[-1].outline)
            sources.append(source)
    finally:
        pool.shutdown(cancel_futures=True)
    return sources


def _fingerprinted(file: ModelFile, options: Options, decoded: dict[str, SourceModel]) -> SourceModel:
    key = skeleton(file.lazy)
    has_first_passes = preparation_passes(options) or analysis_passes(options)  # What they do may depend on any value.
    if key in decoded and not has_first_passes and (sibling := decoded[key].sibling(file)):
        return sibling
    source = decoded[key] = SourceModel(file, options)
    source.take_fingerprint()
    source.drop_graph()
    return source


def _hash(file: ModelFile) -> ModelFile:
    for payload in file.lazy.payloads:
        spans.digest(payload)
    return file
