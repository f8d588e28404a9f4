"""The pipeline: every pass, in order. The options of each command are those that these builders read."""

from collections.abc import Mapping
from typing import Any

from tracefold import variants
from tracefold.options import OptionGroup, option
from tracefold.options.chosen import Builder, Options, groups_of
from tracefold.options.training import DataOptions, LoopOptions
from tracefold.passes import (
    backend,
    batching,
    cleanup,
    float16,
    folding,
    last_token,
    opset,
    quantization,
    sizes,
    ties,
    train,
)
from tracefold.program.passes import Merge, Pass, Pipeline
from tracefold.verify.options import VerifyOptions

EDIT: list[Builder[Pass]] = [
    train.inline_functions,
    cleanup.cut,
    cleanup.bake,
    last_token.last_token,
    opset.change_opset,
    quantization.raise_opset,
    sizes.fix_inputs,
    train.add_head,
    batching.dynamic_batch,
    train.add_lora,
]
MERGE: list[Builder[Merge]] = [
    variants.merge_attributes,
    variants.merge_sizes,
    variants.merge_base,
    variants.merge_constants,
]
OPTIMIZE: list[Builder[Pass]] = [
    backend.avoid_lacking_ops,
    train.choose_parameters,
    variants.promote,
    ties.check_names,
    train.separate_parameters,
    variants.order_canonically,
    opset.keep_portable,
    variants.fold_feeds,
    folding.fold,
    sizes.fix_outputs,
    train.order_backward,
    ties.copy_constants,  # after folding, which would merge the copies again
    variants.judge_run_cost,
    quantization.quantize_frozen,
]
DIFFERENTIATE: list[Builder[Pass]] = [
    train.differentiate,
    backend.check_step,
]
EMIT: list[Builder[Pass]] = [
    train.finish_inference_model,
    float16.float16,
    quantization.quantize,  # after float16, so that the scales have the type of their layers
    variants.adapter_defaults,
    backend.legalize,
    cleanup.write_shapes,
    variants.shared_description,
    cleanup.drop_metadata,
    opset.change_ir_version,
    cleanup.store,
]


class LogOptions(OptionGroup):
    """Whether the log is made."""

    heading = "Output"

    log: bool = option(True, "Print the log. A terminal gets all of a long one only if this is typed out.")


def option_groups() -> list[type[OptionGroup]]:
    """Return the option groups of all commands, each once."""
    read = groups_of([*EDIT, *MERGE, *OPTIMIZE, *DIFFERENTIATE, *EMIT])
    return list(dict.fromkeys([LogOptions, DataOptions, LoopOptions, *read, VerifyOptions]))


def options_for(command: str, given: Mapping[str, Any], **fixed: Any) -> Options:
    """Return the checked options of a call. `fixed` are those that the command sets itself."""
    return Options(command, option_groups(), given, fixed)


def pipeline_of(options: Options) -> Pipeline:
    """Return the passes that some options ask for."""
    build = options.build
    return Pipeline(build(EDIT), build(MERGE), build(OPTIMIZE), build(DIFFERENTIATE), build(EMIT))
