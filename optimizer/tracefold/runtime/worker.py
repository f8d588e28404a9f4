"""The child process in which `sandbox` runs models. It is a script, and does without the onnx package.

Sessions in the caller's process use its `Runner` too.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from tracefold.runtime.tolerance import FEW_ELEMENTS, Tolerance, compare
from tracefold.runtime_import import ort, require_supported_version

_NOISE_LENGTH = 65_521  # Made-up values repeat after so many. As it is a prime, no two rows are alike.
_NUMPY_LACKS = ("bfloat16", "float8", "float6", "float4", "int4", "int2")


def _limit_memory(more: int) -> None:
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError), open("/proc/self/statm") as status:
            now = int(status.read().split()[5]) * resource.getpagesize()
            stacks = (os.cpu_count() or 1) << 24
            _, hard = resource.getrlimit(resource.RLIMIT_DATA)
            soft = now + stacks + more
            resource.setrlimit(resource.RLIMIT_DATA, (soft if hard < 0 else min(soft, hard), hard))


def _open(model: str | bytes, threads: int, library: str | None, optimized: bool, in_order: bool) -> Any:
    require_supported_version()
    options = ort.SessionOptions()
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL  # Run the graph as it is written.
        options.add_session_config_entry("session.disable_prepacking", "1")
    if in_order:
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    if library is not None:
        options.register_custom_ops_library(library)
    options.enable_mem_reuse = False  # Reuse trusts declared shapes, which may be stale.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


class Runner:
    """A session that takes and returns types that numpy lacks, as (ONNX element type, shape, bytes)."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._types = {output.name: output.type for output in session.get_outputs()}
        self._names = list(self._types)
        self._narrow = {name for name, kind in self._types.items() if _is_narrow(kind)}

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        if tuple in map(type, feed.values()):
            feed = {name: _wrap(value) if isinstance(value, tuple) else value for name, value in feed.items()}
        if not self._narrow:
            return self._run_plainly(self._names, feed)
        tensors = [name for name, kind in self._types.items() if kind.startswith("tensor")]
        results = self._run_with_ort_values(tensors, feed)
        others = [name for name in self._types if name not in results]
        if others:  # No one call returns both narrow tensors and sequences or maps.
            results |= self._run_plainly(others, feed)
        return results

    def _run_plainly(self, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(names, self._session.run(names, feed), strict=True))

    def _run_with_ort_values(self, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: _as_ort_value(name, value) for name, value in feed.items() if value is not None}
        results = {}
        for name, value in zip(names, self._session.run_with_ort_values(names, values), strict=True):
            results[name] = _unwrap(value) if name in self._narrow else value.numpy()
        return results


def _is_narrow(kind: str) -> bool:
    return kind.startswith("tensor") and any(name in kind for name in _NUMPY_LACKS)


def _as_ort_value(name: str, value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    if isinstance(value, list | dict) or value.dtype == object:
        raise TypeError(f"outputs of types that numpy lacks need numeric tensors as inputs, and {name!r} is not one")
    return ort.OrtValue.ortvalue_from_numpy(value)


def _wrap(value: tuple[int, tuple[int, ...], bytes]) -> Any:
    element_type, shape, data = value
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type)
    if data:
        ctypes.memmove(wrapped.data_ptr(), data, min(len(data), wrapped.tensor_size_in_bytes()))
    return wrapped


def _unwrap(value: Any) -> tuple[int, list[int], bytes]:
    size = value.tensor_size_in_bytes()
    return value.element_type(), value.shape(), ctypes.string_at(value.data_ptr(), size) if size else b""


def _received(value: Any) -> Any:
    """Return the array for what the parent sent: an array, a dtype and a shape, or those with a place in a file."""
    if not isinstance(value, tuple):
        return value
    dtype, shape, *place = value
    if not place:
        return np.zeros(shape, dtype)
    return np.fromfile(place[0], dtype, int(np.prod(shape)), offset=place[1]).reshape(shape)


@cache
def _noise(seed: int) -> Any:
    return np.random.default_rng(seed).standard_normal(_NOISE_LENGTH, np.float32)


def _made_up(blank: tuple[Any, tuple[int, ...]], scale: float, seed: int) -> Any:
    dtype, shape = blank
    return np.resize((_noise(seed)[: int(np.prod(shape))] * scale).astype(dtype), shape)


