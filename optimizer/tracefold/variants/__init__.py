"""Gives the variants of a model as few programs as can be, by making inputs of what differs between them."""

from collections.abc import Iterator
from functools import partial

from tracefold.events import Event
from tracefold.options import FeedsFormat, OptionGroup, PathLike, Patterns, check, listed, option
from tracefold.options.training import StepOptions, TrainingOptions
from tracefold.passes.folding import FoldOptions
from tracefold.program.passes import Merge, Pass

_PROMOTING = ("no_promote",)
_ALSO_RUN = ("optimize", "run")


class PromotionOptions(OptionGroup):
    """Which differences between models become inputs, and where their values are written."""

    heading = "Promotion"

    promote: bool | None = option(
        None, "Make inputs of the constants that differ.", default_text="off", commands=("optimize", "inspect")
    )
    promote_input: Patterns = option(
        (), "Make inputs of these constants.", "GLOB", contradicts=_PROMOTING, commands=("optimize", "inspect")
    )
    promote_shapes: bool = option(
        False, "Make dynamic the axes in which static exports differ.", contradicts=_PROMOTING, commands=_ALSO_RUN
    )
    base: PathLike | None = option(
        None,
        "Keep this model's weights baked in, and feed only the changes.",
        "MODEL",
        contradicts=_PROMOTING,
        commands=_ALSO_RUN,
    )
    fold_feeds: bool = option(
        False,
        "Fold what depends only on promoted constants into the feeds.",
        contradicts=(*_PROMOTING, "no_fold"),
        commands=_ALSO_RUN,
    )
    feeds_format: FeedsFormat = option("npz", "How the promoted values are stored.")
    history: PathLike | None = option(
        None, "Also promote what differs from earlier runs.", "FILE", default_text="$TRACEFOLD_HISTORY, if promoting"
    )
    max_compiles: int | None = option(
        None, "Exit with 3 if a backend would need more compiles.", "N", least=0, commands=_ALSO_RUN
    )

    def check(self) -> None:
        check(not self.fold_feeds or self.promotes, "--fold-feeds needs --promote or --history")

    @property
    def promotes_changes(self) -> bool:
        """Whether constants that differ between models become inputs."""
        if self.promote is None:
            return self.history is not None or self.base is not None or self.promote_shapes
        return self.promote

    @property
    def promotes(self) -> bool:
        return self.promotes_changes or bool(self.promote_input)


class SizesTaken(Event):
    """The sizes that a program of --promote-shapes takes with one model's feeds, by the names of its dynamic axes."""

    exported: dict[str, int]
    largest: dict[str, int]  # where a table ends
    pinned: list[str]  # the axes that must have the exported size


def merge_attributes(options: PromotionOptions) -> Iterator[Merge]:
    if options.promotes_changes:
        from tracefold.variants.attributes import lower_varying_attributes

        yield Merge(lower_varying_attributes)


def merge_sizes(options: PromotionOptions, training: StepOptions) -> Iterator[Merge]:
    if options.promote_shapes:
        from tracefold.variants.sizes.merging import merge_exports

        keeps_weights = options.base is not None or training.train  # Those decide themselves how a weight is fed.
        yield Merge(partial(merge_exports, keeps_weights=keeps_weights))


def merge_base(options: PromotionOptions, training: StepOptions) -> Iterator[Merge]:
    if options.base is not None:
        check(not training.train, "--base does not go with --train", "Train first, then pass the results.")
        from tracefold.variants.base.merging import rebase

        gives_defaults = options.feeds_format == "adapter"
        run = partial(rebase, named=listed(options.promote_input), gives_defaults=gives_defaults)
        yield Merge(run, reads=[options.base])


def merge_constants(options: PromotionOptions, step: StepOptions, training: TrainingOptions) -> Iterator[Merge]:
    from tracefold.variants.policy import Policy

    policy = Policy(options.promotes_changes, listed(options.promote_input))
    if step.train:
        from tracefold.training.parameters.choosing import parameters_of

        policy.left_to_training = partial(parameters_of, options=training)
    yield Merge(policy.group, rewrites=False)


def promote(options: PromotionOptions) -> Iterator[Pass]:
    if options.promotes:
        from tracefold.variants.promoting import promote_chosen

        run = partial(promote_chosen, named=listed(options.promote_input))
        yield Pass("ConstantPromotionPass", run, log_tag="ConstPromoPass")


def order_canonically(options: PromotionOptions, folding: FoldOptions, training: StepOptions) -> Iterator[Pass]:
    if folding.fold and not training.train and (options.promotes or options.history is not None):
        from tracefold.variants.canonical_order import canonicalize

        always = options.promotes_changes or options.history is not None
        yield Pass("CanonicalOrderPass", partial(canonicalize, always=always))


def fold_feeds(options: PromotionOptions, folding: FoldOptions, training: StepOptions) -> Iterator[Pass]:
    if options.fold_feeds:
        from tracefold.passes.folding.rewriting import chosen_rules
        from tracefold.variants.feed_folding import fold_into_feeds

        rules = chosen_rules(folding, for_gradients=training.train)
        yield Pass("FeedFoldingPass", partial(fold_into_feeds, rules=rules, options=folding))


def judge_run_cost(options: PromotionOptions, training: StepOptions) -> Iterator[Pass]:
    if options.promotes and not training.train:
        from tracefold.variants.run_cost import costs_of_promotion

        run = partial(costs_of_promotion, has_base=options.base is not None)
        yield Pass("RunCostPass", run, check=None, keeps_shapes=True)


def adapter_defaults(options: PromotionOptions) -> Iterator[Pass]:
    if options.feeds_format == "adapter":
        from tracefold.variants.defaults import give_defaults

        yield Pass("FeedDefaultsPass", give_defaults, also_on_step=True)


def shared_description() -> Iterator[Pass]:
    from tracefold.variants.sharing import keep_only_what_is_shared

    yield Pass("SharingPass", keep_only_what_is_shared, check=None, keeps_shapes=True)
