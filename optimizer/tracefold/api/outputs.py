"""Tells the writer which files a call reads, so that it replaces none and makes none more public."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from tracefold.compiler.writer import OutputWriter
from tracefold.options import PathLike
from tracefold.options.chosen import Options
from tracefold.options.values import array_sets
from tracefold.passes.cleanup import EditOptions
from tracefold.program.variant import Variant
from tracefold.storage.reader import files_of_model
from tracefold.variants import PromotionOptions
from tracefold.verify.options import VerifyOptions


def open_writer(
    output: PathLike, variants: Sequence[Variant], report: PathLike | None, options: Options, is_named: bool = True
) -> OutputWriter:
    """Return a writer for the results of `optimize`, which spares the files that the options name."""
    verification, promotion = options[VerifyOptions], options[PromotionOptions]
    return OutputWriter(
        output,
        variants,
        is_named=is_named,
        report=report,
        derived_from=model_files([], options),
        keep=paths_among([*array_sets(verification.inputs), verification.custom_ops, promotion.history]),
        feeds_format=promotion.feeds_format,
    )


def model_files(variants: Sequence[Variant], options: Options) -> list[PathLike]:
    """Return the files whose weights go into the results: those of the sources, the base and --bake."""
    base, baked = options[PromotionOptions].base, paths_among(array_sets(options[EditOptions].bake))
    sources = [file for variant in variants for file in (*variant.source.files, *variant.source.borrowed)]
    return [*sources, *(files_of_model(base) if base else []), *baked]


def paths_among(values: Iterable[object]) -> list[PathLike]:
    return [value for value in values if isinstance(value, str | os.PathLike)]