class _Server:
    """The child's state, with a method for each request of `sandbox`."""

    def __init__(self) -> None:
        self._runner: Runner | None = None
        self._held: dict[str, Any] = {}
        self._pieces: dict[bytes, Any] = {}

    def open(self, seed: int, **session: Any) -> None:
        self.close()
        ort.set_seed(seed)
        self._runner = Runner(_open(**session))

    def load_library(self, library: str) -> None:
        ort.SessionOptions().register_custom_ops_library(library)

    def close(self) -> None:
        self._runner, self._held, self._pieces = None, {}, {}
        if sys.platform == "linux":
            with suppress(AttributeError):  # Only glibc has it, and only glibc keeps that much.
                ctypes.CDLL(None).malloc_trim(0)

    def hold(self, arrays: dict[str, Any]) -> None:
        """Keep inputs for every run. Each is an array, or says where in a file one lies."""
        self._held |= {name: _received(array) for name, array in arrays.items()}

    def _run_piece(self, model: bytes | None, values: Mapping[str, Any]) -> dict[str, Any]:
        if model is None:
            return {}
        if model not in self._pieces:
            self._pieces[model] = _open(model, threads=1, library=None, optimized=False, in_order=False)
        session = self._pieces[model]
        results = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
        return {each.name: result for each, result in zip(session.get_outputs(), results, strict=True)}

    def run_piece(self, model: bytes, feed: dict[str, Any], only_shapes: bool) -> dict[str, Any]:
        results = self._run_piece(model, {name: _received(value) for name, value in feed.items()})
        return {name: (array.dtype, array.shape) for name, array in results.items()} if only_shapes else results

    def compare_pieces(
        self,
        models: list[bytes | None],
        feed: dict[str, Any],
        pair: tuple[str, str],
        trials: list[tuple[float, Tolerance]],
        least_scale: float,
    ) -> float | None:
        blanks = [name for name, value in feed.items() if isinstance(value, tuple) and len(value) == 2]
        given = {name: _received(value) for name, value in feed.items() if name not in blanks}
        errors: list[float] = []
        for scale, tolerance in trials:
            values = given | {name: _made_up(feed[name], scale, seed) for seed, name in enumerate(blanks)}
            values |= self._run_piece(models[0], values)
            try:
                values |= self._run_piece(models[1], values)
            except Exception:  # onnxruntime's errors have no base class of their own.
                return None
            want, got = values[pair[0]], values[pair[1]]
            problem, error = compare(want, got, tolerance, least_scale=least_scale)
            if problem is not None or (len(trials) > 1 and not errors and not np.isfinite(want).any()):
                return None
            errors.append(error)
            del values, want, got  # before the next are made
        return errors[0]

    def run(self, feed: dict[str, Any], most_bytes: int) -> dict[str, Any]:
        assert self._runner is not None
        results = self._runner.run(self._held | feed)
        large = [name for name, result in results.items() if 0 < most_bytes < getattr(result, "nbytes", 0)]
        return results | dict.fromkeys(large)

    def run_pairs(
        self, feed: dict[str, Any], pairs: list[tuple[str, str]], wanted: list[str], tolerance: Tolerance
    ) -> tuple[dict[str, Any], float]:
        """Return the `wanted` outputs and the pairs that may differ, with the largest error among the other pairs."""
        results = self.run(feed, 0)
        returned, largest = list(wanted), 0.0
        for pair in pairs:
            want, got = results[pair[0]], results[pair[1]]
            if isinstance(want, np.ndarray) and want.size >= FEW_ELEMENTS:
                problem, error = compare(want, got, tolerance)
                if problem is None:
                    largest = max(largest, error)
                    continue
            returned += pair
        return {name: results[name] for name in returned}, largest


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C means.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    ort.set_default_logger_severity(4)
    server = _Server()
    with suppress(EOFError):
        while True:
            method, request, seconds, memory = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(seconds, exit=True)  # works without the GIL
            reply: tuple[Any, str | None]
            try:
                _limit_memory(memory)
                reply = (getattr(server, method)(**request), None)
            except Exception as error:
                reply = (None, str(error) or type(error).__name__)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies, protocol=5)
            replies.flush()
            del request, reply


if __name__ == "__main__":
    main()
