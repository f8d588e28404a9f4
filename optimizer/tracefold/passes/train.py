"""The passes that training adds to the pipeline. A run that does not train loads none of `training/`."""

from collections.abc import Iterator
from functools import partial

from tracefold.options.training import StepOptions, TrainingOptions
from tracefold.passes.folding import FoldOptions, fold_pass
from tracefold.passes.ties import TieOptions
from tracefold.program.passes import Pass
from tracefold.variants import PromotionOptions


def inline_functions(step: StepOptions) -> Iterator[Pass]:
    if step.train:
        from tracefold.training.inlining import inline

        yield Pass("FunctionInliningPass", inline)


def add_head(options: TrainingOptions) -> Iterator[Pass]:
    if options.head:
        from tracefold.training.tuning.head import check_head, put_head_on

        yield Pass("HeadPass", partial(put_head_on, options=options), check_head)


def add_lora(options: TrainingOptions, ties: TieOptions) -> Iterator[Pass]:
    if options.lora:
        from tracefold.training.tuning.lora import add_adapters

        yield Pass("LoraPass", partial(add_adapters, options=options, ties=ties))  # One factor of each pair is zero.


def choose_parameters(step: StepOptions, options: TrainingOptions) -> Iterator[Pass]:
    if step.train:
        from tracefold.training.parameters.choosing import plan_training

        yield Pass("ParameterChoicePass", partial(plan_training, options=options), check=None, keeps_shapes=True)


def separate_parameters(step: StepOptions, options: TrainingOptions, ties: TieOptions) -> Iterator[Pass]:
    if not step.train:
        return
    from tracefold.training.backward_order import append_loss
    from tracefold.training.parameters import pinning
    from tracefold.training.tuning.statistics import pin_statistics

    if options.loss != "output":
        yield Pass("LossPass", partial(append_loss, options=options))
    yield Pass("ParameterMergingPass", partial(pinning.merge_parameters, options=options, ties=ties))
    if ties.insert_constants is not False:
        run = partial(pinning.copy_shared_parameters, ties=ties)
        yield Pass("ConstantInsertionPass", run, log_tag="ConstInsertPass", logged_when_idle=True)
    yield Pass("ParameterPinningPass", partial(pinning.pin_parameters, options=options))
    if options.optimizer != "none":
        yield Pass("StatisticsPinningPass", partial(pin_statistics, options=options))


def order_backward(step: StepOptions, options: TrainingOptions) -> Iterator[Pass]:
    if step.train:
        from tracefold.training.backward_order import find_backward_order

        yield Pass("BackwardOrderPass", partial(find_backward_order, options=options), keeps_shapes=True)


def differentiate(
    step: StepOptions, options: TrainingOptions, folding: FoldOptions, promotion: PromotionOptions
) -> Iterator[Pass]:
    if step.train and step.step:
        from tracefold.training.step.build import step_passes

        yield from step_passes(options, folding, has_constant_rate=promotion.promote is False)


def finish_inference_model(step: StepOptions, options: TrainingOptions, folding: FoldOptions) -> Iterator[Pass]:
    if step.train:
        from tracefold.training.backward_order import fuse_attention
        from tracefold.training.parameters.pinning import release_parameters

        if folding.fold:
            run = partial(fuse_attention, fold=fold_pass(folding, for_gradients=False), options=options)
            yield Pass("AttentionFusionPass", run, keeps_shapes=True)
        yield Pass("ParameterReleasePass", release_parameters, check=None)
