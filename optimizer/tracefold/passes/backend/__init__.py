"""Writes only what one backend loads, and verifies the result there."""

from collections.abc import Iterator
from functools import partial

from tracefold.backends import BackendName, Dialect, backend_class
from tracefold.options import OptionGroup, PathLike, check, option, parse_size
from tracefold.options.training import StepOptions
from tracefold.passes.folding import FoldOptions, fold_pass
from tracefold.passes.opset import OpsetOptions
from tracefold.program.passes import Check, Pass
from tracefold.variants import PromotionOptions
from tracefold.verify.options import VerifyOptions


class BackendOptions(OptionGroup):
    heading = "Backend"
    commands = ("run",)

    backend: BackendName | None = option(
        None,
        "The compiler to target: onnxruntime, openvino or iree. `optimize` also verifies there.",
        "NAME",
        default_text="onnxruntime for `run`",
        commands=("optimize", "run"),
    )
    cache: PathLike | None = option(
        None, "Keep compiled programs here for later runs.", "DIR", default_text="$TRACEFOLD_CACHE"
    )
    cache_size: int | str = option("10GB", "Beyond this, the least recently used programs leave the cache.", "SIZE")

    def check(self) -> None:
        parse_size(self.cache_size)

    @property
    def dialect(self) -> Dialect:
        return backend_class(self.backend).dialect if self.backend else Dialect()


def avoid_lacking_ops(options: BackendOptions) -> Iterator[Pass]:
    if options.dialect.lacks:
        from tracefold.passes.folding.portability import disable_rules_for

        yield Pass("BackendRulesPass", partial(disable_rules_for, ops=options.dialect.lacks), None, keeps_shapes=True)


def legalize(
    options: BackendOptions,
    opset: OpsetOptions,
    folding: FoldOptions,
    promotion: PromotionOptions,
    verifying: VerifyOptions,
) -> Iterator[Pass]:
    if options.backend is not None:
        from tracefold.passes.backend.legalizing import legalize_for

        oldest = options.dialect.oldest_opset
        check((opset.opset or oldest) >= oldest, f"--backend {options.backend} needs --opset {oldest} or later")
        takes_feeds = promotion.feeds_format != "adapter" or options.backend == "onnxruntime"
        check(takes_feeds, f"--feeds-format adapter is onnxruntime's, and contradicts --backend {options.backend}")
        fold = fold_pass(folding, for_gradients=False) if folding.fold else None
        run = partial(legalize_for, dialect=options.dialect, fold=fold)
        yield Pass("BackendPass", run, _check(options.backend, verifying), also_on_step=True)


def check_step(options: BackendOptions, training: StepOptions, verifying: VerifyOptions) -> Iterator[Pass]:
    """Open the segment in which the emit stage legalizes the training step."""
    if options.backend is not None and training.train and training.step:
        yield Pass("BackendStepPass", lambda program: (), _check(options.backend, verifying), keeps_shapes=True)


def _check(name: BackendName, verifying: VerifyOptions) -> "Check | None":
    if verifying.verify is False:
        return None
    from tracefold.passes.backend.checking import BackendCheck

    return BackendCheck(name)
