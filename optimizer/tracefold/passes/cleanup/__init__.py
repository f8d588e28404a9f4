"""The everyday edits between an export and its deployment, and how the result is stored."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tracefold.options import EDITING_COMMANDS, ArraysLike, OptionGroup, Patterns, check, listed, option
from tracefold.options.values import array_sets, expand_home
from tracefold.program.passes import Pass
from tracefold.variants import PromotionOptions


class Unparsed(NamedTuple):
    """A value as it was typed on a command line. The type of the tensor that takes it decides how it is read."""

    text: str


def _values_or_files(texts: Sequence[str]) -> list[ArraysLike]:
    """Return a path for each FILE, and a mapping for each NAME=VALUE."""
    sources: list[ArraysLike] = []
    for text in texts:
        name, sign, value = text.partition("=")
        if not sign or os.path.isfile(expand_home(text)):
            sources.append(expand_home(text))
        else:
            check(bool(name.strip() and value.strip()), f"{text!r} is not like NAME=16000, NAME=[1,2] or FILE.npz")
            sources.append({name.strip(): Unparsed(value)})
    return sources


class EditOptions(OptionGroup):
    """Which part of a model is kept, and which inputs become constants."""

    heading = "Cleanup"
    commands = EDITING_COMMANDS

    keep_output: Patterns = option((), "Keep only these outputs. Any value can be one.", "NAME")
    cut_input: Patterns = option((), "Make an input of a value, and drop what gave it.", "NAME")
    bake: ArraysLike | Sequence[ArraysLike] = option(
        (), "Make a constant of an input, or replace a constant.", "NAME=VALUE|FILE", parse=_values_or_files
    )
    bake_defaults: bool = option(False, "Make constants of the weights that are listed as inputs.")


class FileOptions(OptionGroup):
    """What the written file holds beside the graph, and where its weights lie."""

    heading = "Cleanup"
    commands = ("optimize", "train")

    keep_metadata: bool = option(False, "Keep stack traces and source paths.", contradicts=("strip_metadata",))
    strip_metadata: bool = option(False, "Drop all notes on nodes and values, module names too.")
    write_shapes: bool = option(False, "Declare the type and the shape of each inner value.", commands=("optimize",))
    external_data: bool | None = option(
        None, "Store the weights in a file beside the model.", default_text="as in the input"
    )


def cut(options: EditOptions) -> Iterator[Pass]:
    if options.keep_output or options.cut_input:
        from tracefold.passes.cleanup.checks import check_cut
        from tracefold.passes.cleanup.cutting import cut_graph

        outputs, inputs = listed(options.keep_output), listed(options.cut_input)
        run = partial(cut_graph, keep_outputs=outputs, cut_inputs=inputs)
        yield Pass("CutPass", run, partial(check_cut, keep_outputs=outputs, cut_inputs=inputs))


def bake(options: EditOptions) -> Iterator[Pass]:
    if sources := array_sets(options.bake):
        from tracefold.passes.cleanup.baking import bake_values
        from tracefold.passes.cleanup.checks import check_baked

        yield Pass("BakingPass", partial(bake_values, sources=sources), partial(check_baked, sources=sources))
    if options.bake_defaults:
        from tracefold.passes.cleanup.baking import bake_defaults
        from tracefold.passes.cleanup.checks import check_baked_defaults

        yield Pass("DefaultBakingPass", bake_defaults, check_baked_defaults)


def write_shapes(options: FileOptions) -> Iterator[Pass]:
    if options.write_shapes:
        from tracefold.passes.cleanup.shapes import declare_inner_values

        yield Pass("ShapeWritingPass", declare_inner_values, check=None, keeps_shapes=True)


def drop_metadata(options: FileOptions, promotion: PromotionOptions) -> Iterator[Pass]:
    from tracefold.passes.cleanup.metadata import drop_notes, drop_producer_version

    has_history = promotion.history is not None  # A new export of the same program must then give the same file.
    if not options.keep_metadata:
        run = partial(drop_notes, all_of_them=options.strip_metadata or has_history)
        yield Pass("MetadataPass", run, check=None, keeps_shapes=True, also_on_step=True)
    if has_history:
        yield Pass("ProducerVersionPass", drop_producer_version, check=None, keeps_shapes=True, also_on_step=True)


def store(options: FileOptions) -> Iterator[Pass]:
    if options.external_data is not None:
        from tracefold.passes.cleanup.storage import choose_storage

        run = partial(choose_storage, external=options.external_data)
        yield Pass("StoragePass", run, check=None, keeps_shapes=True, also_on_step=True)
