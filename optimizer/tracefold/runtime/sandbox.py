"""Runs models in a child process, so that one which crashes, hangs or eats memory costs only that child."""

from __future__ import annotations

import atexit
import copy
import os
import pickle
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from tracefold import limits
from tracefold.errors import brief
from tracefold.runtime import cores
from tracefold.runtime.tolerance import Tolerance
from tracefold.shapes.facts import PLAIN
from tracefold.storage.arrays import is_extension_type
from tracefold.storage.lazy_proto import LazyProto
from tracefold.storage.reader import ModelFile, on_disk
from tracefold.weights.datatypes import DataType
from tracefold.weights.spans import Span, Spill
from tracefold.weights.weight import Weight

LEAST_FED = 64 * limits.KIB  # Shape inference and some kernels need smaller constants in the graph.
_LEAST_HOLLOWED = 16 * limits.MIB
_RAISE_LIMITS = "TRACEFOLD_LIMIT_SCALE raises the limit"


class RunError(Exception):
    """A failure of onnxruntime to load or run a model."""

    def __init__(self, reason: str, fatal: bool = False, limit: bool = False) -> None:
        super().__init__(reason)
        self.fatal = fatal  # The child process is gone.
        self.limit = limit  # The model may be fine, but it ran out of time or memory.


def explain(error: object) -> str:
    """Return onnxruntime's message without its codes and C++ signatures."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:", "", str(error))
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ [^(\n]*\(.*?\)( const)?( \[with .*?\])? ", "", text)
    text = text.replace(" Name:''", "")
    return brief(text.replace("Non-zero status code returned while running", "In").replace("Status Message: ", ""))


def _environment() -> dict[str, str]:
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry),
        "OPENBLAS_NUM_THREADS": "1",
        # With these, glibc reuses the memory of large tensors. Fresh pages for each would double the time of a run.
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(2 * limits.GIB),
    }


class _Worker:
    """A child process that runs `worker.py`."""

    def __init__(self) -> None:
        self.parent = os.getpid()
        self.cpus = cores.allowed_cpus()
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=_environment(),
        )

    def ask(self, method: str, data_bytes: int, **request: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        seconds, memory = limits.run_seconds(data_bytes), limits.run_memory(data_bytes)
        start = time.monotonic()
        try:
            pickle.dump((method, request, seconds, memory), self.process.stdin, protocol=5)
            self.process.stdin.flush()
            result, error = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.stop()
            if time.monotonic() - start >= seconds:
                raise RunError(
                    f"it takes more than {seconds:.0f} s ({_RAISE_LIMITS})", fatal=True, limit=True
                ) from None
            raise RunError(f"onnxruntime crashed with status {self.process.returncode}", fatal=True) from None
        except BaseException:
            self.stop()
            raise
        if error is not None and re.search(r"bad_alloc|Failed to allocate|MemoryError|Unable to allocate", error):
            raise RunError(f"it needs more than {memory / limits.GIB:.1f} GiB of memory ({_RAISE_LIMITS})", limit=True)
        if error is not None:
            raise RunError(explain(error))
        return result

    @property
    def usable(self) -> bool:
        return self.parent == os.getpid() and self.process.poll() is None

    def stop(self) -> None:
        if self.parent == os.getpid():
            self.process.kill()
            with suppress(OSError), self.process:  # This closes the pipes and waits.
                pass


_idle: list[_Worker] = []


def warm_up() -> None:
    """Start a child now, so that its imports overlap with other work."""
    if not _idle:
        with suppress(OSError):
            _idle.append(_Worker())


@atexit.register
def shut_down() -> None:
    while _idle:
        _idle.pop().stop()


def _take() -> _Worker:
    with suppress(IndexError):
        while True:
            worker = _idle.pop()
            if worker.usable and worker.cpus == cores.allowed_cpus():
                return worker
            worker.stop()
    try:
        return _Worker()
    except OSError as error:
        raise RunError(f"no process could be started for onnxruntime: {error.strerror}", fatal=True) from error


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The settings with which a model is opened."""

    seed: int = 1
    custom_ops: Path | None = None
    optimized: bool = False  # true for onnxruntime's own graph optimizations, which are on in a default session
    in_order: bool = False  # true if the nodes must run in the order of the file


class Session:
    """A model that is open in a child process."""

    def __init__(self, worker: _Worker, model_bytes: int) -> None:
        self._worker = worker
        self._model_bytes = model_bytes

    def hold(self, weights: Mapping[str, Weight]) -> None:
        """Feed these inputs to every run. The child reads those that lie in a file by itself."""
        for name, weight in weights.items():
            self._model_bytes = max(self._model_bytes, weight.nbytes)
            self._worker.ask("hold", self._model_bytes, arrays={name: _sent(weight)})

    def run(self, feed: Mapping[str, Any], most_bytes: int = 0) -> dict[str, Any]:
        """Return the outputs by name. One larger than `most_bytes`, if that is set, comes back as None."""
        results = self._ask("run", feed, most_bytes=most_bytes)
        return {name: unpack(result) for name, result in results.items()}

    def run_pairs(
        self, feed: Mapping[str, Any], pairs: list[tuple[str, str]], wanted: list[str], tolerance: Tolerance
    ) -> tuple[dict[str, Any], float]:
        """Return the `wanted` outputs and the pairs that may differ, with the largest error among the other pairs."""
        results, error = self._ask("run_pairs", feed, pairs=pairs, wanted=wanted, tolerance=tolerance)
        return {name: unpack(result) for name, result in results.items()}, error

    def _ask(self, method: str, feed: Mapping[str, Any], **request: Any) -> Any:
        if not self._worker.usable:
            raise RunError("onnxruntime has stopped", fatal=True)
        size = self._model_bytes + sum(getattr(value, "nbytes", 0) for value in feed.values())
        return self._worker.ask(method, size, feed={name: pack(value) for name, value in feed.items()}, **request)


