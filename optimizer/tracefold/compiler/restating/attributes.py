from __future__ import annotations

from collections.abc import Sequence

from tracefold.compiler.source import SourceModel
from tracefold.options import Options
from tracefold.promotion.policy import PromotionPolicy


def lower_varying_attributes(
    sources: Sequence[SourceModel], policy: PromotionPolicy, options: Options
) -> Sequence[SourceModel]:
    return sources
