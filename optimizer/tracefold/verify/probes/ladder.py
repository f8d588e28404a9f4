"""Lists sizes and values to try until a model runs at all."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from tracefold.runtime.feeds import Feed, check_passable
from tracefold.shapes.analysis import ShapeAnalysis
from tracefold.storage.decode import decode
from tracefold.storage.lazy_proto import LazyProto
from tracefold.verify.probes.axes import AxisSystem, InputAxis, Ties
from tracefold.verify.probes.clues import Clues
from tracefold.verify.probes.maker import ProbeMaker, ProbeSizes
from tracefold.verify.probes.values import Style

# A batch, a length and the step to each further length. The later ones are for models that want equal, large or
# divisible sizes.
_RUNGS = [(2, 5, 2), (3, 11, 1), (2, 8, 0), (2, 32, 0), (2, 64, 0), (1, 224, 0), (1, 256, 0), (4, 4, 0), (1, 1, 0)]
_AUDIO_RUNGS = [(2, 512, 0), (2, 4000, 0), (1, 16000, 0)]  # A waveform may have to fill windows of many samples.


def ladder(maker: ProbeMaker, fixed: Mapping[InputAxis, int]) -> Iterator[tuple[ProbeSizes, Style]]:
    """Yield the sizes and values to try, in order: first with the likely ties between axes, then with another guess."""
    rungs = list(_RUNGS) if maker.required else _RUNGS[:1]
    if maker.has_waveform():
        rungs += _AUDIO_RUNGS
    likely = maker.system(fixed)
    yield from _climb(likely, rungs)
    by_order = maker.system(fixed, Ties.BY_ORDER)
    if by_order.solution() != likely.solution():
        yield from _climb(by_order, rungs)


def _climb(system: AxisSystem, rungs: list[tuple[int, int, int]]) -> Iterator[tuple[ProbeSizes, Style]]:
    for turn, (batch, length, step) in enumerate(rungs):
        yield ProbeSizes(system, batch, length, step), Style("positive" if turn % 2 else "normal", turn=turn)


def generate(
    lazy: LazyProto, left_out: Collection[str] = (), fixed: Mapping[InputAxis, int] | None = None
) -> Iterator[Feed]:
    """Yield seeded inputs at one set of sizes after another, except for the names that are `left_out`."""
    check_passable(lazy.proto.graph)
    maker = ProbeMaker(Clues(ShapeAnalysis(decode(lazy)).infer_all()), left_out)
    for choice, style in ladder(maker, fixed or {}):
        if probe := maker.make(choice, style):
            yield probe.feed
