"""The passes, in order. Each says itself which options ask for it."""

from __future__ import annotations

from tracefold.batching.free_batch import fix_traced_batch, free_batch_axis
from tracefold.compiler.precision import convert_to_float16
from tracefold.options import Options
from tracefold.passes.canonicalize import canonicalize
from tracefold.passes.cleanup.bake import bake_defaults, bake_values
from tracefold.passes.cleanup.cut import cut_graph
from tracefold.passes.cleanup.metadata import drop_metadata
from tracefold.passes.cleanup.opset import convert_opset
from tracefold.passes.cleanup.shapes import write_shapes
from tracefold.passes.cleanup.storage import choose_storage
from tracefold.passes.contract import Pass
from tracefold.passes.defaults import give_defaults
from tracefold.passes.fix_shapes import declare_fixed_outputs, fix_input_shapes
from tracefold.passes.fold import fold_constants
from tracefold.passes.fold_feeds import fold_feeds
from tracefold.passes.inline import inline_functions
from tracefold.passes.insert_constants import check_ties, copy_shared_constants
from tracefold.passes.promote import promote_constants
from tracefold.promotion.run_cost import judge_run_cost
from tracefold.training.passes import (
    append_loss,
    choose_parameters,
    copy_shared_parameters,
    order_backward,
    pin_parameters,
)
from tracefold.training.tuning.head import add_head
from tracefold.training.tuning.lora import add_adapters
from tracefold.training.tuning.statistics import pin_statistics

# These make the model that the user asked for. It is numbered and fingerprinted after them.
_PREPARATION = [
    inline_functions,
    cut_graph,
    bake_values,
    bake_defaults,
    convert_opset,
    fix_input_shapes,
    fix_traced_batch,
    add_head,
    free_batch_axis,
    add_adapters,
]
# These change nothing. They run on the prepared model, also after it has been restated.
_ANALYSIS = [
    choose_parameters,
]
# These run once it is decided what to promote.
_OPTIMIZATION = [
    promote_constants,
    check_ties,
    append_loss,
    copy_shared_parameters,
    pin_parameters,
    pin_statistics,
    canonicalize,
    fold_feeds,
    fold_constants,
    convert_to_float16,
    declare_fixed_outputs,
    order_backward,
    copy_shared_constants,  # after folding, which would merge the copies again
    judge_run_cost,
    give_defaults,
    write_shapes,
    drop_metadata,
    choose_storage,
]


def preparation_passes(options: Options) -> list[Pass]:
    return [each for each in _PREPARATION if each.is_wanted(options)]


def analysis_passes(options: Options) -> list[Pass]:
    return [each for each in _ANALYSIS if each.is_wanted(options)]


def optimization_passes(options: Options) -> list[Pass]:
    return [each for each in _OPTIMIZATION if each.is_wanted(options)]
