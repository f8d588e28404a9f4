"""tracefold decides whether each constant of an ONNX model is folded, promoted to an input, or copied."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING

from tracefold.errors import CheckError, OptionError, TracefoldError

if TYPE_CHECKING:
    from tracefold import lazy
    from tracefold.api.cache import TraceCache
    from tracefold.api.diff import DiffResult, diff
    from tracefold.api.evaluate import evaluate
    from tracefold.api.optimize import optimize
    from tracefold.api.result import Result
    from tracefold.api.train import TrainResult, train
    from tracefold.storage.arrays import load_feeds

__version__ = "0.1.0"
__all__ = [
    "CheckError",
    "DiffResult",
    "OptionError",
    "Result",
    "TraceCache",
    "TracefoldError",
    "TrainResult",
    "__version__",
    "diff",
    "evaluate",
    "lazy",
    "load_feeds",
    "optimize",
    "train",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())  # The library never prints.

# These import onnx and numpy, which `tracefold --help` should not wait for.
_HOMES = {
    "DiffResult": "api.diff",
    "diff": "api.diff",
    "Result": "api.result",
    "optimize": "api.optimize",
    "load_feeds": "storage.arrays",
    "TraceCache": "api.cache",
    "TrainResult": "api.train",
    "train": "api.train",
    "evaluate": "api.evaluate",
}


def __getattr__(name: str) -> object:
    if name == "lazy":
        return import_module("tracefold.lazy")
    if name not in _HOMES:
        raise AttributeError(f"module 'tracefold' has no attribute {name!r}")
    return getattr(import_module(f"tracefold.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
