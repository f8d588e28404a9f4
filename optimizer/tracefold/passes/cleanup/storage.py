"""--external-data and --no-external-data"""

from __future__ import annotations

from tracefold.dump.events import Changed
from tracefold.errors import TracefoldError
from tracefold.passes.contract import PassContext, compiler_pass
from tracefold.storage.encode import encode
from tracefold.storage.lazy_proto import INLINE_LIMIT


@compiler_pass("StoragePass", when=lambda options: options.external_data is not None, keeps_shapes=True)
def choose_storage(context: PassContext) -> list[Changed]:
    model = context.model
    model.external = bool(context.options.external_data)
    if not model.external and (size := encode(model).size()) > INLINE_LIMIT:
        cause = f"the result has {size / 1e9:.1f} GB, and a model without external data can have 2 GiB"
        raise TracefoldError(cause, file=model.label, hint="Leave out --no-external-data.")
    return []