class Pieces:
    """A child process that runs many small models. An input is a `Weight`, or the dtype and shape of one to make up."""

    def __init__(self, worker: _Worker, model_bytes: int) -> None:
        self._ask = partial(worker.ask, data_bytes=model_bytes)

    def run(self, model: bytes, feed: Mapping[str, Any], only_shapes: bool) -> dict[str, Any]:
        """Return the outputs by name, or the dtype and shape of each."""
        return dict(self._ask("run_piece", model=model, feed=_all_sent(feed), only_shapes=only_shapes))

    def compare(
        self,
        models: Sequence[bytes | None],
        feed: Mapping[str, Any],
        pair: tuple[str, str],
        trials: Sequence[tuple[float, Tolerance]],
        least_scale: float,
    ) -> float | None:
        """Run two models in turn at each scale, and return the error of a pair at the first, or None if it differs.

        The second model may read the first's outputs. Only a failure of the first raises `RunError`.
        """
        request: dict[str, Any] = {"models": models, "pair": pair, "trials": trials, "least_scale": least_scale}
        error: float | None = self._ask("compare_pieces", feed=_all_sent(feed), **request)
        return error


def _sent(weight: Weight) -> Any:
    """Return a weight's array, or where in a file the child can read it."""
    payload = weight.payload
    if isinstance(payload, Span) and not isinstance(payload.source, Spill) and payload.source.path.is_file():
        return (weight.dtype.numpy(), weight.dims, str(payload.source.path), payload.offset)
    return weight.numpy()


def _all_sent(feed: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _sent(value) if isinstance(value, Weight) else value for name, value in feed.items()}


@contextmanager
def _borrowed() -> Iterator[_Worker]:
    worker = _take()
    try:
        yield worker
    finally:
        if worker.usable:
            with suppress(RunError):
                worker.ask("close", limits.GIB)
                _idle.append(worker)


@contextmanager
def pieces(model_bytes: int) -> Iterator[Pieces]:
    with _borrowed() as worker:
        yield Pieces(worker, model_bytes)


@contextmanager
def session(model: Path | bytes, model_bytes: int, setup: Setup | None = None, threads: int = 0) -> Iterator[Session]:
    """Open a model, by default with graph optimizations off. The limits on time and memory grow with `model_bytes`."""
    setup = setup or Setup()
    with _borrowed() as worker:
        worker.ask(
            "open",
            model_bytes,
            model=model if isinstance(model, bytes) else str(model.absolute()),
            seed=setup.seed,
            threads=threads or cores.thread_count(),
            library=setup.custom_ops and str(setup.custom_ops.absolute()),
            optimized=setup.optimized,
            in_order=setup.in_order,
        )
        yield Session(worker, model_bytes)


@contextmanager
def opened(file: ModelFile, setup: Setup | None = None) -> Iterator[Session]:
    if not file.runnable and file.size() >= _LEAST_HOLLOWED and not (setup and setup.optimized):
        with opened_hollow(file, setup) as running:
            yield running
    else:
        with on_disk(file) as path, session(path, file.size(), setup) as running:
            yield running


@contextmanager
def opened_hollow(file: ModelFile, setup: Setup | None, holds_weights: bool = True) -> Iterator[Session]:
    """Open a model with its large weights as inputs, which spares copying and parsing them."""
    hollow, weights = _hollowed(file)
    with on_disk(hollow) as path, session(path, file.size(), setup) as running:
        running.hold(weights if holds_weights else {})
        yield running


def check_loads(file: ModelFile, setup: Setup) -> None:
    """Raise `RunError` unless a model loads. A large one is loaded without its large weights."""
    with opened(file, setup) if file.size() < _LEAST_HOLLOWED else opened_hollow(file, setup, holds_weights=False):
        pass


def _hollowed(file: ModelFile) -> tuple[ModelFile, dict[str, Weight]]:
    """Return a model that takes its large weights as inputs, and those weights."""
    proto, weights = copy.deepcopy(file.lazy.proto), {}
    graph, inputs = proto.graph, {info.name for info in proto.graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        weight = Weight.from_proto(tensor, file.lazy.payloads)
        if weight.dtype in PLAIN and weight.nbytes >= LEAST_FED:
            weights[tensor.name] = weight
            if tensor.name not in inputs:
                graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, weight.dtype, weight.dims))
            del graph.initializer[index]
    return ModelFile(LazyProto(proto, file.lazy.payloads), file.label), weights


def load_library(path: Path) -> None:
    """Raise `RunError` unless onnxruntime can register the custom ops of a library."""
    worker = _take()
    try:
        worker.ask("load_library", 0, library=str(path.absolute()))
    finally:
        _idle.append(worker)


def pack(value: Any) -> Any:
    """Return a value in the form that `worker.Runner` takes."""
    if isinstance(value, np.ndarray) and is_extension_type(value.dtype):
        weight = Weight.from_array(value)
        return weight.dtype.value, weight.dims, weight.raw()
    return value


def unpack(result: Any) -> Any:
    if not isinstance(result, tuple):
        return result
    element_type, shape, data = result
    return Weight(DataType(element_type), shape, data).numpy()
