"""--opset"""

from __future__ import annotations

import onnx

from tracefold.dump.events import Changed
from tracefold.ir.semantics import NEWEST_REVIEWED, OLDEST_OPSET
from tracefold.options import check_range
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.passes.fold import fold
from tracefold.passes.opset.conversion import converted
from tracefold.rewrite.workspace import ModelRewrite
from tracefold.rules import STATIC_SIZE_RULES
from tracefold.shapes.facts import known


@compiler_pass("OpsetPass", when=lambda options: options.opset is not None, edits=True)
def convert_opset(context: PassContext) -> list[Changed]:
    model, target = context.model, known(context.options.opset)
    check_range("opset", target, OLDEST_OPSET, min(NEWEST_REVIEWED[""], onnx.defs.onnx_opset_version()))
    if target == model.opset:
        return []
    if not model.opset:  # It has no op of the default domain.
        model.opsets[""] = target
        return []
    if target < model.opset and not context.options.train:  # An older op may need a constant for an attribute.
        fold(ModelRewrite(model), STATIC_SIZE_RULES)
    context.model = converted(model, target)
    return [Changed("opset", target)]
